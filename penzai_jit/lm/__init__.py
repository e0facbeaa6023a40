"""Pretrained language models: loading, text and generation. Needs the `lm` extra."""

from ._activations import Activation
from ._circuits.attribution import edge_attribution
from ._circuits.edges import edges
from ._circuits.patching import PatchedEdges, patch_edges
from ._collect import collect
from ._complete import complete
from ._experts import MixtureOfExperts
from ._generate import generate
from ._layers import AddPositionEmbedding, Metadata
from ._load import load
from ._load_tokenizer import load_tokenizer
from ._model import LanguageModel
from ._products import AttentionScores, MixValues, PreciseLinear
from ._rope import ApplyDynamicRoPE, ApplyScaledRoPE
from ._save import save
from ._sites.activations import activations, at
from ._sites.layers import Site
from ._sites.logits import logit_attribution
from ._sites.readouts import loss, unembed, weights
from ._steps import generate_steps
from ._tokenizer import Tokenizer
from ._tokens import Padded

__all__ = [
    "Activation",
    "AddPositionEmbedding",
    "ApplyDynamicRoPE",
    "ApplyScaledRoPE",
    "AttentionScores",
    "LanguageModel",
    "Metadata",
    "MixValues",
    "MixtureOfExperts",
    "Padded",
    "PatchedEdges",
    "PreciseLinear",
    "Site",
    "Tokenizer",
    "activations",
    "at",
    "collect",
    "complete",
    "edge_attribution",
    "edges",
    "generate",
    "generate_steps",
    "load",
    "load_tokenizer",
    "logit_attribution",
    "loss",
    "patch_edges",
    "save",
    "unembed",
    "weights",
]
