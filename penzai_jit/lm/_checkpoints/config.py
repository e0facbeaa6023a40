"""Checks a config, and has transformers fill in its defaults and rename old fields."""

import contextlib
import copy
import math
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from ..._base.errors import require
from .files import Fields

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Config: TypeAlias = "PreTrainedConfig"

_MUST_BE_OFF = (
    "add_cross_attention",
    "per_layer_config",
    "pruned_heads",
    "quantization_config",
    "use_bidirectional_attention",
)
# The families of checkpoints that also have a vision or audio tower. The family of
# each one's text model has "_text" after this name.
_WITH_TOWERS = "gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe"
_PER_BLOCK = "head_dim", "num_key_value_heads"
# These point at the source's files and classes, which a saved model does not have.
_OF_THE_SOURCE = "_name_or_path", "architectures", "auto_map", "transformers_weights"
DTYPE_FIELDS = "dtype", "torch_dtype"
"""The names of one setting, since transformers 4.56 and before it."""
_INT32_MAX = 2**31 - 1
# The largest of each size. Work in proportion to the first few starts before any weight
# has shown whether they are true.
_SIZES = {
    "num_hidden_layers": 10_000,
    "n_layer": 10_000,
    "head_dim": 1_000_000,
    "hidden_size": 1_000_000,
    "n_embd": 1_000_000,
    "num_attention_heads": 10_000,
    "n_head": 10_000,
    "num_key_value_heads": 10_000,
    "num_layers": 10_000,
    "num_heads": 10_000,
    "global_head_dim": 1_000_000,
    "num_global_key_value_heads": 10_000,
    "linear_conv_kernel_dim": 10_000,
    "linear_key_head_dim": 1_000_000,
    "linear_value_head_dim": 1_000_000,
    "linear_num_key_heads": 10_000,
    "linear_num_value_heads": 10_000,
    "num_experts": 100_000,
    "num_local_experts": 100_000,
    "decoder_sparse_step": _INT32_MAX,
    "full_attention_interval": _INT32_MAX,
    "intermediate_size": _INT32_MAX,
    "max_position_embeddings": _INT32_MAX,
    "moe_intermediate_size": _INT32_MAX,
    "n_inner": _INT32_MAX,
    "n_positions": _INT32_MAX,
    "no_rope_layer_interval": _INT32_MAX,
    "num_experts_per_tok": _INT32_MAX,
    "shared_expert_intermediate_size": _INT32_MAX,
    "sliding_window_pattern": _INT32_MAX,
    "top_k_experts": _INT32_MAX,
    "vocab_size": _INT32_MAX,
    "window_size": _INT32_MAX,
}
# For these, 0 turns a part of the model off.
_OPTIONAL_SIZES = {
    "hidden_size_per_layer_input": 1_000_000,
    "num_kv_shared_layers": 10_000,
    "vocab_size_per_layer_input": _INT32_MAX,
}
_POSITIVE = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "query_pre_attn_scalar",
    "swiglu_alpha",
    "swiglu_limit",
)
_EPSILONS = "layer_norm_eps", "layer_norm_epsilon", "rms_norm_eps"


class SettingError(ValueError):
    """A setting is wrong, or is one that changes the answer and that we do not build.

    Its message goes on from the checkpoint's name.
    """


@contextlib.contextmanager
def blaming(owner: object, advice: str = "") -> Iterator[None]:
    """Puts a checkpoint's name before the message of any `SettingError`."""
    try:
        yield
    except SettingError as error:
        raise ValueError(f"{owner} {error}\n{advice}".rstrip()) from None


def refuse(field: str, value: object, allowed: str) -> NoReturn:
    raise SettingError(
        f"has {field}={value!r}, which is not implemented.\n"
        f"Choose a model with {allowed}."
    )


def reject(field: str, value: object, expected: str) -> NoReturn:
    raise SettingError(
        f"has {field}={value!r}, but that must be {expected}.\n"
        "Correct the file, or copy it again."
    )


def is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def positive(field: str, value: Any) -> float:
    if not (is_number(value) and 0 < value < 1e38):
        reject(field, value, "a positive number")
    return value


def text_fields(fields: Fields) -> Fields:
    """Picks the settings of the text model, spelled as the source spells them."""
    text = _of_text_model(fields)
    text = {key: value for key, value in text.items() if key not in _OF_THE_SOURCE}
    if text.get("model_type") == "gpt_oss" and _is_mxfp4(
        text.get("quantization_config")
    ):
        del text["quantization_config"]  # Those weights are widened as they are read.
    return text


def _is_mxfp4(quantization: object) -> bool:
    return (
        isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    )


def checked_config(fields: Fields, families: Mapping[str, ModuleType]) -> Config:
    """Makes the config of a text model from its `text_fields`."""
    transformers = require("transformers", "lm")
    # transformers writes its own spelling into the dicts that it is given.
    fields = copy.deepcopy({k: v for k, v in fields.items() if k not in DTYPE_FIELDS})
    family = fields.pop("model_type", None)
    if not isinstance(family, str) or family not in families:
        raise SettingError(
            f"has model_type={family!r}, which is not implemented.\n"
            f"Choose a model with one of {', '.join(families)}.\n"
            "Or load it with transformers, and pass that module to "
            "`pj.translate_torch`, which takes other families too."
        )
    _check(fields, accepted=getattr(families[family], "ACCEPTS", ()))
    if prepare := getattr(families[family], "prepare", None):
        prepare(fields)
    try:
        return transformers.AutoConfig.for_model(family, **fields)
    except Exception as error:  # Its checks raise classes of their own.
        raise SettingError(f"has a config.json that is not valid: {error}") from error


def _of_text_model(fields: Fields) -> Fields:
    family = fields.get("model_type")
    if family not in _WITH_TOWERS:
        return fields
    text = fields.get("text_config")
    if not isinstance(text, dict):
        reject("text_config", text, "an object")
    outer = (
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
        "quantization_config",
        "transformers_version",
        *DTYPE_FIELDS,
    )
    text = text | {key: fields[key] for key in outer if fields.get(key) is not None}
    text["model_type"] = f"{family}_text"
    if family.startswith("gemma"):
        text["tie_word_embeddings"] = bool(fields.get("tie_word_embeddings", True))
    elif fields.get("tie_word_embeddings"):
        # Which of Qwen's two settings transformers reads depends on the class.
        text["tie_word_embeddings"] = True
    if family == "gemma3":
        text["final_logit_softcapping"] = None  # The model with a tower ignores it.
    return text


def _check(fields: Fields, accepted: Collection[str]) -> None:
    if fields.get("is_causal") is False:
        refuse("is_causal", False, "causal attention")
    for field in _MUST_BE_OFF:
        if fields.get(field) and field not in accepted:
            refuse(field, fields[field], f"no {field}")
    both_ways = fields.get("use_bidirectional_attention")
    if both_ways and both_ways != "vision":  # That is only among an image's tokens.
        refuse("use_bidirectional_attention", both_ways, "causal attention for text")
    _check_numbers(fields)
    _check_blocks(fields.get("per_layer_config") or {})


def _check_numbers(fields: Fields) -> None:
    for field, value in fields.items():
        if value is None:
            continue
        largest = _SIZES.get(field) or _OPTIONAL_SIZES.get(field)
        least = 1 if field in _SIZES else 0
        if largest and not (type(value) is int and least <= value <= largest):
            reject(field, value, f"a whole number from {least} to {largest:,}")
        if field in _EPSILONS and not (is_number(value) and 0 <= value < 1e38):
            reject(field, value, "a number of 0 or more")
        if field in _POSITIVE:
            positive(field, value)


def _check_blocks(blocks: Any) -> None:
    """Checks the settings that some blocks have of their own."""
    is_object = isinstance(blocks, dict)
    if not (is_object and all(isinstance(x, dict) for x in blocks.values())):
        reject("per_layer_config", blocks, "an object for each of some blocks")
    for fields in blocks.values():
        if not fields.keys() <= set(_PER_BLOCK):
            refuse("per_layer_config", fields, f"only {' and '.join(_PER_BLOCK)} there")
        _check_numbers(fields)
