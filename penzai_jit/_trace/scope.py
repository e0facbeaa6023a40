"""Intercepts the calls of regions, and leaves the layers themselves as they are.

Putting a wrapper around each region would show to a parent that tests `type(block)`. So
during a trace, a descriptor replaces `__call__` in each class that has a region.
For any other layer, and on any other thread, it gives the class's own method.
"""

import collections
import functools
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from jax.extend import core as jex_core

from .._base.aliases import Args, Kwargs
from .._base.features import FeatureRole, has_role
from .._base.internals import transformations
from .._base.threads import PerThread
from .._graph.passes import InlinedBlock
from .._signature.body import Body
from .._signature.guard import Interceptor
from .._tree.flatten import Mode
from .._tree.patterns import block_pattern
from .._tree.places import Place, follow, until
from .._tree.specs import NodeSpec
from .regions import RegionPlace
from .restoring import on_exit, restoring, set_until_exit

T = TypeVar("T")

Handler = Callable[[Any, Args, Kwargs], object]
_Paths = collections.deque[str]

_lock = threading.RLock()


class Scope:
    """The regions of a body that runs at `path`, and what is called in their place."""

    def __init__(
        self,
        path: str,
        sites: Sequence[RegionPlace],
        handler: Handler,
        is_tool: bool = False,
    ) -> None:
        self.path, self.sites, self.handler, self.is_tool = (
            path,
            sites,
            handler,
            is_tool,
        )
        self.glue = {site.path for site in sites if site.is_glue}
        self.inlined: dict[str, InlinedBlock] = {}  # By the name of their JAX scope.
        self.logged: set[object] = set()  # The kinds of block with a "fuse" event.
        self.trace_id: int | None = None  # That of the JAX trace that the body runs in.
        self.is_guess = False  # Whether `path` may be that of an equal layer.
        self._bodies: dict[Hashable, Body] = {}  # The latest region with each spec.
        self._body: object = None
        self._layers: list[object] = []
        self._classes: set[type] = set()
        self._turns: dict[Hashable, _Paths] = {}
        self._others: dict[int, str] = {}

    def inner(
        self,
        step: str,
        layer: object,
        sites: Sequence[RegionPlace],
        is_inline: bool = False,
    ) -> "Scope":
        """The scope of a region, which `is_inline` if it shares this JAX trace."""
        inner = Scope(self.path + step, sites, self.handler, self.is_tool)
        inner.trace_id = self.trace_id if is_inline else None
        is_rebuilt = id(layer) not in self._turns
        inner.is_guess = self.is_guess or (is_rebuilt and len(self._alike(layer)) > 1)
        return inner

    def run(self, body: object, function: Callable[[], T]) -> T:
        """Calls `function` with the regions of `body` intercepted.

        `body` is the tree that the sites were chosen in, or a copy of it.
        """

        def run() -> T:
            on_exit(self._let_go)
            self._body, self._layers = body, [follow(body, x.route) for x in self.sites]
            self.trace_id = self.trace_id or id(jex_core.find_top_trace(()))
            self._classes = self._intercepted()
            for layer, site in zip(self._layers, self.sites, strict=True):
                self._turns.setdefault(id(layer), _Paths()).append(site.path)
            for owner in set(map(_owner_of_call, self._classes)):
                on_exit(_intercept, owner, self, False)
                _intercept(owner, self, True)
            set_until_exit(active, "value", self)
            return function()

        return restoring(run)

    def _intercepted(self) -> set[type]:
        return set(map(type, self._layers))

    def _let_go(self) -> None:
        self._body, self._layers, self._bodies = None, [], {}  # They hold tracers.

    def note(self, region: Body) -> None:
        """Spares a region the work that has been done for another with its spec."""
        if sibling := self._bodies.get(region.key):
            region.adopt_snapshots(sibling)
            if type(spec := region.spec) is NodeSpec:
                block_pattern(spec, Mode.REGION)
        self._bodies[region.key] = region

    def is_region(self, layer: object) -> bool:
        return type(layer) in self._classes and self._paths_of(layer) is not None

    def path_of(self, layer: object) -> str:
        """The path of a call from the body, or "" for a layer that the body made."""
        if type(layer) in self._classes and (paths := self._paths_of(layer)):
            paths.rotate(-1)  # A layer that fits several sites takes them in turn.
            return paths[-1]
        return self._outside_regions().get(id(layer), "")

    def _outside_regions(self) -> dict[int, str]:
        if not self._others:
            split = until(lambda node: id(node) in self._turns)
            for place in Place(self._body, split=split).walk():
                self._others.setdefault(id(place.node), place.path)
        return self._others

    def _paths_of(self, layer: object) -> _Paths | None:
        if id(layer) in self._turns or id(layer) in self._outside_regions():
            return self._turns.get(id(layer))
        best = self._alike(layer)
        return self._turns.setdefault(best, _Paths(best)) if best else None

    def _alike(self, layer: object) -> tuple[str, ...]:
        """The sites that a layer may be a copy of: those with the most of its leaves.

        A parent may rebuild its regions, as V1 handlers and `jax.tree.map` do.
        """
        classes, leaves = _contents(layer)
        alike = self._likenesses.get(classes, {})
        most = max((len(leaves & own) for own in alike.values()), default=0)
        best = (path for path, own in alike.items() if len(leaves & own) == most)
        # Any `Linear` looks like the output head, so glue must have a leaf in common.
        return tuple(path for path in best if most or path not in self.glue)

    @functools.cached_property
    def _likenesses(self) -> dict[tuple[type, ...], dict[str, set[int]]]:
        found: dict[tuple[type, ...], dict[str, set[int]]] = {}
        for layer, site in zip(self._layers, self.sites, strict=True):
            classes, leaves = _contents(layer)
            found.setdefault(classes, {})[site.path] = leaves
        return found


def _contents(layer: object) -> tuple[tuple[type, ...], set[int]]:
    """The classes of the layers in it, and the ids of its leaves."""
    places = list(Place(layer).walk())
    found = (type(x.node) for x in places if x.parts and callable(x.node))
    classes = tuple(cls for cls in found if not has_role(cls, FeatureRole.TRANSPARENT))
    return classes, {id(x.node) for x in places if not x.parts}


active: PerThread[Scope | None] = PerThread(None)


def transformations_inside() -> set[str]:
    """Those that this thread has entered since the innermost trace of ours began."""
    return transformations(outer.trace_id if (outer := active.value) else None)


def _owner_of_call(cls: type) -> type:
    return next(base for base in cls.__mro__ if "__call__" in vars(base))


def plain(layer: object) -> Callable[..., object]:
    """What calling a layer does if it is not a region."""
    method = vars(_owner_of_call(type(layer)))["__call__"]
    return _bound(method.method if isinstance(method, Interceptor) else method, layer)


def _bound(method: Any, layer: object, owner: type | None = None) -> Any:
    get = getattr(type(method), "__get__", None)
    return get(method, layer, owner or type(layer)) if get else method


class _CallInterceptor(Interceptor):
    """Stands in a class for `__call__`, while any of its `users` is being traced."""

    def __init__(self, owner: type) -> None:
        self.owner, self.method = owner, vars(owner)["__call__"]
        self.users: set[Scope] = set()

    def __get__(self, layer: object, cls: type | None = None) -> Any:
        found, scope = _bound(self.method, layer, cls), active.value
        if scope is None or not scope.is_region(layer):
            return found
        if _owner_of_call(type(layer)) is not self.owner:  # `super()` has asked.
            return found
        if type(found) is types.MethodType:
            return types.MethodType(_Diverted(found.__func__), layer)
        return _Diverted(found, layer)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.method(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.method, name)


class _Diverted:
    """Looks like a layer's method, to `inspect` too, and calls the scope's handler."""

    __slots__ = ("__function", "__layer")

    def __init__(self, function: Callable[..., object], *layer: object) -> None:
        self.__function, self.__layer = function, layer

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        layer, *rest = *self.__layer, *args
        if (scope := active.value) and scope.is_region(layer):
            return scope.handler(layer, tuple(rest), kwargs)
        return self.__function(*args, **kwargs)  # Something has kept it for later.

    def __getattribute__(self, name: str) -> object:
        if name.startswith("_Diverted"):
            return object.__getattribute__(self, name)
        return getattr(self.__function, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.__function

    def __hash__(self) -> int:
        return hash(self.__function)


def _intercept(owner: type, scope: Scope, is_on: bool) -> None:
    with _lock:
        found = vars(owner).get("__call__")
        if is_on:
            if not isinstance(found, _CallInterceptor):
                found = _CallInterceptor(owner)
            found.users.add(scope)
            type.__setattr__(owner, "__call__", found)
        elif isinstance(found, _CallInterceptor):  # Or else the user has replaced it.
            found.users.discard(scope)
            if not found.users:
                type.__setattr__(owner, "__call__", found.method)
