"""Finds the site whose values are those that a dictionary was trained on.

A hook's name does not settle that. TransformerLens can process a model's weights, which
leaves its predictions alone but changes what some hooks see:

    center_writing_weights           The stream, and what is added to it, lose their
                                     mean. Only a model with layer norms is centred.
    fold_ln                          A norm's gain and shift move to the next matrix.
    fold_value_biases                `hook_z` loses a constant.
    refactor_factored_attn_matrices  `hook_z` gets another basis.
"""

import re
from typing import NamedTuple

from .stored import Settings

PROCESSING = "model_from_pretrained_kwargs"

_STREAM = "embed", "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out"
_BY_HOOK = {
    "hook_resid_pre": "resid_pre",
    "hook_resid_mid": "resid_mid",
    "hook_resid_post": "resid_post",
    "hook_in": "resid_pre",
    "hook_out": "resid_post",
    "hook_attn_out": "attn_out",
    "hook_mlp_out": "mlp_out",
    "attn.hook_z": "z",
    "mlp.hook_pre": "mlp_pre",
    "mlp.hook_post": "mlp_post",
    "mlp.hook_in": "mlp_norm",
    "ln1.hook_normalized": "attn_norm",
    "ln2.hook_normalized": "mlp_norm",
}
# These are transformers' modules in a block. Its `mlp` is not listed, because in some
# families a norm stands between that and `mlp_out`.
_BY_MODULE = {
    "": "resid_post",
    "self_attn.o_proj.input": "z",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_out",
}
_HOOK = re.compile(r"blocks\.(\d+)\.(.+)")
_MODULE = re.compile(r"(?:\w+\.)*(?:layers|h)\.(\d+)\.?(.*)")

# A config tells nothing of its model but the name.
_RMS_MODELS = re.compile(r"gemma|llama|mi[sx]tral|qwen|phi-?[34]|olmo-?2|smollm", re.I)
_LAYER_NORM_MODELS = re.compile(r"gpt-?2|pythia|gpt-?neo|tiny-?stories", re.I)
_WITHOUT_VALUE_BIASES = re.compile(r"gemma|mi[sx]tral", re.I)


class Reading(NamedTuple):
    """Where and how a dictionary reads a model, as in the fields of `Dictionary`."""

    site: str | None = None
    block: int | None = None
    centres: bool = False
    reads_before_gain: bool = False


def site_of(settings: Settings, key: str) -> Reading:
    """The site and block of the hook or module that a setting names."""
    name = settings.need(key, str)
    if name == "hook_embed":
        return Reading("embed")
    for pattern, sites in (_HOOK, _BY_HOOK), (_MODULE, _BY_MODULE):
        match = pattern.fullmatch(name.removesuffix(".output"))
        if match and match[2] in sites:
            return Reading(sites[match[2]], int(match[1]))
    raise settings.refusal(
        key,
        "for which no site is known.\nA dictionary can read the embedding, the stream, "
        "`z`, the neurons, and the inputs and outputs of attention and MLPs.",
    )


def check_transcoder(settings: Settings, input_key: str, output_key: str) -> None:
    """Refuses a transcoder that does not stand in for one MLP."""
    reading = site_of(settings, input_key)
    only = "Only a transcoder from one MLP's input to its output is supported."
    if reading.site != "mlp_norm":
        raise settings.refusal(input_key, f"which is not an MLP's input.\n{only}")
    if settings.get(output_key, str) is None:
        return
    if site_of(settings, output_key) != Reading("mlp_out", reading.block):
        raise settings.refusal(output_key, f"which is not that MLP's output.\n{only}")


def reading_of(settings: Settings, *, was_processed: bool | None) -> Reading:
    """How to read the values that the setting `hook_name` gave in training.

    Args:
        settings: SAELens's settings.
        was_processed: Whether the weights had TransformerLens's default processing,
            where the settings do not say. None if that is unknown.
    """
    reading = site_of(settings, "hook_name")
    model_name = settings.get("model_name", str) or ""
    has_rms_norms = bool(_RMS_MODELS.search(model_name))
    has_layer_norms = bool(_LAYER_NORM_MODELS.search(model_name)) and not has_rms_norms
    options = settings.inner(PROCESSING)

    def had(option: str) -> bool:
        stated = options.get(option, bool)
        if stated is not None:
            return stated
        if was_processed is None:
            raise _unstated(settings, option)
        return was_processed

    if reading.site in _STREAM and not has_rms_norms:
        option = "center_writing_weights"
        if settings.fields.get("normalize_activations") == "layer_norm":
            return reading  # That takes the mean away in any case.
        if had(option) and not (has_layer_norms or options.get(option, bool)):
            raise _unstated(settings, option)
        return reading._replace(centres=had(option))
    if reading.site == "z":
        if options.get("refactor_factored_attn_matrices", bool):
            raise _changed_z(settings, "refactor_factored_attn_matrices")
        if not _WITHOUT_VALUE_BIASES.search(model_name) and had("fold_value_biases"):
            raise _changed_z(settings, "fold_value_biases")
    if reading.site not in ("attn_norm", "mlp_norm"):
        return reading
    hook_name = settings.need("hook_name", str)
    if not _HOOK.fullmatch(hook_name):
        return reading
    if not hook_name.endswith("hook_normalized"):
        return reading._replace(reads_before_gain=had("fold_ln"))
    # That hook comes before the gain, except in a `HookedTransformer`'s layer norms.
    is_bridge = settings.get("model_class_name", str) == "TransformerBridge"
    if is_bridge or has_rms_norms or had("fold_ln"):
        return reading._replace(reads_before_gain=True)
    if not has_layer_norms:
        raise settings.refusal(
            "model_name",
            "whose kind of norm is not known, and `hook_normalized` depends on that.\n"
            f'For RMS norms, set {PROCESSING} to {{"fold_ln": true}} in its config. '
            "For layer norms, name the hook `mlp.hook_in`.",
        )
    return reading


def _changed_z(settings: Settings, option: str) -> ValueError:
    return ValueError(
        f"{settings.owner} was trained on `hook_z` under TransformerLens's {option}, "
        "which makes that differ from the model's own `z`.\nUse a dictionary that was "
        "trained without it, or one for `attn_out`."
    )


def _unstated(settings: Settings, option: str) -> ValueError:
    return ValueError(
        f"{settings.owner} does not say whether TransformerLens applied {option} to "
        "the model that it was trained on, which changes its features.\nIn a copy of "
        f'its config, set {PROCESSING} to {{"{option}": true}}, or to false.'
    )
