"""Checks that padding does not change a body's answer, and finds the axes to crop.

Both are learned from trial runs. An output axis that grows with the padded size is one
to crop. What is left after cropping must be the same whatever the size, and whatever
values fill the padding.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base.aliases import Args, Axes, Kwargs
from .._signature.call import Call, capture
from .._signature.traced_code import TracedCode
from .._trace.sandbox import Sandbox
from .._tree.flatten import is_array, is_key
from .._tree.places import Place
from .._tree.variables import Variable, kind_of, name_of
from .padding import concrete, data_of, root_of

# Tolerances relative to an output's largest entry, keyed by the float's size in bytes.
# Two runs at one size use the same executable, and should agree almost exactly. An
# executable for another size rounds differently, and some trained models amplify that a
# thousandfold. So if a float32 answer depends only on the padded length, the check
# notices only a change of about 2% or more.
_TOLERANCE_ACROSS_SIZES = {1: 0.5, 2: 0.25, 4: 2e-2, 8: 1e-6}
_TOLERANCE_AT_ONE_SIZE = {1: 0.0, 2: 1e-3, 4: 1e-6, 8: 1e-12}

Outputs = dict[str, Any]
"""The leaves of a call's result and of the variables that it wrote, by their paths."""
PaddedAxes = dict[str, Axes]
"""For each path in `Outputs`, the axes of the leaf's data that grow with padding."""


class PaddingError(ValueError):
    """A body's answer depends on its padding."""


def padding_error(cause: str) -> PaddingError:
    """Returns the error for a body that cannot be padded because of `cause`."""
    return PaddingError(
        f"Bucketed cannot pad this body: {cause}.\nIt is only for bodies in which no "
        "position depends on a later one or on the length: no mean over positions, "
        "last position, bidirectional attention, dropout or key-value cache. Do such "
        "steps after the call, or call the body itself. To sample, use `lm.generate`."
    )


def roots_of(result: object, written: Mapping[int, Variable]) -> list[Place]:
    """Returns the trees that a call produced: its result, then each written value.

    `written` holds the variables that the call wrote, by their index among all of its
    variables. Each tree gets a path that names it in error messages.
    """
    roots = [root_of(result, "the result")]
    for number, var in written.items():
        path = f"variable {number} ({name_of(var)})"
        roots.append(root_of(kind_of(var).read(var), path))
    return roots


def leaves_of(roots: Sequence[Place]) -> Outputs:
    return {place.path: place.node for root in roots for place in root.leaves()}


class TrialRun(NamedTuple):
    """The outputs of one run of the body, before cropping."""

    outputs: Outputs
    written: list[int]  # The indices of the variables that the run wrote.
    size: int  # The length of the axis in this run, padding included.


def run_trial(
    body: object, args: Args, kwargs: Kwargs, size: int, traced: TracedCode
) -> TrialRun:
    """Runs the body on arguments that have already been padded or cut to `size`.

    The run uses copies of the variables, so the user's own are not written.
    """
    call = capture(body, None, args, kwargs)
    call.snapshot(traced)
    sandbox = Sandbox(call, _own_state(call, list(map(concrete, call.arrays))))
    result = sandbox.run()
    written = {i: x.var for i, x in enumerate(sandbox.values) if x.was_written()}
    return TrialRun(leaves_of(roots_of(result, written)), list(written), size)


def _own_state(call: Call, arrays: list[Any]) -> list[Any]:
    """Returns `arrays`, one for each of the call's, with state variables' ones copied.

    A body that donates its state would otherwise delete the user's arrays in a trial.
    """
    kinds = [(kind_of(var), var) for var in call.variables()]
    state = jax.tree.leaves([kind.read(var) for kind, var in kinds if kind.is_state])
    ids = set(map(id, state))
    return [
        jax.device_put(new, may_alias=False) if id(old) in ids else new
        for old, new in zip(call.arrays, arrays, strict=True)
    ]


def find_padded_axes(first: TrialRun, second: TrialRun, axis: str) -> PaddedAxes:
    """Finds the axes to crop, by comparing the shapes from runs at two sizes.

    If the sizes are 32 and 16 and an output has the shapes `(4, 32, 32)` and `(4, 16,
    16)`, its padded axes are `(1, 2)`. Raises `PaddingError` if the outputs differ in a
    way that cropping cannot undo: in their structure, in a Python number or string, or
    in an axis that grows by another amount.
    """
    if differing := first.outputs.keys() ^ second.outputs.keys():
        raise padding_error(
            f"it has {min(differing)} only for some lengths of {axis!r}"
        )
    padded_axes: PaddedAxes = {}
    for path, leaf in first.outputs.items():
        a, b = data_of(leaf), data_of(second.outputs[path])
        if not (is_array(a) and is_array(b)):
            if type(a) is not type(b) or (isinstance(a, (int, float, str)) and a != b):
                raise padding_error(f"{path} depends on the length of {axis!r}")
            padded_axes[path] = ()
            continue
        growth = [i - k for i, k in zip(a.shape, b.shape, strict=False)]
        if a.ndim != b.ndim or {*growth} - {0, first.size - second.size}:
            raise padding_error(
                f"{path} does not have one entry for each position of {axis!r}"
            )
        padded_axes[path] = tuple(i for i, change in enumerate(growth) if change)
    return padded_axes


def check_agreement(
    first: TrialRun, second: TrialRun, padded_axes: PaddedAxes, length: int, axis: str
) -> None:
    """Raises `PaddingError` unless two runs agree on the first `length` positions."""
    for path, axes in padded_axes.items():
        if not is_array(data_of(first.outputs[path])):
            continue
        a, b = (
            _without_padding(x.outputs[path], axes, x.size - length)
            for x in (first, second)
        )
        if not _agree(
            a,
            b,
            _TOLERANCE_AT_ONE_SIZE
            if first.size == second.size
            else _TOLERANCE_ACROSS_SIZES,
        ):
            what = "at some position depends on later ones"
            what = what if axes else f"has no axis {axis!r}, and depends on the padding"
            raise padding_error(f"{path} {what}")


def _without_padding(leaf: object, axes: Axes, excess: int) -> np.ndarray:
    """Returns a leaf's data in NumPy, less the last `excess` entries along `axes`."""
    data = concrete(data_of(leaf))
    data = np.asarray(jax.random.key_data(data) if is_key(data.dtype) else data)
    ends = [max(n - excess, 0) if i in axes else n for i, n in enumerate(data.shape)]
    return data[tuple(map(slice, ends))]


def _agree(a: np.ndarray, b: np.ndarray, tolerances: dict[int, float]) -> bool:
    """Whether two arrays are equal: floats within a tolerance, and others exactly."""
    if not jax.dtypes.issubdtype(a.dtype, np.inexact):
        return np.array_equal(a, b)
    tolerance = tolerances[jax.dtypes.finfo(a.dtype).bits // 8]
    a, b = (np.asarray(x, np.result_type(x.dtype, np.float32)) for x in (a, b))
    # Masked attention scores are huge negative numbers. Leave them out of the scale, or
    # the tolerance would hide every difference among the other entries.
    scale = np.abs(a).max(initial=0, where=np.abs(a) < 1e30)
    with np.errstate(all="ignore"):
        return np.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)
