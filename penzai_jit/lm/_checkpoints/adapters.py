"""Reads a LoRA adapter that PEFT has saved, as changes to its base model's weights."""

import functools
import re
from collections.abc import Iterator

import numpy as np

from . import adapter_options
from .changes import Changes, LowRankUpdate, TrainedTokens
from .config import Config, SettingError, reject
from .files import ADAPTER_CONFIG, CONFIG, Fields
from .sources import Snapshot, Source
from .stacks import expert_matrices, unstacked
from .tensors import (
    FLOATS,
    HEAD,
    FileReader,
    Tensor,
    bare,
)

_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")
_TOKENS = ".trainable_tokens_delta"
# The attributes in which PEFT's layers hold the layer that they replace.
_WRAPPERS = re.compile(
    r"\.(base_layer|modules_to_save|original_module|token_adapter)\b"
)
_STACKS = "gate_up_proj", "down_proj"  # In the order in which PEFT wraps them.
_MODEL_WEIGHTS = re.compile(r"(?!adapter_).*\.safetensors|pytorch_model.*\.bin")

_BOTH_READINGS = """\
{0} also holds a whole model, and its files do not say if the adapter is merged into it.
If it is, load a copy of those files without adapter_config.json.
If that model is the base, set base_model_name_or_path to {0.source.name!r}."""

_Pair = dict[str, Tensor]
"""A target's two LoRA matrices, under "A" and "B"."""


def holds_a_model(adapter: Snapshot) -> bool:
    """Whether there is a whole model beside the adapter."""
    if not (adapter.folder / CONFIG).is_file():
        return False
    return any(map(_MODEL_WEIGHTS.fullmatch, adapter.file_names()))


def base_of(
    adapter: Snapshot, options: Fields, *, allow_uncached: bool = False
) -> Snapshot:
    """Opens the base model that the adapter names, as PEFT does.

    Weights beside the adapter are no substitute, as they often have it merged in.
    """
    try:
        return _named_base(adapter, options, allow_uncached=allow_uncached)
    except (OSError, ValueError) as error:
        if holds_a_model(adapter):
            error.args = (f"{error}\n{_BOTH_READINGS.format(adapter)}",)
        raise


def _named_base(
    adapter: Snapshot, options: Fields, *, allow_uncached: bool
) -> Snapshot:
    name = options.get("base_model_name_or_path")
    revision = options.get("revision")
    if not (isinstance(name, str) and name and isinstance(revision, str | None)):
        raise ValueError(
            f"{adapter} is an adapter, with base_model_name_or_path={name!r} and "
            f"revision={revision!r}.\nName its base model in {ADAPTER_CONFIG}."
        )
    source = Source(name, revision or None)
    is_beside = source.is_same_as(adapter.source)
    if is_beside and holds_a_model(adapter):
        return adapter
    note = f"That is the base_model_name_or_path of the adapter {adapter}."
    try:
        base = source.open(allow_uncached=allow_uncached)
    except OSError as error:
        error.args = (f"{error}\n{note}",)
        raise
    if base.read_json(ADAPTER_CONFIG) is not None:
        raise ValueError(
            f"The base_model_name_or_path of {adapter} is {base}, which is an adapter "
            f"too.\nName a whole model in {ADAPTER_CONFIG}."
        )
    if not (allow_uncached or (base.folder / CONFIG).is_file()):
        base.check_online()
        raise FileNotFoundError(f"{base} has no {CONFIG}.\n{note}")
    return base


def read_adapter(
    adapter: Snapshot, options: Fields, base_config: Config, reader: FileReader
) -> Changes:
    adapter.fetch(_FILE)
    if not (adapter.folder / _FILE).is_file():
        adapter.check_online()
        raise FileNotFoundError(
            f"{adapter} has {ADAPTER_CONFIG}, but no {_FILE}. A .bin file is not "
            f"read.\n{adapter_options.through_peft(adapter.source)}"
        )
    changes = Changes()
    pairs: dict[tuple[str, bool], _Pair] = {}
    for tensor in unstacked(reader.tensors(adapter.folder / _FILE), adapter).values():
        factor = _FACTOR.fullmatch(tensor.key.removeprefix(_PREFIX))
        if factor:
            wrapped, embedding, letter, _ = factor.groups()
            pair = pairs.setdefault((wrapped, bool(embedding)), {})
            pair[letter] = tensor
        else:
            _add_weight(changes, tensor, options)
    if not pairs:
        raise SettingError(f"has no LoRA matrices in {_FILE}.\nSave it again.")
    for (wrapped, is_table), pair in pairs.items():
        _check_pair(wrapped, pair)
        module = _WRAPPERS.sub("", wrapped)
        if module.endswith(".experts"):
            changes.updates.update(_of_experts(wrapped, pair, options, base_config))
        else:
            update = _of_matrix(module, pair, options, is_table=is_table)
            changes.updates[bare(f"{module}.weight")] = update
    vocab_size = changes.vocab_size(base_config.vocab_size)
    if vocab_size != base_config.vocab_size:
        changes.new_vocab_size = vocab_size
    return changes


def _add_weight(changes: Changes, tensor: Tensor, options: Fields) -> None:
    """Files a tensor that is not a LoRA matrix under the weight that it changes."""
    name = _WRAPPERS.sub("", tensor.key.removeprefix(_PREFIX))
    key = bare(name)
    copied = adapter_options.listed(options, "modules_to_save", str)
    if name.endswith(_TOKENS):
        module = name.removesuffix(_TOKENS)
        ids = adapter_options.trained_ids(module, options)
        weight = bare(f"{module}.weight")
        if ids is not None:
            changes.tokens[weight] = TrainedTokens(ids, tensor)
        elif weight != HEAD:  # A tied head's are only a copy of the embedding's.
            field = "trainable_token_indices"
            reject(field, options[field], f"an object that names {module}")
    elif ".original_module." in tensor.key:
        changes.base[key] = tensor
    elif any(f"{bare(x)}." in key for x in copied):
        changes.copies[key] = tensor
    else:
        changes.base[key] = tensor


def _check_pair(module: str, pair: _Pair) -> None:
    are_matrices = all(len(x.shape) == 2 and x.dtype in FLOATS for x in pair.values())
    if len(pair) != 2 or not are_matrices:
        raise SettingError(
            f"lacks lora_A or lora_B for {module}, as a matrix.\nSave it again."
        )


def _not_a_target(module: str) -> SettingError:
    return SettingError(
        f"has LoRA matrices for {module}, which target_modules, target_parameters, "
        "exclude_modules or layers_to_transform leave out.\nUse the config that was "
        "saved with it."
    )


def _checked_scale(target: str, pair: _Pair, options: Fields, count: int = 1) -> float:
    """The pair's scale. `count` is the number of matrices whose factors it stacks."""
    rank, scale = adapter_options.rank_and_scale(target, options)
    down = pair["A"]
    if not down.shape[0] == pair["B"].shape[1] == rank * count:
        reject("r", rank, f"{down.shape[0] // count}, the rank of {down.key}")
    return scale


def _of_matrix(
    module: str, pair: _Pair, options: Fields, *, is_table: bool
) -> LowRankUpdate:
    def factors() -> tuple[np.ndarray, np.ndarray]:
        return pair["B"].whole(), pair["A"].whole()

    key = pair["A"].key
    parameter = f"{module}.weight"
    if adapter_options.is_among(parameter, options, "target_parameters"):
        scale = _checked_scale(parameter, pair, options)
        return LowRankUpdate(key, factors, scale, product_rows="rows")
    # PEFT saves the factors of a tied head, though it lists only the embedding.
    is_tied_head = options.get("ensure_weight_tying") and bare(parameter) == HEAD
    if not (is_tied_head or adapter_options.is_target(module, options)):
        raise _not_a_target(module)
    scale = _checked_scale(module, pair, options)
    return LowRankUpdate(
        key, factors, scale, product_rows="columns" if is_table else "outputs"
    )


def _of_experts(
    wrapped: str, pair: _Pair, options: Fields, base_config: Config
) -> Iterator[tuple[str, LowRankUpdate]]:
    """Divides the update of a stack of experts into one for each of their matrices.

    PEFT wraps the experts once for each stack that it targets. So with both, the keys
    of "gate_up_proj" have one "base_layer" in them, and those of "down_proj" none.
    """
    module = _WRAPPERS.sub("", wrapped)
    stacks = [f"{module}.{name}" for name in reversed(_STACKS)]
    outermost_first = [
        x for x in stacks if adapter_options.is_among(x, options, "target_parameters")
    ]
    depth = wrapped.count(".base_layer")
    if depth >= len(outermost_first):
        raise _not_a_target(module)
    stack = outermost_first[depth]
    count = getattr(base_config, "num_experts", None) or 1
    scale = _checked_scale(stack, pair, options, count)
    down = pair["A"]
    up = pair["B"]
    rank = down.shape[0] // count
    whole_up = functools.cache(up.whole)

    def factors(expert: int, span: range) -> tuple[np.ndarray, np.ndarray]:
        """An expert's rows of A lie together, and its columns of B are spread out."""
        rows = down.rows(expert * rank, (expert + 1) * rank).astype(np.float32)
        return whole_up()[span.start : span.stop : span.step, expert::count], rows

    is_interleaved = base_config.model_type == "gpt_oss"
    for expert in range(count):
        matrices = expert_matrices(
            stack, expert, up.shape[0], is_interleaved=is_interleaved
        )
        for key, span in matrices.items():
            read = functools.partial(factors, expert, span)
            yield bare(key), LowRankUpdate(down.key, read, scale, product_rows="rows")
