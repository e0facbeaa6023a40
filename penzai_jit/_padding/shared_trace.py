"""Lets all the lengths in a bucket share one trace, if the body ignores the length.

Tracing a language model takes longer than running it on a short prompt. So where the
code is known to do the same at any length, the body is traced once, on padded
arguments. Its graph gets the same masks as any other.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

from penzai import pz
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads
from penzai.toolshed.save_intermediates import SaveIntermediate

from .._base.aliases import Arrays
from .._base.caches import BoundedCache, per_object
from .._base.context import is_transformed
from .._base.features import FeatureRole, has_role
from .._call.steps import CapturedCall, Outcome, PreparedCall, TracedCall
from .._edits.positions import POSITION_AXES
from .._signature.body import BodySpecs
from .._signature.call import ROOT, Call
from .._signature.snapshot import ClosedBlock
from .._signature.stamps import Interned
from .._signature.traced_code import NO_CODE
from .._trace import cache, history
from .._trace.executor import Executor
from .._trace.lookup import trace_for
from .._trace.regions import with_body
from .._trace.results import Write, write_all
from .._trace.trace import Trace
from .._tree.named import length_of, root_of
from .._tree.places import Place, until
from .._tree.variables import Variable, is_standard
from .arrays import resized_by_name
from .executor import Padding, PaddingExecutor
from .known_layers import arrays_along, ignores_length, innermost_layers


class _Verdict(NamedTuple):
    """Whether a body can share a trace, and if its edits have arrays along the axis."""

    can_share: bool
    has_arrays: bool


@per_object
def _verdicts(_: Interned[BodySpecs]) -> BoundedCache[Hashable, _Verdict]:
    """The verdicts on the bodies that have one spec."""
    return BoundedCache(8)


def _verdict_on(call: Call, axes: tuple[str, ...], *, has_keywords: bool) -> _Verdict:
    verdicts = _verdicts(call.body.key)
    snapshot = call.body.current_snapshot(NO_CODE)
    key = snapshot.key, axes, has_keywords
    if verdict := verdicts.get(key):
        return verdict
    layers = _without_repeats(call, snapshot.closed)
    verdict = _Verdict(
        can_share=can_share(layers, axes, has_keywords=has_keywords),
        has_arrays=bool(arrays_along(_edits_in(layers), axes)),
    )
    return verdicts.put(key, verdict)


def _is_edit(layer: object) -> bool:
    return has_role(type(layer), FeatureRole.PER_POSITION)


def _edits_in(tree: object) -> list[object]:
    return [place.node for place in innermost_layers(tree) if _is_edit(place.node)]


def _with_padded_edits(tree: object, axes: tuple[str, ...], padding: Padding) -> object:
    """A copy in which each edit's arrays are padded, if they are as long as the text.

    Otherwise, to patch in what was recorded on a text would compile for each length.
    """

    def pad(_: Place, array: object) -> object:
        names = [name for name in axes if length_of(array, name) == padding.length]
        return resized_by_name(array, names, padding.added) if names else array

    def replace(_: Place, node: object) -> object:
        return root_of(node).rebuild(pad) if _is_edit(node) else node

    return Place(tree, split=until(_is_edit)).rebuild(replace)


def _without_repeats(call: Call, closed: Sequence[ClosedBlock]) -> object:
    """The body's layers, with only one closed block of each kind."""
    finder = call.body.blocks
    if finder is None or call.body.is_translated:  # Its parents are no mere groups.
        return call.body.tree
    one_of_each = {block.kind: block.span.block for block in closed}
    positions = {block.span.position for block in closed}
    others = finder.chain.rest_of_body(without=positions)
    return [*one_of_each.values(), *others]


def can_share(tree: object, axes: tuple[str, ...], *, has_keywords: bool) -> bool:
    """Whether a tree's code does the same with arguments that are padded."""
    if not ignores_length(tree, axes):
        return False
    # An edit refuses a single entry for a longer text, which padding would make of it.
    edit_arrays = arrays_along(_edits_in(tree), POSITION_AXES)
    for array in edit_arrays:
        if any(array.named_shape.get(axis) == 1 for axis in POSITION_AXES):
            return False
    if not has_keywords:
        return True
    # A keyword may give other positions, or padding on the left. How these edits then
    # find their entries depends on the length.
    classes = {type(place.node) for place in innermost_layers(tree)}
    return not edit_arrays and KnockOutAttentionHeads not in classes


def _is_in_a_saver(place: Place) -> bool:
    return place.parent is not None and type(place.parent.node) is SaveIntermediate


def _with_empty_savers(tree: object) -> tuple[object, dict[int, Variable]]:
    """A copy whose `SaveIntermediate`s have new variables, and the old by their ids.

    The old ones hold activations of the last call's length. Their shapes are part of
    the signature, so each length would cost a trace.
    """
    originals: dict[int, Variable] = {}
    leaves = [x for x in Place(tree).leaves() if isinstance(x.node, pz.StateVariable)]
    read = {id(x.node) for x in leaves if not _is_in_a_saver(x)}
    saved = {id(x.node) for x in leaves} - read

    def replace(_: Place, node: Any) -> object:
        if id(node) not in saved or not is_standard(node):
            return node
        new = pz.StateVariable(None, label=node.label)
        originals[id(new)] = node
        return new

    return Place(tree).rebuild(replace), originals


@dataclasses.dataclass(slots=True)
class SharingCall(PreparedCall):
    """A padded call that uses its bucket's trace if it can, and else one of its own.

    Attributes:
        padding: How its one axis is padded.
        backend: The wrapper's own executor, which does not pad.
    """

    padding: Padding
    backend: Executor

    def capture(self, path: str = ROOT) -> CapturedCall:
        return self._capture_padded(path) or self.capture_unpadded(path)

    def capture_unpadded(self, path: str) -> CapturedCall:
        return PreparedCall.capture(self, path)

    @property
    def axes(self) -> tuple[str, ...]:
        """The names that the padded axis has inside the body."""
        axis = self.padding.axis
        return POSITION_AXES if axis == POSITION_AXES[0] else (axis,)

    def _capture_padded(self, path: str) -> CapturedCall | None:
        axes = self.axes
        arguments = [x.node for x in root_of((self.args, self.kwargs)).leaves()]
        if not all(map(pz.nx.is_namedarray, arguments)):
            return None
        if arrays_along(arguments, axes[1:]):
            return None
        args, kwargs = resized_by_name(
            (self.args, self.kwargs), axes, self.padding.added
        )
        padded = dataclasses.replace(self, args=args, kwargs=kwargs)
        call = padded.capture_unpadded(path).call
        verdict = _verdict_on(call, axes, has_keywords=bool(kwargs))
        if not verdict.can_share:
            return None
        body: object = self.wrapper.body
        originals: dict[int, Variable] = {}
        if SaveIntermediate in call.body.classes:
            body, originals = _with_empty_savers(body)
        if verdict.has_arrays:
            body = _with_padded_edits(body, axes, self.padding)
        if body is not self.wrapper.body:
            twin = with_body(self.wrapper, body)
            padded = dataclasses.replace(padded, wrapper=twin, capturer=None)
            call = padded.capture_unpadded(path).call
        executor = PaddingExecutor(self.backend, self.padding, is_traced_padded=True)
        return _CapturedPadded(call, executor, path, source=self, originals=originals)


@dataclasses.dataclass(slots=True, kw_only=True)
class _CapturedPadded(CapturedCall):
    """A call of the body on padded arguments.

    Attributes:
        source: The call that it stands for.
        originals: The model's variables, by the ids of those that stand for them.
    """

    source: SharingCall
    originals: dict[int, Variable]

    def trace(self, *, is_tool: bool = False) -> TracedCall:
        with history.bucketing.holding(True):
            trace = trace_for(self.call, self.path, is_tool=is_tool)
        return self._traced(trace) or self._unpadded().trace(is_tool=is_tool)

    def cached_trace(self) -> TracedCall | history.Cause:
        if trace := cache.search(self.call):
            return self._traced(trace) or self._unpadded().cached_trace()
        return history.cause_of(self.call, self.path)

    def _unpadded(self) -> CapturedCall:
        return self.source.capture_unpadded(self.path)

    def _traced(self, trace: Trace) -> TracedCall | None:
        """The traced call, or None if some step of the trace needs the true length."""
        executor = cast(PaddingExecutor, self.executor)
        wide = executor.padded_trace(trace, self.call, keeps_rules=is_transformed())
        if wide.form.obstacles:
            return None
        return _TracedPadded(self.call, trace, executor, self.path, captured=self)


@dataclasses.dataclass(slots=True, kw_only=True)
class _TracedPadded(TracedCall):
    """A call with its bucket's trace, whose results and writes have to be cropped."""

    captured: _CapturedPadded

    def outcome(self, outputs: Sequence[object]) -> Outcome:
        return self._cropped(*self.trace.results.build(self.call, outputs))

    def write_back(self, outputs: Arrays) -> object:
        padded = self.trace.results.build(self.call, outputs, will_write=True)
        result, writes = self._cropped(*padded)
        write_all(writes)
        return result

    def _cropped(self, result: object, writes: list[Write]) -> Outcome:
        source = self.captured.source
        originals = self.captured.originals
        result, *values = resized_by_name(
            [result, *(write.value for write in writes)],
            source.axes,
            -source.padding.added,
        )
        own_writes = [
            write._replace(var=originals.get(id(write.var), write.var), value=value)
            for write, value in zip(writes, values, strict=True)
        ]
        return Outcome(result, own_writes)


def with_padding(
    prepared: PreparedCall, paddings: Sequence[Padding], *, may_share_trace: bool
) -> PreparedCall:
    """The same call, with these axes padded in its programs."""
    executor = prepared.executor
    for padding in paddings:
        # In a trace, an axis with one entry cannot be told from a broadcast one.
        if padding.length > 1:
            executor = PaddingExecutor(executor, padding)
    if not may_share_trace or len(paddings) != 1:
        return dataclasses.replace(prepared, executor=executor)
    return SharingCall(
        wrapper=prepared.wrapper,
        executor=executor,
        args=prepared.args,
        kwargs=prepared.kwargs,
        mode=prepared.mode,
        capturer=prepared.capturer,
        padding=paddings[0],
        backend=prepared.executor,
    )
