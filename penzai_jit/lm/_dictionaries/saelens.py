"""Reads SAELens's own format, in every version, and its objects in memory."""

import re
from typing import Any, NamedTuple

import numpy as np

from .._checkpoints.files import Fields
from .dictionary import Dictionary, as_parameters
from .hooks import PROCESSING, Reading, check_transcoder, reading_of
from .stored import UNKNOWN, Arrays, Settings, renamed

CONFIG = "cfg.json"
WEIGHTS = "sae_weights.safetensors"


class _Architecture(NamedTuple):
    kind: str
    is_transcoder: bool = False
    has_skip: bool = False


_ARCHITECTURES = {
    "standard": _Architecture("relu"),
    "jumprelu": _Architecture("jump_relu"),
    "topk": _Architecture("top_k"),
    "gated": _Architecture("gated"),
    "transcoder": _Architecture("relu", is_transcoder=True),
    "skip_transcoder": _Architecture("relu", is_transcoder=True, has_skip=True),
    "jumprelu_transcoder": _Architecture("jump_relu", is_transcoder=True),
    "jumprelu_skip_transcoder": _Architecture(
        "jump_relu", is_transcoder=True, has_skip=True
    ),
    "topk_transcoder": _Architecture("top_k", is_transcoder=True),
    "topk_skip_transcoder": _Architecture("top_k", is_transcoder=True, has_skip=True),
}
_SCALES = "scaling_factor", "finetuning_scaling_factor"
_OLD_KEYS = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn_str": "activation_fn",
}
_NEW_KEYS = re.compile(
    r"architecture|d_in|d_sae|d_out|dtype|device|metadata|k|apply_b_dec_to_input"
    r"|(normalize|reshape)_activations|rescale_acts_by_decoder_norm"
    # The rest matter only in training.
    r"|.+_(coefficient|warm_up_steps)|decoder_init_norm|lp_norm|target_l0"
    r"|use_sparse_activations"
    r"|jumprelu_(init_threshold|bandwidth|sparsity_loss_mode|tanh_scale|ste_to_input)"
)
# An old file may hold any option of its training run, so its keys cannot be listed.
# Ones like these come from forks of SAELens that compute something else.
_KEYS_OF_FORKS = re.compile(r"(trans|cross)cod|out_hook|hook_point_out|top_?k$|skip")

# From this version on, SAELens trains on unprocessed weights unless it is told not to.
_FIRST_WITHOUT_PROCESSING = 3, 20

# SAELens's list of releases overrides what these repositories' files say or imply.
_CENTRED = {PROCESSING: {"center_writing_weights": True}}
_UNCENTRED = {PROCESSING: {"center_writing_weights": False}}
_BY_REPOSITORY: dict[str, Fields] = {
    "jbloom/GPT2-Small-SAEs-Reformatted": _CENTRED,
    "jbloom/GPT2-Small-Feature-Splitting-Experiment-Layer-8": _CENTRED,
    "tommmcgrath/gpt2-small-mlp-out-saes": _CENTRED,
    "ctigges/pythia-70m-deduped__att-sm_processed": _UNCENTRED,
    "ctigges/pythia-70m-deduped__mlp-sm_processed": _UNCENTRED,
    "ctigges/pythia-70m-deduped__res-sm_processed": _UNCENTRED,
    "JoshEngels/Mistral-7B-Residual-Stream-SAEs": {
        "normalize_activations": "constant_norm_rescale"
    },
}


class Config(NamedTuple):
    """SAELens's settings, once it is known that all of them can be honoured."""

    owner: str
    architecture: _Architecture
    reading: Reading
    width: int
    features: int
    k: int | None
    subtracts_bias: bool
    normalization: str | None
    has_unit_decoder: bool
    model_name: str | None

    @staticmethod
    def checked(stored: Settings, *, repository: str | None = None) -> "Config":
        settings = _in_one_form(stored)
        for name, overrides in _BY_REPOSITORY.items():
            if repository and name.casefold() == repository.casefold():
                settings.fields.update(overrides)
        architecture = _architecture(settings)
        width = settings.need("d_in", int)
        features = settings.need("d_sae", int)
        if settings.get("d_out", int) not in (None, width):
            raise settings.refusal(
                "d_out", f"but d_in={width}, so it cannot stand in for an MLP."
            )
        k = settings.need("k", int) if architecture.kind == "top_k" else None
        if k is not None and not 0 < k <= features:
            raise settings.refusal("k", f"which must be from 1 to {features}.")
        subtracts_bias = settings.get("apply_b_dec_to_input", bool)
        if subtracts_bias and architecture.is_transcoder:
            raise settings.refusal(
                "apply_b_dec_to_input", "which has no meaning for a transcoder."
            )
        is_rescaled = settings.get("rescale_acts_by_decoder_norm", bool)
        return Config(
            owner=settings.owner,
            architecture=architecture,
            normalization=_normalization(settings, architecture),
            reading=_reading(settings, architecture, _was_processed(stored, settings)),
            width=width,
            features=features,
            k=k,
            subtracts_bias=not (subtracts_bias is False or architecture.is_transcoder),
            has_unit_decoder=k is not None and bool(is_rescaled),
            model_name=settings.get("model_name", str),
        )

    def build(self, stored: Arrays) -> Dictionary:
        """The dictionary with these settings and SAELens's weights."""
        stored = dict(stored)
        if "log_threshold" in stored and "threshold" not in stored:
            stored["threshold"] = np.exp(stored.pop("log_threshold"))
        scales = {key: stored.pop(key) for key in _SCALES if key in stored}
        arrays = renamed(
            stored,
            self._keys(),
            owner=self.owner,
            width=self.width,
            features=self.features,
        )
        if self.has_unit_decoder:
            norms = np.linalg.norm(arrays["decoder"], axis=1)
            arrays["encoder"] = arrays["encoder"] * norms
            arrays["encoder_bias"] = arrays["encoder_bias"] * norms
            divisors = np.where(norms == 0, 1, norms)
            arrays["decoder"] = arrays["decoder"] / divisors[:, None]
        for key, scale in scales.items():
            if scale.shape != (self.features,):
                raise ValueError(
                    f"{self.owner} has {key} of shape {scale.shape}, but "
                    f"{self.features} features.\nCopy it again."
                )
            arrays["decoder"] = arrays["decoder"] * scale[:, None]
        if "skip" in arrays:
            arrays["skip"] = arrays["skip"].T
        return Dictionary(
            **as_parameters(arrays, site=self.reading.site),
            kind=self.architecture.kind,
            k=self.k,
            subtracts_bias=self.subtracts_bias,
            normalization=self.normalization,
            site=self.reading.site,
            block=self.reading.block,
            is_transcoder=self.architecture.is_transcoder,
            centres=self.reading.centres,
            reads_before_gain=self.reading.reads_before_gain,
            model_name=self.model_name,
        )

    def _keys(self) -> dict[str, str]:
        keys = {
            "encoder": "W_enc",
            "encoder_bias": "b_enc",
            "decoder": "W_dec",
            "decoder_bias": "b_dec",
        }
        if self.architecture.kind == "jump_relu":
            keys["threshold"] = "threshold"
        if self.architecture.kind == "gated":
            keys.update(encoder_bias="b_mag", gate_bias="b_gate", log_gain="r_mag")
        if self.architecture.has_skip:
            keys["skip"] = "W_skip"
        return keys


def is_in_memory(source: object) -> bool:
    """Whether it is one of SAELens's objects. This imports nothing."""
    return any(map(_is_from_saelens, type(source).__mro__))


def from_memory(sae: Any) -> Dictionary:
    """A copy of an SAELens autoencoder or transcoder."""
    cls = type(sae)
    owner = f"This {cls.__name__}"
    if not all(hasattr(sae, name) for name in ("cfg", "encode", "state_dict")):
        raise TypeError(f"{owner} is no autoencoder.\nPass an `sae_lens.SAE`.")
    config = Config.checked(Settings(owner, sae.cfg.to_dict()))
    for name in "encode", "decode", "forward", "process_sae_in":
        if hasattr(sae, name) and not _is_from_saelens(getattr(sae, name)):
            raise ValueError(
                f"{owner} has a `{name}` of its own, which cannot be copied.\n"
                "Pass one of SAELens's own classes."
            )
    for name, point in sae.hook_dict.items():
        if point.fwd_hooks:
            raise ValueError(
                f"{owner} has a hook on {name}, which cannot be copied.\n"
                "Call its `reset_hooks(including_permanent=True)` first."
            )
    weights = sae.state_dict().items()
    # Without a copy, JAX could share memory that torch goes on training.
    return config.build({key: x.cpu().float().numpy().copy() for key, x in weights})


def _is_from_saelens(definition: object) -> bool:
    module = getattr(definition, "__module__", None) or ""
    return module.partition(".")[0] == "sae_lens"


def _in_one_form(stored: Settings) -> Settings:
    """The settings side by side, under the keys of SAELens 6."""
    if "metadata" in stored.fields:
        for key in stored.fields:
            if not _NEW_KEYS.fullmatch(key):
                raise stored.refusal(key, UNKNOWN)
        stored.need("architecture", str)
        return stored._replace(fields=stored.inner("metadata").fields | stored.fields)
    for key, value in stored.fields.items():
        if value and _KEYS_OF_FORKS.search(key):
            raise stored.refusal(key, UNKNOWN)
    fields = {_OLD_KEYS.get(key, key): value for key, value in stored.fields.items()}
    settings = stored._replace(fields=fields)
    fields["architecture"] = settings.get("architecture", str) or "standard"
    function = settings.get("activation_fn", str)
    arguments = settings.inner("activation_fn_kwargs")
    if function == "topk" and fields["architecture"] in ("standard", "topk"):
        fields["architecture"] = "topk"
    elif function not in (None, "relu"):
        reason = f'which is not supported with "{fields["architecture"]}".'
        raise settings.refusal("activation_fn", reason)
    if fields["architecture"] == "topk":
        fields["k"] = arguments.get("k", int) or fields.get("k")
        for key, value in arguments.fields.items():
            if key != "k" and value:
                raise arguments.refusal(key, UNKNOWN)
    return settings


def _architecture(settings: Settings) -> _Architecture:
    name = settings.need("architecture", str)
    if name in _ARCHITECTURES:
        return _ARCHITECTURES[name]
    fix = f"These are: {', '.join(_ARCHITECTURES)}."
    if name.endswith("batchtopk"):
        fix = "Save it with SAELens's `save_inference_model`, which makes it JumpReLU."
    raise settings.refusal("architecture", f"which is not supported.\n{fix}")


def _normalization(settings: Settings, architecture: _Architecture) -> str | None:
    key = "normalize_activations"
    value = settings.fields.get(key)
    if value in (None, False, "none"):
        return None
    if value in (True, "expected_average_only_in", "covariance_whitening"):
        raise settings.refusal(
            key,
            "but not the scaling that it was trained with.\nLoad it with SAELens's "
            "`SAE.from_pretrained`, which has that for its listed releases, and pass "
            f'the result. If the weights include the scaling, set {key} to "none".',
        )
    if architecture.is_transcoder:
        raise settings.refusal(key, "which is not supported for a transcoder.")
    if value not in ("constant_norm_rescale", "layer_norm"):
        raise settings.refusal(key, UNKNOWN)
    return value


def _was_processed(stored: Settings, settings: Settings) -> bool | None:
    """Whether training saw TransformerLens's default processing, or None if unknown."""
    if settings.get("model_class_name", str) not in (None, "HookedTransformer"):
        return False
    version = settings.get("sae_lens_training_version", str) or ""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if numbers:
        return tuple(map(int, numbers.groups())) < _FIRST_WITHOUT_PROCESSING
    if "hook_point" in stored.fields:  # SAELens 3 renamed this key.
        return True
    # What is left was converted from another format. Later versions would have noted
    # any processing, but earlier ones had no place for it.
    is_late = "metadata" in stored.fields or PROCESSING in stored.fields
    return False if is_late else None


def _reading(
    settings: Settings, architecture: _Architecture, was_processed: bool | None
) -> Reading:
    for key in "hook_head_index", "hook_head_index_out":
        if settings.fields.get(key) is not None:
            raise settings.refusal(key, "but a dictionary of one head is unsupported.")
    reshaping = settings.get("reshape_activations", str)
    if reshaping not in (None, "none", "hook_z"):
        raise settings.refusal("reshape_activations", UNKNOWN)
    if settings.get("model_class_name", str) == "HookedMamba":
        raise settings.refusal("model_class_name", "which is no transformer.")
    hook_name = settings.get("hook_name", str)
    if hook_name is None:
        if architecture.is_transcoder:
            return Reading("mlp_norm")
        return Reading("z" if reshaping == "hook_z" else None)
    if architecture.is_transcoder:
        check_transcoder(settings, "hook_name", "hook_name_out")
    elif settings.get("hook_name_out", str) not in (None, hook_name):
        raise settings.refusal("hook_name_out", "but an autoencoder's architecture.")
    return reading_of(settings, was_processed=was_processed)
