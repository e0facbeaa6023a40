"""An edit costs what it changed. Compiles are counted by JAX."""

import dataclasses
import functools
import itertools
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer import model_parts, sampling_mode
from penzai.toolshed import gradient_checkpointing, lora, save_intermediates

import penzai_jit as pj
from penzai_jit._graph.plan import Instruction, Plan
from penzai_jit.demo._models import knock_out_head

from ..helpers import (
    Accumulate,
    Apply,
    Block,
    assert_same,
    block,
    blocks,
    check,
    compiles,
    linear,
    ones,
    static,
    tokens,
    transformer,
    values,
    vector,
)


def cost(jitted, *args, **kwargs):
    """The compiles of one call, which must answer as eager."""
    with compiles() as seen:
        result = jitted(*args, **kwargs)
    assert_same(result, pj.unwrap(jitted)(*args, **kwargs))
    return seen.count


def region_paths(jitted, *args, **kwargs):
    programs = pj.lower(jitted, args, kwargs).programs
    return sorted({path for program in programs for path in program.paths} - {".body"})


def at_blocks(model):
    return pz.select(model).at_instances_of(model_parts.TransformerBlock)


def test_the_compile_count_does_not_grow_with_depth():
    assert cost(pj.Jitted(transformer(3)), tokens()) == 3
    assert cost(pj.Jitted(transformer(9)), tokens()) == 0


@pytest.mark.slow
def test_edits_to_a_transformer():
    jitted = pj.Jitted(transformer(5))
    x = tokens()
    jitted(x)
    assert cost(knock_out_head(jitted, 2, 0), x) == 1
    with pj.watch() as log:
        assert cost(knock_out_head(jitted, 2, 1), x) == 0
        assert cost(pj.Jitted(transformer(5, seed=1)), x) == 0
    assert log.traces == 0
    assert cost(knock_out_head(jitted, 4, 0), x) == 0
    assert cost(knock_out_head(jitted, 0, 0), x) == 0
    assert cost(knock_out_head(knock_out_head(jitted, 1, 1), 3, 0), x) == 0
    undone = pz.select(knock_out_head(jitted, 2, 0)).at_subtrees_where(
        lambda node: type(node).__name__ == "KnockOutAttentionHeads"
    )
    assert cost(undone.remove_from_parent(), x) == 0
    for index in (0, 2, 4):
        assert (
            cost(at_blocks(jitted).pick_nth_selected(index).remove_from_parent(), x)
            == 0
        )


def test_an_edit_between_blocks_moves_for_free():
    jitted = pj.Jitted(transformer(3))
    x = tokens()
    jitted(x)
    steer = Apply(lambda x, push, _: x + push, pz.nx.ones({"embedding": 16}))
    edits = [
        at_blocks(jitted).pick_nth_selected(i).insert_after(steer) for i in range(3)
    ]
    assert [cost(edited, x) for edited in edits] == [1, 0, 0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda b: lora.loraify_linears_in_selection(pz.select(b), 2, jax.random.key(0)),
        lambda b: pz.nn.Sequential([b, pz.nn.Identity()]),
        lambda b: dataclasses.replace(b, sublayers=b.sublayers[:1]),
    ],
)
def test_an_edited_block_stays_a_region(edit):
    model = at_blocks(transformer(2)).pick_nth_selected(1).apply(edit)
    first, second = region_paths(pj.Jitted(model), tokens())
    assert first == ".body.body.sublayers[1]"
    assert second.startswith(".body.body.sublayers[2]")


@pytest.mark.slow
def test_equal_blocks_that_are_each_wrapped():
    model = at_blocks(transformer(30)).apply(pj.Jitted)
    layers = model.body.sublayers
    x = layers[0](tokens())
    positions = tokens()
    with compiles() as seen:
        for layer in layers[1:31]:
            x = layer(x, token_positions=positions)
    assert seen.count == 2
    with compiles() as seen:
        result = pj.Jitted(model)(tokens())
    assert seen.count == 2  # Only the code before and after the blocks is new.
    assert_same(result, pj.unwrap(model)(tokens()), 1e-4)


def test_choosing_regions():
    model = pz.nn.Sequential(
        [pz.nn.Residual(block()), Apply(lambda x, b, _: b(x), block(1))]
    )
    both = [".body.sublayers[0].delta", ".body.sublayers[1].leaf"]
    for regions, expected in [
        (Block, both),
        (Block | Accumulate, both),
        ((Block, Accumulate), both),
        (lambda layer: layer is model.sublayers[1].leaf, both[1:]),
        (None, []),
        ("auto", []),
    ]:
        jitted = pj.Jitted(model, regions=regions)
        check(jitted, ones())
        assert region_paths(jitted, ones()) == expected


def test_none_fuses_nested_wrappers_too():
    model = pz.nn.Sequential([pj.Jitted(blocks(2)), pj.Jitted(blocks(2), regions=None)])
    assert region_paths(pj.Jitted(model, regions=None), ones()) == []
    assert region_paths(pj.Jitted(model), ones()) == [
        ".body.sublayers[0].body.sublayers[0]",
        ".body.sublayers[0].body.sublayers[1]",
        ".body.sublayers[1].body",
    ]
    check(pj.Jitted(model), ones())


def test_groups_are_blocks_if_they_are_alike():
    def group(i):
        return pz.nn.NamedGroup(
            f"g{i}", [linear(f"l{i}", i), pz.nn.Elementwise(jnp.tanh)]
        )

    model = pz.nn.Sequential([group(i) for i in range(4)])
    with pj.watch() as log:
        assert cost(pj.Jitted(model), vector()) == 1
    assert log.traces == 2
    single_operations = pz.nn.Sequential([linear(f"l{i}") for i in range(4)])
    assert region_paths(pj.Jitted(single_operations), vector()) == []


def test_the_users_tree_is_not_changed():
    model = blocks(3)
    layers = list(model.sublayers)
    pj.Jitted(model)(ones())
    assert all(
        a is b and type(a) is Block
        for a, b in zip(model.sublayers, layers, strict=True)
    )


class Normed(eqx.nn.StatefulLayer):
    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    index: eqx.nn.StateIndex

    def __init__(self, key):
        self.linear = eqx.nn.Linear(4, 4, key=key)
        self.dropout = eqx.nn.Dropout(0.25)
        self.index = eqx.nn.StateIndex(jnp.zeros(4))

    def __call__(self, x, state, *, key=None):
        mean = state.get(self.index) + x
        return self.dropout(self.linear(x - mean), key=key), state.set(self.index, mean)


@pytest.mark.parametrize("depth", [3, 6])
def test_stateful_equinox_blocks_with_keys(depth):
    keys = jax.random.split(jax.random.key(0), depth)
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(
        [Normed(key) for key in keys]
    )
    jitted = pj.Jitted(model)
    x = ones()
    key = jax.random.key(1)
    with compiles() as seen:
        result = jitted(x, state, key=key)
    assert seen.count == 2
    assert len(region_paths(jitted, x, state, key=key)) == depth
    assert_same(result, model(x, state, key=key))


class Loop(eqx.Module):
    """A parent with its own way of running its blocks."""

    layers: list
    run: object = eqx.field(static=True)

    def __call__(self, x):
        return self.run(self.layers, x)


def test_a_parent_sees_its_children_as_they_are():
    def run(layers, x):
        first = layers[0]
        assert isinstance(first, Block)
        assert first.__class__ is Block
        name = type(first).__name__
        assert name == "Block"
        assert first == first and first.scale == 1
        scaled = dataclasses.replace(first, scale=3)
        copied = jax.tree.map(lambda leaf: leaf, layers[1])
        return scaled(x) + jax.vmap(first)(x[None])[0] + copied(x), first

    model = Loop([block(), block(1)], run)
    result, first = pj.Jitted(model)(ones())
    expected = model(ones())[0]
    assert_same(result, expected)
    assert type(first) is Block
    assert region_paths(pj.Jitted(model), ones())


def test_a_subclass_hook_never_hears_of_regions():
    registered = []

    @pz.pytree_dataclass
    class Base(pz.nn.Layer):
        def __init_subclass__(cls):
            registered.append(cls)

        def __call__(self, x):
            return x * 2

    assert region_paths(pj.Jitted(pz.nn.Sequential([Base(), Base()])), ones())
    assert registered == []


@pz.pytree_dataclass
class Uses(pz.nn.Layer):
    use: object = static()

    def __call__(self, x, thing):
        return self.use(x, thing)


def collect(layers, x):
    found = []
    for layer in layers:
        x = layer(x, found)
    return x, found


def collect_in_object(layers, x):
    box = types.SimpleNamespace(last=None)
    return [(layer(x * i, box), box.last) for i, layer in enumerate(layers)]


def given(make):
    def run(layers, x):
        thing = make()
        return [layer(x, thing) for layer in layers]

    return run


@pytest.mark.parametrize(
    ("run", "use", "reason"),
    [
        (collect, lambda x, found: found.append(x) or x * 2, "stores a traced"),
        (collect_in_object, lambda x, box: setattr(box, "last", x), "stores a traced"),
        (given(itertools.count), lambda x, counter: x * next(counter), "changes"),
        (given(lambda: map(abs, range(3))), lambda x, items: x * next(items), "hidden"),
        (
            given(set),
            lambda x, seen: seen.add(len(seen)) or len(seen),
            "changes the static value at argument 1",
        ),
        (
            lambda layers, x: [layer(x, None).y for layer in layers],
            lambda x, _: types.SimpleNamespace(y=x * 2),
            "not a pytree",
        ),
    ],
)
def test_blocks_that_cannot_be_regions_are_fused_and_logged(run, use, reason):
    with pj.watch() as log:
        check(pj.Jitted(Loop([Uses(use), Uses(use), Uses(use)], run)), ones())
    (event,) = [event for event in log.events if event.kind == "fuse"]
    assert reason in event.reason


def test_a_block_writes_its_parents_variable_through_a_closure():
    def make():
        count = pz.StateVariable(0)
        bump = Apply(lambda x, *_: count.set_value(count.value + 1) or x)
        return pz.nn.Sequential([bump, bump, Accumulate(count)])

    assert pj.Jitted(make())(1) == make()(1) == 6


def test_a_block_is_given_a_closure_over_its_parents_array():
    def run(layers, x):
        return [layer(x, lambda y, k=x * i: y + k) for i, layer in enumerate(layers)]

    check(pj.Jitted(Loop([Uses(lambda x, fn: fn(x))] * 3, run)), ones())


def test_constants_and_references_between_regions():
    def run(layers, x):
        ref = jax.new_ref(x)
        for layer in layers:
            ref[...] = layer(ref[...])
        return jax.freeze(ref)

    check(pj.Jitted(Loop([block(), block(1)], run)), ones())
    scalars = Loop(
        [block(), block(1)], lambda ls, x: [ls[0](jnp.asarray(2.0)), ls[1](x), x]
    )
    check(pj.Jitted(scalars), ones())


def test_streams_state_and_ordered_callbacks_pass_through_regions():
    @pz.pytree_dataclass
    class Noisy(pz.nn.Layer):
        total: pz.StateVariable
        tap: object = static()

        def __call__(self, x, *, stream):
            x = x + jax.random.randint(stream.next_key(), (4,), 0, 100)
            self.total.value += x
            jax.debug.callback(self.tap, x, ordered=True)
            return x

    def run(wrap):
        seen = []
        total = pz.StateVariable(jnp.zeros(4, int))
        stream = pz.RandomStream.from_base_key(jax.random.key(0))
        model = wrap(pz.nn.Sequential([Noisy(total, seen.append)] * 4))
        results = [model(jnp.zeros(4, int), stream=stream) for _ in range(3)]
        jax.effects_barrier()
        return results, jnp.array(seen), total.value, stream.offset.value

    expected = run(lambda model: model)
    with pj.watch() as log:
        assert_same(run(pj.Jitted), expected)
    assert log.compiles == 1
    assert_same(run(functools.partial(pj.Jitted, donate_state=True)), expected)


def test_decoding_compiles_each_shape_once():
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(transformer(4), 8, {})
    jitted = pj.Jitted(cached, donate_state=True)
    token = tokens(1)
    with compiles() as seen:
        for _ in range(4):
            jitted(token)
    assert seen.count == 3


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev])
def test_a_repeated_block_is_traced_once_under_a_transformation(transform):
    layer = Apply(lambda x, w, _: jnp.sin(x * w.sum()), ones())
    model = pz.nn.Sequential([layer] * 5)
    with pj.watch() as log:
        result = transform(lambda x: pj.Jitted(model)(x))(ones())
    traced = [event.path for event in log.events if event.kind == "trace"]
    assert traced == [".body.sublayers[0]", ".body"]
    assert_same(result, transform(lambda x: model(x))(ones()))


def test_regions_inside_a_checkpoint():
    check(pj.Jitted(gradient_checkpointing.Checkpointed(blocks(3))), ones())


def new_save():
    return pz.nn.Sequential([block(), save_intermediates.SaveIntermediate()])


def new_lambda():
    return pz.nn.Elementwise(lambda x: x * 2)


def new_class():
    @pz.pytree_dataclass
    class Double(pz.nn.Layer):
        def __call__(self, x):
            return x * 2

    return Double()


@pytest.mark.parametrize("cell", [new_save, new_lambda, new_class])
def test_running_a_cell_again_compiles_nothing(cell):
    x = ones()
    assert [cost(pj.Jitted(cell()), x) for _ in range(3)] == [1, 0, 0]
    jitted = pj.Jitted(cell())
    assert cost(jitted, x) + cost(jitted, x) == 0


def test_rebuilding_a_geglu_model_traces_nothing():
    def cell():
        return pj.Jitted(transformer(2, mlp_variant="geglu_approx"))

    cell()(tokens())
    with pj.watch() as log:
        assert cost(cell(), tokens()) == 0
    assert log.traces == 0


def test_blocks_that_read_their_index():
    @pz.pytree_dataclass
    class Indexed(pz.nn.Layer):
        index: int = static()

        def __call__(self, x):
            return x.at[self.index].multiply(self.index + 2)

    with pj.watch() as log:
        check(pj.Jitted(pz.nn.Sequential(list(map(Indexed, range(4))))), ones())
    assert ".body.sublayers[3].index: 2 -> 3" in [event.reason for event in log.events]


def test_sweeping_a_float():
    x = ones()
    counts = [cost(pj.Jitted(pz.nn.ConstantRescale(b / 7)), x) for b in range(20)]
    assert counts == [1, 1] + [0] * 18


def test_a_changed_float_traces_only_its_region():
    jitted = pj.Jitted(transformer(4))
    x = tokens()
    jitted(x)
    norm = at_blocks(jitted).pick_nth_selected(2).at_instances_of(pz.nn.RMSStandardize)
    counts = []
    for scale in (0.5, 0.25, 3.0):
        with pj.watch() as log:
            counts.append(cost(norm.insert_after(pz.nn.ConstantRescale(scale)), x))
        traced = [event.path for event in log.events if event.kind == "trace"]
        assert traced == [".body.body.sublayers[3]", ".body"]
    assert counts == [1, 1, 0]


def test_intermediates_are_freed_after_their_last_use():
    x = jnp.ones((3, 7, 11))
    live = []

    def double(array):
        live.append(sum(other.shape == x.shape for other in jax.live_arrays()))
        return [array * 2]

    plan = Plan(1, [Instruction(double, [register]) for register in range(12)], [12])
    assert_same(plan.run([x]), (x * 2**12,))
    assert max(live) == 2


def test_numpy_values_stay_numpy_between_regions():
    def use(x, shape):
        assert isinstance(shape, np.ndarray)
        return x.reshape(shape), np.prod(shape)

    def run(layers, x):
        for layer in layers:
            y, size = layer(x, np.array([2, 2]))
            x = y.reshape(size) * 2
        return x

    jitted = pj.Jitted(Loop([Uses(use), Uses(use)], run))
    with pj.watch() as log:
        check(jitted, ones())
    assert "fuse" not in [event.kind for event in log.events]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Apply(lambda x, *_: pz.nx.wrap(x.data_array.cumsum(0), "a", "b")),
        lambda: pz.nn.StochasticDropout(drop_rate=0.5),
        pz.nn.Identity,
        save_intermediates.SaveIntermediate,
    ],
)
def test_the_order_of_axes_is_changed_only_where_it_cannot_show(make):
    def run(wrap):
        weights = pz.ParameterValue("w", pz.nx.wrap(jnp.eye(3), "b", "c"))
        linear = pz.nn.Linear(weights, ("b",), ("c",))
        swap = [linear, pz.nn.RenameAxes(old="c", new="b")]
        groups = [pz.nn.Sequential([make(), *swap]) for _ in range(3)]
        model = pz.nn.Sequential(groups)
        stream = pz.RandomStream.from_base_key(jax.random.key(0))
        x = pz.nx.wrap(jnp.arange(9.0).reshape(3, 3), "b", "a")
        result = wrap(model)(x, random_stream=stream)
        assert list(result.named_axes) == ["a", "b"]
        return result, values(model)

    assert_same(run(pj.Jitted), run(lambda model: model))


@pytest.mark.costly
@pytest.mark.parametrize("cls", [pz.nn.EmbeddingLookup, pz.nn.ApplyRoPE])
def test_basic_layers_are_not_traced_again_but_follow_edits(cls):
    jitted = pj.Jitted(transformer(3))
    traced = []
    check(jitted, tokens())
    edited = pz.select(jitted).at_instances_of(pz.nn.Softmax).pick_nth_selected(1)
    edited = edited.insert_after(pz.nn.ConstantRescale(0.5))
    call = cls.__call__.__code__
    sys.setprofile(lambda frame, *_: frame.f_code is call and traced.append(1))
    try:
        edited(tokens())
    finally:
        sys.setprofile(None)
    assert not traced
    check(edited, tokens())
    layers = pz.select(edited).at_instances_of(cls)
    check(layers.insert_after(pz.nn.ConstantRescale(3.0)), tokens())
    for weight in pz.select(edited).at_instances_of(pz.Parameter).get_sequence():
        weight.value = weight.value * 2
    check(edited, tokens())


def test_a_basic_layer_in_a_block_follows_its_function_and_its_class(monkeypatch):
    options = {"scale": 2.0}
    scaled = pz.nn.Elementwise(lambda x: x * options["scale"])
    jitted = pj.Jitted(transformer(2))
    edited = pz.select(jitted).at_instances_of(pz.nn.ApplyRoPE).insert_after(scaled)
    results = [check(jitted, tokens()), check(edited, tokens())]
    options["scale"] = 3.0
    results.append(check(edited, tokens()))
    monkeypatch.setattr(pz.nn.ApplyRoPE, "__call__", lambda self, x, **_: -x)
    results.append(check(jitted, tokens()))
    assert len({float(x.data_array.sum()) for x in results}) == 4
