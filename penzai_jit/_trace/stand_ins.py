"""Chooses the closed blocks that a trace need not build, and stands in for them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from .._base.aliases import Arrays
from .._base.caches import per_object
from .._base.features import Feature, FeatureRole, is_feature
from .._signature.call import Call
from .._signature.exposure import exposed_ids
from .._signature.snapshot import BlockKind, ClosedBlock
from .._signature.spans import Chain
from .._signature.stamps import Interned
from .._tree.places import Route
from .._tree.specs import STAND_IN, NodeSpec, Spec
from .._tree.variables import VariableKind
from . import scope
from .regions import RegionPlace


class Unbuilt(NamedTuple):
    """A closed block that is a region, with its path from the body."""

    block: ClosedBlock
    path: str


class PendingWrite(NamedTuple):
    """A variable's new value at the end of a trace.

    Attributes:
        number: The variable's, among the call's.
        old_inputs: The positions of its first value's arrays, among the call's.
        time: Orders the updates of effects.
    """

    number: int
    kind: VariableKind
    value: object
    old_inputs: Sequence[int]
    time: int = 0


@dataclasses.dataclass(eq=False)
class StandIn(Feature):
    """Takes a closed block's place in the copy of a body that is being traced.

    Attributes:
        meets_user_code: Whether any code of the user's runs in the trace.
        build: Makes the block's copy, with some writes, and returns it and its tracers.
        copy: That copy, once it has been needed.
        weights: Those tracers.
        writes: What its call has written, while there is no copy to hold that.
    """

    _feature_roles = FeatureRole.STAND_IN

    block: ClosedBlock
    path: str
    meets_user_code: bool
    build: Callable[[ClosedBlock, Sequence[PendingWrite]], tuple[object, Arrays]]
    copy: object = None
    weights: Arrays = ()
    writes: Sequence[PendingWrite] = ()

    def opened(self) -> object:
        if self.copy is None:
            self.copy, self.weights = self.build(self.block, self.writes)
            self.writes = ()
        return self.copy

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        outer = scope.active.value
        assert outer is not None
        return outer.handler(self, args, kwargs)


def unbuilt_blocks(call: Call, places: Sequence[RegionPlace]) -> list[Unbuilt]:
    """The closed blocks of a call that are regions, and that nothing else looks at."""
    finder = call.body.blocks
    closed = call.body_snapshot.closed
    # A block that has to be built after all needs a tracer from the arguments.
    if finder is None or not closed or not call.flat.arrays:
        return []
    if jax.Ref in map(type, call.arrays):
        return []
    chain = finder.chain
    region_paths = {place.path for place in places if not place.is_glue}
    steps = chain.parts.steps()
    parents = list(filter(is_feature, chain.parents()))
    aliased = {*call.body.aliases, *call.flat.aliases}
    exposed = _exposed_objects(call, chain)
    unbuilt = []
    for block in closed:
        span = block.span
        path = chain.place.path + steps[span.position]
        if path not in region_paths or not aliased.isdisjoint(span.variables):
            continue
        if exposed and not exposed.isdisjoint(span.objects):
            continue
        if not _is_looked_into(block, parents):
            unbuilt.append(Unbuilt(block, path))
    return unbuilt


def _exposed_objects(call: Call, chain: Chain) -> set[int]:
    """The positions of the objects that the user's code may get by another place.

    It could change one there, and a closed block that holds it must then see that.
    """
    sharing = call.sharing()
    repeats = sharing.in_body.value + sharing.in_arguments if sharing else ()
    if not repeats:
        return set()
    closed = {block.span.position for block in call.body_snapshot.closed}
    others = chain.rest_of_body(without=closed)
    ids = exposed_ids(others) | set(map(id, call.flat.objects))
    objects = call.objects()
    return {i for pair in repeats for i in pair if id(objects[i]) in ids}


@per_object
def _verdicts(_: Interned[BlockKind]) -> dict[type, bool]:
    """For one kind of block, whether each class of parent looks into it."""
    return {}


def _is_looked_into(block: ClosedBlock, parents: Sequence[Feature]) -> bool:
    verdicts = _verdicts(block.kind)
    for parent in parents:
        cls = type(parent)
        if cls not in verdicts:
            verdicts[cls] = parent._looks_into(block.span.block)
        if verdicts[cls]:
            return True
    return False


def spec_with_stand_ins(call: Call, unbuilt: Sequence[Unbuilt]) -> Spec:
    """The body's spec, with a blank for each of these blocks."""
    if not (unbuilt and call.body.blocks):
        return call.body.spec
    return _with_blanks(call.body.spec, call.body.blocks.chain.place.route, unbuilt)


def _with_blanks(spec: Spec, route: Route, unbuilt: Sequence[Unbuilt]) -> Spec:
    assert type(spec) is NodeSpec
    children = list(spec.children)
    if route:
        children[route[0]] = _with_blanks(children[route[0]], route[1:], unbuilt)
    else:
        for block, _ in unbuilt:
            children[block.span.position] = STAND_IN
    return spec._replace(children=tuple(children))
