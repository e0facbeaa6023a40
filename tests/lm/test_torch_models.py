"""A model in memory loads with its own logits, or is refused. It stays as it was."""

import copy
import functools

import numpy as np
import pytest

import penzai_jit as pj

from ..helpers import assert_same, values
from .checkpoints import DYNAMIC, IDS, SETTINGS, assert_logits, reference_of

pytestmark = pytest.mark.torch


def small(name="llama", **changes):
    return reference_of(name, num_hidden_layers=2, **changes)


@pytest.mark.costly
@pytest.mark.parametrize("name", SETTINGS)
def test_a_model_in_memory_is_copied(name, tmp_path):
    reference = small(name).bfloat16()
    reference.save_pretrained(tmp_path)
    model = pj.lm.load(reference.float())
    for weight in reference.parameters():
        weight.data.zero_()
    assert_same(values(model), values(pj.lm.load(tmp_path)), 0)


def test_a_model_in_memory_that_its_config_does_not_describe():
    import torch

    reference = reference_of("llama")
    reference(torch.tensor([IDS]), output_hidden_states=True)  # That leaves hooks.
    assert_logits(pj.lm.load(reference), reference)
    mlp = reference.model.layers[1].mlp
    mlp.register_forward_hook(lambda *given: given[-1] * 0)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp .* a hook"):
        pj.lm.load(reference)
    mlp.forward = functools.wraps(mlp.forward)(lambda x: x)
    with pytest.raises(ValueError, match="a `forward` of its own"):
        pj.lm.load(reference)
    with pytest.raises(ValueError, match="has no values"):
        pj.lm.load(reference_of("llama").to("meta"))
    with pytest.raises(TypeError, match="FromTorch"):
        pj.lm.load(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="revision must be None"):
        pj.lm.load(reference, revision="main")


def test_swapped_activations_and_the_fixes_for_them():
    import torch

    reference = small()
    for block in reference.model.layers:
        block.mlp.act_fn = torch.nn.ReLU()
    with pytest.raises(
        ValueError, match=r"differ is model\.layers\.0\.mlp\.act_fn\.\n"
    ):
        pj.lm.load(reference)
    reference.config.hidden_act = "relu"
    assert_logits(pj.lm.load(reference), reference)


@pytest.mark.parametrize(
    ("name", "path", "attribute", "value"),
    [
        ("llama", "model.layers.1.self_attn", "scaling", 0.3),
        ("llama", "model.layers.1.input_layernorm", "variance_epsilon", 0.2),
        ("llama", "model.norm", "variance_epsilon", 0.2),
        ("llama", "model.rotary_emb", "attention_scaling", 1.1),
        ("llama", "model.embed_tokens", "max_norm", 0.5),  # That writes to the weight.
        ("gpt2", "transformer.h.1.attn", "scaling", 0.3),
        ("qwen3_moe", "model.layers.1.mlp.gate", "top_k", 1),
    ],
)
def test_a_changed_attribute_is_named(name, path, attribute, value):
    reference = small(name)
    setattr(reference.get_submodule(path), attribute, value)
    before = state_of(reference)
    with pytest.raises(ValueError, match=f"differ is {path}"):
        pj.lm.load(reference)
    np.testing.assert_equal(state_of(reference), before)


def test_a_changed_buffer_or_config():
    reference = small()
    reference.model.rotary_emb.inv_freq /= 2
    with pytest.raises(ValueError, match=r"differ is model\.rotary_emb\.\n"):
        pj.lm.load(reference)
    reference = small()
    reference.config.rms_norm_eps = 0.5  # The norms have read it already.
    with pytest.raises(ValueError, match=r"differ is model\.layers\.0\.input_"):
        pj.lm.load(reference, dtype="bfloat16")


def test_changes_to_transformers_itself(monkeypatch):
    import transformers

    def no_attention(module, query, *_, **__):
        return query.transpose(1, 2), None

    reference = small()
    with monkeypatch.context() as patch:
        patch.setattr("transformers.models.llama.modeling_llama.rotate_half", abs)
        with pytest.raises(ValueError, match=r"differ is model\.layers\.0\.\n"):
            pj.lm.load(reference)
    transformers.AttentionInterface.register("none_at_all", no_attention)
    reference.set_attn_implementation("none_at_all")
    with pytest.raises(ValueError, match=r"differ is model\.layers\.0"):
        pj.lm.load(reference)


def state_of(model):
    import torch

    def numbers(tensor):
        if tensor is None:
            return None
        return id(tensor), str(tensor.dtype), tensor.detach().float().numpy().copy()

    def attributes(module):
        items = vars(module).items()
        return {
            k: repr(x) for k, x in items if not k.endswith(("parameters", "buffers"))
        }

    return [
        [attributes(module) for module in model.modules()],
        [numbers(x) for x in model.buffers()],
        [(numbers(x), numbers(x.grad), x.requires_grad) for x in model.parameters()],
        model.config._attn_implementation,
        torch.get_rng_state().numpy(),
        torch.backends.mkldnn.enabled,
    ]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.filterwarnings("ignore:The activations of gemma3")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {}),
        ("gemma3_text", {"attention_dropout": 0.5}),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 8}),
    ],
)
def test_a_model_in_the_middle_of_training(name, changes):
    import torch

    reference = small(name, **changes).bfloat16().train()
    reference.set_attn_implementation("sdpa")
    reference.gradient_checkpointing_enable()
    reference.kept = reference(torch.tensor([IDS]), use_cache=False).logits
    reference.kept.sum().backward()
    before = state_of(reference)
    with torch.autocast("cpu"):
        pj.lm.load(reference, dtype="float16")
    np.testing.assert_equal(state_of(reference), before)


def test_one_buffer_under_two_names():
    import torch

    reference = small(rope_parameters=DYNAMIC, max_position_embeddings=8).bfloat16()
    for ids in IDS, IDS[:2]:  # The short text puts the first frequencies back.
        reference(torch.tensor([ids]))
    before = state_of(reference)
    pj.lm.load(reference)
    np.testing.assert_equal(state_of(reference), before)


@pytest.mark.parametrize("spread", [0, 1e-7, 1e-6])
def test_ties_among_experts(spread):
    reference = small("qwen3_moe")
    for block in reference.model.layers:
        router = block.mlp.gate.weight.data
        router[:] = router[0] + spread * router
    assert pj.lm.load(reference).metadata.vocab_size == 40


def test_a_lower_precision_for_torchs_products():
    import torch

    reference = small(hidden_size=256)
    torch.set_float32_matmul_precision("medium")
    try:
        pj.lm.load(reference)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_scores_that_magnify_rounding():
    reference = small("gpt_neox")
    for block in reference.gpt_neox.layers:
        queries_and_keys = block.attention.query_key_value.bias.data.view(4, 3, 8)[
            :, :2
        ]
        queries_and_keys[0, 0, 4:] = 1e-3
        queries_and_keys[:, 1, 4:] = 1e5
    assert pj.lm.load(reference).metadata.vocab_size == 40


def test_other_forms_of_one_model():
    import accelerate.hooks
    import torch

    reference = small()

    class Subclass(type(reference)):
        def __init__(self):
            super().__init__(reference.config)
            self.load_state_dict(reference.state_dict())

    with torch.inference_mode():
        frozen = Subclass()
    expected = values(pj.lm.load(reference))
    dispatched = copy.deepcopy(reference).double()
    for block in dispatched.model.layers:
        hook = accelerate.hooks.AlignDevicesHook("cpu")
        accelerate.hooks.add_hook_to_module(block, hook)
    for model in (
        frozen,
        dispatched,
        torch.compile(reference, backend="eager"),
        reference.model,
    ):
        assert_same(values(pj.lm.load(model)), expected, 0)
    with torch.inference_mode():
        assert_same(values(pj.lm.load(reference)), expected, 0)


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_model_with_huge_scores():
    import torch
    import transformers

    name = "EleutherAI/pythia-14m"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name).bfloat16()
    pj.lm.load(reference)
    reference.gpt_neox.layers[4].mlp.act = torch.nn.ReLU()
    with pytest.raises(
        ValueError, match=r"differ is gpt_neox\.layers\.4\.mlp\.act\.\n"
    ):
        pj.lm.load(reference)
