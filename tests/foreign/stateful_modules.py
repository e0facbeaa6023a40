"""torch modules that do more than compute."""

import random

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn


class Coin(nn.Linear):
    """Scales by a draw that no JAX key controls."""

    def __init__(self, source):
        super().__init__(4, 4)
        self.source, self.generator = source, torch.Generator().manual_seed(0)

    def forward(self, x):
        draws = {
            "python": random.random,
            "numpy": np.random.rand,
            "own": lambda: torch.rand((), generator=self.generator),
        }
        return super().forward(x).sin() * (1 + draws[self.source]())


class Counter(nn.Linear):
    def __init__(self, outputs=4):
        super().__init__(4, outputs)
        self.calls, self.total = 0, torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.total = self.total + x.detach().sum()
        return super().forward(x) * self.calls + self.total


class ActNorm(nn.Module):
    """Initialises itself from its first batch."""

    def __init__(self, size=4):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(size))
        self.scale = nn.Parameter(torch.ones(size))
        self.register_buffer("is_ready", torch.tensor(False))

    def forward(self, x):
        if not self.is_ready:
            self.shift.data.copy_(-x.detach().mean(0))
            self.scale.data = 1 / x.detach().std(0)
            self.is_ready.fill_(True)
        return (x + self.shift) * self.scale


class Quantiser(nn.Module):
    """Its codebook is a moving average, and restarts a code on its third call."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 4)
        self.codes = nn.Parameter(torch.randn(3, 4), requires_grad=False)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        z = self.encoder(x)
        nearest = nn.functional.one_hot(torch.cdist(z, self.codes).argmin(1), 3).float()
        chosen = nearest @ self.codes
        self.codes.data.lerp_(nearest.T @ z.detach() / len(x), 0.1)
        self.steps += 1
        return z + (chosen - z).detach()


class Late(nn.Linear):
    """Writes its bias only for a large input."""

    def forward(self, x):
        if x.max() > 5:
            self.bias.data += 1
        return super().forward(x)


class Recurrent(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.hidden = torch.zeros(4)

    def forward(self, x):
        self.hidden = super().forward(x + self.hidden).tanh()
        return self.hidden


class Checkpointed(nn.Linear):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(
            lambda x: nn.Linear.forward(self, x).sin(), x, use_reentrant=False
        )


def wav2vec2():
    import transformers

    config = transformers.Wav2Vec2Config(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=(4,),
        conv_stride=(2,),
        conv_kernel=(2,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.4,
        mask_time_length=2,
        layerdrop=0,
        **{f"{x}_dropout": 0 for x in ("hidden", "attention", "activation")},
    )
    return transformers.Wav2Vec2Model(config).train()
