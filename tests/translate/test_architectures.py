"""Whole models give torch's outputs, gradients and hook values, at two shapes.

`ALL_ARCHITECTURES=1` adds the further ones that docs/translating.md lists.
"""

import os

import pytest

import penzai_jit as pj

pytestmark = [pytest.mark.torch, pytest.mark.slow]
torch = pytest.importorskip("torch")

from .architectures import MAIN, MORE  # noqa: E402
from .oracle import (  # noqa: E402
    check_call,
    check_gradients,
    check_submodules,
    translated,
)

nn = torch.nn
TRIED = MAIN + (MORE if os.environ.get("ALL_ARCHITECTURES") else [])


@pytest.mark.costly("BertForMaskedLM", "ViTForImageClassification")
@pytest.mark.parametrize("architecture", TRIED, ids=lambda x: x.name)
def test_a_model_of_transformers(architecture):
    module = architecture.build()
    example = architecture.inputs(2, 7)
    model = pj.Jitted(translated(module, **example), regions=None)
    other = architecture.inputs(3, 10 if architecture.has_any_length else 7)
    assert len(check_submodules(model, module, **other)) >= 10
    check_gradients(model, module, **example)
    check_call(model, module, **architecture.inputs(1, 7))


@pytest.mark.full  # The manual translates its encoder.
def test_torchs_transformer():
    module = nn.Transformer(8, 2, 2, 2, 16, batch_first=True).eval()

    def inputs(batch, length):
        padding = torch.arange(length).expand(batch, -1) == length - 1
        return {
            "src": torch.randn(batch, length, 8),
            "tgt": torch.randn(batch, length + 1, 8),
            "tgt_mask": module.generate_square_subsequent_mask(length + 1),
            "src_key_padding_mask": padding,
            "tgt_is_causal": True,
        }

    model = pj.Jitted(translated(module, **inputs(2, 5)))
    check_submodules(model, module, **inputs(3, 4))
    check_gradients(model, module, **inputs(1, 5))


@pytest.mark.costly
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(3, 4, 2, bias=False, proj_size=2),
        lambda: nn.GRU(3, 4, 2, bidirectional=True),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
        lambda: nn.RNN(3, 4, bias=False),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_takes_any_length(make):
    module = make()
    model = pj.Jitted(translated(module, torch.randn(2, 5, 3)))
    check_call(model, module, torch.randn(4, 1, 3))
    check_gradients(model, module, torch.randn(3, 6, 3))


def test_convolutions():
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding="same", padding_mode="reflect", groups=2),
        nn.InstanceNorm2d(4, affine=True),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ConvTranspose2d(4, 4, 3, 2, output_padding=1),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.Unflatten(1, (2, 2)),
        nn.Conv3d(2, 3, (2, 3, 1), dilation=(1, 2, 1)),
        nn.Flatten(2),
        nn.Conv1d(3, 2, 4, stride=3),
    )
    model = pj.Jitted(translated(module, torch.randn(2, 2, 6, 8)))
    check_submodules(model, module, torch.randn(3, 2, 9, 6))
    check_gradients(model, module, torch.randn(1, 2, 6, 8))
