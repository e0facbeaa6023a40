"""Makes the padded form of a graph, which takes the amount of padding as an input.

For a mean over 5 entries that is padded to 16, it rewrites

    lambda x: sum(x) / 5      as      lambda padding, x: sum(where(real, x, 0)) / 5

in which `real` is `arange(16) < 16 - padding`. Other lengths give the same equations,
apart from scalars such as the 5, and so they share an executable.
"""

import functools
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
from ..._graph.dimensions.labels import Role
from ..._graph.graph import HOST_CALL, Graph, avals_of, shape_of
from ..._graph.passes.bodies import FlatFunction, alone, needs_its_rule, with_bodies
from ..._graph.passes.order import drop_dead_code
from ..._graph.plan import Plan
from ..._graph.region_calls import (
    Region,
    as_region_call,
    is_region,
    path_of,
    region_scope,
)
from .rules import RULES, PaddedEqn, take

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
        dimensions = dimensions_of(graph)
        self._groups = groups
        self._widening = widening
        self.input_axes = dimensions.axes_in(groups, graph.invars)
        self.output_axes = dimensions.axes_in(groups, graph.outvars)
        self.obstacles: list[Obstacle] = []
        avals = map(self._wide_aval, graph.invars, self.input_axes)
        wide = Graph.traced(
            functools.partial(self._evaluate, graph), [_PADDING, *avals]
        )
        # An unused array is joined to no padded one, and so has the true length.
        self.graph = drop_dead_code(wide)
        self._region_calls: dict[bool, Plan] = {}

    def _wide_shape(self, array: Operand, axes: Axes) -> Axes:
        excess = self._widening.excess
        return tuple(
            size + excess if axis in axes else size
            for axis, size in enumerate(shape_of(array))
        )

    def _wide_aval(self, array: Operand, axes: Axes) -> Aval:
        (aval,) = avals_of([array])
        return aval.update(shape=self._wide_shape(array, axes)) if axes else aval

    def _evaluate(self, graph: Graph, padding: jax.Array, *inputs: jax.Array) -> Arrays:
        dimensions = dimensions_of(graph)
        indices = iter(range(len(graph.eqns)))

        def literal(x: jex_core.Literal) -> jax.Array:
            (axes,) = dimensions.axes_in(self._groups, [x])
            return _widened(x.val, axes, self._widening.excess)

        def apply(eqn: Eqn, operands: Arrays) -> Arrays:
            index = next(indices)
            operand_axes = dimensions.axes_in(self._groups, eqn.invars)
            result_axes = dimensions.axes_in(self._groups, eqn.outvars)
            roles = {
                label: role
                for label, role in dimensions.labels[index].roles.items()
                if dimensions.of_label(index, label) in self._groups
            }
            is_padded = any([*operand_axes, *result_axes])
            is_widened = is_padded and not self._widening.masks_only
            if not (any(roles.values()) or is_widened):
                return alone(eqn)(*operands)
            shapes = list(map(self._wide_shape, eqn.outvars, result_axes))
            op = PaddedEqn(
                eqn,
                operand_axes=operand_axes,
                result_axes=result_axes,
                result_shapes=shapes,
                padding=padding,
            )
            if body := body_of(eqn):
                has_rule = self._widening.keeps_rules and needs_its_rule(eqn)
                if not (has_rule or STEPS in roles):
                    return self._call(op, body, operands)
            elif not any(role & _UNPADDED for role in roles.values()):
                rule = RULES.get(eqn.primitive.name)
                with settings_of(eqn):
                    return rule(op, operands) if rule else op.bind(*operands)
            return self._at_true_length(op, operands)

        return graph.interpret(inputs, literal, apply)

    def _call(self, op: PaddedEqn, body: Graph, operands: Arrays) -> Arrays:
        """Runs a region, another call or a scan, with the padded form of its body."""
        eqn = op.eqn
        inner = padded(body, _groups_in(body, op), self._widening)
        path = path_of(eqn) if is_region(eqn) else ""
        for obstacle in inner.obstacles:
            self.obstacles.append(obstacle._replace(path=path + obstacle.path))
        if is_region(eqn):
            with region_scope(path):
                plan = inner._as_region(is_cut=Region.of(eqn).is_cut)
                return plan.run([op.padding, *operands])
        function: FlatFunction = functools.partial(inner.graph.evaluate, op.padding)
        if eqn.primitive.name == "remat2" and self._widening.keeps_rules:
            function = jax.checkpoint(function, policy=eqn.params["policy"])
        return with_bodies(eqn, [function], operands)

    def _as_region(self, *, is_cut: bool) -> Plan:
        """Equal blocks must get the same call, or each would be a graph of its own."""
        if is_cut not in self._region_calls:
            self._region_calls[is_cut] = as_region_call(self.graph, is_cut=is_cut)
        return self._region_calls[is_cut]

    def _at_true_length(self, op: PaddedEqn, operands: Arrays) -> Arrays:
        """Crops the operands, runs the equation as it is, and pads its results."""
        eqn = op.eqn
        self.obstacles.append(Obstacle(path="", what=_described(eqn)))
        cropped = [
            lax.slice(x, (0,) * x.ndim, shape_of(var)) if axes else x
            for x, var, axes in zip(operands, eqn.invars, op.operand_axes, strict=True)
        ]
        pairs = zip(alone(eqn)(*cropped), op.result_axes, strict=True)
        return [_widened(x, axes, self._widening.excess) for x, axes in pairs]


def _groups_in(body: Graph, call: PaddedEqn) -> Groups:
    """The dimensions of a call's body that are padded."""
    inner_arrays = [*body.invars, *body.outvars]
    outer_arrays = [*call.eqn.invars, *call.eqn.outvars]
    outer_axes = call.operand_axes + call.result_axes
    inner_axes = []
    for inner, outer, axes in zip(inner_arrays, outer_arrays, outer_axes, strict=True):
        # Inside a scan, a stacked array has lost its first dimension.
        lost = len(shape_of(outer)) - len(shape_of(inner))
        inner_axes.append(tuple(axis - lost for axis in axes))
    return dimensions_of(body).of_axes(inner_arrays, inner_axes)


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
