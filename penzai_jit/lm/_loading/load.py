"""Loads a Hugging Face checkpoint as a Penzai transformer."""

import contextlib
import dataclasses
import functools
import json

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from penzai.models.transformer.model_parts import TransformerLM

from ..._base.errors import expect, require
from ..._base.tracebacks import hiding_frames, warn
from .._checkpoints import adapters, modules
from .._checkpoints.adapter_options import check_options
from .._checkpoints.changes import Changes
from .._checkpoints.config import blaming, checked_config, text_fields
from .._checkpoints.files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Fields, Name
from .._checkpoints.sources import Source
from .._checkpoints.tensors import FileReader, stored_tensors
from .._checkpoints.weights import Checkpoint
from .._families import FAMILIES
from .._families.kit import Kit
from .._model.layers import public
from .._model.meshes import check_mesh
from .module_check import check_module
from .module_copies import without_adapters

_DTYPES = ("float32", "bfloat16", "float16")
_ANOTHER_BASE = f"""\
To use another base, such as the same model without quantisation, name it as \
base_model_name_or_path in the adapter's {ADAPTER_CONFIG}. For an adapter on the hub, \
do that in a copy from `hf download --local-dir`."""


@public
@hiding_frames
def load(
    name: "Name | modules.Module",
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
            a model of transformers or PEFT, whose weights are copied. A PEFT adapter is
            merged into its base model.
        dtype: "float32", "bfloat16" or "float16", whatever the files have. Norms always
            have float32 weights and compute in that.
        revision: A branch, tag or commit on the hub, such as Pythia's "step1000".
        mesh: Devices to [divide the weights among](guide.md#shard-it). Without it they
            are on JAX's default device, and not committed to it.

    Raises:
        ValueError: For a setting that is not implemented, for weights that are
            missing, damaged or of another shape than the config says, or for a model
            in memory that computes something else on a few tokens.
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
    expect(ok, "dtype", f"one of {', '.join(_DTYPES)}", dtype, error=ValueError)
    check_mesh(mesh)
    if modules.is_module(name):
        ok = revision is None
        expect(ok, "revision", "None for a model in memory", revision, error=ValueError)
        return _from_module(name, np.dtype(dtype), mesh)
    source = Source.checked(name, revision)
    require("transformers", "lm")  # Before any download.
    with FileReader() as reader:
        return _from_files(source, reader, np.dtype(dtype), mesh)


def _from_module(
    module: modules.Module, dtype: np.dtype, mesh: Mesh | None
) -> TransformerLM:
    modules.check_plain(module)
    tuned = modules.transformers_model_in(module)
    with blaming("The model"):
        checked_config(text_fields(tuned.config.to_dict()), FAMILIES)  # Before a merge.
        plain = without_adapters(module)
        config = checked_config(text_fields(plain.config.to_dict()), FAMILIES)
        tensors = functools.partial(modules.tensors_of, plain)
        weights = Checkpoint("The model", tensors, Changes())
        check_module(tuned, plain, config, weights)
        return _built(
            Kit(config, weights, dtype, mesh),
            weights,
            fields=json.loads(config.to_json_string()),
            generation=modules.generation_fields(plain),
        )


def _from_files(
    source: Source, reader: FileReader, dtype: np.dtype, mesh: Mesh | None
) -> TransformerLM:
    snapshot = source.open()
    base = snapshot
    options = snapshot.read_json(ADAPTER_CONFIG)
    blaming_base = functools.partial(blaming, source)
    if options is not None:
        with blaming(source):
            check_options(source, options)
        base = adapters.base_of(snapshot, options)
        owner = f"{base}, the base model of the adapter {source},"
        blaming_base = functools.partial(blaming, owner, _ANOTHER_BASE)
    all_fields = base.read_json(CONFIG)
    if all_fields is None:
        base.check_online()
        raise FileNotFoundError(
            f"{base} has no {CONFIG}. Pass a folder that `save_pretrained` wrote."
        )
    with blaming_base():
        fields = text_fields(all_fields)
        config = checked_config(fields, FAMILIES)
    changes = Changes()
    if options is not None:
        with blaming(source):
            changes = adapters.read_adapter(snapshot, options, config, reader)
    if changes.new_vocab_size is not None:
        config.vocab_size = changes.new_vocab_size
        fields["vocab_size"] = changes.new_vocab_size
    chosen = all_fields.get("transformers_weights")
    tensors = functools.partial(stored_tensors, base, chosen, reader)
    weights = Checkpoint(base, tensors, changes)
    generation = base.read_json(GENERATION_CONFIG)
    with blaming_base():
        return _built(Kit(config, weights, dtype, mesh), weights, fields, generation)


def _built(
    kit: Kit, weights: Checkpoint, fields: Fields, generation: Fields | None
) -> TransformerLM:
    """Builds the model, and keeps the two configs in its metadata."""
    config = kit.config
    family = FAMILIES[config.model_type]
    if kit.dtype == np.float16 and getattr(family, "OVERFLOWS_FLOAT16", False):
        warn(
            f"The activations of {config.model_type} models outgrow float16, whose "
            "largest number is 65,504, and then every logit is NaN.\n"
            'Pass dtype="bfloat16".'
        )
    model = family.build(kit)
    weights.check_all_read()
    if config.eos_token_id is not None:
        # `complete` reads the end token here, and would not know the family's default.
        fields = {"eos_token_id": config.eos_token_id, **fields}
    metadata = dataclasses.replace(
        model.metadata,
        config=json.dumps(fields),
        generation_config=json.dumps(generation) if generation else None,
    )
    return dataclasses.replace(model, metadata=metadata)
