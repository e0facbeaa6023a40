"""Sample models. `python -m penzai_jit.demo` shows `Jitted` at work on them."""

from ._pretrained import load_pretrained

__all__ = ["load_pretrained"]
