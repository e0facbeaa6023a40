"""Labels the dimensions of one equation's arrays, as the letters of an einsum do.

Dimensions with one label are padded together. A matrix product is `ik,kj->ij`, and the
role of `k` is `MIXED`, since padding there would be summed into the result.

This is the one table of how primitives relate dimensions. Padding joins the labels over
a whole graph. The attention pass and narrowing follow them from a result to its
operands, with `Labels.on_operands`.
"""

import enum
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..._base.aliases import Axes, Eqn, Operand
from ..delta_rule.primitive import DELTA_RULE, Kinds
from ..elementwise import ELEMENTWISE
from ..experts.product import EXPERT_PRODUCT
from ..experts.sides import Side
from ..graph import shape_of
from ..sparse_product import SPARSE_PRODUCT

T = TypeVar("T")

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

    @property
    def mixed(self) -> list[Label]:
        """The labels along which entries are combined, as by a product or a sum."""
        return [label for label, role in self.roles.items() if role is Role.MIXED]

    def on_operands(self, by_label: Mapping[Label, T]) -> list[dict[int, T]]:
        """For each operand, the values that its dimensions' labels have, by dimension.

        For `ik,kj->ij` and `{i: "rows"}`, that is `[{0: "rows"}, {}]`.
        """
        return [
            {
                axis: by_label[label]
                for axis, label in enumerate(labels)
                if label in by_label
            }
            for labels in self.operands
        ]


class _IndexLayout(NamedTuple):
    """The `dimension_numbers` of a gather or a scatter, under names that suit both."""

    window_axes: Axes  # Of the values that are read or written.
    dropped: Axes  # Of the operand, as are the next two.
    indexed: Axes
    batched: Axes
    index_batched: Axes  # The dimensions of the indices that go with `batched`.


REDUCTIONS = frozenset(
    {"argmax", "argmin"}
    | {f"reduce_{x}" for x in ("and", "max", "min", "or", "prod", "sum", "xor")}
)
CUMULATIVE = frozenset({"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"})
SCATTERS = frozenset(
    f"scatter{x}" for x in ("", "-add", "-max", "-min", "-mul", "-sub")
)
SHAPE_PARAMS = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}
"""The parameter that must change along with the shape of a primitive's result."""


def labels_of(eqn: Eqn) -> Labels:
    """The labels of one equation. This does not look into the graphs that it calls."""
    return _RULES.get(eqn.primitive.name, _opaque)(eqn)


def only_lays_out(eqn: Eqn) -> bool:
    """Whether an equation only reorders dimensions, adds some or drops those of size 1.

    A reshape that merges or splits dimensions does more.
    """
    if eqn.primitive.name == "reshape":
        return not _reshape(eqn).roles
    return eqn.primitive.name in ("broadcast_in_dim", "copy", "squeeze", "transpose")


def _private(operand: Operand, name: Label) -> list[Label]:
    """Labels that only an array with the same `name` shares."""
    return [(name, i) for i in range(len(shape_of(operand)))]


def _plain(operand: Operand) -> list[Label]:
    """Labels each dimension with its position."""
    return list(range(len(shape_of(operand))))


def _opaque(eqn: Eqn, role: Role = Role.RIGID) -> Labels:
    """For a primitive of which nothing is known."""
    operands = [_private(x, i) for i, x in enumerate(eqn.invars)]
    results = [_private(x, ~i) for i, x in enumerate(eqn.outvars)]
    roles = dict.fromkeys(itertools.chain(*operands, *results), role)
    return Labels(operands, results, roles)


def _elementwise(eqn: Eqn) -> Labels:
    full = shape_of(eqn.outvars[0])
    operands = [
        [i if size == full[i] else None for i, size in enumerate(shape_of(x))]
        for x in eqn.invars
    ]
    return Labels(operands, [_plain(eqn.outvars[0])], {})


def _pairwise(eqn: Eqn) -> Labels:
    """Each result has the dimensions of the operand at its position."""
    labels = [_private(x, i) for i, x in enumerate(eqn.invars)]
    return Labels(labels, labels, {})


def _along(eqn: Eqn, axes: Sequence[int], role: Role) -> Labels:
    """All arrays have the same dimensions."""
    operands = list(map(_plain, eqn.invars))
    results = list(map(_plain, eqn.outvars))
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


def _on_matrices(eqn: Eqn) -> Labels:
    """The first operand is a stack of matrices, and each is worked on alone."""
    stacked = len(shape_of(eqn.invars[0])) - 2
    opaque = _opaque(eqn)
    operands = [[*range(stacked), *labels[stacked:]] for labels in opaque.operands]
    results = [[*range(stacked), *labels[stacked:]] for labels in opaque.results]
    rigid = [label for labels in (*operands, *results) for label in labels[stacked:]]
    return Labels(operands, results, dict.fromkeys(rigid, Role.RIGID))


def _top_k(eqn: Eqn) -> Labels:
    return _along(eqn, [eqn.params["axis"]], Role.RIGID)


def _tile(eqn: Eqn) -> Labels:
    repeated = [i for i, count in enumerate(eqn.params["reps"]) if count != 1]
    return _along(eqn, repeated, Role.RIGID)


def _stack(eqn: Eqn) -> Labels:
    axis = eqn.params["axis"]
    labels = _plain(eqn.outvars[0])
    kept = [i for i in labels if i != axis]
    return Labels([kept] * len(eqn.invars), [labels], {axis: Role.RIGID})


def _transpose(eqn: Eqn) -> Labels:
    return Labels([_plain(eqn.invars[0])], [eqn.params["permutation"]], {})


def _broadcast(eqn: Eqn) -> Labels:
    targets = eqn.params["broadcast_dimensions"]
    labels = [
        axis if size == eqn.params["shape"][axis] else None
        for axis, size in zip(targets, shape_of(eqn.invars[0]), strict=True)
    ]
    return Labels([labels], [_plain(eqn.outvars[0])], {})


def _reshape(eqn: Eqn) -> Labels:
    """A dimension is kept if it has the same size and stride on both sides."""
    if eqn.params["dimensions"] is not None or 0 in shape_of(eqn.invars[0]):
        return _opaque(eqn)
    old = _by_place_in_memory(shape_of(eqn.invars[0]))
    new = _by_place_in_memory(shape_of(eqn.outvars[0]))
    changed = (set(old) ^ set(new)) - {None}
    return Labels([old], [new], dict.fromkeys(changed, Role.RIGID))


def _by_place_in_memory(shape: Axes) -> list[Label]:
    """Labels each dimension with its size and the product of the sizes before it."""
    return [
        (size, math.prod(shape[:axis])) if size > 1 else None
        for axis, size in enumerate(shape)
    ]


def _dot(eqn: Eqn) -> Labels:
    contracted, batch = eqn.params["dimension_numbers"]
    sum_labels: list[Label] = [("sum", i) for i in range(len(contracted[0]))]
    batch_labels: list[Label] = [("batch", i) for i in range(len(batch[0]))]
    operands = []
    result = list(batch_labels)
    for side, operand in enumerate(eqn.invars):
        shared = dict(zip(contracted[side], sum_labels, strict=True))
        shared.update(zip(batch[side], batch_labels, strict=True))
        private = _private(operand, side)
        operands.append([shared.get(i, label) for i, label in enumerate(private)])
        result += [label for i, label in enumerate(private) if i not in shared]
    return Labels(operands, [result], dict.fromkeys(sum_labels, Role.MIXED))


def _sparse_product(eqn: Eqn) -> Labels:
    *rows, _ = _plain(eqn.invars[0])
    operands: list[list[Label]] = [[*rows, "sum"], ["sum", "column"]]
    return Labels(operands, [[*rows, "column"]], {"sum": Role.RIGID})


def _expert_product(eqn: Eqn) -> Labels:
    product = eqn.params["product"]
    chosen = _plain(eqn.invars[0])
    matrices = "expert", "neuron", "width"
    sides: list[Sequence[Label]] = [
        product.dimensions(side, chosen=chosen, matrices=matrices)
        for side in (*product.operands, product.result)
    ]
    *operands, result = sides
    roles: dict[Label, Role] = dict.fromkeys([chosen[-1], *matrices], Role.RIGID)
    if product.result is Side.MATRICES:
        roles |= dict.fromkeys(chosen[product.stack_rank : -1], Role.MIXED)
    return Labels([chosen, *operands], [result], roles)


def _delta_rule(eqn: Eqn) -> Labels:
    *rows, _, _ = _plain(eqn.invars[0])
    last_labels = {
        "state": ["key", "value"],
        **dict.fromkeys(["query", "key"], ("tokens", "key")),
        "value": ["tokens", "value"],
        **dict.fromkeys(["decay", "strength"], ("tokens",)),
    }
    kinds = Kinds.of(eqn.params["derivatives"])
    return Labels(
        operands=[[*rows, *last_labels[kind]] for kind in kinds.operands],
        results=[[*rows, *last_labels[kind]] for kind in kinds.results],
        roles={"tokens": Role.MIXED, "key": Role.RIGID, "value": Role.RIGID},
    )


def _moving(eqn: Eqn, moved: Sequence[int], *, rigid: Sequence[int] = ()) -> Labels:
    """For an equation that cuts or joins arrays along the dimensions `moved`.

    Its rule is right whichever of the arrays are padded, so this choice decides only
    whether lengths share a program. An array that is most of the longest is taken to
    grow with it, as `x[1:]` does and `x[-1:]` does not.
    """
    arrays = [*eqn.invars, *eqn.outvars]
    array_labels = [_plain(x) for x in arrays]
    roles: dict[Label, Role] = {}
    for axis in (*moved, *rigid):
        sizes = [shape_of(x)[axis] if shape_of(x) else 0 for x in arrays]
        for index, (labels, size) in enumerate(zip(array_labels, sizes, strict=True)):
            if labels:
                grows = 2 * size > max(sizes) and size > 1 and axis not in rigid
                labels[axis] = axis if grows else (index, axis)
                roles[labels[axis]] = Role.RIGID if axis in rigid else Role.MIXED
    count = len(eqn.invars)
    return Labels(array_labels[:count], array_labels[count:], roles)


def _slice(eqn: Eqn) -> Labels:
    old = shape_of(eqn.invars[0])
    new = shape_of(eqn.outvars[0])
    cut = [i for i, size in enumerate(new) if size != old[i]]
    strided = [i for i, step in enumerate(eqn.params["strides"] or ()) if step != 1]
    return _moving(eqn, cut, rigid=strided)


def _pad(eqn: Eqn) -> Labels:
    config = list(enumerate(eqn.params["padding_config"]))
    moved = [i for i, (low, high, _) in config if low or high]
    dilated = [i for i, (_, _, interior) in config if interior]
    return _moving(eqn, moved, rigid=dilated)


def _window(
    operand: Operand, axes: Sequence[int], sizes: Sequence[int], *, indexed: Axes = ()
) -> list[Label]:
    """The labels of a window into some of the operand's `axes`.

    A window that spans a dimension shares its label. Any other has a fixed size.
    """
    return [
        i if size == shape_of(operand)[i] and i not in indexed else ("window", i)
        for i, size in zip(axes, sizes, strict=True)
    ]


def _window_roles(window: Sequence[Label], role: Role) -> dict[Label, Role]:
    """A window's fixed sizes are rigid. The dimensions that it moves in get `role`."""
    fixed = [label for label in window if isinstance(label, tuple)]
    roles: dict[Label, Role] = dict.fromkeys(fixed, Role.RIGID)
    return roles | {axis: role for _, axis in fixed}


def _dynamic_slice(eqn: Eqn) -> Labels:
    operand, *starts = eqn.invars
    sizes = eqn.params["slice_sizes"]
    window = _window(operand, range(len(sizes)), sizes)
    operands = [_plain(operand), *map(_plain, starts)]
    return Labels(operands, [window], _window_roles(window, Role.MIXED))


def _dynamic_update(eqn: Eqn) -> Labels:
    operand, update, *starts = eqn.invars
    sizes = shape_of(update)
    window = _window(operand, range(len(sizes)), sizes)
    operands = [_plain(operand), window, *map(_plain, starts)]
    return Labels(operands, [_plain(operand)], _window_roles(window, Role.MIXED))


def _indexing(
    eqn: Eqn, values: Operand, role: Role
) -> tuple[list[Label], list[Label], dict[Label, Role]]:
    """The labels of the indices and values of a gather or scatter, and the roles."""
    layout = _IndexLayout(*eqn.params["dimension_numbers"])
    operand, indices = eqn.invars[:2]
    *rows, last = _private(indices, "index")
    for axis, index_axis in zip(layout.batched, layout.index_batched, strict=True):
        rows[index_axis] = axis

    absent = (*layout.dropped, *layout.batched)
    kept = [i for i in range(len(shape_of(operand))) if i not in absent]
    sizes = [shape_of(values)[i] for i in layout.window_axes]
    window = _window(operand, kept, sizes, indexed=layout.indexed)
    roles = _window_roles(window, role) | {last: Role.RIGID}
    roles |= dict.fromkeys((*layout.indexed, *layout.dropped), role)

    row_labels = iter(rows)
    window_labels = iter(window)
    value_labels = [
        next(window_labels if axis in layout.window_axes else row_labels)
        for axis in range(len(shape_of(values)))
    ]
    return [*rows, last], value_labels, roles


def _gather(eqn: Eqn) -> Labels:
    indices, result, roles = _indexing(eqn, eqn.outvars[0], Role.MIXED)
    return Labels([_plain(eqn.invars[0]), indices], [result], roles)


def _scatter(eqn: Eqn) -> Labels:
    labels = _plain(eqn.invars[0])
    indices, updates, roles = _indexing(eqn, eqn.invars[2], Role.INDEXED)
    # Padding among the indices would write its updates to real entries.
    # A sum can be given zeros there.
    *rows, _ = indices
    role = Role.MIXED if eqn.primitive.name == "scatter-add" else Role.RIGID
    roles |= dict.fromkeys(set(rows).difference(labels), role)
    return Labels([labels, indices, updates], [labels], roles)


def _reduction(eqn: Eqn) -> Labels:
    return _without(eqn, eqn.params["axes"], Role.MIXED)


_RULES: dict[str, Callable[[Eqn], Labels]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(CUMULATIVE, _cumulative),
    **dict.fromkeys(SCATTERS, _scatter),
    EXPERT_PRODUCT: _expert_product,
    SPARSE_PRODUCT: _sparse_product,
    **dict.fromkeys(("cholesky", "svd", "triangular_solve"), _on_matrices),
    DELTA_RULE: _delta_rule,
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda eqn: _moving(eqn, [eqn.params["dimension"]]),
    "device_put": _pairwise,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "fft": lambda eqn: _last_axes(eqn, len(eqn.params["fft_lengths"])),
    "gather": _gather,
    "iota": lambda eqn: _along(eqn, [eqn.params["dimension"]], Role.INDEXED),
    "optimization_barrier": _pairwise,
    "pad": _pad,
    "random_bits": lambda eqn: _opaque(eqn, Role.RANDOM),
    "reshape": _reshape,
    "rev": lambda eqn: _along(eqn, eqn.params["dimensions"], Role.MIXED),
    "slice": _slice,
    "sort": lambda eqn: _along(eqn, [eqn.params["dimension"]], Role.RIGID),
    "split": lambda eqn: _moving(eqn, [eqn.params["axis"]]),
    "squeeze": lambda eqn: _without(eqn, eqn.params["dimensions"], Role.RIGID),
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "transpose": _transpose,
    "unstack": lambda eqn: _without(eqn, [eqn.params["axis"]], Role.RIGID),
}
