"""Sample models. `python -m penzai_jit.demo` shows `Jitted` at work on them."""
