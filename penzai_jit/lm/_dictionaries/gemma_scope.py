"""Reads the formats of Gemma Scope and Gemma Scope 2, whose encoders are JumpReLU."""

import math
import re
from typing import NamedTuple

from .dictionary import Dictionary, as_parameters
from .hooks import Reading, check_transcoder, site_of
from .stored import UNKNOWN, Arrays, Settings, renamed

FIRST_WEIGHTS = "params.npz"
SECOND_WEIGHTS = "params.safetensors"

_INPUT = "hf_hook_point_in"
_OUTPUT = "hf_hook_point_out"
_SKIP = "affine_connection"
_KEYS = _INPUT, _OUTPUT, _SKIP, "architecture", "type", "model_name", "width", "l0"

_FIRST_NAME = re.compile(
    r".*gemma-scope-(?P<size>\d+b)-(?P<tuning>pt|it)-(?P<part>res|mlp|att|transcoders)"
    r".*/(?:embedding|layer_(?P<block>\d+))/width_"
)
_SECOND_NAME = re.compile(
    r".*/(?P<part>resid_post|attn_out|mlp_out|transcoder)(?:_all)?"
    r"/layer_(?P<block>\d+)_width_[^/]*"
)
_SITES = {
    "res": "resid_post",
    "resid_post": "resid_post",
    "mlp": "mlp_out",
    "mlp_out": "mlp_out",
    "att": "z",
    "attn_out": "z",
    "transcoders": "mlp_norm",
    "transcoder": "mlp_norm",
}


class Config(NamedTuple):
    """What a dictionary's config or its path says of it."""

    owner: str
    reading: Reading
    is_transcoder: bool
    has_skip: bool = False
    features: int | None = None
    model_name: str | None = None

    @staticmethod
    def of_first(location: str) -> "Config":
        """The first Gemma Scope has no config: its repository and path say it all."""
        match = _FIRST_NAME.match(location)
        if match is None or (match["block"] is None and match["part"] != "res"):
            example = "gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71"
            raise _unnamed(location, example)
        site = _SITES[match["part"]]
        is_transcoder = site == "mlp_norm"
        if match["block"] is None:
            reading = Reading("embed")
        else:
            block = int(match["block"])
            reading = Reading(site, block, reads_before_gain=is_transcoder)
        tuning = "-it" if match["tuning"] == "it" else ""
        return Config(
            owner=location,
            reading=reading,
            is_transcoder=is_transcoder,
            model_name=f"google/gemma-2-{match['size']}{tuning}",
        )

    @staticmethod
    def of_second(settings: Settings) -> "Config":
        sort = settings.get("type", str)
        if sort not in (None, "sae", "transcoder"):
            reason = "but only autoencoders and transcoders of one block are supported."
            raise settings.refusal("type", reason)
        if settings.need("architecture", str) != "jump_relu":
            raise settings.refusal("architecture", "which is not supported.")
        for key in settings.fields:
            if key not in _KEYS:
                raise settings.refusal(key, UNKNOWN)
        output = settings.get(_OUTPUT, str)
        writes_elsewhere = output not in (None, settings.need(_INPUT, str))
        is_transcoder = sort == "transcoder" or writes_elsewhere
        if is_transcoder:
            check_transcoder(settings, _INPUT, _OUTPUT)
        has_skip = bool(settings.get(_SKIP, bool))
        if has_skip and not is_transcoder:
            raise settings.refusal(_SKIP, "which only a transcoder can have.")
        return Config(
            owner=settings.owner,
            reading=site_of(settings, _INPUT),
            is_transcoder=is_transcoder,
            has_skip=has_skip,
            features=settings.get("width", int),
            model_name=settings.get("model_name", str),
        )

    @staticmethod
    def of_second_path(location: str) -> "Config":
        """For a folder of Gemma Scope 2 that has no config."""
        match = _SECOND_NAME.fullmatch(location)
        if match is None:
            raise _unnamed(location, "resid_post/layer_12_width_16k_l0_medium")
        return Config(
            owner=location,
            reading=Reading(_SITES[match["part"]], int(match["block"])),
            is_transcoder=match["part"] == "transcoder",
            has_skip=match["part"] == "transcoder" and location.endswith("_affine"),
        )

    def build(self, stored: Arrays) -> Dictionary:
        keys = {
            "encoder": "W_enc" if "W_enc" in stored else "w_enc",
            "encoder_bias": "b_enc",
            "decoder": "W_dec" if "W_dec" in stored else "w_dec",
            "decoder_bias": "b_dec",
            "threshold": "threshold",
        }
        if self.has_skip:
            keys["skip"] = "affine_skip_connection"
        arrays = renamed(stored, keys, owner=self.owner, features=self.features)
        if self.reading.site == "embed":
            # It was trained on the table's rows, and the site has Gemma's scale.
            scale = math.sqrt(arrays["decoder_bias"].size)
            arrays["encoder"] = arrays["encoder"] / scale
            arrays["decoder"] = arrays["decoder"] * scale
            arrays["decoder_bias"] = arrays["decoder_bias"] * scale
        return Dictionary(
            **as_parameters(arrays, site=self.reading.site),
            kind="jump_relu",
            site=self.reading.site,
            block=self.reading.block,
            is_transcoder=self.is_transcoder,
            reads_before_gain=self.reading.reads_before_gain,
            model_name=self.model_name,
        )


def _unnamed(location: str, example: str) -> ValueError:
    return ValueError(
        f"{location} has Gemma Scope's weights, but neither a config nor its path says "
        f"which site they are for.\nKeep it in folders like the hub's: {example}."
    )
