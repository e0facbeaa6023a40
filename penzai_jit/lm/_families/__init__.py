"""One module for each `model_type`, whose `build` follows transformers' code."""

from . import gemma2, gpt2, gpt_neox, llama, mistral, qwen2, qwen3

BUILDERS = {
    family.__name__.rpartition(".")[2]: family.build
    for family in (gpt2, gpt_neox, llama, mistral, qwen2, qwen3, gemma2)
}
