"""Makes the RoPE layer that a config asks for."""

import math

import numpy as np
from penzai import pz

from .._checkpoints.config import Config, positive, refuse, reject
from .._checkpoints.files import Fields
from .._model.rope import ApplyDynamicRoPE, ApplyScaledRoPE

_KINDS = "default", "linear", "llama3", "yarn", "longrope", "dynamic", "proportional"
_ORIGINAL = "original_max_position_embeddings"


def _number(settings: Fields, field: str, default: float | None = None) -> float:
    value = settings.get(field)
    return positive(field, default if value is None else value)


def _factor(config: Config, settings: Fields) -> float:
    """By how much YaRN and LongRoPE stretch the context."""
    implied = config.max_position_embeddings / _number(settings, _ORIGINAL)
    return _number(settings, "factor", implied)


def max_positions(config: Config, settings: Fields) -> int:
    """The most positions that the model is made for.

    With Llama 3's RoPE and LongRoPE, the config has the stretched length already. With
    linear RoPE it has that only in Gemma 3, or if it also gives the original length.
    """
    limit: int = config.max_position_embeddings
    kind = settings.get("rope_type")
    if kind == "linear" and config.model_type != "gemma3_text":
        original = _number(settings, _ORIGINAL, default=limit)
        return max(limit, int(original * _number(settings, "factor")))
    if kind == "dynamic":
        return max(limit, int(limit * _number(settings, "factor")))
    if kind == "yarn":
        return max(limit, int(settings[_ORIGINAL] * _factor(config, settings)))
    return limit


def rope(
    config: Config, settings: Fields, head_size: int, *, is_partial: bool
) -> pz.nn.Layer:
    """A RoPE layer. With `is_partial`, it may turn only a part of each head."""
    kind = settings.get("rope_type")
    if kind not in _KINDS:
        refuse("rope_type", kind, f"one of {', '.join(_KINDS)}")
    base = _number(settings, "rope_theta")
    share = _number(settings, "partial_rotary_factor", 1.0)
    if kind == "proportional" and share <= 1 and head_size % 2 == 0:
        return _proportional(settings, head_size, base=base, share=share)
    size = int(head_size * share)
    if share > 1 or not size or size % 2 or (share != 1 and not is_partial):
        refuse("partial_rotary_factor", share, "1.0 there, and heads of an even size")
    if kind == "default" and is_partial:
        return pz.nn.ApplyRoPEToSubset("projection", base, size, "token_positions")
    if kind == "default":
        return pz.nn.ApplyRoPE("projection", base, "token_positions")
    plain = float(base) ** -(np.arange(0, size, 2) / size)
    if kind == "longrope":
        return _long_rope(config, settings, plain)
    if kind == "yarn":
        return _yarn(config, settings, plain)
    factor = _number(settings, "factor")
    if kind == "dynamic":
        limit = config.max_position_embeddings
        return ApplyDynamicRoPE(_floats(plain), limit=limit, factor=factor)
    kept = np.zeros_like(plain)
    if kind == "llama3":
        turns = _number(settings, _ORIGINAL) * plain / (2 * np.pi)
        low = _number(settings, "low_freq_factor")
        high = _number(settings, "high_freq_factor")
        kept = np.interp(turns, [low, high], [0, 1])
    return ApplyScaledRoPE(_slowed(plain, kept, factor))


def _proportional(
    settings: Fields, head_size: int, *, base: float, share: float
) -> pz.nn.Layer:
    """The frequencies of the whole head, of which only the highest few are kept."""
    frequencies = float(base) ** -(np.arange(0, head_size, 2) / head_size)
    frequencies[int(share * head_size // 2) :] = 0
    return ApplyScaledRoPE(_floats(frequencies / _number(settings, "factor", 1.0)))


def _floats(array: np.ndarray) -> tuple[float, ...]:
    return tuple(array.tolist())


def _slowed(plain: np.ndarray, kept: np.ndarray, factor: float) -> tuple[float, ...]:
    """Frequencies divided by `factor`, apart from the share `kept` of each."""
    return _floats(plain * (kept + (1 - kept) / factor))


def _yarn(config: Config, settings: Fields, plain: np.ndarray) -> pz.nn.Layer:
    factor = _factor(config, settings)
    count = len(plain)
    base = settings["rope_theta"]
    if base <= 1:
        reject("rope_theta", base, "over 1")

    def index_with(field: str, default: float) -> float:
        """The index of the frequency with so many turns over the original context."""
        turns = positive(field, settings.get(field) or default)
        return count * math.log(settings[_ORIGINAL] / (2 * math.pi * turns), base)

    first = index_with("beta_fast", 32)
    last = index_with("beta_slow", 1)
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * count - 1)
    kept = 1 - np.clip((np.arange(count) - first) / (last - first or 1e-3), 0, 1)
    growth = 0.1 * math.log(max(factor, 1))
    scale = 1 + growth
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        numerator = 1 + growth * _number(settings, "mscale")
        denominator = 1 + growth * _number(settings, "mscale_all_dim")
        scale = numerator / denominator
    scale = _number(settings, "attention_factor", scale)
    return ApplyScaledRoPE(_slowed(plain, kept, factor), scale=scale)


def _long_rope(config: Config, settings: Fields, plain: np.ndarray) -> pz.nn.Layer:
    def divided(field: str) -> tuple[float, ...]:
        divisors = settings.get(field)
        if not isinstance(divisors, list) or len(divisors) != len(plain):
            reject(field, divisors, f"a list of {len(plain)} numbers")
        return _floats(plain / [positive(field, x) for x in divisors])

    factor = _factor(config, settings)
    limit = int(settings[_ORIGINAL])
    if limit < 2:
        reject(_ORIGINAL, limit, "at least 2")
    scale = math.sqrt(1 + math.log(max(factor, 1), limit))
    return ApplyDynamicRoPE(
        divided("short_factor"),
        scale=_number(settings, "attention_factor", scale),
        limit=limit,
        long_frequencies=divided("long_factor"),
    )
