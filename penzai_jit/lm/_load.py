"""Loads a Hugging Face checkpoint as a Penzai transformer."""

import contextlib
import os

import numpy as np
from jax.typing import DTypeLike
from penzai.models.transformer.model_parts import TransformerLM

from .._base.errors import expect, require
from . import _files, _settings
from ._families import BUILDERS
from ._kit import Kit
from ._layers import public
from ._weights import Checkpoint

_DTYPES = ("float32", "bfloat16", "float16")


@public
def load(name: _files.Name, *, dtype: DTypeLike = "float32") -> TransformerLM:
    """Loads a pretrained language model as an ordinary Penzai `TransformerLM`.

    The families are GPT-2, GPT-NeoX (Pythia), Llama, Mistral, Qwen2, Qwen3 and Gemma 2.
    The weights are on JAX's default device, and not committed to it. Only safetensors
    are read, and no code of the checkpoint's is run.

    Args:
        name: A name on the Hugging Face hub, or a folder written by `save_pretrained`.
        dtype: "float32", "bfloat16" or "float16", whatever the files have. Norms always
            have float32 weights and compute in that.

    Raises:
        ValueError: For a setting that is not implemented, or for weights that are
            missing, damaged or of another shape than the config says.
        OSError: If the files cannot be found or fetched.

    Examples:
        >>> model = pj.Jitted(pj.lm.load("distilbert/distilgpt2"))
        >>> model(tokenizer.encode("Hello, world")).named_shape
        {'seq': 3, 'vocabulary': 50257}
    """
    _files.check_name(name)
    chosen = None
    with contextlib.suppress(TypeError, ValueError):
        chosen = np.dtype(dtype) if isinstance(dtype, (str, type, np.dtype)) else None
    ok = chosen is not None and chosen.name in _DTYPES
    expect(ok, "dtype", f"one of {', '.join(_DTYPES)}", dtype, "", ValueError)
    name = os.fspath(name)
    try:
        config = _config(name)
        weights = Checkpoint(name)
        model = BUILDERS[config.model_type](Kit(config, weights, np.dtype(dtype)))
    except _settings.UnsupportedSettingError as error:
        raise ValueError(f"{name} {error}") from None
    weights.warn_of_unread()
    return model


def _config(name: str) -> _settings.Config:
    transformers, fields = require("transformers", "lm"), _files.read_config(name)
    family = fields.pop("model_type", None)
    if not isinstance(family, str) or family not in BUILDERS:
        _settings.refuse("model_type", family, f"one of {', '.join(BUILDERS)}")
    _settings.check_common(fields)
    for field in ("dtype", "torch_dtype"):  # The files say what they hold.
        fields.pop(field, None)
    try:
        return transformers.AutoConfig.for_model(family, **fields)
    except Exception as error:  # Its checks raise classes of their own.
        raise ValueError(
            f"{name} has a config.json that is not valid: {error}"
        ) from error
