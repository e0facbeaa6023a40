"""Reads an attention out of a graph, as a formula in which layouts play no part.

An attention is a matrix product of values and a pattern. The pattern comes from another
product, the scores, through steps that treat each entry alone or reduce along the keys.
That covers masks, caps, biases and most edits, and lets any tile of it be made alone.

Each dimension of the pattern has a number, and so has every dimension of another array
that lines up with it. Transposes and broadcasts only move those numbers about. The
labels of `dimensions/labels.py` say how each equation does so.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend import core as jex_core

from ...._base.aliases import Eqn, Operand
from ...dimensions.labels import labels_of, only_lays_out
from ...elementwise import ELEMENTWISE
from ...graph import Graph, avals_of, shape_of, size_of

Dims = tuple[int | None, ...]
"""The number of each dimension of an array. One of size 1 has None."""

_REDUCTIONS = "reduce_max", "reduce_sum"
_SCALING = "convert_element_type", "mul"
_STEPS = ELEMENTWISE - {"sharding_constraint"}
_MAX_DEPTH = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """One step of a formula. A term with no operands is a leaf: the graph computes it.

    Attributes:
        var: The variable that holds its value in the graph.
        dims: The numbers of that variable's dimensions.
        eqn: The equation that makes it. A leaf has none, unless it is an `iota`.
        terms: Its operands.
        has_scores: Whether it depends on the product of queries and keys.
    """

    var: Operand
    dims: Dims
    eqn: Eqn | None = None
    terms: Sequence["Term"] = ()
    has_scores: bool = False

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else ""

    @property
    def dtype(self) -> np.dtype:
        return avals_of([self.var])[0].dtype

    @functools.cached_property
    def spanned(self) -> set[int]:
        """The dimensions that its value has, without those it is only broadcast to."""
        numbers = {dim for dim in self.dims if dim is not None}
        below = (dim for term in self.terms for dim in term.spanned)
        return numbers.intersection(below) if self.terms else numbers

    def walk(self) -> Iterator["Term"]:
        seen = {self}
        pending = [self]
        while pending:
            term = pending.pop()
            yield term
            pending += [x for x in dict.fromkeys(term.terms) if x not in seen]
            seen.update(term.terms)


def is_same(first: Term, second: Term) -> bool:
    """Whether two terms are the same steps on the same leaves, and so are equal."""

    @functools.cache
    def compare(a: Term, b: Term) -> bool:
        if a.name != b.name or a.dtype != b.dtype:
            return False
        if a.name == "iota":
            return a.dims == b.dims
        if a.eqn and b.eqn:
            is_same_step = a.eqn.params == b.eqn.params and a.spanned == b.spanned
            has_same_count = len(a.terms) == len(b.terms)
            return (
                is_same_step and has_same_count and all(map(compare, a.terms, b.terms))
            )
        if isinstance(a.var, jex_core.Literal) and isinstance(b.var, jex_core.Literal):
            values = [np.asarray(x.val) for x in (a.var, b.var)]
            return a.dims == b.dims and values[0].tobytes() == values[1].tobytes()
        return a.dims == b.dims and a.var is b.var

    return compare(first, second)


class Attention(NamedTuple):
    """The formula of one attention, and the equation that it can replace."""

    last: Eqn
    result: Term  # The product of `pattern` and `values`, or a quotient of that.
    pattern: Term
    values: Term  # A leaf.
    value_steps: Term  # The same array, with the steps that made it, such as a mask.
    leaves: list[Term]
    sizes: dict[int, int]  # Of the pattern's dimensions. The last two are these:
    query: int
    key: int


def _on(operand: Operand, dims: Sequence[int]) -> Dims:
    """Gives an array's dimensions these numbers, apart from those of size 1."""
    pairs = zip(dims, shape_of(operand), strict=True)
    return tuple(None if size == 1 else dim for dim, size in pairs)


def _operand_dims(eqn: Eqn, dims: Dims, *, summed: Sequence[int] = ()) -> list[Dims]:
    """The numbers on an equation's operands, from those on its result.

    `summed` numbers the dimensions that a product or a reduction does away with.
    """
    labels = labels_of(eqn)
    by_label = dict(zip(labels.results[0], dims, strict=True))
    by_label.update(zip(labels.mixed, summed, strict=True))
    return [
        tuple(
            None if size == 1 else numbers[axis]
            for axis, size in enumerate(shape_of(operand))
        )
        for operand, numbers in zip(
            eqn.invars, labels.on_operands(by_label), strict=True
        )
    ]


def _summed_count(product: Eqn) -> int:
    """How many dimensions a matrix product sums over."""
    return len(labels_of(product).mixed)


class _Numbering(NamedTuple):
    """The numbers of one attention's dimensions, in the order that a tile has them."""

    result: Dims  # On the result of the last equation.
    product: Dims  # On the product of the pattern and the values.
    sizes: dict[int, int]  # Of the pattern's dimensions. Query and key come last.
    first_unused: int


def _numbering(last: Eqn, product: Eqn, dims: Dims, side: int) -> _Numbering | None:
    """Numbers the dimensions, if the operand on one side of a product can be a pattern.

    Args:
        last: The last equation of the attention.
        product: The product of the pattern and the values.
        dims: For each dimension of that product, its position in the result of `last`.
        side: Which operand of the product is taken for the pattern.
    """
    rank = len(shape_of(last.outvars[0]))
    key = rank  # The result lacks this dimension, so it gets the next number.
    operand_dims = _operand_dims(product, dims, summed=[key])
    pairs = zip(operand_dims[side], shape_of(product.invars[side]), strict=True)
    sizes = {dim: size for dim, size in pairs if dim is not None}
    rows = [dim for dim in sizes if dim not in operand_dims[1 - side]]
    if not rows or key not in sizes or 0 in sizes.values():
        return None
    query = max(rows, key=sizes.__getitem__)
    heads = [dim for dim in sizes if dim not in (query, key)]
    order = [*heads, query, key]
    order += [dim for dim in range(rank) if dim not in order]
    return _Numbering(
        result=_on(last.outvars[0], [order.index(dim) for dim in range(rank)]),
        product=tuple(None if dim is None else order.index(dim) for dim in dims),
        sizes={new: sizes[old] for new, old in enumerate(order) if old in sizes},
        first_unused=len(order),
    )


class Finder:
    """Finds the attentions in a graph whose calls have been inlined."""

    def __init__(self, graph: Graph) -> None:
        self._makers = {id(x): eqn for eqn in graph.eqns for x in eqn.outvars}
        # The results of the equations that use each variable. None is the graph's.
        self._users = collections.defaultdict[int, set[int | None]](set)
        for eqn in graph.eqns:
            for operand in eqn.invars:
                self._users[id(operand)].update(list(map(id, eqn.outvars)) or [None])
        for output in graph.outvars:
            self._users[id(output)].add(None)

    def attention_ending_in(self, last: Eqn) -> Attention | None:
        """`last` is the product with the values, or divides that by a sum."""
        if last.primitive.name not in ("div", "dot_general"):
            return None
        (result,) = last.outvars
        if not size_of(result):  # There is nothing to compute, or to cut into tiles.
            return None
        path = [last]
        dims = _on(result, range(len(shape_of(result))))
        while path[-1].primitive.name != "dot_general":
            eqn = path[-1]
            if not (eqn is last or only_lays_out(eqn)):
                return None
            maker = self._makers.get(id(eqn.invars[0]))
            if maker is None or size_of(eqn.invars[0]) != size_of(result):
                return None
            path.append(maker)
            dims = _operand_dims(eqn, dims)[0]
        if _summed_count(path[-1]) != 1:
            return None
        on_the_left = self._attention(path, dims, side=0)
        return on_the_left or self._attention(path, dims, side=1)

    def _attention(self, path: list[Eqn], dims: Dims, *, side: int) -> Attention | None:
        """Tries one operand of a product as the pattern. `path` leads back to that."""
        last = path[0]
        product = path[-1]
        numbering = _numbering(last, product, dims, side)
        if numbering is None:
            return None
        *_, query, key = numbering.sizes
        operand_dims = _operand_dims(product, numbering.product, summed=[key])
        reading = _Reading(self._makers, numbering, square={query, key})
        pattern = reading.term(product.invars[side], operand_dims[side])
        values = Term(product.invars[1 - side], operand_dims[1 - side])
        factors = [values, pattern] if side else [pattern, values]
        result = Term(
            product.outvars[0], numbering.product, product, factors, has_scores=True
        )
        if last is not product:
            _, total_dims = _operand_dims(last, numbering.result)
            total = reading.term(last.invars[1], total_dims)
            if not total.has_scores:
                return None
            result = Term(
                last.outvars[0],
                numbering.result,
                last,
                [result, total],
                has_scores=True,
            )
            reading.scored.update(id(eqn.outvars[0]) for eqn in path[1:])

        steps = {term.name for term in result.walk() if term.has_scores}
        if not {"exp", "reduce_sum"} <= steps or not {query, key} <= pattern.spanned:
            return None
        leaves = [term for term in result.walk() if not term.terms]
        if not self._can_replace(result, leaves, reading.scored):
            return None
        along_keys = _Reading(self._makers, numbering, square={key})
        return Attention(
            last=last,
            result=result,
            pattern=pattern,
            values=values,
            value_steps=along_keys.term(values.var, values.dims),
            leaves=leaves,
            sizes=numbering.sizes,
            query=query,
            key=key,
        )

    def _can_replace(self, result: Term, leaves: list[Term], scored: set[int]) -> bool:
        """Whether only the formula needs its scores, and no leaf is sharded."""
        inner = {id(result.var), *scored}
        if any(self._users[var] - inner for var in scored):
            return False
        if any(id(leaf.var) in inner for leaf in leaves):
            return False
        avals = avals_of(leaf.var for leaf in leaves)
        return not any(any(aval.sharding.spec) for aval in avals)


class _Reading:
    """Reads the terms of one pattern, by following a variable back through the graph.

    Args:
        makers: The equation that makes each variable, by the variable's id.
        numbering: The numbers of the attention's dimensions.
        square: An array with all these dimensions is too large to be held, so its
            steps become terms.
    """

    def __init__(
        self, makers: dict[int, Eqn], numbering: _Numbering, *, square: set[int]
    ) -> None:
        self._makers = makers
        self._square = square
        *_, self._key = numbering.sizes
        self._key_count = numbering.sizes[self._key]
        self._unused_numbers = itertools.count(numbering.first_unused)
        self._terms: dict[tuple[int, Dims], Term] = {}
        self.scored: set[int] = set()  # The variables that depend on the scores.

    def term(self, var: Operand, dims: Dims, depth: int = 0) -> Term:
        """The term of a variable whose dimensions have these numbers."""
        term = self._terms.get((id(var), dims))
        if term is None:
            eqn = self._makers.get(id(var))
            if eqn is not None and depth < _MAX_DEPTH:
                term = self._made_by(eqn, dims, depth + 1)
            term = term or Term(var, dims)
            self._terms[id(var), dims] = term
            if term.has_scores:
                self.scored.add(id(var))
        return term

    def _made_by(self, eqn: Eqn, dims: Dims, depth: int) -> Term | None:
        """The term of an equation's result, or None if that is to be a leaf."""
        name = eqn.primitive.name
        var = eqn.outvars[0]
        is_square = self._square.issubset(dims)
        if only_lays_out(eqn):
            return self._operands(eqn, dims, depth)[0]
        if name == "iota":
            return _iota(eqn, dims)
        if name == "dot_general" and is_square:
            return self._scores(eqn, dims)
        if name in _STEPS:
            terms = self._operands(eqn, dims, depth)
        elif name in _REDUCTIONS and self._may_reduce_keys(eqn, dims):
            terms = self._operands(eqn, dims, depth, summed=[self._key])
            if self._key not in terms[0].spanned:
                return None
        else:
            return None
        has_scores = any(term.has_scores for term in terms)
        # Each mask of padding computes the true length anew, which `is_same` must see.
        is_length = not shape_of(var) and avals_of([var])[0].dtype == np.int32
        if has_scores or is_square or is_length:
            return Term(var, dims, eqn, terms, has_scores=has_scores)
        return None

    def _operands(
        self, eqn: Eqn, dims: Dims, depth: int, *, summed: Sequence[int] = ()
    ) -> list[Term]:
        pairs = zip(eqn.invars, _operand_dims(eqn, dims, summed=summed), strict=True)
        return [self.term(var, var_dims, depth) for var, var_dims in pairs]

    def _may_reduce_keys(self, reduction: Eqn, dims: Dims) -> bool:
        """Whether a reduction is along one dimension, which could be the keys."""
        shape = shape_of(reduction.invars[0])
        sizes = [shape[axis] for axis in reduction.params["axes"]]
        return self._key not in dims and sizes == [self._key_count]

    def _scores(self, product: Eqn, dims: Dims) -> Term:
        """The product of queries and keys. What it sums over gets new numbers."""
        summed = list(itertools.islice(self._unused_numbers, _summed_count(product)))
        operand_dims = _operand_dims(product, dims, summed=summed)
        terms = list(map(self._scaled, product.invars, operand_dims))
        return Term(product.outvars[0], dims, product, terms, has_scores=True)

    def _scaled(self, var: Operand, dims: Dims, depth: int = 0) -> Term:
        """The queries or keys, from before any cast or product with a scalar."""
        eqn = self._makers.get(id(var))
        if eqn is None or depth == _MAX_DEPTH:
            return Term(var, dims)
        if only_lays_out(eqn) and size_of(eqn.invars[0]) == size_of(var):
            return self._scaled(eqn.invars[0], _operand_dims(eqn, dims)[0], depth + 1)
        sizes = sorted(map(size_of, eqn.invars))
        if eqn.primitive.name in _SCALING and sizes[:-1] in ([], [1]):
            pairs = zip(eqn.invars, _operand_dims(eqn, dims), strict=True)
            terms = [self._scaled(x, x_dims, depth + 1) for x, x_dims in pairs]
            return Term(var, dims, eqn, terms)
        return Term(var, dims)


def _iota(eqn: Eqn, dims: Dims) -> Term:
    """A leaf with only the dimension that it counts along."""
    return Term(eqn.outvars[0], (dims[eqn.params["dimension"]],), eqn)
