"""`lm.save`."""

import collections
import functools
import json
import math
import os
import pathlib
import shutil
from typing import NamedTuple

import numpy as np
from penzai.core.named_axes import NamedArrayBase
from penzai.models.transformer.model_parts import TransformerLM

from ..._base.errors import expect, require
from ..._base.progress import progress
from ..._base.tracebacks import hiding_frames
from ..._tree.named import to_numpy
from ..._tree.places import Place
from ..._wrappers.access import is_plain_wrapper
from .._checkpoints.config import DTYPE_FIELDS, Config, checked_config
from .._checkpoints.files import CONFIG, GENERATION_CONFIG, INDEX, Fields, Name
from .._checkpoints.folder import check_folder, replace_checkpoint
from .._checkpoints.tensors import HEAD_KEYS
from .._checkpoints.weights import Stored
from .._families import FAMILIES
from .._families.kit import Kit
from .._model.language_model import LanguageModel
from .._model.layers import public
from .._model.wrappers import transformer_in
from . import matching
from .blanks import Blanks, Wanted

_SHARD_BYTES = 1 << 30  # One shard is in the host's memory at a time.
_NO_CONFIG = """\
The model has no config, as it was not made by this release's `pj.lm.load`.
Load its checkpoint again as `fresh`, and give that these weights, without any edits:
    pz.bind_variables(pz.unbind_params(fresh)[0], pz.unbind_params(model)[1])"""


class _Portion(NamedTuple):
    """One of a weight's pieces, which is all or part of a tensor."""

    value: NamedArrayBase
    wanted: Wanted
    number: int

    @property
    def stored(self) -> Stored:
        return self.wanted.pieces[self.number]

    def entries(self) -> np.ndarray:
        data = to_numpy(self.value, *self.wanted.axes)
        data = data[self.number] if len(self.wanted.pieces) > 1 else data
        return data - self.stored.offset if self.stored.offset else data


_Tensors = dict[str, list[_Portion]]


@public
@hiding_frames
def save(model: object, folder: Name) -> None:
    """Writes a checkpoint that `load` and transformers both open.

    It replaces any checkpoint in the folder, and leaves other files alone. If it fails
    or is interrupted, the folder stays as it was. A large model is split into shards.
    To add the tokenizer, call `tokenizer.inner.save_pretrained(folder)`.

    Args:
        model: A model from `load`, which may be wrapped and have other weights.
        folder: Where to write. It is made if it does not exist.

    Raises:
        ValueError: With its path, for any edit other than a change of weights.

    Examples:
        >>> pj.lm.save(gpt2, "copy")
        >>> pj.lm.load("copy").metadata.vocab_size
        50257
    """
    expect(isinstance(folder, (str, os.PathLike)), "folder", "a path", folder)
    place = transformer_in(model)
    for outer in place.lineage():
        cls = type(outer.node)
        if not (is_plain_wrapper(outer.node) or cls in (LanguageModel, TransformerLM)):
            matching.refuse(outer, f"is a {cls.__name__}")
    metadata = place.node.metadata
    if getattr(metadata, "config", None) is None:
        raise ValueError(_NO_CONFIG)
    fields = json.loads(metadata.config)
    config = checked_config(fields, FAMILIES)
    dtype = np.dtype(metadata.activation_dtype)
    tensors = _tensors(Place(place.node, place.path), config, dtype)
    texts = {CONFIG: _config_text(fields, config, dtype)}
    if metadata.generation_config:
        texts[GENERATION_CONFIG] = metadata.generation_config
    path = pathlib.Path(folder).expanduser().resolve()
    check_folder(path)
    replace_checkpoint(path, functools.partial(_write, texts, tensors))


def _tensors(place: Place, config: Config, dtype: np.dtype) -> _Tensors:
    """The portions of each tensor of a model's checkpoint, by its key in the files.

    It unties the config if the embedding and the head have come apart.
    """
    family = FAMILIES[config.model_type]
    blanks = Blanks()
    plain = Place(family.build(Kit(config, blanks, dtype)))
    body = place.children()[0]
    plain_body = plain.children()[0]
    tensors: _Tensors = collections.defaultdict(list)
    for value, blank in matching.pairs_in_layer(body, plain_body):
        wanted = _as_saved(blanks.wanted[id(blank)])
        for number, stored in enumerate(wanted.pieces):
            _add_once(tensors[stored.key], _Portion(value, wanted, number))
    if config.tie_word_embeddings:
        table, head = (tensors[key][0] for key in blanks.tied)
        if table.value is head.value or np.array_equal(table.entries(), head.entries()):
            del tensors[head.stored.key]
        else:
            config.tie_word_embeddings = False
    prefix = getattr(family, "PREFIX", "model")
    return {
        key if key in HEAD_KEYS else f"{prefix}.{key}": portions
        for key, portions in tensors.items()
    }


def _add_once(portions: list[_Portion], new: _Portion) -> None:
    """Adds a portion, unless it is there: Gemma 4 can read one weight in two places."""
    same = next((x for x in portions if x.stored == new.stored), None)
    if same is None:
        portions.append(new)
    elif not np.array_equal(same.entries(), new.entries()):
        raise ValueError(
            "The model cannot be saved, because two layers that share "
            f"{new.stored.key} in a checkpoint have different weights.\n"
            "Give them one parameter again, or store the whole model with `pickle`."
        )


def _as_saved(wanted: Wanted) -> Wanted:
    """Makes one piece of the experts' matrices, if their family stacks them."""
    stack = wanted.pieces[0].stack
    if stack is None:
        return wanted
    experts, outputs, inputs = wanted.axes.items()
    matrix = [inputs, outputs] if stack.is_input_first else [outputs, inputs]
    return Wanted([stack], dict([experts, *matrix]))


def _config_text(fields: Fields, config: Config, dtype: np.dtype) -> str:
    """Writes the source's own fields, which its version of transformers can read.

    `config` has them in the installed version's spelling. Given `rope_parameters`,
    transformers 4 would take its default RoPE without a word.
    """
    auto = require("transformers.models.auto.modeling_auto", "lm")
    name = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    fields = fields | {"architectures": [name]}
    # All versions read "torch_dtype".
    dtype_fields = (fields.keys() & DTYPE_FIELDS) or {"torch_dtype"}
    fields |= dict.fromkeys(dtype_fields, dtype.name)
    fields["tie_word_embeddings"] = config.tie_word_embeddings
    return json.dumps(fields, indent=2, sort_keys=True)


def _tensor(portions: list[_Portion]) -> np.ndarray:
    """Joins a tensor's portions. A whole weight on a CPU is not copied."""
    shape = portions[0].stored.shape
    if len(portions) == 1:
        return np.ascontiguousarray(portions[0].entries()).reshape(shape)
    dtypes = {x.value.dtype for x in portions}
    tensor = np.empty(shape, dtypes.pop() if len(dtypes) == 1 else np.float32)
    for portion in portions:
        part = portion.stored.part_of(tensor)
        part[...] = portion.entries().reshape(part.shape)
    return tensor


def _byte_count(portions: list[_Portion]) -> int:
    return math.prod(portions[0].stored.shape) * portions[0].value.dtype.itemsize


def _write(texts: dict[str, str], tensors: _Tensors, folder: pathlib.Path) -> None:
    shards = require("huggingface_hub", "lm").split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=_byte_count,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        texts = {**texts, INDEX: json.dumps(index, indent=2)}
    for name, text in texts.items():
        (folder / name).write_text(text + "\n")
    save_file = require("safetensors.numpy", "lm").save_file
    with progress("Saving", len(shards.filename_to_tensors), "shard") as bar:
        for name, keys in shards.filename_to_tensors.items():
            shard = {key: _tensor(tensors[key]) for key in keys}
            save_file(shard, folder / name, {"format": "pt"})
            del shard
            # safetensors lets only the owner read its files, whatever the umask.
            shutil.copymode(folder / CONFIG, folder / name)
            bar.done += 1
