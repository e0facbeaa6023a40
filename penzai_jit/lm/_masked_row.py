"""Runs a layer that mixes positions on one row, whose true length is a traced number.

The layer's code may hold the length as a constant, such as a mean's divisor. Traces at
three lengths show which constants grow with the length, and those get the row's own.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

from .._base.aliases import Arrays
from .._graph.fingerprint import fingerprint
from .._graph.padding.rewrite import HAVE_RULES, PaddedGraph, Widening
from .._graph.passes.inputs import lift_scalars
from .._graph.rule_checks import without_derivative
from .._graph.scalars import pack
from .._layers.padding import resized, resized_by_name
from .._layers.positions import POSITION_AXES, POSITIONS, SEQ, SideInputs
from .._tree.named import data_of
from ._probes import Probe, try_probe

# JAX traces other operations for so few entries, so such rows get a call of their own.
_SHORT = 2
_NO_DERIVATIVE = """\
The layer at {} mixes positions and has a custom derivative, which we cannot mask for \
a padded batch.
Differentiate the model on each text alone."""


def masked_row(layer: Any, x: object, side_inputs: SideInputs, path: str) -> Any:
    """The layer's result for a row whose padding is last, or None if we cannot tell."""
    positions = side_inputs[POSITIONS]
    width, length = positions.named_shape[SEQ], (data_of(positions) >= 0).sum()
    result = None
    if width > _SHORT:
        if (result := _at_length(layer, x, side_inputs, length, path)) is None:
            return None
    for count in reversed(range(1, min(width, _SHORT) + 1)):
        given, keywords = resized_by_name(
            (x, side_inputs), POSITION_AXES, count - width
        )
        if try_probe(layer, given, keywords):
            short = resized_by_name(
                layer(given, **keywords), POSITION_AXES, width - count
            )
            result = (
                short if result is None else _chosen(length <= count, short, result)
            )
    return result


def _chosen(condition: jax.Array, a: object, b: object) -> Any:
    choose = lambda x, y: pz.nx.nmap(jnp.where)(condition, x, y)  # noqa: E731
    return jax.tree.map(choose, a, b, is_leaf=pz.nx.is_namedarray)


def _at_length(
    layer: object, x: object, side_inputs: SideInputs, length: jax.Array, path: str
) -> Any:
    width = side_inputs[POSITIONS].named_shape[SEQ]
    size, lengths = (
        width + 3,
        (width, width + 1, _SHORT + 1 if width > 3 else width + 2),
    )
    probes = list(filter(None, (try_probe(layer, x, side_inputs, n) for n in lengths)))
    if len(probes) < len(lengths) or not all(map(probes[0].has_constants_of, probes)):
        return None
    forms = [_padded(probe, size - n) for probe, n in zip(probes, lengths, strict=True)]
    keys = [fingerprint(form.graph) for form in forms]
    probe, form = probes[0], forms[0]
    if form.obstacles or not probe.is_pure or len({key.form for key in keys}) > 1:
        return None
    vectors = zip(*(pack(key.scalars, "all") for key in keys), strict=True)
    scalars = [_extrapolated(own, lengths, length) for own in vectors]
    if any(vector is None for vector in scalars):
        return None
    given = zip(
        [*probe.consts, *map(data_of, probe.inputs)], form.input_axes, strict=True
    )
    inputs = [resized(jnp.asarray(y), axes, size - width) for y, axes in given]
    padding = (size - jnp.maximum(length, _SHORT + 1)).astype(np.int32)
    outputs: Arrays = lift_scalars(form.graph, "all").evaluate(
        padding, *inputs, *scalars
    )
    if not HAVE_RULES.isdisjoint(probe.graph.traits.primitives):
        outputs = without_derivative(outputs, _NO_DERIVATIVE.format(path))
    pairs = zip(outputs, form.output_axes, strict=True)
    return probe.result_of([resized(y, axes, width - size) for y, axes in pairs])


def _padded(probe: Probe, excess: int) -> PaddedGraph:
    return PaddedGraph(probe.graph, probe.queries | probe.keys, Widening(excess, False))


def _extrapolated(
    vectors: Sequence[np.ndarray], lengths: Sequence[int], length: jax.Array
) -> jax.Array | None:
    """The constants at `length`, if each lies on a line through its three values."""
    first, second, third = vectors
    with np.errstate(invalid="ignore"):
        slope = np.where(first == second, 0, second - first).astype(first.dtype)
    expected = first + slope * np.asarray(lengths[2] - lengths[0]).astype(first.dtype)
    if not np.array_equal(expected, third):
        return None
    steps = jnp.maximum(length, _SHORT + 1) - lengths[0]
    return first + slope * steps.astype(first.dtype)
