"""Reads a LoRA adapter that PEFT has saved, as changes to its base model's weights."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .config import SettingError, is_number, refuse, reject
from .files import ADAPTER_CONFIG, CONFIG, Fields, Source, read_json
from .tensors import FLOATS, FileReader, Tensor, bare, by_bare_key

_FILE, _PREFIX = "adapter_model.safetensors", "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")
_APPLIED = {
    *("alpha_pattern", "base_model_name_or_path", "bias", "exclude_modules"),
    *("init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha"),
    *("modules_to_save", "peft_type", "r", "rank_pattern", "revision"),
    *("target_modules", "task_type", "use_rslora"),
}
# PEFT sets `fan_in_fan_out` by the kind of layer, whatever the config says.
_WITHOUT_EFFECT = {
    *("auto_mapping", "eva_config", "fan_in_fan_out", "inference_mode"),
    *("lora_dropout", "megatron_core", "peft_version", "qalora_group_size"),
}
# Most of the others also change the base model's weights.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_THROUGH_PEFT = """
PEFT can merge it, if you trust it and have torch:
    pj.lm.load(peft.AutoPeftModelForCausalLM.from_pretrained({}).merge_and_unload())"""


class LowRankUpdate(NamedTuple):
    """Adds `scale * up @ down` to a matrix whose rows are outputs."""

    down: Tensor
    up: Tensor
    scale: float
    is_table: bool  # An embedding's rows are inputs.

    def factors(self, is_input_first: bool) -> tuple[np.ndarray, np.ndarray]:
        """Two matrices whose product is laid out as the weight is."""
        down, up = (x.rows(0, x.shape[0]).astype(np.float32) for x in self[:2])
        up *= self.scale
        return (down.T, up.T) if is_input_first or self.is_table else (up, down)


class LoraAdapter(NamedTuple):
    """Each is by the bare key of the base model's weight."""

    updates: dict[str, LowRankUpdate]
    copies: dict[str, Tensor]  # Weights of one layer's own, as of `modules_to_save`.
    base: dict[str, Tensor]  # New values, for all the layers that share the weight.


def adapter_config(source: Source) -> Fields | None:
    return read_json(source.settings() / ADAPTER_CONFIG)


def is_beside_base(source: Source) -> bool:
    """On the hub, transformers takes the base that the adapter names in any case."""
    folder = source.settings()
    weights = {x.name for x in folder.glob("*.safetensors")} - {_FILE}
    has_weights = bool(weights) or any(folder.glob("pytorch_model*.bin"))
    return source.is_folder() and (folder / CONFIG).is_file() and has_weights


def base_of(source: Source, fields: Fields) -> Source:
    name, revision = fields.get("base_model_name_or_path"), fields.get("revision")
    if not (isinstance(name, str) and name and isinstance(revision, str | None)):
        raise ValueError(
            f"{source} is an adapter, with base_model_name_or_path={name!r} and "
            f"revision={revision!r}.\nName its base model in {ADAPTER_CONFIG}."
        )
    base = Source(name, revision or None)
    try:
        is_adapter = adapter_config(base) is not None
    except OSError as error:
        error.add_note(f"That is the base_model_name_or_path of the adapter {source}.")
        raise
    if is_adapter:
        raise ValueError(
            f"The base_model_name_or_path of {source} is {base}, which is an adapter "
            f"too.\nName a whole model in {ADAPTER_CONFIG}."
        )
    return base


def check_options(source: Source, fields: Fields) -> None:
    if (kind := fields.get("peft_type")) != "LORA":
        refuse("peft_type", kind, "a LoRA adapter")
    if (task := fields.get("task_type")) not in (None, "CAUSAL_LM"):
        refuse("task_type", task, "the task 'CAUSAL_LM'")
    others = [x for x in fields if fields[x] and x not in _APPLIED | _WITHOUT_EFFECT]
    if fields.get("init_lora_weights", True) not in _PLAIN_STARTS:
        others.append("init_lora_weights")
    for name in others:
        raise SettingError(
            f"has an adapter with {name}={fields[name]!r}, which is not implemented."
            + _THROUGH_PEFT.format(source.as_arguments())
        )
    if not isinstance(is_stabilised := fields.get("use_rslora"), bool | None):
        reject("use_rslora", is_stabilised, "true or false")


def read_adapter(source: Source, fields: Fields, reader: FileReader) -> LoraAdapter:
    if not (file := source.fetch(_FILE) / _FILE).is_file():
        raise FileNotFoundError(
            f"{source} has {ADAPTER_CONFIG}, but no {_FILE}. A .bin file is not read."
            + _THROUGH_PEFT.format(source.as_arguments())
        )
    adapter = LoraAdapter({}, {}, {})
    factors: dict[tuple[str, bool], dict[str, Tensor]] = {}
    for key, tensor in by_bare_key(reader.tensors(file), source).items():
        if found := _FACTOR.fullmatch(key):
            factors.setdefault((found[1], bool(found[2])), {})[found[3]] = tensor
        elif any(f"{bare(x)}." in key for x in _listed(fields, "modules_to_save", str)):
            adapter.copies[key] = tensor
        else:
            adapter.base[key.replace(".base_layer.", ".")] = tensor
    for (module, is_table), pair in factors.items():
        adapter.updates[f"{module}.weight"] = _update(pair, is_table, fields)
    if not factors:
        raise SettingError(f"has no LoRA matrices in {_FILE}.\nSave it again.")
    return adapter


def _update(pair: dict[str, Tensor], is_table: bool, fields: Fields) -> LowRankUpdate:
    key = next(iter(pair.values())).key
    module = key.removeprefix(_PREFIX).partition(".lora_")[0]
    are_matrices = all(len(x.shape) == 2 and x.dtype in FLOATS for x in pair.values())
    if len(pair) != 2 or not are_matrices:
        raise SettingError(
            f"lacks lora_A or lora_B for {module}, as a matrix.\nSave it again."
        )
    if not _is_target(module, fields):
        raise SettingError(
            f"has LoRA matrices for {module}, which target_modules, exclude_modules "
            "or layers_to_transform leave out.\nUse the config that was saved with it."
        )
    rank = _for_module(module, fields, "r", "rank_pattern")
    alpha = _for_module(module, fields, "lora_alpha", "alpha_pattern")
    if not 0 < pair["A"].shape[0] == pair["B"].shape[1] == rank:
        reject("r", rank, f"{pair['A'].shape[0]}, the rank of {key}")
    scale = alpha / (math.sqrt(rank) if fields.get("use_rslora") else rank)
    return LowRankUpdate(pair["A"], pair["B"], scale, is_table)


def _listed(fields: Fields, field: str, cls: type) -> list[Any]:
    given = fields.get(field)
    items = given if isinstance(given, list) else [given] * (given is not None)
    if not all(type(x) is cls for x in items):
        reject(field, given, f"a list of {cls.__name__}")
    return items


def _matching(patterns: Iterable[str], module: str, prefix: str = "") -> list[str]:
    try:
        return [x for x in patterns if re.fullmatch(f"{prefix}({x})", module)]
    except re.error as error:
        raise SettingError(
            f"has {error.pattern!r} in {ADAPTER_CONFIG}, which is not a regular "
            f"expression ({error}).\nCorrect the file."
        ) from None


def _is_target(module: str, fields: Fields) -> bool:
    def is_among(field: str) -> bool:
        names = _listed(fields, field, str)
        if isinstance(fields.get(field), str):
            return names == ["all-linear"] or bool(_matching(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    blocks = _listed(fields, "layers_to_transform", int)
    index = re.search(r"\.(\d+)\.", module)
    is_left_out = blocks and index and int(index[1]) not in blocks
    if is_left_out or is_among("exclude_modules"):
        return False
    return fields.get("target_modules") is None or is_among("target_modules")


def _for_module(module: str, fields: Fields, field: str, exceptions: str) -> float:
    """A number that the first matching pattern sets, or else the field for all."""
    if not isinstance(patterns := fields.get(exceptions) or {}, dict):
        reject(exceptions, patterns, "an object")
    if found := _matching(patterns, module, r"(.*\.)?"):
        field, value = exceptions, patterns[found[0]]
    else:
        value = fields.get(field, 8)  # That is PEFT's default for both.
    if not (is_number(value) and abs(value) < 1e38):
        reject(field, value, "a number")
    return value
