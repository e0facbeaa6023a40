"""Every rewrite of a graph keeps its values, its NaNs and its derivatives."""

import collections
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from penzai_jit._graph import passes
from penzai_jit._graph.dimensions.joining import dimensions_of
from penzai_jit._graph.ends import followed_by
from penzai_jit._graph.fingerprint import fingerprint
from penzai_jit._graph.graph import Graph, avals_of
from penzai_jit._graph.passes import sixteen_bits as narrow
from penzai_jit._graph.passes import tables
from penzai_jit._graph.passes.attention import tiles
from penzai_jit._graph.scalars import pack
from penzai_jit._padding.arrays import resized
from penzai_jit._padding.graphs.rewrite import PaddedGraph, Widening

from . import programs
from .programs import DIFFERENTIATED, Inputs

EXCESS = 2
# Optimizations take time, and would round each form of a program in its own way.
PLAIN_XLA = {"xla_backend_optimization_level": 0, "xla_allow_excess_precision": False}


@pytest.fixture(autouse=True)
def low_thresholds(monkeypatch):
    monkeypatch.setattr(tiles, "MIN_SCORES", 16)
    monkeypatch.setattr(tiles, "MIN_QUERIES", 3)
    monkeypatch.setattr(tiles, "MIN_KEYS_TO_SKIP", 4)
    monkeypatch.setattr(tiles, "CPU_TILE", 24)
    monkeypatch.setattr(tiles, "_SPANS", 2)
    monkeypatch.setattr(narrow, "_STRIP", 12)
    monkeypatch.setattr(tables, "_MIN_SIZE", 4)


class Form(NamedTuple):
    """A program after one rewrite, as a function of the program's inputs."""

    rewrite: str
    function: Callable
    is_final: bool = False  # Whether it is only compiled. Its derivative is an error.


def name_of(rewrite):
    return getattr(rewrite, "func", rewrite).__name__


def is_changed(old, new):
    return [*map(id, old.eqns)] != [*map(id, new.eqns)]


def runner(graph, *extra_inputs):
    return lambda *inputs: graph.evaluate(*inputs, *extra_inputs)[0]


def traced(function):
    example = next(programs.samples(0)).inputs
    return Graph.traced(lambda *inputs: [function(*inputs)], example)


EARLY_PASSES = dict.fromkeys(
    [
        *passes.AFTER_TRACE,
        *passes.BEFORE_CUT,
        *passes.BEFORE_CUT_FOR_REUSE,
        *passes.BEFORE_DERIVATIVE,
        *passes.BEFORE_LOWERING,
    ]
)


def forms_from_passes(raw):
    """Each pass's form of a graph that is just traced, if the pass changes it."""
    blocks = {programs.BLOCK_SCOPE: passes.InlinedBlock(".block", results=[], inner={})}
    with_regions = passes.cut_out_blocks(raw, blocks)
    if is_changed(raw, with_regions):
        yield Form("cut_out_blocks", runner(passes.pass_closed_values(with_regions)))
    # No other pass gets a graph whose rules close over its variables.
    graph = passes.pass_closed_values(raw)
    if is_changed(raw, graph):
        yield Form("pass_closed_values", runner(graph))
    for rewrite in EARLY_PASSES:
        rewritten = rewrite(graph)
        if is_changed(graph, rewritten):
            yield Form(name_of(rewrite), runner(rewritten))


def forms_to_compile(graph):
    lift, *others = passes.before_compile("all")
    scalars = pack(fingerprint(graph).scalars, "all")
    if scalars:
        yield Form(name_of(lift), runner(lift(graph), *scalars), is_final=True)
    for rewrite in others:
        rewritten = rewrite(graph)
        if is_changed(graph, rewritten):
            yield Form(f"final {name_of(rewrite)}", runner(rewritten), is_final=True)


def padded_forms(graph):
    """The padded graph, and its attention in tiles, as `Bucketed` would run it."""
    groups = dimensions_of(graph).of_axes(graph.invars, programs.LENGTH_AXES)
    padded = PaddedGraph(graph, groups, Widening(EXCESS, keeps_rules=True))

    def run(wide_graph, *inputs):
        wide_inputs = [
            resized(x, axes, EXCESS)
            for x, axes in zip(inputs, padded.input_axes, strict=True)
        ]
        (result,) = wide_graph.evaluate(np.int32(EXCESS), *wide_inputs)
        return resized(result, padded.output_axes[0], -EXCESS)

    tiled = passes.run(passes.BEFORE_DERIVATIVE, padded.graph)
    if tiled is padded.graph:
        yield Form("padding", functools.partial(run, padded.graph))
    else:
        yield Form("padded tiles", functools.partial(run, tiled))
        final = passes.shrink_attention(padded.graph)
        yield Form("final padded tiles", functools.partial(run, final), is_final=True)


def narrowed_forms(graph, measure):
    def product_sizes(joined):
        products = [x for x in joined.eqns if x.primitive.name == "dot_general"]
        return [x.outvars[0].aval.size for x in products]

    operands = avals_of([graph.outvars[0], graph.invars[-1]])
    then = Graph.traced(lambda y, index: [measure(y, index)], operands)
    joined = followed_by(graph, then, sources=[0, None], kept=())
    if product_sizes(joined) != product_sizes(graph):
        yield Form("narrowing", lambda *inputs: runner(joined, inputs[-1])(*inputs))


def outcome(function, inputs, modes):
    """The function's value, and its derivatives in those of `modes`."""
    active = inputs[:DIFFERENTIATED]

    def of_active(*values):
        return function(*values, *inputs[DIFFERENTIATED:]).astype(jnp.float32)

    def direction(arrays):  # No entry is 0, which would turn inf into NaN.
        shapes = [x.shape for x in arrays]
        return [x + 0.125 for x in programs.random_like(shapes, seed=1)]

    if not modes:
        return {"value": [of_active(*active)]}
    value, pullback = jax.vjp(of_active, *active)
    results = {"value": [value], "vjp": pullback(*direction([value]))}
    if "jvp" in modes:
        results["jvp"] = jax.jvp(of_active, list(active), direction(active))[1:]
    return results


def assert_agrees(actual, expected, *, mode, rewrite, tolerance):
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    is_finite = np.isfinite(expected)
    margin = tolerance * np.abs(expected[is_finite]).max(initial=1)
    if mode == "value":
        np.testing.assert_allclose(actual, expected, rtol=0, atol=margin)
        return
    # A derivative may be NaN for inf, as sums and products come in another order.
    # Narrowing drops the NaNs that entries which are never read would put into it.
    if rewrite != "narrowing":
        np.testing.assert_array_equal(np.isfinite(actual), is_finite)
    np.testing.assert_allclose(
        actual[is_finite], expected[is_finite], rtol=0, atol=margin
    )


def compare(program, comparisons):
    """Compiles all at once. `comparisons` pairs each original with a list of forms."""
    modes = {"vjp"} if "custom_vjp" in program.names else {"vjp", "jvp"}
    is_rounded = not program.names.isdisjoint({"bfloat16", "float16"})

    @functools.partial(jax.jit, compiler_options=PLAIN_XLA)
    def outcomes(inputs):
        return [
            (
                outcome(original, inputs, modes),
                [
                    outcome(x.function, inputs, () if x.is_final else modes)
                    for x in forms
                ],
            )
            for original, forms in comparisons
        ]

    for sample in programs.samples(program.seed):
        pairs = zip(comparisons, outcomes(sample.inputs), strict=True)
        for (_, forms), (expected, results) in pairs:
            for form, result in zip(forms, results, strict=True):
                for mode in ["value"] if sample.is_huge else result:
                    for ours, plain in zip(result[mode], expected[mode], strict=True):
                        try:
                            assert_agrees(
                                ours,
                                plain,
                                mode=mode,
                                rewrite=form.rewrite,
                                tolerance=4e-2 if is_rounded else 1e-4,
                            )
                        except AssertionError as error:
                            error.add_note(
                                f"{mode} after {form.rewrite}: {sample.name}"
                            )
                            raise


def check(program, is_padded):
    """Compares a program with its forms, and returns the names of those rewrites."""

    def original(*inputs):
        return program(Inputs(*inputs))

    raw = traced(original)
    graph = passes.run(passes.AFTER_USER_CODE, raw)
    if is_padded:
        forms = [*padded_forms(graph)]
    else:
        forms = [*forms_from_passes(raw), *forms_to_compile(graph)]
    comparisons = [(original, forms)]
    if isinstance(program, programs.Steps) and is_padded:
        measure = programs.MEASURES[program.measure]

        def measured(*inputs):
            return measure(original(*inputs), inputs[-1])

        comparisons.append((measured, [*narrowed_forms(graph, measure)]))
    compare(program, comparisons)
    return [form.rewrite for _, forms in comparisons for form in forms]


class Family(NamedTuple):
    programs: st.SearchStrategy
    is_padded: bool
    share: float  # Its number of examples, as a multiple of the profile's.
    rewrites: set[str]  # Each must change many of the programs.


ATTENTION = {"shrink_attention", "final shrink_attention"}
ALL_PASSES = {
    "cut_out_blocks",
    "lift_scalars",
    *map(name_of, [*passes.AFTER_USER_CODE, *EARLY_PASSES]),
    *(f"final {name_of(x)}" for x in passes.before_compile("none")[1:]),
}
FAMILIES = {
    "attentions": Family(programs.attentions(), False, 3, ATTENTION),
    "padded attentions": Family(
        programs.attentions(), True, 1.25, {"padded tiles", "final padded tiles"}
    ),
    "steps": Family(
        programs.lines(for_passes=5, along_the_length=0),
        False,
        1,
        ALL_PASSES - ATTENTION,
    ),
    "padded and narrowed steps": Family(
        programs.lines(for_passes=1, along_the_length=2),
        True,
        1.5,
        {"padding", "narrowing"},
    ),
}


@pytest.mark.costly("padded attentions", "steps")
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_rewrite_keeps_values_and_derivatives(family):
    count = round(family.share * settings().max_examples)
    rewritten = collections.Counter()

    # Shrinking would take a compile for each step, and the programs are small already.
    @seed(0)
    @settings(max_examples=count, phases=[Phase.generate])
    @given(family.programs)
    def agrees(program):
        rewritten.update(check(program, family.is_padded))

    agrees()
    rare = {x: rewritten[x] for x in family.rewrites if rewritten[x] < count / 5}
    assert not rare


@pytest.mark.parametrize("lifted", ["none", "all"])
def test_a_graph_that_is_ready_to_compile_refuses_a_derivative(lifted):
    graph = Graph.traced(lambda x: [programs.with_jvp_rule(x)], [np.float32(1)])
    scalars = pack(fingerprint(graph).scalars, lifted)
    function = runner(passes.run(passes.before_compile(lifted), graph), *scalars)
    assert function(np.float32(3)) == 6
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(function)(np.float32(3))
