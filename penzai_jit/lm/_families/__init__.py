"""One module for each `model_type`, whose `build` follows transformers' code.

A module may also set:

- `PREFIX`, the attribute that holds transformers' base model, unless that is "model".
- `ACCEPTS`, the config fields that it builds and that other families refuse.
- `prepare`, which checks or respells a config's fields before transformers reads them.
- `OVERFLOWS_FLOAT16`, if its published models pass that type's range.
"""

import importlib

_MODEL_TYPES = (
    "gpt2",
    "gpt_neo",
    "gpt_neox",
    "gpt_oss",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "gemma4_unified_text",
    "olmo2",
    "olmo3",
    "phi3",
    "smollm3",
)
FAMILIES = {x: importlib.import_module(f".{x}", __name__) for x in _MODEL_TYPES}
