"""With a state for each DeltaNet, generation and scores are those of plain calls."""

import contextlib

import jax
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._trace.history import bucketing
from penzai_jit.lm._generation.feeder import Feeder, Piece
from penzai_jit.lm._model.convolution import CausalConvolution
from penzai_jit.lm._model.delta_net import DeltaRule
from penzai_jit.lm._scoring import batches

from ..helpers import compiles
from . import edits, test_score
from .checkpoints import DYNAMIC, as_matrix, logits_of
from .edits import Edit
from .qwen3_5_models import DENSE, MOE, loaded, reference, text

pytestmark = pytest.mark.torch

PROMPTS = [text(40), text(1), text(2)]
UNCACHED = "calls the model on the whole text"


def plain_calls(model):
    on_numpy = pj.OnNumpy(model)

    def logits_for(ids):
        with bucketing.holding(True):  # No advice about the many lengths.
            return as_matrix(on_numpy(edits.named(ids)))

    return logits_for


def assert_steps(model, logits_for, prompts=PROMPTS, *, count=4, stop=()):
    """Compares each step with a whole text's last logits. Returns the new tokens."""
    steps = pj.lm.generate_steps(
        model, list(map(edits.named, prompts)), max_new_tokens=count, stop=stop
    )
    new = [[] for _ in prompts]
    for step in steps:
        logits = pj.to_numpy(step.logits, "batch", "seq", "vocabulary")
        tokens = pj.to_numpy(step.tokens, "batch", "seq")
        for row, prompt in enumerate(prompts):
            if set(new[row]).isdisjoint(stop):
                expected = logits_for(prompt + new[row])[-1]
                np.testing.assert_allclose(logits[row, 0], expected, atol=5e-4)
                new[row].append(int(tokens[row, 0]))
    return new


@pytest.mark.costly(f"OnNumpy-{MOE}")
@pytest.mark.parametrize("name", [DENSE, MOE])
@pytest.mark.parametrize("wrap", [pj.OnNumpy, pj.OnTorch, pj.Jitted])
def test_ragged_prompts_and_rows_that_stop(name, wrap):
    source = reference(name)
    model = wrap(loaded(name))
    new = assert_steps(model, lambda ids: logits_of(source, ids))
    stopped = assert_steps(model, lambda ids: logits_of(source, ids), stop=new[0][:1])
    assert len(stopped[0]) == 1 < max(map(len, stopped))


@pytest.mark.full  # The test above stands for it.
def test_greedy_tokens_past_the_first_cache_and_other_prompts_compile_nothing():
    import torch

    source = reference(DENSE)
    source.generation_config.eos_token_id = None
    model = loaded(DENSE)
    ours = pj.lm.generate(model, edits.named(text(9)), max_new_tokens=140)
    theirs = source.generate(torch.tensor([text(9)]), max_new_tokens=140)
    assert ours.unwrap("seq").tolist() == theirs[0, 9:].tolist()
    prompts = [edits.named(text(length)) for length in (1, 12)]
    with compiles() as seen:
        for prompt in prompts:
            pj.lm.generate(model, prompt, max_new_tokens=3)
    assert not seen.count


@pytest.mark.full  # The first test stands for it.
def test_prompts_that_are_fed_again_start_afresh():
    """Past its limit, a dynamic RoPE changes at each step."""
    rope = DYNAMIC | {"partial_rotary_factor": 0.5}
    source = reference(DENSE, rope_parameters=rope, max_position_embeddings=6)
    model = pj.lm.load(source)
    assert_steps(pj.OnNumpy(model), plain_calls(model), [text(5), text(1)])


@pytest.mark.full  # The first test stands for it.
def test_delta_nets_in_a_layer_stack():
    kinds = "linear_attention", "linear_attention", "full_attention"
    source = reference(DENSE, layer_types=kinds)
    model = pj.lm.load(source)
    embedding, first, second, *rest = model.body.sublayers
    unbound, _ = pz.unbind_params(first)

    def stacked(one, other):
        value = pz.nx.stack([one.value, other.value], "blocks")
        return pz.ParameterValue(value=value, label=one.label)

    pairs = (pz.unbind_params(block, freeze=True)[1] for block in (first, second))
    stack = pz.nn.LayerStack(
        stacked_sublayers=pz.bind_variables(unbound, list(map(stacked, *pairs))),
        stack_axis="blocks",
        stack_axis_size=2,
    )
    body = pz.nn.Sequential([embedding, stack, *rest])
    model = pj.lm.LanguageModel(body, model.metadata)
    assert_steps(model, lambda ids: logits_of(source, ids))


def _inside(cls, layer, index=0):
    def edit(model):
        selection = pz.select(model).at_instances_of(cls).pick_nth_selected(index)
        return selection.insert_after(layer)

    return edit


def _after_the_rule(layer):
    return lambda model: pj.after(pz.select(model).at_instances_of(DeltaRule), layer)


@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class OwnDeltaNet(pj.lm.GatedDeltaNet):
    pass


def _subclassed(model):
    selection = pz.select(model).at_instances_of(pj.lm.GatedDeltaNet)
    return selection.apply(lambda x: OwnDeltaNet(**vars(x)))


def _without_convolutions(model):
    return pz.select(model).at_instances_of(CausalConvolution).set(pz.nn.Identity())


def _with_fewer_heads(model):
    block = pz.select(model).at(lambda x: x.body.sublayers[1])
    weights = block.at_instances_of(pz.Parameter)
    return weights.where(lambda x: "heads" in x.value.named_shape).apply(
        lambda x: pz.Parameter(value=x.value[{"heads": pz.slice[:2]}], label=x.label)
    )


CACHEABLE = {
    "steer": _inside(pz.nn.Linear, pj.Steer(1.0, positions=[1, 41]), index=1),
    "by position": _inside(CausalConvolution, Edit(edits.by_position), index=2),
    "after the rule": _after_the_rule(Edit(edits.by_position)),
    "at a site": lambda x: pj.lm.at(x, "z", block=0).insert_after(lambda z: 2 * z),
    "fewer heads": _with_fewer_heads,
}
UNCACHEABLE = {
    "centre": _inside(CausalConvolution, Edit(edits.centre), index=1),
    "in the norm": _inside(pz.nn.RMSStandardize, Edit(edits.running_sum), index=1),
    "by index": _after_the_rule(Edit(edits.by_index)),
    "sum at a site": lambda x: pj.lm.at(x, "z", block=0).insert_after(
        Edit(edits.running_sum)
    ),
    "subclass": _subclassed,
    "no convolutions": _without_convolutions,
}
EDITS = CACHEABLE | UNCACHEABLE


def expecting(name, warning):
    if name in CACHEABLE:
        return contextlib.nullcontext()
    return pytest.warns(UserWarning, match=warning)


@pytest.mark.full  # tests/lm/test_user_layers.py stands for it.
@pytest.mark.parametrize("name", EDITS)
def test_edits_inside_a_delta_net(name):
    model = EDITS[name](loaded(DENSE))
    with expecting(name, UNCACHED):
        assert_steps(pj.OnNumpy(model), plain_calls(model), [text(4), text(2)], count=2)


@pytest.mark.full  # tests/lm/test_user_layers.py stands for it.
@pytest.mark.parametrize("name", EDITS)
def test_those_edits_in_a_padded_batch(name):
    model = EDITS[name](loaded(DENSE))
    rows = [text(4), text(2)]
    ids, mask = edits.padded(rows, "left")
    logits = pj.OnNumpy(model)(ids, attention_mask=mask)
    edits.assert_rows(logits, mask, list(map(plain_calls(model), rows)))


@pytest.mark.full  # tests/lm/test_score.py stands for it.
@pytest.mark.parametrize("name", ["steer", "by position", "centre"])
def test_scores(name):
    model = EDITS[name](loaded(DENSE))
    prompts = [*test_score.PROMPTS, ""]
    answers = [*test_score.ANSWERS, ["big world"]]
    with expecting(name, test_score.UNCACHED):
        found = test_score.score(pj.OnNumpy(model), prompts, answers)
    expected = test_score.by_hand(test_score.plain_calls(model), prompts, answers)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_large_states_get_few_rows():
    pairs = [batches.Pair((i, j), [1, 2], [3]) for i in range(9) for j in range(9)]
    plan = list(batches.regrouped(pairs, 100, state_bytes=1 << 28))
    calls = [call for batch in plan for call in (batch, *batch.turns)]
    assert max(len(call.pairs) for call in calls) == 4
    scored = [x for batch in plan for turn in batch.turns for x in turn.pairs if x]
    assert sorted(scored) == pairs


@pytest.mark.full  # tests/lm/test_sixteen_bits.py stands for it.
def test_the_state_of_a_sixteen_bit_model_is_float32():
    model = pj.lm.load(reference(DENSE), dtype="bfloat16")
    feeder = Feeder(pj.OnNumpy(model), model, ["batch"])
    feeder.start({"batch": 1}, 8)
    piece = Piece(np.array([text(4)]), np.arange(4)[None], np.array([4]))
    feeder.run(piece, is_prompt=True, by_rows=False)
    _, *states = feeder.contents()
    arrays = jax.tree.leaves(states)
    assert [x.dtype for x in arrays] == [np.float32] * 4
    assert sum(x.nbytes for x in arrays) == feeder.state_bytes()
    assert np.any(arrays[-1] != arrays[-1].astype("bfloat16"))
