"""Pretrained language models: loading, text and generation. Needs the `lm` extra."""

from ._activations import Activation
from ._circuits.attribution import edge_attribution
from ._circuits.edges import edges
from ._circuits.patching import PatchedEdges, patch_edges
from ._generate import generate
from ._layers import AddPositionEmbedding, ApplyScaledRoPE, Metadata
from ._load import load
from ._model import LanguageModel
from ._products import AttentionScores, MixValues, PreciseLinear
from ._sites.activations import activations, at
from ._sites.layers import Site
from ._sites.logits import logit_attribution
from ._sites.readouts import loss, unembed, weights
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
    "PatchedEdges",
    "PreciseLinear",
    "Site",
    "Tokenizer",
    "activations",
    "at",
    "edge_attribution",
    "edges",
    "generate",
    "load",
    "load_tokenizer",
    "logit_attribution",
    "loss",
    "patch_edges",
    "unembed",
    "weights",
]
