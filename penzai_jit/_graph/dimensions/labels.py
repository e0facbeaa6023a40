"""Labels the dimensions of one equation's arrays, as the letters of an einsum do.

Dimensions with one label are padded together. A matrix product is `ik,kj->ij`, and the
role of `k` is `MIXED`, since padding there would be summed into the result.
"""

import enum
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..._base.aliases import Axes, Eqn, Operand
from ..elementwise import ELEMENTWISE
from ..graph import shape_of

Label = Hashable
"""None stands for a dimension that is related to no other."""


class Role(enum.Flag):
    """What is done along a dimension, besides treating each entry alike."""

    NONE = 0
    INDEXED = enum.auto()  # An entry depends on its index, or on earlier entries.
    MIXED = enum.auto()  # It may depend on later ones, so padding must be masked.
    RIGID = enum.auto()  # We cannot pad it, so the equation needs the true length.
    RANDOM = enum.auto()  # Random numbers fill it, and they depend on the true length.


class Labels(NamedTuple):
    """A label for each dimension of each operand and result, and the labels' roles."""

    operands: Sequence[Sequence[Label]]
    results: Sequence[Sequence[Label]]
    roles: dict[Label, Role]
    ties: Sequence[tuple[Label, Label]] = ()  # Pairs that count as one label.


REDUCTIONS = frozenset(
    {"argmax", "argmin"}
    | {f"reduce_{x}" for x in ("and", "max", "min", "or", "prod", "sum", "xor")}
)
CUMULATIVE = frozenset({"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"})
SCATTERS = frozenset(
    f"scatter{x}" for x in ("", "-add", "-max", "-min", "-mul", "-sub")
)


def _own(operand: Operand, name: Label) -> list[Label]:
    return [(name, i) for i in range(len(shape_of(operand)))]


def _plain(operand: Operand) -> list[Label]:
    return [*range(len(shape_of(operand)))]


def opaque(eqn: Eqn, role: Role = Role.RIGID) -> Labels:
    """For a primitive of which nothing is known."""
    operands = [_own(x, i) for i, x in enumerate(eqn.invars)]
    results = [_own(x, ~i) for i, x in enumerate(eqn.outvars)]
    roles = dict.fromkeys(itertools.chain(*operands, *results), role)
    return Labels(operands, results, roles)


def _elementwise(eqn: Eqn) -> Labels:
    full = shape_of(eqn.outvars[0])
    operands = [
        [i if size == full[i] else None for i, size in enumerate(shape_of(x))]
        for x in eqn.invars
    ]
    return Labels(operands, [_plain(eqn.outvars[0])], {})


def _each_its_own(eqn: Eqn) -> Labels:
    labels = [_own(x, i) for i, x in enumerate(eqn.invars)]
    return Labels(labels, labels, {})


def _along(eqn: Eqn, axes: Sequence[int], role: Role) -> Labels:
    """All arrays have the same dimensions."""
    operands, results = [*map(_plain, eqn.invars)], [*map(_plain, eqn.outvars)]
    return Labels(operands, results, dict.fromkeys(axes, role))


def _without(eqn: Eqn, axes: Sequence[int], role: Role) -> Labels:
    """The results lack some of the operand's dimensions."""
    labels = _plain(eqn.invars[0])
    kept = [i for i in labels if i not in axes]
    return Labels([labels], [kept] * len(eqn.outvars), dict.fromkeys(axes, role))


def _bitcast(eqn: Eqn) -> Labels:
    low, high = sorted(len(shape_of(x)) for x in (*eqn.invars, *eqn.outvars))
    return _along(eqn, range(low, high), Role.RIGID)


def _cumulative(eqn: Eqn) -> Labels:
    role = Role.MIXED if eqn.params["reverse"] else Role.INDEXED
    return _along(eqn, [eqn.params["axis"]], role)


def _last_axes(eqn: Eqn, count: int) -> Labels:
    rank = len(shape_of(eqn.invars[0]))
    return _along(eqn, range(rank - count, rank), Role.RIGID)


def _top_k(eqn: Eqn) -> Labels:
    return _along(eqn, [eqn.params["axis"]], Role.RIGID)


def _tile(eqn: Eqn) -> Labels:
    repeated = [i for i, count in enumerate(eqn.params["reps"]) if count != 1]
    return _along(eqn, repeated, Role.RIGID)


def _stack(eqn: Eqn) -> Labels:
    labels, axis = _plain(eqn.outvars[0]), eqn.params["axis"]
    kept = [i for i in labels if i != axis]
    return Labels([kept] * len(eqn.invars), [labels], {axis: Role.RIGID})


def _transpose(eqn: Eqn) -> Labels:
    return Labels([_plain(eqn.invars[0])], [eqn.params["permutation"]], {})


def _broadcast(eqn: Eqn) -> Labels:
    pairs = zip(
        eqn.params["broadcast_dimensions"], shape_of(eqn.invars[0]), strict=True
    )
    labels = [i if size == eqn.params["shape"][i] else None for i, size in pairs]
    return Labels([labels], [_plain(eqn.outvars[0])], {})


def _reshape(eqn: Eqn) -> Labels:
    """A dimension is kept if it has the same size and stride on both sides."""
    if eqn.params["dimensions"] is not None or 0 in shape_of(eqn.invars[0]):
        return opaque(eqn)
    old, new = (
        [
            (size, math.prod(shape[:i])) if size > 1 else None
            for i, size in enumerate(shape)
        ]
        for shape in map(shape_of, (*eqn.invars, *eqn.outvars))
    )
    changed = (set(old) ^ set(new)) - {None}
    return Labels([old], [new], dict.fromkeys(changed, Role.RIGID))


def _dot(eqn: Eqn) -> Labels:
    contracted, batch = eqn.params["dimension_numbers"]
    operands, free = [], list[Label]()
    for side, operand in enumerate(eqn.invars):
        shared = {axis: ("sum", i) for i, axis in enumerate(contracted[side])}
        shared |= {axis: ("batch", i) for i, axis in enumerate(batch[side])}
        own = _own(operand, side)
        operands.append([shared.get(i, label) for i, label in enumerate(own)])
        free += [label for i, label in enumerate(own) if i not in shared]
    result = [*(("batch", i) for i in range(len(batch[0]))), *free]
    sums: list[Label] = [("sum", i) for i in range(len(contracted[0]))]
    return Labels(operands, [result], dict.fromkeys(sums, Role.MIXED))


def _moving(eqn: Eqn, moved: Sequence[int], rigid: Sequence[int] = ()) -> Labels:
    """For an equation that cuts or joins arrays along the dimensions `moved`.

    Its rule is right whichever of the arrays are padded, so this choice decides only
    whether lengths share a program. An array that is most of the longest is taken to
    grow with it, as `x[1:]` does and `x[-1:]` does not.
    """
    arrays = [*eqn.invars, *eqn.outvars]
    found = [_plain(x) for x in arrays]
    roles: dict[Label, Role] = {}
    for axis in (*moved, *rigid):
        sizes = [shape_of(x)[axis] if shape_of(x) else 0 for x in arrays]
        for index, (labels, size) in enumerate(zip(found, sizes, strict=True)):
            if labels:
                grows = 2 * size > max(sizes) and size > 1 and axis not in rigid
                labels[axis] = axis if grows else (index, axis)
                roles[labels[axis]] = Role.RIGID if axis in rigid else Role.MIXED
    return Labels(found[: len(eqn.invars)], found[len(eqn.invars) :], roles)


def _slice(eqn: Eqn) -> Labels:
    old, new = map(shape_of, (*eqn.invars, *eqn.outvars))
    strided = [i for i, step in enumerate(eqn.params["strides"] or ()) if step != 1]
    return _moving(eqn, [i for i, size in enumerate(new) if size != old[i]], strided)


def _pad(eqn: Eqn) -> Labels:
    config = [*enumerate(eqn.params["padding_config"])]
    moved = [i for i, (low, high, _) in config if low or high]
    return _moving(eqn, moved, [i for i, (_, _, interior) in config if interior])


def _window(
    operand: Operand, axes: Sequence[int], sizes: Sequence[int], indexed: Sequence[int]
) -> list[Label]:
    """The labels of a window into some of the operand's `axes`.

    A window that spans a dimension shares its label. Any other has a fixed size.
    """
    return [
        i if size == shape_of(operand)[i] and i not in indexed else ("window", i)
        for i, size in zip(axes, sizes, strict=True)
    ]


def _window_roles(window: Sequence[Label], role: Role) -> dict[Label, Role]:
    fixed: list[Any] = [label for label in window if isinstance(label, tuple)]
    return dict.fromkeys(fixed, Role.RIGID) | {axis: role for _, axis in fixed}


def _dynamic_slice(eqn: Eqn) -> Labels:
    operand, *starts = eqn.invars
    sizes = eqn.params["slice_sizes"]
    window = _window(operand, range(len(sizes)), sizes, ())
    operands = [_plain(operand), *map(_plain, starts)]
    return Labels(operands, [window], _window_roles(window, Role.MIXED))


def _dynamic_update(eqn: Eqn) -> Labels:
    operand, update, *starts = eqn.invars
    window = _window(operand, range(len(shape_of(update))), shape_of(update), ())
    operands = [_plain(operand), window, *map(_plain, starts)]
    return Labels(operands, [_plain(operand)], _window_roles(window, Role.MIXED))


def _indexing(
    eqn: Eqn,
    values: Operand,
    layout: tuple[Axes, Axes, Axes, Axes, Axes],
    role: Role,
) -> tuple[list[Label], list[Label], dict[Label, Role]]:
    """The labels of the indices and values of a gather or scatter, and the roles."""
    window_axes, dropped, indexed, batched, index_batched = layout
    operand, indices = eqn.invars[:2]
    *rows, last = _own(indices, "index")
    for axis, index_axis in zip(batched, index_batched, strict=True):
        rows[index_axis] = axis
    kept = [i for i in range(len(shape_of(operand))) if i not in (*dropped, *batched)]
    sizes = [shape_of(values)[i] for i in window_axes]
    window = _window(operand, kept, sizes, indexed)
    roles = _window_roles(window, role) | {last: Role.RIGID}
    roles |= dict.fromkeys((*indexed, *dropped), role)
    sources = iter(rows), iter(window)
    labels = [next(sources[i in window_axes]) for i in range(len(shape_of(values)))]
    return [*rows, last], labels, roles


def _gather(eqn: Eqn) -> Labels:
    layout = tuple(eqn.params["dimension_numbers"])
    indices, result, roles = _indexing(eqn, eqn.outvars[0], layout, Role.MIXED)
    return Labels([_plain(eqn.invars[0]), indices], [result], roles)


def _scatter(eqn: Eqn) -> Labels:
    layout, labels = tuple(eqn.params["dimension_numbers"]), _plain(eqn.invars[0])
    indices, updates, roles = _indexing(eqn, eqn.invars[2], layout, Role.INDEXED)
    # Padding among the indices would write its updates to real entries.
    roles |= dict.fromkeys(set(indices).difference(labels), Role.RIGID)
    return Labels([labels, indices, updates], [labels], roles)


RULES: dict[str, Callable[[Eqn], Labels]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, lambda x: _without(x, x.params["axes"], Role.MIXED)),
    **dict.fromkeys(CUMULATIVE, _cumulative),
    **dict.fromkeys(SCATTERS, _scatter),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda x: _moving(x, [x.params["dimension"]]),
    "device_put": _each_its_own,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "fft": lambda x: _last_axes(x, len(x.params["fft_lengths"])),
    "gather": _gather,
    "iota": lambda x: _along(x, [x.params["dimension"]], Role.INDEXED),
    "optimization_barrier": _each_its_own,
    "pad": _pad,
    "random_bits": lambda x: opaque(x, Role.RANDOM),
    "reshape": _reshape,
    "rev": lambda x: _along(x, x.params["dimensions"], Role.MIXED),
    "slice": _slice,
    "sort": lambda x: _along(x, [x.params["dimension"]], Role.RIGID),
    "split": lambda x: _moving(x, [x.params["axis"]]),
    "squeeze": lambda x: _without(x, x.params["dimensions"], Role.RIGID),
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "transpose": _transpose,
    "unstack": lambda x: _without(x, [x.params["axis"]], Role.RIGID),
}
