"""Each family has transformers' logits and greedy tokens, and gets regions."""

import pickle

import jax
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer import model_parts, sampling_mode

import penzai_jit as pj
from penzai_jit.demo._models import knock_out_head

from .checkpoints import (
    IDS,
    LINEAR,
    LLAMA3,
    SETTINGS,
    as_matrix,
    assert_logits,
    logits_of,
    reference_of,
)
from .edits import named

pytestmark = pytest.mark.torch

TOKENS = pz.nx.wrap(np.array(IDS, np.int32), "seq")


@pytest.fixture(scope="module", params=SETTINGS)
def pair(request, tmp_path_factory):
    reference = reference_of(request.param)
    folder = tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    return pj.lm.load(folder), reference


@pytest.mark.costly("gpt2", "gpt_neox", "llama", "gemma3_text", "gpt_oss", "gpt_neo")
def test_logits_and_regions(pair):
    model, reference = pair
    assert isinstance(model, model_parts.TransformerLM)
    fields = reference.config.to_dict()
    kinds = fields.get("layer_types") or fields.get("attention_layers") or [0] * 4
    with pj.watch() as log:
        logits = pj.Jitted(pickle.loads(pickle.dumps(model)))(TOKENS)
    np.testing.assert_allclose(as_matrix(logits), logits_of(reference), atol=1e-3)
    assert log.compiles == 2 + len(set(kinds))
    for block in {kinds.index(kind) for kind in kinds}:
        knock_out_head(pj.Jitted(model), block, 0)(TOKENS)
    with pj.watch() as log:
        moved = knock_out_head(pj.Jitted(model), 3, 1)(TOKENS)
    assert log.compiles == 0
    assert not np.allclose(as_matrix(moved), as_matrix(logits), atol=1e-3)


def test_logits_without_compiling(pair):
    assert_logits(*pair)


@pytest.mark.costly
def test_with_a_cache(pair):
    model, reference = pair
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(
        model, 16, {}, pad_id=-1
    )
    step = pj.Jitted(cached)
    found = [as_matrix(step(TOKENS[{"seq": pz.slice[i : i + 3]}])) for i in (0, 3, 6)]
    np.testing.assert_allclose(np.concatenate(found), logits_of(reference), atol=1e-3)


@pytest.mark.costly
def test_greedy_tokens(pair):
    import torch

    model, reference = pair
    prompts = [IDS, IDS[4:6]]
    ours = pj.lm.generate(
        model, [pz.nx.wrap(np.array(x), "seq") for x in prompts], max_new_tokens=12
    )
    reference.generation_config.eos_token_id = None
    for row, prompt in zip(ours.unwrap("batch", "seq"), prompts, strict=True):
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        theirs = reference.generate(ids, attention_mask=mask, max_new_tokens=12)
        assert row.tolist() == theirs[0, len(prompt) :].tolist()


@pytest.mark.full  # `test_logits_and_regions` stands for it.
def test_gradients(pair):
    """The entries are sorted, as the two sides lay their weights out differently."""
    import torch

    model, reference = pair
    reference.get_input_embeddings().padding_idx = None  # Its row has no gradient.
    ids = torch.tensor([IDS])
    loss = torch.nn.functional.cross_entropy(reference(ids).logits[0, :-1], ids[0, 1:])
    theirs = torch.autograd.grad(loss, list(reference.parameters()), allow_unused=True)
    unbound, weights = pz.unbind_params(pj.Jitted(model), freeze=True)
    ours = jax.grad(lambda x: pj.lm.loss(pz.bind_variables(unbound, x), TOKENS))(
        weights
    )
    entries = np.concatenate([np.ravel(x) for x in jax.tree.leaves(ours)])
    expected = np.concatenate([x.numpy().ravel() for x in theirs if x is not None])
    np.testing.assert_allclose(np.sort(entries), np.sort(expected), 2e-3, 2e-5)


@pytest.mark.full  # `test_logits_and_regions` stands for it.
def test_another_length_in_a_bucket_compiles_nothing(pair):
    model, reference = pair
    bucketed = pj.Bucketed(pj.Jitted(model))
    bucketed(named(IDS[:6]))
    tokens = named(IDS[:7])
    with pj.watch() as log:
        logits = as_matrix(bucketed(tokens))
    assert log.compiles == 0
    np.testing.assert_allclose(logits, logits_of(reference, IDS[:7]), atol=1e-3)


@pytest.mark.full  # `test_logits_and_regions` stands for it.
def test_on_torch(pair):
    model, reference = pair
    logits = as_matrix(pj.OnTorch(model)(TOKENS))
    np.testing.assert_allclose(logits, logits_of(reference), atol=1e-3)


def test_tied_embeddings_are_one_parameter(pair):
    model, reference = pair
    head = pz.select(model).at_instances_of(pz.nn.Linear).get_sequence()[-1]
    is_tied = head.weights is model.body.sublayers[0].table.embeddings
    assert is_tied == reference.config.tie_word_embeddings
    values = [param.value.data_array for param in pz.unbind_params(model)[1]]
    assert sum(x.size for x in values) == reference.num_parameters()
    assert not any(x.committed for x in values)


@pytest.mark.parametrize(
    ("name", "rope", "limit"),
    [
        ("llama", {"rope_type": "default"}, 64),
        ("llama", LLAMA3, 64),
        ("llama", LINEAR | {"factor": 4.0}, 256),
        ("gpt_neox", LINEAR | {"factor": 1.5}, 96),
        ("gpt2", LINEAR, 64),
        ("llama", LINEAR | {"original_max_position_embeddings": 16}, 64),
        ("gemma3_text", {"full_attention": LINEAR, "sliding_attention": LINEAR}, 64),
    ],
)
def test_the_limit_of_each_kind_of_rope(tmp_path, name, rope, limit):
    changes = {"rope_parameters": dict(rope), "max_position_embeddings": 64}
    reference_of(name, num_hidden_layers=1, **changes).save_pretrained(tmp_path)
    assert pj.lm.load(tmp_path).metadata.max_positions == limit


def test_linear_rope_generates_past_the_unscaled_limit(tmp_path):
    import torch

    changes = {"rope_parameters": LINEAR | {"factor": 4.0}, "num_hidden_layers": 1}
    reference = reference_of("mistral", max_position_embeddings=64, **changes)
    reference.save_pretrained(tmp_path)
    prompt = np.arange(3, 23)
    ours = pj.lm.generate(
        pj.lm.load(tmp_path), pz.nx.wrap(prompt, "seq"), max_new_tokens=50
    )
    reference.generation_config.eos_token_id = None
    ids = torch.tensor(prompt[None])
    theirs = reference.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=50
    )
    assert ours.unwrap("seq").tolist() == theirs[0, 20:].tolist()


@pytest.mark.costly
@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "EleutherAI/gpt-neo-125m",
    ],
)
def test_real_weights(name):
    import transformers

    text = "When Mary and John went to the store, John gave a drink to"
    tokens = pj.lm.load_tokenizer(name).encode(text)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    assert tokens.unwrap("seq").tolist() == ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    logits = pj.Jitted(pj.lm.load(name))(tokens)
    np.testing.assert_allclose(as_matrix(logits), logits_of(reference, ids), atol=1e-3)
