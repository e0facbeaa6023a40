"""Gemma 4, whose blocks hand values to one another beside the stream."""

import pickle

import jax
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock
from penzai.toolshed.gradient_checkpointing import Checkpointed

import penzai_jit as pj
from penzai_jit.lm._model import output_head

from ..helpers import compiles
from ..xla.test_sharding import mesh_of
from .checkpoints import IDS, SIZES, as_matrix, assert_logits, logits_of, reference_of
from .edits import Edit, alone, assert_rows, batch_of, by_position, centre, named
from .gemma4 import SETTINGS
from .hooks import Hooked, as_numpy

pytestmark = pytest.mark.torch

TOKENS = named(IDS)
ROWS = [IDS[:5], IDS[5:8]]


def loaded(name, folder, **changes):
    reference = reference_of(name, **changes)
    reference.save_pretrained(folder)
    return pj.lm.load(folder), reference


@pytest.fixture(scope="module", params=SETTINGS)
def pair(request, tmp_path_factory):
    return loaded(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    return loaded("gemma4_text", tmp_path_factory.mktemp("model"))


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=1e-3)


def test_logits(pair):
    model, reference = pair
    assert_logits(pickle.loads(pickle.dumps(model)), reference)


@pytest.mark.costly
def test_greedy_tokens(pair):
    import torch

    model, reference = pair
    ours = pj.lm.generate(model, [named(x) for x in ROWS], max_new_tokens=6)
    reference.generation_config.eos_token_id = None
    for row, prompt in zip(ours.unwrap("batch", "seq"), ROWS, strict=True):
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        theirs = reference.generate(ids, attention_mask=mask, max_new_tokens=6)
        assert row.tolist() == theirs[0, len(prompt) :].tolist()


@pytest.mark.full  # `test_linearize.py` compares derivatives too.
def test_gradients(pair):
    import torch

    model, reference = pair
    ids = torch.tensor([IDS])
    reference.zero_grad()
    reference(ids, labels=ids).loss.backward()
    slots, weights = pz.unbind_params(pj.Jitted(model), freeze=True)
    gradients = jax.grad(lambda x: pj.lm.loss(pz.bind_variables(slots, x), TOKENS))(
        weights
    )
    by_label = {x.label.removeprefix("transformer/"): x.value for x in gradients}
    base = reference.model
    pairs = {"block_1/attention/key.weights": base.layers[1].self_attn.k_proj}
    if hasattr(base, "per_layer_model_projection"):
        pairs["per_layer_inputs/projection.weights"] = base.per_layer_model_projection
    for label, module in pairs.items():
        close(by_label[label].data_array.reshape(-1, 32), module.weight.grad)


@pytest.mark.costly
def test_saving_and_a_module_in_memory(pair, tmp_path):
    import transformers

    model, reference = pair
    pj.lm.save(pj.lm.at(model, "v").deselect(), tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    close(logits_of(saved), logits_of(reference))
    assert_logits(pj.lm.load(reference), reference)


def test_saving_refuses_a_shared_weight_that_came_apart(tmp_path):
    model, _ = loaded("gemma4_unified_text", tmp_path)
    keys = pz.select(model).at_instances_of(pz.Parameter)
    keys = keys.where(lambda x: "block_1/attention/key/Linear" in x.label)
    apart = keys.pick_nth_selected(1).apply(
        lambda x: pz.Parameter(value=2 * x.value, label="own")
    )
    with pytest.raises(ValueError, match=r"two layers that share .*k_proj"):
        pj.lm.save(apart, tmp_path)


@pytest.mark.full  # `test_logits` stands for it.
def test_a_checkpoint_with_a_vision_tower(tmp_path):
    import transformers

    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.Gemma4Config(
        text_config=SIZES | SETTINGS["gemma4_text"],
        vision_config=tower | {"position_embedding_size": 4},
    )
    reference = transformers.Gemma4ForConditionalGeneration(config).eval()
    reference.model.language_model.load_state_dict(
        reference_of("gemma4_text").model.state_dict()
    )
    reference.save_pretrained(tmp_path)
    assert_logits(pj.lm.load(tmp_path), reference)
    assert_logits(pj.lm.load(reference), reference)


def test_an_edit_to_shared_values_reaches_the_blocks_that_reuse_them(sharing):
    model, reference = sharing
    hooked = Hooked(reference)
    norm = hooked.blocks[1].attention.v_norm
    edited = pj.lm.at(model, "v", block=1).insert_after(pj.Steer(1.0))
    expected = hooked.run(IDS, after=[(norm, lambda x: x + 1)])
    close(as_matrix(pj.OnNumpy(edited)(TOKENS)), expected)
    assert pj.lm.at(model, "v").count() == 2
    with pytest.raises(ValueError, match=r"Block 3 has no site 'k'.\n.*reuses the"):
        pj.lm.at(model, "k", block=3)


def test_a_model_without_the_block_that_stores(sharing):
    blocks = pz.select(sharing[0]).at_instances_of(TransformerBlock)
    shorter = blocks.pick_nth_selected(0).remove_from_parent()
    with pytest.raises(ValueError, match="reads 'keys of sliding_attention'"):
        pj.OnNumpy(shorter)(TOKENS)


@pytest.mark.full  # `test_greedy_tokens` stands for it.
def test_blocks_of_one_kind_share_a_program(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 5
    changes = {"num_hidden_layers": 10, "num_kv_shared_layers": 4, "layer_types": kinds}
    model, reference = loaded("gemma4_text", tmp_path, **changes)
    with compiles() as seen:
        logits = pj.Jitted(model)(TOKENS)
    close(as_matrix(logits), logits_of(reference))
    # Each of the two kinds has plain, storing and reusing blocks. The rest are the two
    # embeddings and the head.
    assert seen.count == 6 + 3

    def steered(block):
        site = pj.lm.at(pj.Jitted(model), "resid_post", block)
        return site.insert_after(pj.Steer(1.0))(TOKENS)

    steered(0)
    with compiles() as seen:
        steered(7)
    assert seen.count == 0


@pytest.mark.full  # `test_greedy_tokens` stands for it.
@pytest.mark.parametrize("function", [by_position, centre])
@pytest.mark.filterwarnings("ignore:.*so a cache would give other tokens")
def test_a_users_layer_in_padded_batches_and_generation(sharing, function):
    model = pj.lm.at(sharing[0], "attn_out", block=2).insert_after(Edit(function))
    batch = batch_of(ROWS)
    expected = [
        alone(pj.lm.LanguageModel(pj.Jitted(model.body), model.metadata), x)
        for x in ROWS
    ]
    assert_rows(pj.Jitted(model)(batch), batch.mask, expected)
    row = list(ROWS[1])
    for step in pj.lm.generate_steps(model, named(row), max_new_tokens=2):
        close(as_matrix(step.logits)[0], as_matrix(pj.OnNumpy(model)(named(row)))[-1])
        row.append(int(step.tokens.data_array[0]))


@pytest.mark.full  # `test_greedy_tokens` stands for it.
def test_a_new_length_compiles_nothing(sharing):
    model, reference = sharing
    model = pj.Bucketed(pj.Jitted(model), sizes=(16,))

    def use(tokens):
        pj.lm.logit_attribution(model, tokens, 7)
        pj.lm.activations(
            model, tokens, "embed", measure=lambda x: x[{"seq": -1, "vocabulary": 3}]
        )
        return model(tokens)

    use(named(IDS[:7]))
    with compiles() as seen:
        logits = use(TOKENS)
    assert seen.count == 0
    close(as_matrix(logits), logits_of(reference))


@pytest.mark.full  # `test_logits` stands for it.
@pytest.mark.parametrize("wrap", [pj.Jitted, Checkpointed, pj.OnTorch])
def test_blocks_in_wrappers_of_their_own(sharing, wrap):
    model, reference = sharing
    wrapped = pz.select(model).at_instances_of(TransformerBlock).apply(wrap)
    close(as_matrix(pj.Jitted(wrapped)(TOKENS)), logits_of(reference))


@pytest.mark.full  # `test_logits` stands for it.
def test_sixteen_bits(pair):
    _, reference = pair
    model = pj.Jitted(pj.lm.load(reference, dtype="bfloat16"))
    logits = model(TOKENS)
    assert logits.dtype == "bfloat16"
    # A near tie can send one token to another expert.
    assert np.median(np.abs(as_matrix(logits) - logits_of(reference))) < 0.05


@pytest.mark.full  # `test_sites_of_families.py` adds the shares up.
def test_the_share_of_a_per_layer_branch(sharing):
    model, reference = sharing
    hooked = Hooked(reference)
    added = []
    last = hooked.blocks[-1].module
    hooked.run(IDS, after=[(last.post_per_layer_input_norm, added.append)])
    read = reference.lm_head.weight[7] * hooked.final_norm.weight * last.layer_scalar
    expected = (added[0][0] @ read.detach()).numpy() / hooked.sites(IDS)["final_scale"]
    shares = pj.lm.logit_attribution(pj.Jitted(model), TOKENS, 7)
    close(as_numpy(shares["per_layer"], "final_scale")[-1], expected)


@pytest.mark.full  # tests/lm/test_meshes.py has other families.
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh(pair, kind):
    _, reference = pair
    model = pj.lm.load(reference, mesh=mesh_of(kind))
    close(as_matrix(pj.Jitted(model)(TOKENS)), logits_of(reference))
    ours, expected = (
        pj.lm.generate(x, TOKENS, max_new_tokens=2) for x in (model, pair[0])
    )
    assert ours.data_array.tolist() == expected.data_array.tolist()


@pytest.mark.full  # tests/lm/test_log_probs.py has other models.
def test_log_probs_in_tiles_and_a_sweep(sharing, monkeypatch):
    model, reference = sharing
    model = pj.Jitted(model)
    monkeypatch.setattr(output_head, "_TILE_LOGITS", 1)
    monkeypatch.setattr(output_head, "_NARROWEST_TILE", 16)
    _, head = output_head.split_at_head(model.body.body, token_count=9, size=40)
    assert head is not None
    expected = jax.nn.log_softmax(logits_of(reference))[np.arange(8), np.array(IDS[1:])]
    close(pj.lm.log_probs(model, TOKENS).unwrap("seq")[1:], expected)

    def steer(site, strength):
        return pz.nn.Sequential([site, pj.Steer(strength)])

    def measure(logits):
        return logits[{"seq": -1, "vocabulary": 3}]

    sites = pj.lm.at(model, "v", block=0)
    table = pj.sweep(sites, steer, values=[0.0, 1.0], args=(TOKENS,), measure=measure)
    steered = measure(sites.insert_after(pj.Steer(1.0))(TOKENS)).unwrap()
    close(table.unwrap("site", "value")[0], [logits_of(reference)[-1, 3], steered])
