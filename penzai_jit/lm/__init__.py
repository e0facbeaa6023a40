"""Pretrained language models: loading, text and generation. Needs the `lm` extra."""

from ._generate import generate
from ._layers import AddPositionEmbedding, ApplyScaledRoPE, Metadata
from ._load import load
from ._model import LanguageModel
from ._tokenizer import Tokenizer, load_tokenizer
from ._tokens import Padded

__all__ = [
    "AddPositionEmbedding",
    "ApplyScaledRoPE",
    "LanguageModel",
    "Metadata",
    "Padded",
    "Tokenizer",
    "generate",
    "load",
    "load_tokenizer",
]
