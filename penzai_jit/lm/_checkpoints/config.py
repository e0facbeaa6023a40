"""Checks a config, and has transformers fill in its defaults and rename old fields."""

import contextlib
import copy
import math
from collections.abc import Collection, Iterator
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
    "num_experts": 100_000,
    "num_local_experts": 100_000,
    "decoder_sparse_step": _INT32_MAX,
    "intermediate_size": _INT32_MAX,
    "max_position_embeddings": _INT32_MAX,
    "moe_intermediate_size": _INT32_MAX,
    "n_inner": _INT32_MAX,
    "n_positions": _INT32_MAX,
    "num_experts_per_tok": _INT32_MAX,
    "sliding_window_pattern": _INT32_MAX,
    "vocab_size": _INT32_MAX,
}
_NEEDED = "num_experts", "num_local_experts"  # transformers checks the rest for null.
_POSITIVE = "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"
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
    return {key: value for key, value in text.items() if key not in _OF_THE_SOURCE}


def checked_config(fields: Fields, families: Collection[str]) -> Config:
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
    _check(fields)
    try:
        return transformers.AutoConfig.for_model(family, **fields)
    except Exception as error:  # Its checks raise classes of their own.
        raise SettingError(f"has a config.json that is not valid: {error}") from error


def _of_text_model(fields: Fields) -> Fields:
    if fields.get("model_type") != "gemma3":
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
    for field in _MUST_BE_OFF:
        if fields.get(field):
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
