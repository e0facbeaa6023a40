"""Reads an attention out of a graph, as a formula in which layouts play no part.

An attention is a matrix product of values and a pattern. The pattern comes from another
product, the scores, through steps that treat each entry alone or reduce along the keys.
That covers masks, caps, biases and most edits, and lets any tile of it be made alone.

Each dimension of the pattern has a number, and so has every dimension of another array
that lines up with it. Transposes and broadcasts only move those numbers about.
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
    """A step on other terms. One without any is a leaf, which the graph computes."""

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
        numbers = {x for x in self.dims if x is not None}
        below = (dim for x in self.terms for dim in x.spanned)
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
    last: Eqn
    result: Term  # The product of `pattern` and `values`, or a quotient of that.
    pattern: Term
    values: Term  # A leaf.
    value_steps: Term  # The same array, with the steps that made it, such as a mask.
    leaves: list[Term]
    sizes: dict[int, int]  # Of the pattern's dimensions. The last two are these:
    query: int
    key: int


def _on(operand: Operand, dims: Sequence[int | None]) -> Dims:
    """Those numbers that apply to an operand, which may be a scalar."""
    pairs = zip(dims, shape_of(operand), strict=False)
    return tuple(None if size == 1 else x for x, size in pairs)


def _moved(eqn: Eqn, dims: Dims) -> Dims | None:
    """The numbers on an equation's operand, if it only lays that out anew."""
    name = eqn.primitive.name
    params = eqn.params
    if name == "transpose":
        return tuple(dims[params["permutation"].index(i)] for i in range(len(dims)))
    if name == "broadcast_in_dim":
        return _on(eqn.invars[0], [dims[i] for i in params["broadcast_dimensions"]])
    if name in ("copy", "squeeze", "reshape"):
        old = shape_of(eqn.invars[0])
        new = shape_of(eqn.outvars[0])
        is_in_order = name != "reshape" or params["dimensions"] is None
        if is_in_order and [x for x in old if x != 1] == [x for x in new if x != 1]:
            numbers = (x for x in dims if x is not None)
            return tuple(None if size == 1 else next(numbers) for size in old)
    return None


def _of_operands(eqn: Eqn, dims: Dims, summed: Sequence[int]) -> list[Dims]:
    """The numbers on a product's operands, from those on its result."""
    contracted, batch = eqn.params["dimension_numbers"]
    free = iter(dims[len(batch[0]) :])
    operand_dims = []
    for side, operand in enumerate(eqn.invars):
        known = dict(zip(batch[side], dims, strict=False))
        known |= dict(zip(contracted[side], summed, strict=True))
        numbers = [
            known[i] if i in known else next(free)
            for i in range(len(shape_of(operand)))
        ]
        operand_dims.append(_on(operand, numbers))
    return operand_dims


class Finder:
    """Finds the attentions in a graph whose calls have been inlined."""

    def __init__(self, graph: Graph) -> None:
        self._makers = {id(x): eqn for eqn in graph.eqns for x in eqn.outvars}
        # The results of the equations that use each variable. None is the graph's.
        self._users = collections.defaultdict[int, set[int | None]](set)
        for eqn in graph.eqns:
            for operand in eqn.invars:
                self._users[id(operand)].update([*map(id, eqn.outvars)] or [None])
        for output in graph.outvars:
            self._users[id(output)].add(None)

    def attention_ending_in(self, last: Eqn) -> Attention | None:
        """`last` is the product with the values, or divides that by a sum."""
        if last.primitive.name not in ("div", "dot_general"):
            return None
        path = [last]
        dims = _on(last.outvars[0], range(len(shape_of(last.outvars[0]))))
        while path[-1].primitive.name != "dot_general":
            eqn = path[-1]
            moved = dims if eqn is last else _moved(eqn, dims)
            if moved is None or size_of(eqn.invars[0]) != size_of(last.outvars[0]):
                return None
            if (maker := self._makers.get(id(eqn.invars[0]))) is None:
                return None
            path.append(maker)
            dims = moved
        if len(path[-1].params["dimension_numbers"][0][0]) != 1:
            return None
        return self._attention(path, dims, 0) or self._attention(path, dims, 1)

    def _attention(self, path: list[Eqn], numbers: Dims, side: int) -> Attention | None:
        """Tries one operand of a product as the pattern. `path` leads back to that."""
        last = path[0]
        eqn = path[-1]
        (result,) = eqn.outvars
        pattern = eqn.invars[side]
        values = eqn.invars[1 - side]
        key = len(shape_of(last.outvars[0]))
        dims = _of_operands(eqn, numbers, [key])
        pairs = zip(dims[side], shape_of(pattern), strict=True)
        sizes = {x: size for x, size in pairs if x is not None}
        rows = [x for x in sizes if x not in dims[1 - side]]
        if not rows or key not in sizes or 0 in sizes.values():
            return None
        # Number them again, in the order in which a tile is to have them.
        query = max(rows, key=sizes.__getitem__)
        order = [*(x for x in sizes if x not in (query, key)), query, key]
        order += [x for x in range(key) if x not in order]
        outer = _on(last.outvars[0], [*map(order.index, range(key))])
        numbers = tuple(None if x is None else order.index(x) for x in numbers)
        sizes = {i: sizes[x] for i, x in enumerate(order) if x in sizes}
        *_, query, key = sizes
        dims = _of_operands(eqn, numbers, [key])
        reading = _Reading(self._makers, query, key, sizes[key], len(order))
        root = reading.term(pattern, dims[side])
        leaf = Term(values, dims[1 - side])
        whole = Term(result, numbers, eqn, [leaf, root] if side else [root, leaf], True)
        if last is not eqn:
            total = reading.term(last.invars[1], _on(last.invars[1], outer))
            if not total.has_scores:
                return None
            whole = Term(last.outvars[0], outer, last, [whole, total], True)
            reading.scored.update(id(x.outvars[0]) for x in path[1:])
        steps = {x.name for x in whole.walk() if x.has_scores}
        inner = {id(whole.var), *reading.scored}
        if not {"exp", "reduce_sum"} <= steps or not {query, key} <= root.spanned:
            return None
        if any(self._users[x] - inner for x in reading.scored):
            return None
        leaves = [x for x in whole.walk() if not x.terms]
        if any(id(x.var) in inner for x in leaves):
            return None
        if any(any(x.sharding.spec) for x in avals_of(x.var for x in leaves)):
            return None
        along_keys = _Reading(self._makers, key, key, sizes[key], len(order))
        return Attention(
            last=last,
            result=whole,
            pattern=root,
            values=leaf,
            value_steps=along_keys.term(values, leaf.dims),
            leaves=leaves,
            sizes=sizes,
            query=query,
            key=key,
        )


class _Reading:
    """The terms of one pattern."""

    def __init__(
        self, makers: dict[int, Eqn], query: int, key: int, keys: int, unused: int
    ) -> None:
        self._makers = makers
        self._square = {query, key}
        self._key = key
        self._keys = keys
        self._numbers = itertools.count(unused)
        self._terms: dict[tuple[int, Dims], Term] = {}
        self.scored: set[int] = set()  # The variables that depend on the scores.

    def term(self, var: Operand, dims: Dims, depth: int = 0) -> Term:
        if (term := self._terms.get((id(var), dims))) is None:
            eqn = self._makers.get(id(var)) if depth < _MAX_DEPTH else None
            term = (eqn and self._made_by(eqn, dims, depth + 1)) or Term(var, dims)
            self._terms[id(var), dims] = term
            self.scored.update([id(var)] * term.has_scores)
        return term

    def _scaled(self, var: Operand, dims: Dims, depth: int = 0) -> Term:
        """The queries or keys, from before any cast or product with a scalar."""
        if (eqn := self._makers.get(id(var))) is None or depth == _MAX_DEPTH:
            return Term(var, dims)
        moved = _moved(eqn, dims)
        if moved is not None and size_of(eqn.invars[0]) == size_of(var):
            return self._scaled(eqn.invars[0], moved, depth + 1)
        sizes = sorted(map(size_of, eqn.invars))
        if eqn.primitive.name in _SCALING and sizes[:-1] in ([], [1]):
            terms = [self._scaled(x, _on(x, dims), depth + 1) for x in eqn.invars]
            return Term(var, dims, eqn, terms)
        return Term(var, dims)

    def _made_by(self, eqn: Eqn, dims: Dims, depth: int) -> Term | None:
        name = eqn.primitive.name
        var = eqn.outvars[0]
        is_square = self._square <= {*dims}
        if (moved := _moved(eqn, dims)) is not None:
            return self.term(eqn.invars[0], moved, depth)
        if name == "iota":
            return _iota(eqn, dims)
        if name == "dot_general" and is_square:
            count = len(eqn.params["dimension_numbers"][0][0])
            summed = [*itertools.islice(self._numbers, count)]
            terms = [*map(self._scaled, eqn.invars, _of_operands(eqn, dims, summed))]
            return Term(var, dims, eqn, terms, has_scores=True)
        if name in _STEPS:
            terms = [self.term(x, _on(x, dims), depth) for x in eqn.invars]
        elif name in _REDUCTIONS and self._key not in dims:
            axes = eqn.params["axes"]
            (operand,) = eqn.invars
            if [shape_of(operand)[i] for i in axes] != [self._keys]:
                return None
            longer = (*dims[: axes[0]], self._key, *dims[axes[0] :])
            terms = [self.term(operand, longer, depth)]
            if self._key not in terms[0].spanned:
                return None
        else:
            return None
        has_scores = any(x.has_scores for x in terms)
        # Each mask of padding computes the true length anew, which `is_same` must see.
        is_length = not shape_of(var) and avals_of([var])[0].dtype == np.int32
        is_needed = has_scores or is_square or is_length
        return Term(var, dims, eqn, terms, has_scores) if is_needed else None


def _iota(eqn: Eqn, dims: Dims) -> Term:
    """A leaf with only the dimension that it counts along."""
    return Term(eqn.outvars[0], (dims[eqn.params["dimension"]],), eqn)
