"""The oracle is the plain loop over the unwrapped model."""

import copy
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz
from penzai.models.transformer import model_parts
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit._tools.sweep import batches, variants

from ..helpers import (
    Accumulate,
    Apply,
    Block,
    assert_same,
    block,
    blocks,
    compiles,
    ones,
    tokens,
    transformer,
    values,
)


def loop(selection, edit, measure, args, values, wrap=pj.unwrap):
    sites = [selection.pick_nth_selected(i) for i in range(selection.count())]
    return np.array(
        [
            [
                measure(wrap(copy.deepcopy(s.set(edit(s.get(), v))))(*args))
                for v in values
            ]
            for s in sites
        ]
    )


def check(
    selection, edit, values, measure=jnp.sum, args=None, wrap=pj.unwrap, **options
):
    args = args or (ones(),)
    found = pj.sweep(
        selection, edit, measure=measure, args=args, values=values, **options
    )
    expected = loop(selection, edit, measure, args, values, wrap)
    np.testing.assert_allclose(found.unwrap("site", "value"), expected, 1e-4, 1e-5)
    return found


def each_block(model):
    return pz.select(model).at_instances_of(Block)


def steer(node, value):
    return pz.nn.Sequential([node, Apply(add, value)])


def add(x, leaf, _):
    return x + leaf


def last_logit(logits):
    return logits[{"seq": -1, "vocabulary": 3}].unwrap()


@pytest.mark.slow
def test_knocking_out_heads_compiles_a_fixed_number_of_programs():
    def knock_out(softmax, head):
        mask = pz.nx.wrap(np.float32(np.arange(2) != head), "heads")
        return pz.nn.Sequential([softmax, KnockOutAttentionHeads(mask)])

    sites = pz.select(pj.Jitted(transformer(6))).at_instances_of(pz.nn.Softmax)
    with pj.watch() as log:
        found = pj.sweep(
            sites, knock_out, measure=last_logit, args=(tokens(),), values=range(2)
        )
    assert found.named_shape == {"site": 6, "value": 2}
    assert log.compiles <= 7
    with compiles() as seen:
        pj.sweep(sites, knock_out, measure=last_logit, args=(tokens(),), values=[1, 0])
    assert seen.count == 0
    expected = loop(
        sites, knock_out, last_logit, (tokens(),), range(2), wrap=lambda m: m
    )
    np.testing.assert_allclose(found.unwrap("site", "value"), expected, 1e-4, 1e-5)


def test_activation_patching():
    model = transformer(2)
    patch = pz.nx.ones({"embedding": 16})

    def overwrite(x, position, _):
        return pz.nx.nmap(jnp.where)(pz.nx.arange("seq", 5) == position, patch, x)

    def edit(block, position):
        return pz.nn.Sequential([block, Apply(overwrite, position)])

    sites = pz.select(pj.Jitted(model)).at_instances_of(model_parts.TransformerBlock)
    check(sites, edit, jnp.array([0, 4]), last_logit, (tokens(),))


def scale_weight(node, value):
    weight = pz.Parameter(value=node.weight.value * value, label=node.weight.label)
    return dataclasses.replace(node, weight=weight)


EDITS = [
    lambda node, v: steer(node, jnp.float32(v)),
    lambda node, v: steer(node, np.full(4, v, np.float32)),
    lambda node, v: steer(node, v / 2),
    lambda node, v: dataclasses.replace(node, scale=v),
    lambda node, v: pz.nn.Elementwise(lambda x: node(x) * v),
    lambda node, v: steer(node, jnp.float32(v)) if v % 2 else node,
    lambda node, v: scale_weight(node, v) if v else node,
    lambda node, v: pz.nn.Sequential([scale_weight(node, v), node]),
]


@given(
    edit=st.sampled_from(EDITS),
    choices=st.lists(st.integers(0, 3), min_size=1, max_size=5),
    order=st.lists(st.integers(0, 2), min_size=1, max_size=4),
    batch_size=st.sampled_from([None, 1, 2, 3]),
    regions=st.sampled_from(["auto", None]),
)
def test_results_equal_the_plain_loops(edit, choices, order, batch_size, regions):
    pool = blocks(3).sublayers  # A block that is used twice has tied weights.
    total = Accumulate(pz.StateVariable(ones()))
    layers = [total, *(pool[index] for index in order), total]
    model = pj.Jitted(pz.nn.Sequential(layers), regions=regions, donate_state=True)
    before = values(model)
    check(each_block(model), edit, choices, batch_size=batch_size)
    assert all(
        a is b and not a.is_deleted()
        for a, b in zip(values(model), before, strict=True)
    )


def test_an_edit_may_reuse_a_numpy_buffer():
    buffer = np.zeros(4, np.float32)

    def edit(node, value):
        buffer[:] = value
        return steer(dataclasses.replace(node, scale=value), buffer)

    check(each_block(pj.Jitted(blocks(2))), edit, [1, 2])


def test_earlier_work_is_reused_and_values_are_batched():
    sites = each_block(pj.Jitted(blocks(4)))
    with pj.watch() as log:
        check(sites, scale_weight, [2, 3, 4], args=(np.ones(4, np.float32),))
    ran = [[x.path[-2] for x in run if x.runs and "[" in x.path] for run in log.runs]
    assert list(map("".join, ran)) == ["0123", "0123", "123", "23"]
    assert pj.cache_info().reuse_bytes == 0


def test_memory_bounds_the_default_batch(monkeypatch):
    sites = each_block(pj.Jitted(blocks(2)))
    monkeypatch.setattr(batches, "MEMORY_BUDGET", 200)
    with pj.watch() as log:
        check(sites, scale_weight, range(6))
    assert len(log.runs) == 2 * 3
    monkeypatch.setattr(variants, "MEMORY_BUDGET", 0)
    with pj.watch() as log:
        check(sites, scale_weight, range(3), batch_size=3)
    assert len(log.runs) == 2 * 3


@pytest.mark.parametrize("batch_size", [None, 150])
@pytest.mark.parametrize("measure", [jnp.sum, lambda y: float(y.sum())])
def test_many_values_need_no_large_program(batch_size, measure):
    sites, scales = pz.select(pz.nn.Identity()), jnp.arange(150.0)
    found = pj.sweep(
        sites,
        lambda _, x: pj.Steer(x),
        values=pz.nx.wrap(scales, "value"),
        args=(pz.nx.ones({}),),
        measure=lambda y: measure(y.unwrap()),
        batch_size=batch_size,
    )
    assert_same(found.unwrap("site", "value")[0], scales + 1)


def test_a_measure_may_return_one_buffer_every_time():
    buffer, box = np.zeros((), np.float32), {}

    def measure(y):
        buffer[...] = box["number"] = float(y[0])
        return buffer, box

    given = pz.select(pz.nn.Identity()), lambda _, x: pj.Patch(x)
    found = pj.sweep(*given, values=[1.0, 2.0], args=(ones(),), measure=measure)
    for table in found[0], found[1]["number"]:
        assert table.unwrap("site", "value").tolist() == [[1, 2]]


def test_hooks_see_every_run():
    seen = []
    model = pj.Jitted(pz.nn.Sequential([pj.FromNumpy(seen.append), block(0), block(1)]))
    pj.sweep(
        each_block(model),
        scale_weight,
        measure=jnp.sum,
        args=(ones(),),
        values=[1, 2, 3],
    )
    assert len(seen) == 6


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupt_leaves_everything_as_it_was(error):
    total = pz.StateVariable(ones())
    model = pj.Jitted(pz.nn.Sequential([block(0), Accumulate(total), block(1)]))
    results = iter([1.0, 2.0, 3.0])

    def measure(_):
        if (result := next(results, None)) is None:
            raise error
        return result

    before = total.value
    with pytest.raises(error):
        pj.sweep(
            each_block(model),
            scale_weight,
            measure=measure,
            args=(ones(),),
            values=[1, 2],
        )
    assert total.value is before
    check(each_block(model), scale_weight, [1, 2])


def test_other_models_and_modes():
    mlp = pj.Jitted(eqx.nn.MLP(4, 4, 4, 2, key=jax.random.key(0)))
    linears = pz.select(mlp).at_instances_of(eqx.nn.Linear)
    check(linears, lambda n, v: eqx.tree_at(lambda n: n.bias, n, v), jnp.eye(4))
    for model in (
        blocks(2),
        pj.OnNumpy(blocks(2)),
        pz.nn.Sequential([pj.Jitted(block())]),
    ):
        check(each_block(model), scale_weight, [2, 3])
    check(pz.select(pj.Jitted(block())), steer, jnp.arange(2.0))
    with pj.config(enabled=False), pj.watch() as log:
        check(each_block(pj.Jitted(blocks(2))), scale_weight, [2, 3])
    assert log.traces == 0
    with pj.config(on_retrace="raise"):
        check(each_block(pj.Jitted(blocks(2))), steer, range(7))


def test_values_and_measurements_of_other_forms():
    def measure(y):
        return {"plain": y[:2], "named": pz.nx.wrap(y, "x"), "number": float(y[0])}

    sites, options = (
        each_block(pj.Jitted(blocks(2))),
        {"measure": measure, "args": (ones(),)},
    )
    found = pj.sweep(sites, lambda node, _: node, **options)
    assert found["named"].named_shape == {"x": 4, "site": 2, "value": 1}
    y = blocks(2)(ones())
    assert_same(found["plain"][{"site": 1, "value": 0}].unwrap(), y[:2])
    assert_same(found["number"].unwrap("site", "value")[0, 0], y[0])
    named = pz.nx.arange("value", 3)
    found = pj.sweep(sites, lambda n, v: steer(n, v.unwrap()), values=named, **options)
    assert_same(found["number"][{"site": 1}].unwrap("value"), y[0] + jnp.arange(3))


def in_place(node, value):
    node.weight.value *= 2
    return node


def test_bad_input():
    model = pj.Jitted(blocks(2))
    before, sites = values(model), each_block(model)
    good = {"measure": jnp.sum, "args": (ones(),), "values": [1, 2]}
    sizes = iter(range(9))
    for error, message, selection, edit, options in [
        (ValueError, "selection is empty", sites.at_instances_of(str), steer, {}),
        (TypeError, "takes a selection", model, steer, {}),
        (TypeError, "edit must be a function", sites, 3, {}),
        (TypeError, "args must be a tuple", sites, steer, {"args": ones()}),
        (ValueError, "values is empty", sites, steer, {"values": []}),
        (TypeError, "values must be", sites, steer, {"values": 3}),
        (ValueError, 'none is "value"', sites, steer, {"values": tokens()}),
        (ValueError, "batch_size must be", sites, steer, {"batch_size": 0}),
        (ValueError, "must return the new node", sites, in_place, {}),
        (ValueError, "must return the new node", sites, lambda *_: None, {}),
        (
            ValueError,
            "cannot be stacked",
            sites,
            steer,
            {"measure": lambda y: y[: next(sizes)]},
        ),
        (ValueError, "cannot be stacked", sites, steer, {"measure": str}),
        (
            ValueError,
            "axis 'site'",
            sites,
            steer,
            {"measure": lambda y: pz.nx.wrap(y, "site")},
        ),
    ]:
        with pytest.raises(error, match=message):
            pj.sweep(selection, edit, **good | options)
    assert all(a is b for a, b in zip(values(model), before, strict=True))


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("is_own", [False, True])
def test_measure_reads_what_its_run_saved(enabled, is_own):
    shared, made = pz.StateVariable(None), []
    model = pz.nn.Sequential([block(0), SaveIntermediate(shared), block(1)])

    def edit(node, value):
        made.append(pz.StateVariable(None))
        return pz.nn.Sequential(
            [pj.Patch(value), *[SaveIntermediate(made[-1])] * is_own]
        )

    def measure(_):
        (written,) = [x for x in made if x.value is not None] if is_own else [shared]
        return written.value[0]

    sites = pz.select(model).at(lambda x: x.sublayers[0])
    with pj.config(enabled=enabled):
        found = pj.sweep(
            sites, edit, values=jnp.arange(3.0), args=(ones(),), measure=measure
        )
    assert found.unwrap("site", "value").tolist() == [[0, 1, 2]]
    assert all(var.value is None for var in [shared, *made])


def test_measurements_keep_their_axes_and_their_size():
    x = pz.nx.wrap(jnp.arange(6).reshape(2, 3), "a", "b")
    given = pz.select(pz.nn.Identity()), lambda node, _: node
    found = pj.sweep(*given, args=(x,), measure=lambda y: y.untag("b", "a"))
    assert_same(found[{"site": 0, "value": 0}].unwrap(), x.unwrap("b", "a"))
    for number in (2**40, 2**80):
        with pytest.raises((OverflowError, ValueError), match="measure"):
            pj.sweep(*given, args=(x,), measure=lambda _, n=number: n)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg", "threefry2x32"])
def test_keys_give_the_loops_numbers(impl):
    def noise(key, offset, _):
        return jax.random.normal(jax.random.fold_in(key, offset), (4,))

    key, offsets = jax.random.key(0, impl=impl), jnp.arange(3)
    sites = pz.select(Apply(noise, offsets[0])).at(lambda x: x.leaf)
    found = pj.sweep(
        sites, lambda _, x: x, values=offsets, args=(key,), measure=lambda y: y
    )
    expected = jnp.stack([noise(key, offset, None) for offset in offsets])
    assert_same(found[{"site": 0}].tag("x").unwrap("value", "x"), expected)


@pytest.mark.parametrize(("free", "size"), [(None, 8), (2**40, 8), (5000, 4), (0, 1)])
def test_a_batch_takes_a_share_of_the_free_memory(monkeypatch, free, size):
    sizes, stack = {1}, batches._stacked
    monkeypatch.setattr(batches, "_free_bytes", lambda _: free)
    monkeypatch.setattr(batches, "_stacked", lambda x: sizes.add(len(x)) or stack(x))
    model = pj.Jitted(pz.nn.Sequential([pz.nn.Identity()]))
    found = pj.sweep(
        pz.select(model).at_instances_of(pz.nn.Identity),
        lambda _, value: pz.nn.ConstantRescale(value),
        measure=lambda y: y[0],
        args=(jnp.ones(48),),
        values=jnp.arange(8.0),
    )
    assert (max(sizes), found.data_array.ravel().tolist()) == (size, [*range(8)])
