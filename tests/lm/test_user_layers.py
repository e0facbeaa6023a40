"""A user's layer gives each row what it gives that row alone, at whatever length."""

import dataclasses
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit._base.tracebacks import warned

from ..helpers import Apply, compiles, transformer
from .edits import (
    BY_LENGTH,
    Edit,
    after_block,
    after_softmax,
    alone,
    along_seq,
    assert_rows,
    at_length,
    batch_of,
    centre,
    from_index,
    named,
    nmap,
    padded,
    stream,
)

PLAIN = transformer(2)
MODEL = pj.lm.LanguageModel(PLAIN.body, PLAIN.metadata)
ROWS = [[3, 17, 5, 31, 8, 2], [9, 4, 12, 1], [7]]
WRAPPERS = pytest.mark.parametrize(
    "wrap", [lambda x: x, pj.Jitted], ids=["eager", "jit"]
)
PATH = r"\.body\.sublayers\[2\]"


@pytest.fixture(autouse=True)
def warn_again():
    warned.clear()


def without_cache(reason=""):
    return pytest.warns(UserWarning, match=f"{reason}.*right but slow")


def check_batch(wrap, layer, rows=ROWS, side="left"):
    model = after_block(MODEL, layer)
    ids, mask = padded(rows, side)
    logits = wrap(model)(ids, attention_mask=mask)
    assert_rows(logits, mask, [alone(model, row) for row in rows])


def check_steps(model, prompts, count):
    """Each step's logits are those of a plain call on that row's text so far."""
    texts = [list(prompt) for prompt in prompts]
    for step in pj.lm.generate_steps(model, batch_of(prompts), max_new_tokens=count):
        logits = np.asarray(step.logits.unwrap("batch", "seq", "vocabulary"))
        tokens = step.tokens.unwrap("batch", "seq").tolist()
        for text, ours, (token,) in zip(texts, logits, tokens, strict=True):
            expected = alone(pj.unwrap(model), text)[-1]
            np.testing.assert_allclose(ours[0], expected, atol=1e-3)
            text.append(token)


@pytest.mark.costly
@WRAPPERS
@pytest.mark.parametrize("kind", BY_LENGTH)
def test_a_layer_that_goes_by_the_length(wrap, kind):
    check_batch(wrap, BY_LENGTH[kind](3 if kind == "slice" else 4))


@pytest.mark.costly
@WRAPPERS
@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        jnp.flip,
        lambda x: x + x[-1],
        lambda x: x.at[-1].set(0.0),
        lambda x: x * np.linspace(1, 2, len(x), dtype=np.float32),
        lambda x: x.at[jnp.array(4)].set(0.0, mode="clip"),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    ],
)
def test_layers_that_no_mask_would_serve(wrap, function):
    check_batch(wrap, along_seq(function))


def test_explicit_positions_mark_padding_too():
    model = after_block(MODEL, Edit(centre))
    ids, mask = padded(ROWS[:2], "left")
    positions = named([range(6), [-1, -1, 0, 1, 2, 3]], "batch")
    logits = pj.Jitted(model)(ids, token_positions=positions)
    assert_rows(logits, mask, [alone(model, row) for row in ROWS[:2]])


@pytest.mark.costly
@WRAPPERS
def test_two_axes_of_rows_and_an_empty_row(wrap):
    rows = [[3, 17, 5], [9], [], [4, 4]]
    ids, mask = padded([np.array(row, int) for row in rows])
    grid = [named(x.data_array.reshape(2, 2, 3), "a", "b") for x in (ids, mask)]
    model = after_block(MODEL, Edit(centre))
    logits = wrap(model)(grid[0], attention_mask=grid[1])
    flat = logits.unwrap("a", "b", "seq", "vocabulary").reshape(4, 3, -1)
    for row, ours in zip(rows, flat, strict=True):
        if row:
            np.testing.assert_allclose(ours[: len(row)], alone(model, row), atol=1e-3)


def test_a_rule_that_goes_by_the_length():
    @jax.custom_vjp
    def mean_gradient(x):
        return x

    mean_gradient.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean() * len(g),))
    model = pz.freeze_params(after_block(MODEL, along_seq(mean_gradient)))
    rows = [[3, 17, 5], [9, 4]]
    batch = batch_of(rows)

    def together(model):
        return (pj.Jitted(model)(batch) * batch.mask).data_array.sum()

    def apart(model):
        return sum(model(named(row)).data_array.sum() for row in rows)

    ours = jax.grad(together)(model)
    expected = jax.jit(jax.grad(apart))(model)
    for a, b in zip(*map(jax.tree.leaves, (ours, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3, rtol=2e-3)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("layer", "most"),
    [(along_seq(jax.nn.relu), 0), (at_length(4), 5), (Edit(centre), 5)],
)
def test_lengths_share_branches(monkeypatch, layer, most):
    counts = [0]
    switch = jax.lax.switch

    def spy(index, branches, *operands):
        counts.append(len(branches))
        return switch(index, branches, *operands)

    monkeypatch.setattr(jax.lax, "switch", spy)
    jitted = pj.Jitted(after_block(MODEL, layer))
    jitted(batch_of([[1] * 12, [2] * 3]))
    assert max(counts) <= most
    other = batch_of([[1] * 4, [2] * 12])
    with compiles() as seen, pj.watch() as log:
        jitted(other)
    assert (seen.count, log.traces) == (0, 0)


def test_an_unwrapped_model_makes_no_trial_run():
    seen = []

    def doubled(x, _):
        seen.append(x)
        return 2 * x

    after_block(MODEL, Edit(doubled))(batch_of(ROWS))
    assert [x.named_shape["seq"] for x in seen] == [6, 4, 1]
    assert not any(isinstance(x.data_array, jax.core.Tracer) for x in seen)


@pytest.mark.costly
@pytest.mark.parametrize("axes", [["batch", "seq", "embedding"], ["embedding"]])
@WRAPPERS
def test_a_hook_sees_each_real_value_once(wrap, axes):
    seen = []
    model = after_block(MODEL, pj.FromNumpy(seen.append, axes=axes))
    ids, mask = padded(ROWS, "left")
    jax.block_until_ready(wrap(model)(ids, attention_mask=mask))
    in_batch = np.concatenate([x.reshape(-1, 16) for x in seen])
    seen.clear()
    for row in ROWS:
        model(named([row], "batch"))
    expected = np.concatenate([x.reshape(-1, 16) for x in seen])
    np.testing.assert_allclose(in_batch, expected, atol=1e-4)


@pytest.mark.costly
@WRAPPERS
def test_numpy_code_that_mixes_positions(wrap):
    check_batch(wrap, pj.FromNumpy(lambda x: x - x.mean(0) / 2, axes=["seq"]))


@pytest.mark.torch
@pytest.mark.full
def test_a_torch_module_trains_on_a_padded_batch():
    import torch

    torch.manual_seed(0)
    module = torch.nn.Linear(16, 16)
    layer = pj.FromTorch.from_module(module, "f", axes=["embedding"], batched=True)
    rows = [[3, 17, 5], [9]]
    batch = batch_of(rows)

    def together(layer):
        logits = pj.Jitted(after_block(MODEL, layer))(batch)
        return (logits * batch.mask).data_array.sum()

    def apart(layer):
        return sum(after_block(MODEL, layer)(named(x)).data_array.sum() for x in rows)

    ours, expected = (jax.grad(f)(pz.freeze_params(layer)) for f in (together, apart))
    for a, b in zip(*map(jax.tree.leaves, (ours, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3, rtol=2e-3)


def count_tokens(x, total, _):
    total.value += x.named_shape["seq"] * x.named_shape.get("batch", 1)
    return x


def add_up(x, total, _):
    total.value += x.untag("batch", "seq").sum()
    return x


def add_up_each_row(x, total, _):
    total.value += x.untag("seq").sum()
    return x


def keep(x, saved, _):
    saved.value = x
    return 2 * x


@pytest.mark.costly
@WRAPPERS
def test_variables_see_no_padding(wrap):
    count, total, saved, whole = (pz.StateVariable(x) for x in (0, 0.0, None, None))
    by_row = pz.StateVariable(pz.nx.zeros({"batch": 3, "embedding": 16}))
    layers = [
        SaveIntermediate(whole),
        Apply(count_tokens, count),
        Apply(add_up, total),
        Apply(add_up_each_row, by_row),
        Apply(keep, saved),
    ]
    model = wrap(after_block(MODEL, pz.nn.Sequential(layers)))
    ids, mask = padded(ROWS, "left")
    for _ in range(2):
        model(ids, attention_mask=mask)
    real = whole.value * mask
    expected = [real, 2 * real.untag("seq").sum(), 2 * real.untag("batch", "seq").sum()]
    for variable, value in zip([saved, by_row, total], expected, strict=True):
        ours = variable.value.order_like(value)
        np.testing.assert_allclose(ours.data_array, value.data_array, atol=1e-3)
    assert count.value == 2 * 11


def noise(x, *, random_stream, **_):
    return x + jax.random.normal(random_stream.next_key(), ())


@pz.pytree_dataclass
class Calling(pz.nn.Layer):
    function: Callable = dataclasses.field(metadata={"pytree_node": False})

    def __call__(self, x, /, **side_inputs):
        return self.function(x, **side_inputs)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("layer", "keys"), [(pz.nn.StochasticDropout(0.5), 1), (Calling(noise), 3)]
)
def test_random_streams(layer, keys):
    model = after_block(MODEL, layer)
    batch = batch_of(ROWS)
    logits = []
    for call in model, pj.Jitted(model):
        random_stream = pz.RandomStream.from_base_key(jax.random.key(0))
        logits.append(call(batch, random_stream=random_stream) * batch.mask)
        assert random_stream.offset.value == keys
    ours = logits[1].order_like(logits[0])
    np.testing.assert_allclose(ours.data_array, logits[0].data_array, atol=1e-3)


@WRAPPERS
def test_fields_along_the_batch(wrap):
    vectors = stream(MODEL, batch=3)
    values = stream(MODEL, batch=3, seq=6)

    def add(x, value, _):
        return x + value

    layers = pz.nn.Sequential([Apply(add, vectors), Apply(add, values)])
    steering = pz.nn.Sequential([pj.Steer(vectors), pj.Steer(values)])
    ids, mask = padded(ROWS, "left")
    ours, expected = (
        wrap(after_block(MODEL, x))(ids, attention_mask=mask) * mask
        for x in (layers, steering)
    )
    ours = ours.order_like(expected)
    np.testing.assert_allclose(ours.data_array, expected.data_array, atol=1e-3)


@pytest.mark.costly
@WRAPPERS
def test_a_length_that_the_layer_refuses(wrap):
    def in_pairs(x):
        return x.reshape(-1, 2)[:, ::-1].reshape(-1)

    check_batch(wrap, along_seq(in_pairs), ROWS[:2])
    model = wrap(after_block(MODEL, along_seq(in_pairs)))
    with pytest.raises((TypeError, ValueError), match=f"(?s)reshape.*at {PATH} is"):
        jax.block_until_ready(model(batch_of([ROWS[0], [1, 2, 3]])))


@pytest.mark.costly
@WRAPPERS
def test_an_array_for_the_batch_in_a_closure(wrap):
    values = stream(MODEL, batch=2, seq=3)
    model = wrap(after_block(MODEL, Edit(lambda x, _: x + values)))
    batch = batch_of([[1, 2, 3], [4, 5, 6]])
    with pytest.raises(ValueError, match=f"(?s){PATH} is.*pass `batch.tokens`"):
        model(batch)
    assert model(batch.tokens).named_shape["batch"] == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x - x.untag("batch").mean(),
        lambda x, _: x + x[{"batch": 0}],
        lambda x, _: x - x.untag("batch", "seq").mean(),
    ],
)
def test_mixing_rows_on_purpose_is_refused(function):
    model = after_block(MODEL, Edit(function))
    with pytest.raises(ValueError, match=f"(?s)mixes or counts the rows.*{PATH}"):
        pj.Jitted(model)(batch_of(ROWS))


def test_the_norm_of_a_whole_array_is_each_rows_own():
    check_batch(pj.Jitted, Edit(lambda x, _: x / jnp.linalg.norm(x.data_array)))


def test_python_state_is_refused():
    random = np.random.default_rng(0)
    model = after_block(MODEL, Edit(lambda x, _: x * random.uniform()))
    with pytest.raises(TypeError, match=f"{PATH} advances"):
        pj.Jitted(model)(batch_of(ROWS))


def test_a_list_in_the_layer():
    seen = []
    model = after_block(MODEL, Apply(lambda x, own, _: own.append(x) or x, seen))
    with pytest.raises(TypeError, match=f"(?s)changes a field.*{PATH}"):
        pj.Jitted(model)(batch_of(ROWS))
    assert not seen
    model(batch_of(ROWS))
    assert len(pz.select(model).at_instances_of(Apply).get().leaf) == 3


def test_recording_inside_a_users_layer():
    model = pj.Jitted(after_block(MODEL, Gate(pj.Steer(1.0))))
    site = pz.select(model).at_instances_of(pj.Steer)
    (values,) = pj.record(site, args=(batch_of(ROWS),)).values
    (expected,) = pj.record(site, args=(named(ROWS[1]),)).values
    ours = values[{"batch": 1, "seq": pz.slice[:4]}].order_like(expected)
    np.testing.assert_allclose(ours.data_array, expected.data_array, atol=1e-4)


def test_a_second_softmax_gives_padding_no_weight():
    model = after_softmax(MODEL, pz.nn.Softmax("kv_seq"))
    ids, mask = padded(ROWS, "left")
    expected = [alone(model, row) for row in ROWS]
    assert_rows(pj.Jitted(model)(ids, attention_mask=mask), mask, expected)
    with without_cache("kv_seq"):
        check_steps(model, ROWS[1:2], 2)


@pytest.mark.full  # The next test stands for it.
def test_generation_from_the_length_at_which_a_layer_starts():
    model = after_block(MODEL, from_index(16))
    prompt = list(range(16))
    with without_cache():
        new = pj.lm.generate(model, named(prompt), max_new_tokens=3)
    tokens = new.unwrap("seq").tolist()
    assert alone(model, prompt + tokens[:-1]).argmax(1)[-3:].tolist() == tokens
    assert alone(MODEL, prompt + tokens[:-1]).argmax(1)[-3:].tolist() != tokens


@pytest.mark.costly
@pytest.mark.parametrize("kind", BY_LENGTH)
def test_generation_past_such_a_length(kind):
    with without_cache():
        check_steps(after_block(MODEL, BY_LENGTH[kind](4)), [[3, 17, 5], [9]], 3)


def test_a_length_that_is_never_met_costs_nothing():
    check_steps(after_block(MODEL, at_length(7)), [[3, 17, 5]], 2)


def test_a_layer_that_fails_on_one_token():
    model = after_block(MODEL, along_seq(lambda x: x + np.ones(len(x) - 2).sum()))
    with without_cache(f"{PATH} needs the whole text"):
        check_steps(model, [[3, 17, 5]], 2)


def projected(x, _):
    direction = stream(MODEL)
    return x - direction * (x * direction).untag("embedding").mean() / 9


def as_matrix(x, _):
    axes = *sorted(x.named_shape.keys() - {"embedding"}), "embedding"
    return pz.nx.wrap(jax.nn.relu(x.unwrap(*axes) @ np.tri(16, dtype="float32")), *axes)


def top_features(row):
    values, indices = jax.lax.top_k(row, 4)
    return jnp.zeros_like(row).at[indices].set(values)


def along_features(function):
    return Edit(lambda x, _: nmap(function)(x.untag("embedding")).tag("embedding"))


@pytest.mark.costly
@pytest.mark.parametrize(
    "layer",
    [
        Edit(projected),
        Edit(as_matrix),
        Edit(lambda x, at: nmap(jnp.where)(at > 2, x + stream(MODEL), x)),
        pz.nn.Elementwise(lambda x: jnp.clip(x, -1, 1)),
        along_features(top_features),
        along_features(lambda row: row.at[3].set(0.0) / jnp.linalg.norm(row)),
        along_features(lambda row: jnp.einsum("i,ij->j", row, jnp.eye(16)[::-1])),
    ],
)
def test_layers_for_one_position_keep_the_cache(layer):
    check_steps(pj.OnNumpy(after_block(MODEL, layer)), [[3, 17, 5], [9]], 2)


def test_verdicts_are_kept():
    model = after_block(MODEL, Edit(lambda x, _: 2 * x))
    pj.lm.generate(model, named(ROWS[1]), max_new_tokens=9)
    prompt = named(ROWS[1][::-1])
    with compiles() as seen, pj.watch() as log:
        pj.lm.generate(model, prompt, max_new_tokens=9)
    assert (seen.count, log.traces) == (0, 0)


def test_a_verdict_follows_what_the_layer_reads_at_any_length():
    settings = {"factor": 1.0}

    def factor():
        return settings["factor"]

    model = after_block(MODEL, along_seq(lambda x: x * (len(x) != 4 or factor())))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*right but slow")
        for settings["factor"] in True, -1.0:
            check_steps(model, [[3, 17, 5]], 2)


@pytest.mark.costly
@pytest.mark.parametrize("reads_label", [False, True])
def test_layers_that_differ_in_their_labels(reads_label):
    lengths = []

    def scaled(x, weight, _):
        lengths.append(x.named_shape["seq"])
        return x * weight.value

    def by_label(x, weight, _):
        return x * {("second", 4): -1.0}.get((weight.label, x.named_shape["seq"]), 1.0)

    function = by_label if reads_label else scaled
    layers = [
        Apply(function, pz.Parameter(value=2.0, label=label))
        for label in ("first", "second")
    ]
    pj.Jitted(after_block(MODEL, pz.nn.Sequential(layers)))(batch_of(ROWS))
    assert lengths.count(5) == (0 if reads_label else 1)
    check_batch(pj.Jitted, pz.nn.Sequential(layers))


@pytest.mark.costly
@pytest.mark.parametrize(
    ("prompts", "expected"), [([ROWS[0][:5]], 7), ([ROWS[0], ROWS[2]], 11)]
)
def test_a_count_of_tokens_in_generation(prompts, expected):
    count = pz.StateVariable(0)
    seen = []
    hook = pj.FromNumpy(seen.append, axes=["batch", "seq", "embedding"])
    model = after_block(MODEL, pz.nn.Sequential([Apply(count_tokens, count), hook]))
    pj.lm.generate(model, batch_of(prompts), max_new_tokens=3)
    assert count.value == sum(x.size for x in seen) // 16 == expected


def test_a_row_that_has_stopped_is_not_counted():
    prompts = batch_of([[3, 17], [9, 4]])
    first, second = pj.lm.generate(MODEL, prompts, max_new_tokens=3).data_array.tolist()
    assert first[0] not in second
    count = pz.StateVariable(0)
    model = after_block(MODEL, Apply(count_tokens, count))
    new = pj.lm.generate(model, prompts, max_new_tokens=3, stop=first[0])
    assert new.data_array.tolist() == [[first[0]] * 3, second]
    assert count.value == 2 + 4


def test_a_hook_on_a_pattern_sees_no_empty_slot():
    def count_keys(x, total, _):
        total.value = jnp.maximum(total.value, x.named_shape["kv_seq"])
        return x

    most = pz.StateVariable(0)
    with without_cache("empty slots"):
        model = after_softmax(MODEL, Apply(count_keys, most))
        pj.lm.generate(model, named([3, 17]), max_new_tokens=2)
    assert most.value == 3


def test_numpy_code_that_starts_at_some_length():
    def late(x):
        if len(x) > 3:
            x[3:] += 3

    model = after_block(MODEL, pj.FromNumpy(late, axes=["seq", "embedding"]))
    with without_cache("sees all of"):
        check_steps(model, [[3, 17, 5], [9]], 2)
    model = after_block(MODEL, pj.FromNumpy(np.tanh, axes=["embedding"]))
    check_steps(model, [[3, 17, 5], [9]], 2)


def test_a_result_that_depends_on_earlier_calls():
    def by_call(x, calls, _):
        calls.value += 1
        return x * calls.value

    calls = pz.StateVariable(0)
    model = after_block(MODEL, Apply(by_call, calls))
    with without_cache("reads a variable"):
        new = pj.lm.generate(model, named([3, 17]), max_new_tokens=3)
    text = [3, 17]
    calls.value = 0
    for _ in range(3):
        text.append(alone(model, text)[-1].argmax())
    assert new.unwrap("seq").tolist() == text[2:]


def test_a_subclass_with_its_own_call():
    @pz.pytree_dataclass(has_implicitly_inherited_fields=True)
    class Contrary(pj.lm.LanguageModel):
        def __call__(self, tokens):
            return -super().__call__(tokens)

    model = Contrary(MODEL.body, MODEL.metadata)
    with without_cache("Contrary"):
        new = pj.lm.generate(model, named(ROWS[1]), max_new_tokens=1)
    assert new.unwrap("seq").tolist() == [alone(MODEL, ROWS[1])[-1].argmin()]
    with pytest.raises(TypeError, match="each prompt alone"):
        pj.lm.generate(model, batch_of(ROWS), max_new_tokens=1)


def test_eager_generation_shows_a_layer_no_tracer():
    seen = []
    model = after_block(MODEL, Edit(lambda x, _: seen.append(x.data_array) or 2 * x))
    with pj.config(enabled=False), without_cache("eager mode"):
        pj.lm.generate(model, batch_of([[3, 17], [9]]), max_new_tokens=1)
    assert [isinstance(x, jax.core.Tracer) for x in seen] == [False, False]


@pz.pytree_dataclass
class Gate(pz.nn.Layer):
    inner: pz.nn.Layer

    def __call__(self, x, /, **side_inputs):
        return (x + self.inner(x, **side_inputs)) / 2


def test_a_users_layer_around_a_block_or_a_wrapper():
    check_batch(pj.Jitted, Gate(pj.Jitted(Edit(centre))))
    block = pz.select(MODEL).at_instances_of(TransformerBlock).get_sequence()[1]
    check_batch(pj.Jitted, Gate(block), [[3, 17, 5], [9]])
    with without_cache("holds an attention"):
        check_steps(after_block(MODEL, Gate(block)), [[3, 17]], 1)


def test_stacked_blocks():
    plain = transformer(2, use_layer_stack=True)
    stacked = pj.lm.LanguageModel(plain.body, plain.metadata)
    attention = pz.select(stacked).at_instances_of(pz.nn.Attention)
    shared = {"layerstack_axes": {"blocks": pz.nn.LayerStackVarBehavior.SHARED}}
    count = pz.StateVariable(jnp.zeros((), int), metadata=shared)
    vectors = pz.Parameter(value=stream(MODEL, blocks=2), label="vectors")
    layers = [Apply(count_tokens, count), Apply(lambda x, v, _: x + v.value, vectors)]
    model = attention.insert_after(pz.nn.Sequential(layers))
    pj.lm.generate(model, batch_of([[3, 17, 5], [9]]), max_new_tokens=2)
    assert count.value == 2 * (4 + 2)
    check_steps(model, [[3, 17, 5], [9]], 2)
