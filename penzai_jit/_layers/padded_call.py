"""One call of a `Bucketed` that needs padding: pad, check, run the body, and crop."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from penzai import pz

from .._base import settings
from .._base.aliases import Args, Kwargs
from .._base.internals import raw_value
from .._signature.call import Call, capture
from .._signature.traced_code import TracedCode
from .._trace.trace import Trace
from .._tree.named import with_data
from .._tree.places import Place
from .._tree.variables import Variable, kind_of
from . import causality
from .causality import PaddedAxes, PaddingError, TrialRun
from .jitted import Jitted
from .padding import concrete, cropped, length_of, resized, root_of
from .wrapper import Wrapper, driver_of


class _Cropping(NamedTuple):
    """What to crop after a call. Cached on a trace once that has passed the checks."""

    padded_axes: PaddedAxes
    written: list[int]  # The indices of the variables that the call writes.


class PaddedCall:
    """A call of `body` whose arguments have `length` entries along `axis`.

    If the body raises or cannot be padded, its variables get their old values back.
    """

    def __init__(
        self, body: Any, args: Args, kwargs: Kwargs, axis: str, length: int
    ) -> None:
        self._body, self._args, self._kwargs = body, args, kwargs
        self._axis, self._length = axis, length
        # The value to leave in each variable when the call ends, by the variable's id.
        # It is the old value until the call has succeeded, and then the cropped one.
        self._pending: dict[int, tuple[Variable, object]] = {}

    def run(self, size: int, other_size: Callable[[], int]) -> object:
        """Calls the body with the axis padded to `size`. Returns the cropped result.

        `other_size` gives a second size to compare with. It is called only if the trace
        has not been checked yet.
        """
        try:
            return self._run(size, other_size)
        except BaseException as error:
            self._write_pending()
            if (
                isinstance(error, (TypeError, ValueError))
                and type(error) is not PaddingError
            ):
                error.add_note(
                    f"Bucketed had padded {self._axis!r} from {self._length} to "
                    f"{size}. It does not pad an array that the body itself holds: "
                    "call such a model without Bucketed."
                )
            raise

    def _write_pending(self) -> None:
        while self._pending:
            _, (var, value) = self._pending.popitem()
            kind_of(var).write(var, value)

    def resized(
        self, size: int, is_trial: bool = False, is_varied: bool = False
    ) -> tuple[Args, Kwargs]:
        """Returns the arguments with the axis padded or cut to `size`.

        `is_trial` detaches the resized arrays from any differentiation in progress.
        `is_varied` fills the padding with other values than a real call uses.
        """

        def pad(name: str, tree: object) -> object:
            def replace(_: Place, x: Any) -> object:
                if length_of(x, self._axis) is None:
                    return x
                x = with_data(x, concrete(x.data_array)) if is_trial else x
                return resized(x, self._axis, size, name, is_varied)

            return root_of(tree).rebuild(replace)

        args = tuple(pad("", x) for x in self._args)
        return args, {name: pad(name, x) for name, x in self._kwargs.items()}

    def _run(self, size: int, other_size: Callable[[], int]) -> object:
        args, kwargs = self.resized(size)
        call, trace = self._find_trace(args, kwargs)
        if trace.results.edited:
            raise causality.padding_error("it changes a layer or an argument in place")
        if call.body.effects or call.flat.effects:
            raise causality.padding_error(
                "a V1 effect would take the padding to its handler"
            )
        key, trial = (PaddedCall, self._axis), None
        if (cropping := trace.products.get(key)) is None:
            cropping, trial = self._run_trials(size, other_size(), trace.traced)
        variables = call.variables()
        written = {i: variables[i] for i in cropping.written}
        for var in written.values():
            self._pending.setdefault(id(var), (var, kind_of(var).read(var)))

        result = self._body(*args, **kwargs)
        roots = causality.roots_of(result, written)
        # The real run is the last comparison: it has the trial's size, with the usual
        # padding. The trace counts as checked only after that.
        if trial:
            real = TrialRun(causality.leaves_of(roots), cropping.written, size)
            causality.check_agreement(
                real, trial, cropping.padded_axes, self._length, self._axis
            )
            trace.products[key] = cropping

        def crop(place: Place, node: object) -> object:
            return cropped(
                node, cropping.padded_axes.get(place.path, ()), size - self._length
            )

        result, *values = (root.rebuild(crop) for root in roots)
        for var, value in zip(written.values(), values, strict=True):
            self._pending[id(var)] = var, value
        # This also restores the variables that got a placeholder and were not written.
        self._write_pending()
        return result

    def _run_trials(
        self, size: int, other: int, traced: TracedCode
    ) -> tuple[_Cropping, TrialRun]:
        """Runs the body at `size` with varied padding, and at the size `other`.

        Raises `PaddingError` if they disagree. Otherwise returns what to crop, and the
        first of the two runs, for comparison with the real one.
        """
        # Trials are not the user's calls, so they must not set off `post_hook`, or a
        # warning or error about retracing.
        with settings.config(on_retrace="allow", post_hook=None):
            given = self.resized(size, is_trial=True, is_varied=True)
            varied = causality.run_trial(self._body, *given, size, traced)
            given = self.resized(other, is_trial=True)
            second = causality.run_trial(self._body, *given, other, traced)
            # The real run may donate the old values of the variables that it writes,
            # after which a failed check could not restore them. So try the usual
            # padding here too.
            if varied.written:
                given = self.resized(size, is_trial=True)
                usual = causality.run_trial(self._body, *given, size, traced)
        padded_axes = causality.find_padded_axes(varied, second, self._axis)
        causality.check_agreement(
            varied, second, padded_axes, min(self._length, other), self._axis
        )
        if varied.written:
            causality.check_agreement(
                usual, varied, padded_axes, self._length, self._axis
            )
        return _Cropping(padded_axes, varied.written), varied

    def _find_trace(self, args: Args, kwargs: Kwargs) -> tuple[Call, Trace]:
        """Returns the padded call's capture and trace, without running it.

        A state variable that saves an activation still holds the last call's, cropped
        to that call's length. Its shape is part of the signature, so every new length
        would cost a trace. Such values are therefore replaced by placeholders of a
        fixed shape. If the body turns out to read one, or fails to trace with them, the
        real values are put back and the trace is looked up again.
        """
        body = self._body
        wrapper = body if isinstance(body, Wrapper) else Jitted(body)
        driver = driver_of(wrapper)
        known = driver.body or capture(wrapper.body, None, (), {}).body
        if placeholders := self._insert_placeholders(known.variables):
            with contextlib.suppress(TypeError, ValueError, IndexError):
                call, trace = driver.find(wrapper, args, kwargs)
                _, used, sources = trace.graph.trimmed
                read = {
                    id(call.arrays[i])
                    for i in (*used, *sources)
                    if i < len(call.arrays)
                }
                if read.isdisjoint(map(id, placeholders)):
                    return call, trace
            self._write_pending()
        return driver.find(wrapper, args, kwargs)

    def _insert_placeholders(self, variables: list[Variable]) -> list[jax.Array]:
        """Replaces each named array that has the axis, in state variables, with a zero.

        Returns the placeholders' data arrays, in which every axis has size 1.
        """
        placeholders = []

        def placeholder(_: Place, x: Any) -> object:
            if length_of(x, self._axis) is None:
                return x
            placeholders.append(
                jax.device_put(np.zeros((1,) * x.data_array.ndim, x.dtype))
            )
            return with_data(x, placeholders[-1])

        for var in variables:
            if isinstance(var, pz.StateVariable):
                old = raw_value(var)
                if (new := root_of(old).rebuild(placeholder)) is not old:
                    self._pending[id(var)] = var, old
                    kind_of(var).write(var, new)
        return placeholders
