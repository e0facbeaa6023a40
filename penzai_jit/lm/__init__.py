"""Pretrained language models: loading, text and generation. Needs the `lm` extra."""

from ._circuits.attribution import edge_attribution
from ._circuits.edges import Edges, edges
from ._circuits.patching import PatchedEdges, patch_edges
from ._dictionaries.dictionary import Dictionary
from ._dictionaries.loading import load_dictionary
from ._dictionaries.splice import splice
from ._generation.complete import complete
from ._generation.generate import generate
from ._generation.steps import Step, generate_steps
from ._loading.load import load
from ._loading.save import save
from ._model.activation_functions import Activation
from ._model.delta_net import GatedDeltaNet
from ._model.experts import MixtureOfExperts
from ._model.language_model import LanguageModel
from ._model.layers import AddPositionEmbedding, Metadata
from ._model.products import AttentionScores, MixValues, PreciseLinear
from ._model.rope import ApplyDynamicRoPE, ApplyScaledRoPE
from ._model.tokens import Padded
from ._pictures.svg import Picture
from ._scoring.score import score
from ._sites.activations import Activations, activations, at
from ._sites.collect import collect
from ._sites.layers import Mark, Site
from ._sites.linearize import linearize
from ._sites.logits import logit_attribution
from ._sites.losses import log_probs, loss
from ._sites.readouts import unembed, weights
from ._sites.top_activations import top_activations
from ._sites.top_tokens import TopActivations
from ._text.load_tokenizer import load_tokenizer
from ._text.tokenizer import Tokenizer

__all__ = [
    "Activation",
    "Activations",
    "AddPositionEmbedding",
    "ApplyDynamicRoPE",
    "ApplyScaledRoPE",
    "AttentionScores",
    "Dictionary",
    "Edges",
    "GatedDeltaNet",
    "LanguageModel",
    "Mark",
    "Metadata",
    "MixValues",
    "MixtureOfExperts",
    "Padded",
    "PatchedEdges",
    "Picture",
    "PreciseLinear",
    "Site",
    "Step",
    "Tokenizer",
    "TopActivations",
    "activations",
    "at",
    "collect",
    "complete",
    "edge_attribution",
    "edges",
    "generate",
    "generate_steps",
    "linearize",
    "load",
    "load_dictionary",
    "load_tokenizer",
    "log_probs",
    "logit_attribution",
    "loss",
    "patch_edges",
    "save",
    "score",
    "splice",
    "top_activations",
    "unembed",
    "weights",
]
