"""Qwen3.5 models with one block of each kind, whose heads remember for long."""

import functools
import tempfile

import numpy as np

import penzai_jit as pj

from .checkpoints import reference_of

DENSE = "qwen3_5_text"
MOE = "qwen3_5_moe_text"


def reference(name, layer_types=("linear_attention", "full_attention"), **changes):
    import torch

    changes = {"max_position_embeddings": 256, "rms_norm_eps": 1e-3} | changes
    model = reference_of(
        name,
        layer_types=list(layer_types),
        num_hidden_layers=len(layer_types),
        **changes,
    )
    model.config.use_cache = "full_attention" in layer_types  # Its cache needs one.
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # At first, most heads forget within a token.
            weight.data = torch.linspace(-5, 1, len(weight))
    return model


@functools.cache
def loaded(name):
    with tempfile.TemporaryDirectory() as folder:
        reference(name).save_pretrained(folder)
        return pj.lm.load(folder)


def text(length, seed=0):
    return np.random.default_rng([length, seed]).integers(3, 40, length).tolist()
