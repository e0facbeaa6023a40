"""Reads adapter_config.json by PEFT's rules."""

import math
import re
from collections.abc import Iterable
from typing import TypeVar

from ..._base.tracebacks import warn
from .config import SettingError, is_number, refuse, reject
from .files import ADAPTER_CONFIG, Fields
from .sources import Source

T = TypeVar("T")

_APPLIED = {
    "alpha_pattern",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "exclude_modules",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "modules_to_save",
    "peft_type",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "target_parameters",
    "task_type",
    "trainable_token_indices",
    "use_rslora",
}
# PEFT sets `fan_in_fan_out` by the kind of layer, whatever the config says. The configs
# here matter only to a start that `init_lora_weights` names.
_WITHOUT_EFFECT = {
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "auto_mapping",
    "fan_in_fan_out",
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
}
_NOT_IMPLEMENTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_dora",
    "use_qalora",
    "velora_config",
)
# The other starts also change the base model's weights.
_PLAIN_STARTS = True, False, "gaussian", "eva", "mica", "nora", "orthogonal"


def through_peft(source: Source) -> str:
    """Advice for an adapter that only PEFT can read."""
    return (
        "If you trust it and have torch, let PEFT open it:\n    pj.lm.load("
        f"peft.AutoPeftModelForCausalLM.from_pretrained({source.as_arguments()}))"
    )


def check_options(source: Source, options: Fields) -> None:
    if options.get("task_type") not in (None, "CAUSAL_LM"):
        refuse("task_type", options["task_type"], "the task 'CAUSAL_LM'")
    refused = [name for name in _NOT_IMPLEMENTED if options.get(name)]
    if options.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    if options.get("peft_type") != "LORA":
        refused = ["peft_type"]
    if refused:
        raise SettingError(
            f"has an adapter with {refused[0]}={options.get(refused[0])!r}, which is "
            f"not implemented.\n{through_peft(source)}"
        )
    if not isinstance(options.get("use_rslora"), bool | None):
        reject("use_rslora", options["use_rslora"], "true or false")
    known = _APPLIED | _WITHOUT_EFFECT
    unknown = [repr(name) for name in options if options[name] and name not in known]
    if unknown:
        warn(
            f"The {ADAPTER_CONFIG} of {source} has keys that are not known, and are "
            f"ignored: {', '.join(unknown)}. If they are options of a newer PEFT, pass "
            "`pj.lm.load` the model that PEFT opens."
        )


def listed(options: Fields, field: str, cls: type[T]) -> list[T]:
    """Reads a field that holds a list, a single item or null."""
    value = options.get(field)
    if value is None:
        return []
    items = value if isinstance(value, list) else [value]
    if not all(type(x) is cls for x in items):
        reject(field, value, f"a list of {cls.__name__}")
    return items


def _matching(patterns: Iterable[str], module: str, prefix: str = "") -> list[str]:
    try:
        return [x for x in patterns if re.fullmatch(f"{prefix}({x})", module)]
    except re.error as error:
        raise SettingError(
            f"has {error.pattern!r} in {ADAPTER_CONFIG}, which is not a regular "
            f"expression ({error}).\nCorrect the file."
        ) from None


def is_among(name: str, options: Fields, field: str) -> bool:
    """Whether a field lists a name or an ending of it, or is a pattern that fits it."""
    entries = listed(options, field, str)
    if isinstance(options.get(field), str):
        return entries == ["all-linear"] or bool(_matching(entries, name))
    return any(f".{name}".endswith(f".{entry}") for entry in entries)


def is_target(module: str, options: Fields) -> bool:
    if is_among(module, options, "exclude_modules"):
        return False
    targets = options.get("target_modules")
    if targets is not None and not is_among(module, options, "target_modules"):
        return False
    if isinstance(targets, str) or module in (targets or ()):
        return True  # `layers_to_transform` narrows down only the endings of names.
    blocks = listed(options, "layers_to_transform", int)
    index = re.search(r"\.(\d+)\.", module)
    return not (blocks and index) or int(index[1]) in blocks


def rank_and_scale(target: str, options: Fields) -> tuple[float, float]:
    rank = _for_target(target, options, "r", "rank_pattern")
    alpha = _for_target(target, options, "lora_alpha", "alpha_pattern")
    if rank <= 0:
        reject("r", rank, "a positive number")
    return rank, alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


def _for_target(target: str, options: Fields, field: str, exceptions: str) -> float:
    """Reads the number that the first matching pattern sets, or else the common one."""
    patterns = options.get(exceptions) or {}
    if not isinstance(patterns, dict):
        reject(exceptions, patterns, "an object")
    value = options.get(field, 8)  # That is PEFT's default for both.
    matches = _matching(patterns, target, r"(.*\.)?")
    if matches:
        field = exceptions
        value = patterns[matches[0]]
    if not (is_number(value) and abs(value) < 1e38):
        reject(field, value, "a number")
    return value


def trained_ids(module: str, options: Fields) -> list[int] | None:
    """Lists the tokens that a module trains, or gives None if it is not named."""
    field = "trainable_token_indices"
    ids = options.get(field)
    if isinstance(ids, dict):
        ids = next((x for name, x in ids.items() if module.endswith(name)), None)
        if ids is None:
            return None
    if not (isinstance(ids, list) and ids and all(type(x) is int for x in ids)):
        reject(field, ids, "a list of ids")
    if not 0 <= min(ids) <= max(ids) < 2**31:
        reject(field, ids, "a list of ids")
    return ids
