"""Pretrained language models: loading, text and generation. Needs the `lm` extra."""

from ._activations import Activation
from ._generate import generate
from ._layers import AddPositionEmbedding, ApplyScaledRoPE, Metadata
from ._load import load
from ._model import LanguageModel
from ._products import AttentionScores, MixValues, PreciseLinear
from ._tokenizer import Tokenizer, load_tokenizer
from ._tokens import Padded

__all__ = [
    "Activation",
    "AddPositionEmbedding",
    "ApplyScaledRoPE",
    "AttentionScores",
    "LanguageModel",
    "Metadata",
    "MixValues",
    "Padded",
    "PreciseLinear",
    "Tokenizer",
    "generate",
    "load",
    "load_tokenizer",
]
