"""Loads Hugging Face checkpoints as Penzai transformers."""

import os
import types
from types import ModuleType
from typing import Any

from penzai.models.transformer.model_parts import TransformerLM
from penzai.models.transformer.variants import gpt_neox, llamalike_common

from .._base.aliases import Args
from .._base.errors import expect, require
from .._base.exports import named_in


def import_transformers() -> ModuleType:
    require("torch", "pretrained")
    return require("transformers", "pretrained")


@named_in("penzai_jit.demo")
def load_pretrained(name: str | os.PathLike[str]) -> TransformerLM:
    """Loads a Llama or GPT-NeoX checkpoint as a float32 Penzai `TransformerLM`.

    Args:
        name: A name on the Hugging Face hub, or a folder written by `save_pretrained`.

    Raises:
        ValueError: If Penzai's transformer cannot compute what the checkpoint asks for,
            such as scaled RoPE or Llama biases.
        ImportError: If the `pretrained` extra is not installed.

    Examples:
        >>> model = pj.demo.load_pretrained("EleutherAI/pythia-14m")
    """
    is_name = isinstance(name, (str, os.PathLike))
    expect(is_name, "name", "a model's name on the hub, or a folder", name)
    transformers = import_transformers()
    name = os.fspath(name)
    config = transformers.AutoConfig.from_pretrained(name)
    _check(name, config)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    # Penzai's converters read the names that transformers 4 used. They also refuse any
    # setting that they have not heard of, so `_check` takes over that job.
    rope = config.rope_parameters
    model.config = types.SimpleNamespace(
        **config.to_dict() | {"rope_theta": rope["rope_theta"], "sliding_window": None},
        to_dict=dict,
    )
    if config.model_type == "llama":
        return llamalike_common.llamalike_from_huggingface_model(model)
    model.config.rotary_emb_base = rope["rope_theta"]
    model.config.rotary_pct = rope.get("partial_rotary_factor", 1.0)
    weights = model.state_dict()
    weights["embed_out.weight"] = model.get_output_embeddings().weight.detach()
    model.state_dict = lambda: weights
    return gpt_neox.gpt_neox_from_huggingface_model(model)


def _check(name: str, config: Any) -> None:
    supported: dict[str, Args]
    if config.model_type == "llama":
        supported = {
            "hidden_act": ("silu",),
            "attention_bias": (False,),
            "mlp_bias": (False,),
            "head_dim": (config.hidden_size // config.num_attention_heads,),
            "partial_rotary_factor": (1.0,),
        }
    elif config.model_type == "gpt_neox":
        supported = {
            "hidden_act": ("gelu", "gelu_new", "relu", "silu"),
            "attention_bias": (True,),
            "use_parallel_residual": (True,),
        }
    else:
        raise ValueError(
            f"{name} is a {config.model_type} model, but only Llama and GPT-NeoX "
            "models can be loaded. Try HuggingFaceTB/SmolLM2-135M-Instruct or "
            "EleutherAI/pythia-14m."
        )
    supported["rope_type"] = ("default",)
    settings = config.to_dict() | config.rope_parameters
    for key, allowed in supported.items():
        if settings.get(key, allowed[0]) not in allowed:
            scaled = " (scaled RoPE)" if key == "rope_type" else ""
            raise ValueError(
                f"{name} has {key}={settings[key]!r}{scaled}, which Penzai's "
                "transformer does not implement. Choose a model with "
                f"{key}={allowed[0]!r}."
            )
