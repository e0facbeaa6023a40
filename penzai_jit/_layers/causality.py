"""Finds out whether padding changes a body's answer, and which outputs have it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base.aliases import Args, Axes, Kwargs
from .._signature.call import Call, capture
from .._signature.focus import Focus
from .._trace.sandbox import Sandbox
from .._tree.flatten import is_array, is_key
from .._tree.places import Place
from .._tree.variables import Variable, kind_of, name_of
from .padding import concrete, data_of, root_of

# By the size of a float in bytes, relative to the largest entry. A program for another
# length rounds differently, and some trained models amplify that a thousandfold.
_ACROSS_SIZES = {1: 0.5, 2: 0.25, 4: 2e-2, 8: 1e-6}
_AT_ONE_SIZE = {1: 0.0, 2: 1e-3, 4: 1e-6, 8: 1e-12}

Outputs = dict[str, Any]
"""The leaves of a call's result and of the variables that it wrote, by their paths."""
Crops = dict[str, Axes]
"""The axes of each such leaf's data that grow with the padding."""


class PaddingError(ValueError):
    """A body's answer depends on its padding."""


def refusal(cause: str) -> PaddingError:
    return PaddingError(
        f"Bucketed cannot pad this body: {cause}.\nIt is only for bodies in which no "
        "position depends on a later one or on the length: no mean over positions, "
        "last position, bidirectional attention, dropout or key-value cache. Do such "
        "steps after the call, or call the body itself. To sample, use `lm.generate`."
    )


def roots_of(result: object, written: Mapping[int, Variable]) -> list[Place]:
    """A call's result, and the values of some of its variables, by their numbers."""
    roots = [root_of(result, "the result")]
    for number, var in written.items():
        path = f"variable {number} ({name_of(var)})"
        roots.append(root_of(kind_of(var).read(var), path))
    return roots


def leaves_of(roots: Sequence[Place]) -> Outputs:
    return {place.path: place.node for root in roots for place in root.leaves()}


class Probe(NamedTuple):
    """What a body gave for one size of the axis."""

    outputs: Outputs
    written: list[int]
    size: int


def probe(body: object, args: Args, kwargs: Kwargs, size: int, focus: Focus) -> Probe:
    """Runs a copy of the body, so that its variables are left alone."""
    call = capture(body, None, args, kwargs)
    call.snapshot(focus)
    sandbox = Sandbox(call, _own_state(call, list(map(concrete, call.arrays))))
    result = sandbox.run()
    written = {i: x.var for i, x in enumerate(sandbox.values) if x.was_written()}
    return Probe(leaves_of(roots_of(result, written)), list(written), size)


def _own_state(call: Call, arrays: list[Any]) -> list[Any]:
    """Copies what the body might donate."""
    kinds = [(kind_of(var), var) for var in call.variables()]
    state = jax.tree.leaves([kind.read(var) for kind, var in kinds if kind.is_state])
    ids = set(map(id, state))
    return [
        jax.device_put(new, may_alias=False) if id(old) in ids else new
        for old, new in zip(call.arrays, arrays, strict=True)
    ]


def crops_between(first: Probe, second: Probe, axis: str) -> Crops:
    if differing := first.outputs.keys() ^ second.outputs.keys():
        raise refusal(f"it has {min(differing)} only for some lengths of {axis!r}")
    crops: Crops = {}
    for path, leaf in first.outputs.items():
        a, b = data_of(leaf), data_of(second.outputs[path])
        if not (is_array(a) and is_array(b)):
            if type(a) is not type(b) or (isinstance(a, (int, float, str)) and a != b):
                raise refusal(f"{path} depends on the length of {axis!r}")
            crops[path] = ()
            continue
        growth = [i - k for i, k in zip(a.shape, b.shape, strict=False)]
        if a.ndim != b.ndim or {*growth} - {0, first.size - second.size}:
            raise refusal(
                f"{path} does not have one entry for each position of {axis!r}"
            )
        crops[path] = tuple(i for i, change in enumerate(growth) if change)
    return crops


def compare(first: Probe, second: Probe, crops: Crops, length: int, axis: str) -> None:
    """Refuses the body unless the two agree on the first `length` positions."""
    for path, axes in crops.items():
        if not is_array(data_of(first.outputs[path])):
            continue
        a, b = (_start(x.outputs[path], axes, x.size - length) for x in (first, second))
        if not _agree(
            a, b, _AT_ONE_SIZE if first.size == second.size else _ACROSS_SIZES
        ):
            what = "at some position depends on later ones"
            what = what if axes else f"has no axis {axis!r}, and depends on the padding"
            raise refusal(f"{path} {what}")


def _start(leaf: object, axes: Axes, excess: int) -> np.ndarray:
    data = concrete(data_of(leaf))
    data = np.asarray(jax.random.key_data(data) if is_key(data.dtype) else data)
    ends = [max(n - excess, 0) if i in axes else n for i, n in enumerate(data.shape)]
    return data[tuple(map(slice, ends))]


def _agree(a: np.ndarray, b: np.ndarray, tolerances: dict[int, float]) -> bool:
    if not jax.dtypes.issubdtype(a.dtype, np.inexact):
        return np.array_equal(a, b)
    tolerance = tolerances[jax.dtypes.finfo(a.dtype).bits // 8]
    a, b = (np.asarray(x, np.result_type(x.dtype, np.float32)) for x in (a, b))
    # A masked score is huge, and must not hide the differences among the others.
    scale = np.abs(a).max(initial=0, where=np.abs(a) < 1e30)
    with np.errstate(all="ignore"):
        return np.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)
