"""`Patch`, `Steer` and `Project`."""

import functools
import pickle
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz
from penzai.models.transformer import model_parts

import penzai_jit as pj

from ..helpers import assert_same, check, compiles, tokens, transformer
from ..lm.test_generate import MODEL, assert_greedy, listed

SIZES = {"a": 2, "b": 3, "c": 2}
subsets = st.lists(st.sampled_from("abc"), unique=True)


def random(seed, axes, positional=()):
    shape = [*positional, *(SIZES[axis] for axis in axes)]
    data = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    return pz.nx.NamedArray(
        OrderedDict((axis, SIZES[axis]) for axis in axes), jnp.asarray(data)
    )


@given(st.permutations("abc"), subsets, subsets, st.sampled_from([(), (4,), (1,)]))
def test_they_broadcast_by_name(order, own, masked, positional):
    x = random(0, order, (5, 4)).astype(jnp.bfloat16)
    value, mask = random(1, own, positional), random(2, masked) > 0
    for layer, new in (
        (pj.Patch(value, mask), value),
        (pj.Steer(value, mask), x + value),
    ):
        expected = pz.nx.nmap(jnp.where)(mask, new, x).astype(x.dtype).order_like(x)
        assert_same(layer(x), expected, 0)


def test_plain_arrays_views_and_numbers():
    x = jnp.arange(6).reshape(2, 3)
    assert_same(pj.Patch(9, np.array([[True], [False]]))(x), x.at[0].set(9))
    assert_same(pj.Steer(np.arange(3))(x, key=None), x + jnp.arange(3))
    view = pz.nx.wrap(x, "a", "b").untag("b")
    assert_same(
        pj.Steer(jnp.arange(3))(view).tag("b").unwrap("a", "b"), x + jnp.arange(3)
    )


@pytest.mark.parametrize("cls", [pj.Patch, pj.Steer])
def test_a_nan_outside_the_mask_does_not_leak(cls, adapter):
    value, mask = jnp.array([2, jnp.nan]), jnp.array([True, False])

    def total(value, x):
        return (adapter(cls(value, mask))(x) ** 2).sum()

    found = jax.value_and_grad(total, (0, 1))(value, jnp.ones(2))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    assert (found[1][0][1], found[1][1][1]) == (0, 2)


def test_another_value_or_mask_costs_no_trace():
    x = random(0, "ab")
    first, second = (
        pj.Jitted(pj.Patch(random(i, "b"), random(i, "a") > 0)) for i in (1, 2)
    )
    first(x)
    with compiles() as seen, pj.config(on_retrace="raise"):
        found = second(x)
    assert seen.count == 0
    assert_same(found, second.body(x))


def test_shapes_that_do_not_fit():
    x = random(0, "ab")
    with pytest.raises(
        ValueError, match=r"value has the shape {'c': 2}.* {'a': 2, 'b': 3}"
    ):
        pj.Patch(random(0, "c"))(x)
    with pytest.raises(ValueError, match=r"where has the shape {'a': 1}"):
        pj.Steer(1, pz.nx.ones({"a": 1}))(x)
    with pytest.raises(ValueError, match=r"shape \(3,\), which does not fit"):
        pj.Steer(jnp.ones(3))(x)
    with pytest.raises(TypeError, match="not a tuple"):
        pj.Steer(1)((x, x))
    with pytest.raises(TypeError, match="vector must be"):
        pj.Steer([1, 2])


ROWS = pz.nx.wrap(np.array([1, 3]), "batch")
SEVERAL = pz.nx.wrap(np.array([[0, 4, 2], [3, 1, 1]]), "batch", "chosen")
ZEROS = pz.nx.zeros({"batch": 2, "seq": 5})


def edited_positions(layer, **side_inputs):
    rows = layer(ZEROS, **side_inputs).unwrap("batch", "seq")
    return [np.flatnonzero(row).tolist() for row in rows]


@pytest.mark.parametrize("cls", [pj.Patch, pj.Steer])
@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (0, [[0], [0]]),
        (np.uint8(2), [[2], [2]]),
        (2**40, [[], []]),
        ([3, 1, 9], [[1, 3], [1, 3]]),
        ([], [[], []]),
        (range(2, 30), [[2, 3, 4]] * 2),
        (jnp.array([4]), [[4], [4]]),
        (slice(None, 2), [[0, 1], [0, 1]]),
        (slice(1, None, 2), [[1, 3], [1, 3]]),
        (ROWS, [[1], [3]]),
        (slice(ROWS, None), [[1, 2, 3, 4], [3, 4]]),
        (slice(1, ROWS), [[], [1, 2]]),
        (SEVERAL, [[0, 2, 4], [1, 3]]),
        (SEVERAL.order_as("chosen", "batch"), [[0, 2, 4], [1, 3]]),
        (SEVERAL[{"chosen": pz.slice[:0]}], [[], []]),
        (slice(SEVERAL, ROWS), [[0], [1, 2]]),
    ],
)
def test_positions(cls, positions, expected):
    layer = cls(1.0, positions=positions)
    assert edited_positions(layer) == edited_positions(pj.Jitted(layer)) == expected
    assert edited_positions(pickle.loads(pickle.dumps(layer))) == expected
    shifted = pz.nx.wrap(np.array([-1, 0, 1, 2, 3]), "seq")
    moved = [[i + 1 for i in row if i < 4] for row in expected]
    assert edited_positions(layer, token_positions=shifted) == moved


def test_another_position_costs_no_compile():
    pj.Jitted(pj.Patch(1.0, positions=0))(ZEROS)
    with compiles() as seen, pj.config(on_retrace="raise"):
        for positions in (3, [1, 2], slice(2, None), range(5)):
            pj.Jitted(pj.Patch(1.0, positions=positions))(ZEROS)
    assert seen.count == 0
    traced = jax.jit(lambda i: pj.Patch(1.0, positions=[i, 0])(ZEROS))(2)
    assert_same(traced, pj.Patch(1.0, positions=[0, 2])(ZEROS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"where": x}, "`positions=`") for x in (2, 0, 1, np.int32(1), ROWS)),
        ({"where": jnp.array([2])}, "`positions=`"),
        ({"positions": -1}, "0 or more"),
        ({"positions": [1, -2]}, "0 or more"),
        ({"positions": slice(None, -1)}, "0 or more"),
        ({"positions": ROWS - 2}, "0 or more"),
        ({"positions": SEVERAL - 1}, "repeat one"),
        ({"positions": slice(0, 4, 0)}, "step of positions"),
        *(({"positions": x}, "positions must be an") for x in (1.0, "a", [[1]])),
        ({"positions": True}, "use `where`"),
        ({"positions": pz.nx.arange("seq", 5)}, "use `where`"),
    ],
)
def test_bad_masks_and_positions(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pj.Patch(1.0, **options)


def test_several_other_positions_cost_no_compile():
    first, second = (pj.Patch(1.0, positions=x) for x in (SEVERAL, SEVERAL // 2))
    pj.Jitted(first)(ZEROS)
    with compiles() as seen, pj.config(on_retrace="raise"):
        pj.Jitted(second)(ZEROS)
    assert seen.count == 0
    traced = jax.jit(lambda x: pj.Patch(1.0, positions=x)(ZEROS))(SEVERAL)
    assert_same(traced, first(ZEROS))


def test_an_axis_that_the_input_has_gives_each_entry_its_own_positions():
    x = pz.nx.zeros({"batch": 2, "chosen": 3, "seq": 5})
    found = pj.Patch(1.0, positions=SEVERAL)(x)
    assert_same(found.untag("seq").argmax().order_like(SEVERAL), SEVERAL)


@pytest.mark.parametrize(
    ("axes", "input_axes"),
    [
        (["rows"], ["batch"]),
        (["batch"], []),
        (["batch", "chosen"], []),
        (["batch", "heads"], ["heads"]),
        (["rows", "chosen"], ["batch"]),
    ],
)
def test_positions_whose_rows_the_input_lacks(axes, input_axes):
    positions = pz.nx.zeros(dict.fromkeys(axes, 2), np.int32)
    x = pz.nx.zeros(dict.fromkeys([*input_axes, "seq"], 2))
    with pytest.raises(ValueError, match=r"positions have the axes .*\nGive them"):
        pj.Patch(1.0, positions=positions)(x)


def test_one_rows_positions_without_their_name():
    layer = pj.Patch(1.0, positions=SEVERAL[{"batch": 1}].untag("chosen"))
    assert edited_positions(layer) == [[1, 3]] * 2


def test_positions_need_their_axis():
    with pytest.raises(ValueError, match='has no axis "seq"'):
        pj.Patch(1.0, positions=0)(jnp.ones(3))


def test_a_float_mask_blends_and_has_a_gradient():
    x, value = jnp.array([1.0, 2.0]), jnp.array([5.0, 0.0])
    assert_same(pj.Patch(value, 0.5)(x), (x + value) / 2)
    assert_same(pj.Steer(value, 0.5)(x), x + value / 2)
    for share in (0.0, 0.5, 1.0):
        slope = jax.jacobian(lambda w: pj.Patch(value, w)(x))(share)
        assert_same(slope, value - x)
    ends = pj.Patch(jnp.array([-np.inf, 3]), jnp.array([0.0, 1]))
    assert_same(ends(jnp.array([1, np.inf])), jnp.array([1.0, 3]))


def test_an_array_along_seq_covers_the_first_positions():
    short, long = (pz.nx.wrap(np.arange(1.0, n), "seq") for n in (3, 9))
    assert edited_positions(pj.Patch(short)) == [[0, 1]] * 2
    assert edited_positions(pj.Steer(1.0, where=short > 1)) == [[1]] * 2
    assert_same(pj.Patch(long)(ZEROS), ZEROS + long[{"seq": pz.slice[:5]}])


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e30])
@pytest.mark.parametrize("axes", ["b", "bc"])
def test_project(axes, scale):
    x, direction = random(0, "abc"), random(1, axes)
    unit = direction / np.linalg.norm(direction.data_array)
    component = (x * unit).untag(*axes).sum() * unit
    assert_same(pj.Project(direction * scale)(x), (x - component).order_like(x))
    half = pj.Project(direction * scale, where=0.5)(x)
    assert_same(half, (x - component / 2).order_like(x))


def test_project_by_row_by_position_and_by_nothing():
    x = pz.nx.wrap(np.arange(1.0, 9).reshape(2, 2, 2), "batch", "seq", "x")
    own = pj.Project(x, positions=1)(x).unwrap("batch", "seq", "x")
    assert_same(own, x.unwrap("batch", "seq", "x").at[:, 1].set(0))
    assert_same(pj.Project(pz.nx.zeros({"x": 2}))(x), x)
    assert_same(pj.Project(jnp.array([2.0, 0]))(jnp.ones((3, 2)))[:, 0], jnp.zeros(3))
    with pytest.raises(ValueError, match="direction must be"):
        pj.Project(1.0)


def test_steering_a_generation():
    blocks = pz.select(pj.Jitted(MODEL)).at_instances_of(model_parts.TransformerBlock)
    vector = pz.nx.wrap(jnp.linspace(-3, 3, 16), "embedding")
    steered = blocks.pick_nth_selected(0).insert_after(pj.Steer(vector))
    new = listed(pj.lm.generate(steered, tokens(3), max_new_tokens=5))
    assert_greedy(steered, [1, 2, 3], new)
    assert new != listed(pj.lm.generate(MODEL, tokens(3), max_new_tokens=5))


def test_a_patching_table():
    def restore(block, position, saved):
        here = pz.nx.arange("seq", 5) == position
        return pz.nn.Sequential([block, pj.Patch(saved, where=here)])

    def measure(logits):
        return logits[{"seq": -1, "vocabulary": 2}]

    model, corrupt = transformer(3), tokens() + 7
    blocks = pz.select(model).at_instances_of(model_parts.TransformerBlock)
    clean = pj.record(blocks, args=(tokens(),))
    given = {"values": range(5), "args": (corrupt,), "measure": measure}
    table = pj.sweep(blocks, restore, per_site=clean.values, **given)
    for site, position in [(0, 1), (1, 4), (2, 4)]:
        edit = functools.partial(restore, position=position, saved=clean.values[site])
        edited = blocks.pick_nth_selected(site).apply(edit)
        assert_same(
            table[{"site": site, "value": position}], measure(edited(corrupt)), 1e-4
        )
    with pytest.raises(
        ValueError, match="per_site has 2 items, but the selection has 3"
    ):
        pj.sweep(blocks, restore, per_site=clean.values[:2], **given)


def along_seq(size):
    return pz.nx.wrap(np.arange(1.0, size + 1, dtype=np.float32), "seq")


EIGHT = pz.nx.zeros({"seq": 8})
AT_SIX = pz.nx.arange("seq", 8) == 6


@pytest.mark.parametrize("edit", [pj.Patch, pj.Steer])
@pytest.mark.parametrize(
    ("size", "options", "position"),
    [
        (1, {"positions": 6}, 6),
        (4, {"positions": [0, 4]}, 4),
        (4, {"positions": slice(1, 9, 2)}, 5),
        (4, {"positions": slice(5, None)}, 5),
        (1, {"positions": slice(None)}, 1),
        (4, {"positions": pz.nx.wrap(np.array([3, 7]), "batch")}, 7),
        (4, {"positions": SEVERAL}, 4),
        (4, {"where": AT_SIX}, 6),
        (1, {"where": 0.5 * AT_SIX}, 6),
        (8, {"where": along_seq(4) > 0, "positions": 6}, 6),
    ],
)
def test_a_position_that_an_array_does_not_reach(edit, size, options, position):
    with pytest.raises(ValueError, match=f"cannot reach position {position}.\nTo use"):
        edit(along_seq(size), **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"positions": slice(2, None)}, [0, 0, 3, 4]),
        ({"positions": slice(1, 5, 2)}, [0, 2, 0, 4]),
        ({"positions": []}, [0, 0, 0, 0]),
        ({"where": pz.nx.arange("seq", 8) == 1}, [0, 2, 0, 0]),
    ],
)
def test_positions_that_it_does_reach(options, expected):
    edited = check(pj.Jitted(pj.Patch(along_seq(4), **options)), EIGHT)
    assert edited.unwrap("seq").tolist() == expected + [0] * 4


@pytest.mark.parametrize("wrap", [lambda x: x, pj.Jitted, pj.Bucketed])
def test_one_entry_for_a_longer_text(wrap):
    value = along_seq(1)
    fixes = r'`vector\[{"seq": 0}\]`.*`positions=0`'
    with pytest.raises(ValueError, match=f"1 entry along .* longer text.\n.*{fixes}"):
        wrap(pj.Steer(value))(EIGHT)
    assert wrap(pj.Steer(value[{"seq": 0}]))(EIGHT).data_array.tolist() == [1] * 8
    assert wrap(pj.Steer(value, positions=0))(EIGHT).data_array.tolist()[:2] == [1, 0]
    assert wrap(pj.Steer(value))(value).data_array.tolist() == [2]


def test_keys_that_an_array_does_not_reach():
    def keys(x):
        return x.untag("seq").tag("kv_seq")

    with pytest.raises(ValueError, match=r'"kv_seq".* position 6'):
        pj.Patch(keys(along_seq(4)), where=keys(AT_SIX))


def test_a_position_that_the_constructor_did_not_see():
    reaching = pj.Patch(along_seq(8), positions=6)
    edited = pz.select(reaching).at(lambda x: x.value).set(along_seq(4))
    with pytest.raises(ValueError, match="cannot reach all the positions"):
        edited(EIGHT)
    by_argument = pj.Jitted(lambda x, i: pj.Patch(along_seq(4), positions=i)(x))
    for result in pj.Jitted(edited)(EIGHT), by_argument(EIGHT, jnp.array(6)):
        assert_same(pz.nx.nmap(jnp.isnan)(result), AT_SIX)
    with pytest.raises(ValueError, match="cannot reach position 6"):
        by_argument(EIGHT, 6)


def test_several_traced_positions_of_which_one_is_not_reached():
    edited = jax.jit(lambda x: pj.Patch(along_seq(4), positions=x)(ZEROS))(SEVERAL)
    expected = [[1, 0, 3, 0, np.nan], [0, 2, 0, 4, 0]]
    np.testing.assert_array_equal(edited.unwrap("batch", "seq"), expected)
