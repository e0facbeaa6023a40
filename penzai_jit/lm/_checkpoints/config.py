"""Checks a config, and has transformers fill in its defaults and rename old fields."""

import math
from collections.abc import Collection
from typing import Any, NoReturn

from ..._base.errors import require
from .files import Fields

Config = Any
"""One of transformers' config classes."""

_MUST_BE_OFF = (
    "add_cross_attention",
    "per_layer_config",
    "pruned_heads",
    "quantization_config",
    "use_bidirectional_attention",
)
# These say how the files were written, which a saved model has to say anew.
_OF_THE_FILES = (
    *("_name_or_path", "architectures", "auto_map", "dtype", "torch_dtype"),
    *("transformers_version", "transformers_weights"),
)
# The largest of each size. Work in proportion to the first few starts before any weight
# has shown whether they are true.
_SIZES = {
    **dict.fromkeys(["num_hidden_layers", "n_layer"], 10_000),
    **dict.fromkeys(["head_dim", "hidden_size", "n_embd"], 1_000_000),
    **dict.fromkeys(["num_attention_heads", "n_head", "num_key_value_heads"], 10_000),
    **dict.fromkeys(["num_experts", "num_local_experts"], 100_000),
    **dict.fromkeys(
        [
            *("decoder_sparse_step", "intermediate_size", "max_position_embeddings"),
            *("moe_intermediate_size", "n_inner", "n_positions", "num_experts_per_tok"),
            *("sliding_window_pattern", "vocab_size"),
        ],
        2**31 - 1,
    ),
}
_NEEDED = "num_experts", "num_local_experts"  # transformers checks the rest for null.
_POSITIVE = "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"
_EPSILONS = "layer_norm_eps", "layer_norm_epsilon", "rms_norm_eps"


class SettingError(ValueError):
    """A setting is wrong, or is one that changes the answer and that we do not build.

    Its message goes on from the checkpoint's name.
    """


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


def checked_config(fields: Fields, families: Collection[str]) -> Config:
    """The config of the text model."""
    transformers = require("transformers", "lm")
    fields = {k: v for k, v in _of_text_model(fields).items() if k not in _OF_THE_FILES}
    family = fields.pop("model_type", None)
    if not isinstance(family, str) or family not in families:
        refuse("model_type", family, f"one of {', '.join(families)}")
    _check(fields)
    try:
        return transformers.AutoConfig.for_model(family, **fields)
    except Exception as error:  # Its checks raise classes of their own.
        raise SettingError(f"has a config.json that is not valid: {error}") from error


def _of_text_model(fields: Fields) -> Fields:
    if fields.get("model_type") != "gemma3":
        return fields
    if not isinstance(text := fields.get("text_config"), dict):
        reject("text_config", text, "an object")
    outer = "bos_token_id", "eos_token_id", "pad_token_id", "quantization_config"
    return {
        **text,
        **{key: fields[key] for key in outer if fields.get(key) is not None},
        "model_type": "gemma3_text",
        "tie_word_embeddings": bool(fields.get("tie_word_embeddings", True)),
        "final_logit_softcapping": None,  # The model with a vision tower ignores it.
    }


def _check(fields: Fields) -> None:
    if fields.get("is_causal") is False:
        refuse("is_causal", False, "causal attention")
    for field in filter(fields.get, _MUST_BE_OFF):
        refuse(field, fields[field], f"no {field}")
    for field, value in fields.items():
        if value is None and field not in _NEEDED:
            continue
        if field in _SIZES and not (type(value) is int and 0 < value <= _SIZES[field]):
            reject(field, value, f"a whole number from 1 to {_SIZES[field]:,}")
        if field in _EPSILONS and not (is_number(value) and 0 <= value < 1e38):
            reject(field, value, "a number of 0 or more")
        if field in _POSITIVE:
            positive(field, value)
