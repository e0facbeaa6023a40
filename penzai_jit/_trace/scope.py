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
from .._signature.exposure import empty_dicts_of_linen_nodes, readable_labels
from .._signature.guard import Interceptor
from .._tree.flatten import Mode
from .._tree.patterns import block_pattern
from .._tree.places import Place, follow, until
from .._tree.specs import NodeSpec
from .regions import RegionPlace
from .restoring import on_exit, restoring, set_until_exit

T = TypeVar("T")

Handler = Callable[[Any, Args, Kwargs], object]
"""Is called with a region and its arguments, in place of the region."""
_Paths = collections.deque[str]
"""The paths that one layer may have. Its calls take them in turn."""
_Classes = tuple[type, ...]

_lock = threading.RLock()


class Scope:
    """The regions of a body that is running, and what is called in their place.

    Attributes:
        path: The body's path from the outermost wrapper.
        places: Where its regions are.
        handler: What is called in place of each region.
        is_tool: Whether a tool has edited the body.
        glue: The paths of the places that are glue.
        inlined: The blocks that ran in this trace, by the name of their JAX scope.
        logged: The kinds of block that have had a "fuse" event.
        trace_id: The id of the JAX trace that the body runs in.
        is_path_uncertain: Whether `path` may be that of an equal layer.
    """

    def __init__(
        self,
        path: str,
        places: Sequence[RegionPlace],
        handler: Handler,
        is_tool: bool = False,
    ) -> None:
        self.path = path
        self.places = places
        self.handler = handler
        self.is_tool = is_tool
        self.glue = {place.path for place in places if place.is_glue}
        self.inlined: dict[str, InlinedBlock] = {}
        self.logged: set[object] = set()
        self.trace_id: int | None = None
        self.is_path_uncertain = False
        self._bodies: dict[Hashable, Body] = {}  # The latest region with each spec.
        self._body: object = None
        self._layers: list[object] = []  # The layer at each place.
        self._layers_built_late: list[object] = []  # This keeps their ids in use.
        self._classes: set[type] = set()  # The classes whose calls are intercepted.
        # By the id of a region or, for a rebuilt one, by the paths that it may have.
        self._turns: dict[Hashable, _Paths] = {}
        self._others: dict[int, str] = {}  # What `_outside_regions` has found.

    def inner(
        self,
        step: str,
        layer: object,
        places: Sequence[RegionPlace],
        *,
        is_inline: bool = False,
    ) -> "Scope":
        """The scope of a region, which `is_inline` if it shares this JAX trace."""
        inner = Scope(self.path + step, places, self.handler, is_tool=self.is_tool)
        inner.trace_id = self.trace_id if is_inline else None
        is_rebuilt = id(layer) not in self._turns
        inner.is_path_uncertain = self.is_path_uncertain or (
            is_rebuilt and len(self._alike(layer)) > 1
        )
        return inner

    def run(self, body: object, function: Callable[[], T]) -> T:
        """Calls `function` with the regions of `body` intercepted.

        `body` is the tree that the places were chosen in, or a copy of it.
        """

        def run() -> T:
            on_exit(self._let_go)
            self._body = body
            self._layers = [follow(body, place.route) for place in self.places]
            self.trace_id = self.trace_id or id(jex_core.find_top_trace(()))
            self._classes = self._intercepted()
            for layer, place in zip(self._layers, self.places, strict=True):
                self._turns.setdefault(id(layer), _Paths()).append(place.path)
            for owner in set(map(_owner_of_call, self._classes)):
                on_exit(_stop_intercepting, owner, self)
                _intercept(owner, self)
            set_until_exit(active, "value", self)
            return function()

        return restoring(run)

    def _intercepted(self) -> set[type]:
        return set(map(type, self._layers))

    def _let_go(self) -> None:
        """Drops all that holds tracers."""
        self._body = None
        self._layers = []
        self._layers_built_late = []
        self._bodies = {}

    def note(self, region: Body) -> None:
        """Spares a region the work that has been done for another with its spec."""
        if sibling := self._bodies.get(region.key):
            region.adopt_snapshots(sibling)
            if not region.snapshots and _differ_in_empty_dicts_alone(region, sibling):
                region.snapshots = {
                    traced: snapshot
                    for traced, snapshot in sibling.snapshots.items()
                    if not (snapshot.hidden or snapshot.reaches_nodes)
                }
            spec = region.spec
            if type(spec) is NodeSpec:
                block_pattern(spec, Mode.REGION)
        self._bodies[region.key] = region

    def note_place(self, layer: object, path: str) -> None:
        """Learns the path of a region that was not in the body when this began."""
        self._layers_built_late.append(layer)
        self._turns[id(layer)] = _Paths([path])

    def is_region(self, layer: object) -> bool:
        return type(layer) in self._classes and self._paths_of(layer) is not None

    def path_of(self, layer: object) -> str:
        """The path of a call from the body, or "" for a layer that the body made."""
        paths = self._paths_of(layer) if type(layer) in self._classes else None
        if paths:
            paths.rotate(-1)  # A layer that fits several places takes them in turn.
            return paths[-1]
        return self._outside_regions().get(id(layer), "")

    def _outside_regions(self) -> dict[int, str]:
        """The path of each of the body's nodes that is inside no region, by its id."""
        if not self._others:
            split = until(lambda node: id(node) in self._turns)
            for place in Place(self._body, split=split).walk():
                self._others.setdefault(id(place.node), place.path)
        return self._others

    def _paths_of(self, layer: object) -> _Paths | None:
        """The places that a layer may stand at, or None if it is no region."""
        if id(layer) in self._turns or id(layer) in self._outside_regions():
            return self._turns.get(id(layer))
        best = self._alike(layer)
        return self._turns.setdefault(best, _Paths(best)) if best else None

    def _alike(self, layer: object) -> tuple[str, ...]:
        """The places that a layer may be a copy of: those with the most of its leaves.

        A parent may rebuild its regions, as V1 handlers and `jax.tree.map` do.
        """
        classes, leaves = _contents(layer)
        candidates = self._leaves_by_classes.get(classes, {})
        shared = {path: len(leaves & others) for path, others in candidates.items()}
        most = max(shared.values(), default=0)
        best = (path for path, count in shared.items() if count == most)
        # Any `Linear` looks like the output head, so glue must have a leaf in common.
        return tuple(path for path in best if most or path not in self.glue)

    @functools.cached_property
    def _leaves_by_classes(self) -> dict[_Classes, dict[str, set[int]]]:
        """The path and leaves of each region, grouped by the classes of its layers."""
        groups: dict[_Classes, dict[str, set[int]]] = {}
        for layer, place in zip(self._layers, self.places, strict=True):
            classes, leaves = _contents(layer)
            groups.setdefault(classes, {})[place.path] = leaves
        return groups


def _differ_in_empty_dicts_alone(region: Body, sibling: Body) -> bool:
    """Whether two Linen blocks have the very same statics, but for some empty dicts.

    Each variable has one for its metadata, and each basic layer one for its submodules.
    Code that is handed none of those nodes cannot tell two such dicts apart.
    """
    if not any(has_role(cls, FeatureRole.RUNS_MODULE) for cls in region.classes):
        return False
    if any(readable_labels(region.key)):
        return False
    holders = [*region.variables, *region.objects, *sibling.variables, *sibling.objects]
    empty = empty_dicts_of_linen_nodes(holders)
    pairs = zip(region.statics, sibling.statics, strict=True)
    return all(
        a is b or (type(a) is type(b) and id(a) in empty and id(b) in empty)
        for a, b in pairs
    )


def _contents(layer: object) -> tuple[_Classes, set[int]]:
    """The classes of the layers in a layer, and the ids of its leaves."""
    classes = []
    leaves = set()
    for place in Place(layer).walk():
        node = place.node
        if not place.parts:
            leaves.add(id(node))
        elif callable(node) and not has_role(type(node), FeatureRole.TRANSPARENT):
            classes.append(type(node))
    return tuple(classes), leaves


active: PerThread[Scope | None] = PerThread(None)
"""The scope of the innermost body that this thread is running."""


def transformations_inside() -> set[str]:
    """The JAX transformations entered since this thread's innermost trace of ours."""
    outer = active.value
    return transformations(outer.trace_id if outer else None)


def _owner_of_call(cls: type) -> type:
    return next(base for base in cls.__mro__ if "__call__" in vars(base))


def plain(layer: object) -> Callable[..., object]:
    """What calling a layer does if it is not a region."""
    method = vars(_owner_of_call(type(layer)))["__call__"]
    if isinstance(method, Interceptor):
        method = method.method
    return _bound(method, layer)


def _bound(method: object, layer: object, owner: type | None = None) -> Any:
    """A class's attribute, as Python gives it when it is read from `layer`."""
    get = getattr(type(method), "__get__", None)
    return get(method, layer, owner or type(layer)) if get else method


class _CallInterceptor(Interceptor):
    """Stands in a class for `__call__`, while any of its `users` is being traced."""

    def __init__(self, owner: type) -> None:
        self.owner = owner
        self.method = vars(owner)["__call__"]
        self.users: set[Scope] = set()

    def __get__(self, layer: object, cls: type | None = None) -> object:
        method = _bound(self.method, layer, cls)
        scope = active.value
        if scope is None or not scope.is_region(layer):
            return method
        if _owner_of_call(type(layer)) is not self.owner:  # `super()` has asked.
            return method
        if type(method) is types.MethodType:
            return types.MethodType(_Diverted(method.__func__), layer)
        return _Diverted(method, layer)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.method(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.method, name)


class _Diverted:
    """Looks like a layer's method, to `inspect` too, and calls the scope's handler.

    It is given the `layer` if the function is bound already. Otherwise the layer is the
    first argument of each call.
    """

    __slots__ = ("__function", "__layer")

    def __init__(self, function: Callable[..., object], *layer: object) -> None:
        self.__function = function
        self.__layer = layer

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        layer, *rest = self.__layer + args
        scope = active.value
        if scope and scope.is_region(layer):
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


def _intercept(owner: type, scope: Scope) -> None:
    with _lock:
        interceptor = vars(owner).get("__call__")
        if not isinstance(interceptor, _CallInterceptor):
            interceptor = _CallInterceptor(owner)
        interceptor.users.add(scope)
        type.__setattr__(owner, "__call__", interceptor)


def _stop_intercepting(owner: type, scope: Scope) -> None:
    with _lock:
        interceptor = vars(owner).get("__call__")
        if not isinstance(interceptor, _CallInterceptor):  # The user has replaced it.
            return
        interceptor.users.discard(scope)
        if not interceptor.users:
            type.__setattr__(owner, "__call__", interceptor.method)
