"""The fast path of a call that takes arrays, returns one, and is like the last."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any, cast

from penzai import pz

from .._base.aliases import Args
from .._base.context import current_context
from .._base.internals import aval_of
from .._signature.call import Call
from .._trace import blame, cache
from .._trace.trace import Trace
from .._tree.build import array_of
from .._tree.specs import ArraySpec
from .._xla.executor import XLA
from .speculation import WRONG_INPUT_ERRORS

_NAMED = pz.nx.NamedArray


class FastPath:
    """Repeats a call without making its signature.

    For a single layer, making one would make the call slower than `jax.jit`'s. This
    checks the same things one by one, and starts the program first like `Speculation`.
    """

    @staticmethod
    def fits(call: Call, trace: Trace) -> bool:
        specs = call.arguments.specs
        sharing = call.sharing()
        return (
            not (call.kwargs or call.flat.has_copies)
            and all(type(spec) is ArraySpec and not spec.view for spec in specs)
            and not (sharing and (sharing.in_arguments or sharing.with_statics))
            and trace.rules is None
            and trace.results.is_one_array
            and trace.inputs(call) is call.arrays
        )

    def __init__(self, call: Call, trace: Trace) -> None:
        self.body = call.body
        self._snapshot = call.body_snapshot
        self._settings = call.context, call.extra_key, cache.traces.version
        self._linked = weakref.ref(XLA.linked(trace))
        self._result_spec = cast(ArraySpec, trace.results.spec)
        specs = cast(Sequence[ArraySpec], call.arguments.specs)
        self._types = list(map(type, call.args))
        self._avals = [spec.aval for spec in specs]
        self._axes = [collections.OrderedDict(spec.axes or ()) for spec in specs]
        # The user's code can test whether an argument `is` a weight or a global. These
        # are the ids for which that would be true, and so need another trace.
        self._known_ids = None
        if call.runs_user_code():
            self._known_ids = call.body.numbers.keys() | self._snapshot.locations.keys()

    def run(self, args: tuple[Any, ...], extra_key: object) -> object:
        """The result, or None if anything has changed."""
        body = self.body
        linked = self._linked()
        arrays = []
        if list(map(type, args)) != self._types or linked is None:
            return None
        if (current_context(), extra_key, cache.traces.version) != self._settings:
            return None
        for arg, axes in zip(args, self._axes):  # noqa: B905
            is_named = type(arg) is _NAMED
            if is_named and arg.named_axes != axes:
                return None
            arrays.append(arg.data_array if is_named else arg)
        if self._known_ids is not None and not self._are_apart(args, arrays):
            return None
        try:
            if list(map(aval_of, arrays)) != self._avals:
                return None
        except AttributeError:  # A named array may hold NumPy data.
            return None
        body_arrays = body.checker.arrays()
        if body_arrays is None:
            return None
        try:
            outputs = linked.plan.run((*body_arrays, *arrays))
        except WRONG_INPUT_ERRORS as error:
            if body.checker.is_current() and self._snapshot.guard.is_intact():
                blame.note_lost_state(error, body.variables)
                raise
            return None
        if not (body.checker.is_current() and self._snapshot.guard.is_intact()):
            return None
        cache.counts["hits"] += 1
        return array_of(self._result_spec, outputs[0])

    def _are_apart(self, args: Args, arrays: list[object]) -> bool:
        ids = set(map(id, arrays))
        known_ids = self._known_ids or set()
        return len(ids) == len(arrays) and known_ids.isdisjoint([*ids, *map(id, args)])
