"""Intercepts the calls of regions, by stand-ins in a private copy of their body."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from penzai import pz

from .._base.aliases import Args, Kwargs
from .._base.threads import PerThread
from .._tree import nodes
from .._tree.places import Place, Route, follow
from .._tree.specs import NodeSpec, Spec
from .regions import Site

Handler = Callable[[Any, Args, Kwargs], object]

_PATH = "_region_path"


class Scope:
    """The regions of a body that runs at `path`, and what is called in their place."""

    def __init__(self, path: str, sites: Sequence[Site], handler: Handler) -> None:
        self.path, self.sites, self.handler = path, sites, handler
        self._paths: dict[int, str] = {}

    @contextlib.contextmanager
    def around(self, body: object) -> Iterator[None]:
        """Makes it active, for a copy of the body that was built `with_stand_ins`."""
        self._body = body
        for site in self.sites:
            _set_path(follow(body, site.route), site.path)
        try:
            with active.holding(self):
                yield
        finally:
            self._body = None  # It holds tracers, which must not outlive their trace.

    def path_of(self, layer: object) -> str:
        """The path from the body, or "" for a layer that the body made or copied."""
        if isinstance(layer, nodes.StandIn):
            return _get_path(layer)
        if not self._paths:
            for place in Place(self._body).walk():
                self._paths.setdefault(id(place.node), place.path)
        return self._paths.get(id(layer), "")


active: PerThread[Scope | None] = PerThread(None)


def with_stand_ins(spec: Spec, sites: Sequence[Site]) -> Spec:
    """A spec that builds the layers at `sites` as stand-ins."""
    return functools.reduce(_with_stand_in, [site.route for site in sites], spec)


def _with_stand_in(spec: Spec, route: Route) -> Spec:
    assert isinstance(spec, NodeSpec)
    if not route:
        return spec._replace(kind=_stand_in_kind(spec.kind))
    children = list(spec.children)
    children[route[0]] = _with_stand_in(children[route[0]], route[1:])
    return spec._replace(children=tuple(children))


@functools.cache
def _stand_in_kind(kind: nodes.Kind) -> nodes.Kind:
    cls = _stand_in_class(kind.cls)
    return dataclasses.replace(kind, join=lambda *parts: _as(cls, kind.join(*parts)))


def plain(layer: object) -> Any:
    """A region as its own class again."""
    return _as(layer.__class__, layer)


def _call_region(self: object, /, *args: object, **kwargs: object) -> object:
    if active.value is None:  # A derivative rule has kept the layer and calls it later.
        return plain(self)(*args, **kwargs)
    return active.value.handler(self, args, kwargs)


@functools.cache
def _stand_in_class(cls: Any) -> type:
    """A subclass, so that a parent's `isinstance` checks and attribute reads hold."""
    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__class__": property(lambda _: cls),
        "__call__": _call_region,
        "__slots__": (_PATH,),
    }
    bases = nodes.StandIn, cls
    stand_in = types.new_class(cls.__name__, bases, {}, lambda x: x.update(namespace))
    if not jax.tree_util.is_tree_node(stand_in):  # Equinox registers its own.

        def flatten(layer: pz.Struct) -> tuple[Any, _StandInData]:
            children, data = layer.tree_flatten_with_keys()
            return children, _StandInData(data, _get_path(layer))

        def unflatten(static: _StandInData, children: object) -> object:
            layer = _as(stand_in, cls.tree_unflatten(static.data, children))
            _set_path(layer, static.path)
            return layer

        jax.tree_util.register_pytree_with_keys(stand_in, flatten, unflatten)
    return stand_in


@dataclasses.dataclass(frozen=True)
class _StandInData:
    """Keeps a region's path when a parent, such as a V1 handler, rebuilds the tree."""

    data: object
    path: str = dataclasses.field(compare=False)


def _get_path(layer: object) -> str:
    return getattr(layer, _PATH, "")


def _set_path(layer: object, path: str) -> None:
    object.__setattr__(layer, _PATH, path)


def _as(cls: type, layer: object) -> Any:
    copy: object = object.__new__(cls)
    vars(copy).update(vars(layer))
    return copy
