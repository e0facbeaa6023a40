"""Makes the padded form of a graph, which takes the amount of padding as an input.

For a mean over 5 entries that is padded to 16, it rewrites

    lambda x: sum(x) / 5      as      lambda padding, x: sum(where(real, x, 0)) / 5

in which `real` is `arange(16) < 16 - padding`. Other lengths give the same equations,
apart from scalars such as the 5, and so they share an executable.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core as jex_core
from jax.extend import source_info_util

from ..._base.aliases import Arrays, Aval, Axes, Eqn, Operand
from ..._base.caches import per_object
from ..._base.internals import settings_of
from ..._graph.dimensions.joining import STEPS, Groups, body_of, dimensions_of
from ..._graph.dimensions.labels import SHAPE_PARAMS, Role
from ..._graph.graph import HOST_CALL, Graph, avals_of, shape_of
from ..._graph.inlining import EqnList
from ..._graph.passes.bodies import FlatFunction, alone, needs_its_rule, with_bodies
from ..._graph.passes.order import drop_dead_code
from ..._graph.region_calls import (
    Region,
    call_graph,
    is_region,
    path_of,
)
from .rules import INDEXING, RULES, PaddedEqn, Rule, take

_PADDING = Aval((), np.dtype(np.int32))
_UNPADDED = Role.RIGID | Role.RANDOM


class Widening(NamedTuple):
    """How to pad a graph.

    Attributes:
        excess: How many entries to add to each padded dimension.
        keeps_rules: Whether the result may be differentiated. A function with a custom
            derivative then keeps its true length, since we cannot pad that rule.
        masks_only: Whether the graph was traced with its padding. `excess` is then 0,
            and the equations that need no mask stay as they are.
    """

    excess: int
    keeps_rules: bool
    masks_only: bool = False


class Obstacle(NamedTuple):
    """An equation that runs at its true length, so that each length is a compile."""

    path: str  # The path of the region that the equation is in.
    what: str  # Describes the equation for a warning.


class PaddedGraph:
    """A graph whose dimensions in `groups` have padding at their ends.

    Attributes:
        graph: Takes the number of entries that are padding, and then the old inputs.
        input_axes: The padded dimensions of each of the old inputs.
        output_axes: The same for each output.
        obstacles: The equations that are not padded. They need the true length.
    """

    def __init__(self, graph: Graph, groups: Groups, widening: Widening) -> None:
        rewriter = _Rewriter(graph, groups, widening)
        self.input_axes = list(map(rewriter.axes_of, graph.invars))
        self.output_axes = list(map(rewriter.axes_of, graph.outvars))
        # An unused array is joined to no padded one, and so has the true length.
        self.graph = drop_dead_code(rewriter.rewritten())
        self.obstacles = rewriter.obstacles
        self._region_calls: dict[bool, Graph] = {}

    def region_call(self, *, is_cut: bool) -> Graph:
        """Equal blocks must get the same call, or each would be a graph of its own."""
        if is_cut not in self._region_calls:
            self._region_calls[is_cut] = call_graph(self.graph, is_cut=is_cut)
        return self._region_calls[is_cut]


class _Rewriter:
    """Pads one graph's equations in turn.

    Each edited model is padded anew, so only the equations that need a rule are traced.
    """

    def __init__(self, graph: Graph, groups: Groups, widening: Widening) -> None:
        self.obstacles: list[Obstacle] = []
        self._graph = graph
        self._dimensions = dimensions_of(graph)
        self._groups = groups
        self._widening = widening
        self._padding = jex_core.Var(_PADDING)
        self._new = EqnList()
        self._indices = itertools.count()
        self._axes: dict[int, Axes] = {}  # By the id of each array.

    def axes_of(self, array: Operand) -> Axes:
        """An array's padded dimensions."""
        if id(array) not in self._axes:
            self._axes[id(array)] = self._dimensions.axes_in(self._groups, array)
        return self._axes[id(array)]

    def rewritten(self) -> Graph:
        inputs = list(map(self._wide_var, self._graph.invars))
        operands: list[Operand] = [*inputs]
        outputs = self._graph.interpret(operands, self._wide_literal, self._add)
        return Graph([self._padding, *inputs], self._new.eqns, outputs)

    def _wide_var(self, var: Operand) -> jex_core.Var:
        assert isinstance(var, jex_core.Var)
        axes = self.axes_of(var)
        excess = self._widening.excess
        if not (axes and excess):
            return var
        (aval,) = avals_of([var])
        shape = [n + excess if i in axes else n for i, n in enumerate(aval.shape)]
        return jex_core.Var(aval.update(shape=tuple(shape)))

    def _wide_literal(self, literal: jex_core.Literal) -> Operand:
        axes = self.axes_of(literal)
        excess = self._widening.excess
        if not (axes and excess):
            return literal
        (wide,) = self._new.add_function(
            lambda x: [_widened(x, axes, excess)], [literal]
        )
        return wide

    def _add(self, eqn: Eqn, operands: list[Operand]) -> Sequence[Operand]:
        """Adds the padded form of the graph's next equation."""
        roles = self._dimensions.roles_in(self._groups, next(self._indices))
        has_role = any(roles.values())
        is_padded = any(map(self.axes_of, [*eqn.outvars, *eqn.invars]))
        if not (has_role or is_padded):
            return self._add_unmasked(eqn, operands)
        may_stay = self._widening.masks_only and not has_role
        if body := body_of(eqn):
            has_rule = self._widening.keeps_rules and needs_its_rule(eqn)
            # A call is opened even if it may stay, so that both ways share programs.
            if not (has_rule or STEPS in roles):
                return self._add_call(eqn, body, operands)
        elif not any(role & _UNPADDED for role in roles.values()):
            name = eqn.primitive.name
            if name in RULES and (has_role or name in INDEXING) and not may_stay:
                return self._add_by_rule(RULES[name], eqn, operands)
            return self._add_unmasked(eqn, operands)
        if may_stay:
            return self._add_unmasked(eqn, operands)
        self.obstacles.append(Obstacle(path="", what=_described(eqn)))
        return self._add_by_rule(self._at_true_length, eqn, operands)

    def _add_unmasked(self, eqn: Eqn, operands: list[Operand]) -> Sequence[Operand]:
        """Adds an equation that treats padding like any other entry."""
        results = list(map(self._wide_var, eqn.outvars))
        params = eqn.params
        if shape_param := SHAPE_PARAMS.get(eqn.primitive.name):
            params = params | {shape_param: shape_of(results[0])}
        self._new.eqns.append(
            eqn.replace(invars=operands, outvars=results, params=params)
        )
        return results

    def _add_by_rule(
        self, rule: Rule, eqn: Eqn, operands: list[Operand]
    ) -> Sequence[Operand]:
        def apply(padding: jax.Array, *arrays: jax.Array) -> Arrays:
            op = PaddedEqn(
                eqn,
                operand_axes=list(map(self.axes_of, eqn.invars)),
                result_axes=list(map(self.axes_of, eqn.outvars)),
                result_shapes=[shape_of(self._wide_var(x)) for x in eqn.outvars],
                padding=padding,
            )
            with settings_of(eqn):
                return rule(op, list(arrays))

        return self._new.add_function(apply, [self._padding, *operands])

    def _add_call(
        self, eqn: Eqn, body: Graph, operands: list[Operand]
    ) -> Sequence[Operand]:
        """Adds a region, another call or a scan, with the padded form of its body."""
        inner = padded(body, self._groups_in(body, eqn), self._widening)
        path = path_of(eqn) if is_region(eqn) else ""
        for obstacle in inner.obstacles:
            self.obstacles.append(obstacle._replace(path=path + obstacle.path))
        if is_region(eqn):
            call = inner.region_call(is_cut=Region.of(eqn).is_cut)
            # The source has the region's path.
            placed = [x.replace(source_info=eqn.source_info) for x in call.eqns]
            return self._new.add_graph(
                call.with_eqns(placed), [self._padding, *operands]
            )

        def with_padded_body(op: PaddedEqn, arrays: Arrays) -> Arrays:
            function: FlatFunction = functools.partial(inner.graph.evaluate, op.padding)
            if eqn.primitive.name == "remat2" and self._widening.keeps_rules:
                function = jax.checkpoint(function, policy=eqn.params["policy"])
            return with_bodies(eqn, [function], arrays)

        return self._add_by_rule(with_padded_body, eqn, operands)

    def _groups_in(self, body: Graph, call: Eqn) -> Groups:
        """The dimensions of a call's body that are padded."""
        inner_arrays = [*body.invars, *body.outvars]
        outer_arrays = [*call.invars, *call.outvars]
        # Counted from the end, as inside a scan a stacked array has lost its first.
        axes = [
            tuple([axis - len(shape_of(outer)) for axis in self.axes_of(outer)])
            for outer in outer_arrays
        ]
        return dimensions_of(body).of_axes(inner_arrays, axes)

    def _at_true_length(self, op: PaddedEqn, operands: Arrays) -> Arrays:
        """Crops the operands, runs the equation as it is, and pads its results."""
        eqn = op.eqn
        cropped = [
            lax.slice(x, (0,) * x.ndim, shape_of(var)) if axes else x
            for x, var, axes in zip(operands, eqn.invars, op.operand_axes, strict=True)
        ]
        pairs = zip(alone(eqn)(*cropped), op.result_axes, strict=True)
        return [_widened(x, axes, self._widening.excess) for x, axes in pairs]


def _widened(x: jax.Array, axes: Sequence[int], excess: int) -> jax.Array:
    """Pads some dimensions with copies of their last entry."""
    for axis in axes:
        x = take(x, lax.iota(np.int32, x.shape[axis] + excess), axis)
    return x


def _described(eqn: Eqn) -> str:
    if eqn.primitive.name == HOST_CALL:
        return str(eqn.params["call"])
    line = source_info_util.summarize(eqn.source_info)
    name = f"`{eqn.primitive.name}`"
    return f"{name}, from {line}" if line else name


@per_object
def _padded_forms(_: Graph) -> dict[tuple[Groups, Widening], PaddedGraph]:
    return {}


def padded(graph: Graph, groups: Groups, widening: Widening) -> PaddedGraph:
    """The graph's padded form, which is made once for all the blocks that share it."""
    forms = _padded_forms(graph)
    if (groups, widening) not in forms:
        forms[groups, widening] = PaddedGraph(graph, groups, widening)
    return forms[groups, widening]
