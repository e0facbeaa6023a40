"""One module for each `model_type`, whose `build` follows transformers' code.

A module's `PREFIX` is the attribute that holds transformers' base model, unless that is
"model". It sets `OVERFLOWS_FLOAT16` if its published models pass that type's range.
"""

from . import (
    gemma2,
    gemma3_text,
    gpt2,
    gpt_neox,
    llama,
    mistral,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
)

FAMILIES = {
    "gpt2": gpt2,
    "gpt_neox": gpt_neox,
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "gemma2": gemma2,
    "gemma3_text": gemma3_text,
    "olmo2": olmo2,
    "phi3": phi3,
}
