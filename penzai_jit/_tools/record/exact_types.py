"""Records a model whose code calls `type`, which would show a tap's holder.

A tap usually comes with a holder or a subclass, as `pj.after` makes it. That passes
`isinstance`, but a parent that tests `type(layer) is Dense` would take another branch.
So such a model keeps its own layers, and their calls are intercepted as a region's are.
"""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any

from penzai import pz

from ..._base import settings
from ..._base.aliases import Args, Kwargs
from ..._base.fields import static_field
from ..._base.sequences import are_identical
from ..._edits.after import After, extended
from ..._signature import code
from ..._signature.bytecode import is_inside
from ..._signature.call import ROOT, Call
from ..._signature.snapshot import Snapshot
from ..._signature.storage import is_defined_in_python
from ..._signature.traced_code import NO_CODE, TracedCode
from ..._trace import scope
from ..._trace.regions import Boundary, RegionPlace, with_body
from ..._tree import nodes
from ..._tree.places import Route, follow
from .taps import Tap

_BLIND_PACKAGES = ("builtins", "collections", "penzai", "penzai_jit")
"""Packages whose nodes, bound methods apart, never hand a child to the user's code."""


def code_in_reach(call: Call) -> TracedCode:
    """All the user's code that a call might run, for when there is no trace to tell."""
    statics = call.body.statics + call.flat.statics
    snapshot = Snapshot(statics, call.classes(), {}, NO_CODE)
    return TracedCode(snapshot.include_reachable(unnamed_methods=False))


def type_reader_in(traced: TracedCode) -> str | None:
    """The name of a function of the user's that reads an object's exact type."""
    bodies = (body for body, home in traced.functions if traced.follows(home))
    return next((body.co_qualname for body in bodies if _reads_types(body)), None)


@functools.lru_cache(maxsize=4096)
def _reads_types(body: types.CodeType) -> bool:
    """Whether it has `type` or `.__class__`, other than of `self` or in a `raise`."""
    if {"type", "__class__"}.isdisjoint(body.co_names):
        return False
    steps = list(dis.get_instructions(body))
    raises = [step for step in steps if step.opname == "RAISE_VARARGS"]
    for index, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL" and step.argval == "type":
            argument, following = steps[index + 1 : index + 3]
            is_of_self = argument.argval == "self" and "CALL" in following.opname
        elif step.opname == "LOAD_ATTR" and step.argval == "__class__":
            is_of_self = steps[index - 1].argval == "self"
        else:
            continue
        if not (is_of_self or any(is_inside(step, x) for x in raises)):
            return True
    return False


@pz.pytree_dataclass
class _TappedByIdentity(pz.nn.Layer):
    """Calls a model, and hands each tap the result of the very object at its route."""

    model: Callable[..., object]
    taps: list[Tap]
    routes: tuple[Route, ...] = static_field()

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        layers = (follow(self.model, route) for route in self.routes)
        tap_by_id = dict(zip(map(id, layers), self.taps, strict=True))

        def call_and_tap(layer: object, args: Args, kwargs: Kwargs) -> object:
            result = scope.plain(layer)(*args, **kwargs)
            return tap_by_id[id(layer)](result) if id(layer) in tap_by_id else result

        sites = [RegionPlace(route, path="") for route in self.routes]
        run = functools.partial(self.model, *args, **kwargs)
        with settings.config(enabled=False):  # An inner wrapper would run on a copy.
            return scope.Scope(ROOT, sites, call_and_tap).run(self.model, run)


def with_exact_types(wrapper: Boundary) -> tuple[Boundary, list[Tap]]:
    """A wrapper in which no tap shows to the user's code, and the taps that moved."""
    taps: dict[Route, Tap] = {}

    def visit(node: Any, route: Route, *, is_visible: bool) -> Any:
        package = code.package_of(type(node).__module__)
        is_visible |= package not in _BLIND_PACKAGES or type(node) is types.MethodType
        tap = _movable_tap_of(node) if is_visible else None
        if tap:
            taps[route] = tap
            edits = node.after_layers[:-1]
            node = node.without_after()
            node = extended(node, *edits) if edits else node
        parts = nodes.split(node)
        if not parts:
            return node
        children = [
            visit(child, (*route, position), is_visible=is_visible)
            for position, child in enumerate(parts.children)
        ]
        # A site is made anew, as its layer may also be at a place that is no site.
        is_same = route not in taps and are_identical(children, parts.children)
        return node if is_same else parts.join(children)

    model = visit(wrapper.body, (), is_visible=False)
    if not taps:
        return wrapper, []
    body = _TappedByIdentity(model, list(taps.values()), tuple(taps))
    new = with_body(wrapper, body)
    vars(new)["regions"] = None  # A region too would run on a copy.
    return new, body.taps


def _movable_tap_of(node: Any) -> Tap | None:
    """The tap after a node, unless it is a function, whose calls we cannot divert."""
    if not issubclass(type(node), After):
        return None
    owner = next(x for x in node._node_class().__mro__ if "__call__" in vars(x))
    last = node.after_layers[-1]
    return last if type(last) is Tap and is_defined_in_python(owner) else None
