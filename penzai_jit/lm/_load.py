"""Loads a Hugging Face checkpoint as a Penzai transformer."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from penzai.models.transformer.model_parts import TransformerLM

from .._base.errors import expect
from .._base.tracebacks import hiding_frames
from ._checkpoints import adapters, modules
from ._checkpoints.config import Config, SettingError, checked_config
from ._checkpoints.files import (
    CONFIG,
    GENERATION_CONFIG,
    Fields,
    Name,
    Source,
    read_json,
)
from ._checkpoints.tensors import FileReader, Tensor, stored_tensors
from ._checkpoints.weights import Checkpoint
from ._families import FAMILIES
from ._kit import Kit
from ._layers import public
from ._meshes import check_mesh

_DTYPES = ("float32", "bfloat16", "float16")
_NO_ADAPTER = adapters.LoraAdapter({}, {}, {})

_Opened = tuple[Config, Fields | None, Checkpoint]
"""The config, the generation config and the weights."""


@public
@hiding_frames
def load(
    name: Name | Any,
    *,
    dtype: DTypeLike = "float32",
    revision: str | None = None,
    mesh: Mesh | None = None,
) -> TransformerLM:
    """Loads a pretrained language model as an ordinary Penzai `TransformerLM`.

    [The manual](checkpoints.md#families) lists the families. Only safetensors are read,
    and no code of the checkpoint's is run.

    Args:
        name: A name on the Hugging Face hub, a folder written by `save_pretrained`, or
            a transformers model, whose weights are copied. A PEFT LoRA adapter there is
            merged into its base model.
        dtype: "float32", "bfloat16" or "float16", whatever the files have. Norms always
            have float32 weights and compute in that.
        revision: A branch, tag or commit on the hub, such as Pythia's "step1000".
        mesh: Devices to [divide the weights among](guide.md#shard-it). Without it they
            are on JAX's default device, and not committed to it.

    Raises:
        ValueError: For a setting that is not implemented, or for weights that are
            missing, damaged or of another shape than the config says.
        OSError: If the files cannot be found or fetched.

    Examples:
        >>> model = pj.Jitted(pj.lm.load("distilbert/distilgpt2"))
        >>> model(tokenizer.encode("Hello, world")).named_shape
        {'seq': 3, 'vocabulary': 50257}
    """
    chosen = None
    with contextlib.suppress(TypeError, ValueError):
        chosen = np.dtype(dtype) if isinstance(dtype, (str, type, np.dtype)) else None
    ok = chosen is not None and chosen.name in _DTYPES
    expect(ok, "dtype", f"one of {', '.join(_DTYPES)}", dtype, "", ValueError)
    check_mesh(mesh)
    source = None if modules.is_module(name) else Source.checked(name, revision)
    ok = source is not None or revision is None
    expect(ok, "revision", "None for a model in memory", revision, "", ValueError)
    try:
        with FileReader() as reader:
            opened = _of_files(source, reader) if source else _of_module(name)
            config, generation, weights = opened
            family = FAMILIES[config.model_type]
            model = family.build(Kit(config, weights, np.dtype(dtype), mesh))
    except SettingError as error:
        raise ValueError(f"{source or 'The model'} {error}") from None
    weights.check_all_read()
    texts = config.to_json_string(), json.dumps(generation) if generation else None
    metadata = dataclasses.replace(
        model.metadata, config=texts[0], generation_config=texts[1]
    )
    return dataclasses.replace(model, metadata=metadata)


def _of_module(model: Any) -> _Opened:
    modules.check_plain(model)
    config = checked_config(model.config.to_dict(), FAMILIES)
    generation = getattr(model, "generation_config", None)
    tensors = functools.partial(modules.tensors_of, model)
    weights = Checkpoint("The model", tensors, _NO_ADAPTER)
    return config, generation and json.loads(generation.to_json_string()), weights


def _of_files(source: Source, reader: FileReader) -> _Opened:
    base, adapter = source, _NO_ADAPTER
    if (options := adapters.adapter_config(source)) is not None:
        adapters.check_options(source, options)
        if not adapters.is_beside_base(source):
            base = adapters.base_of(source, options)
        adapter = adapters.read_adapter(source, options, reader)
    folder = base.settings()
    if (fields := read_json(folder / CONFIG)) is None:
        raise FileNotFoundError(
            f"{base} has no {CONFIG}. Pass a folder that `save_pretrained` wrote."
        )
    config, chosen = (
        checked_config(fields, FAMILIES),
        fields.get("transformers_weights"),
    )
    tensors: Callable[[], Iterable[Tensor]]
    tensors = functools.partial(stored_tensors, base, chosen, reader)
    generation = read_json(folder / GENERATION_CONFIG)
    return config, generation, Checkpoint(base, tensors, adapter)
