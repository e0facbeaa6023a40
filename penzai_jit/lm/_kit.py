"""Builds Penzai's layers around a checkpoint's weights, for every family.

Labels, axes and the order of leaves are those of Penzai's own transformers.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.models.transformer import model_parts
from penzai.nn.layer import Layer

from .._base.tracebacks import warn
from ._layers import AddPositionEmbedding, Metadata
from ._model import LanguageModel
from ._products import AttentionScores, MixValues, PreciseLinear
from ._settings import Config, max_positions, refuse
from ._weights import Checkpoint, aligned

Sizes = dict[str, int]

_FLOAT32 = np.dtype(np.float32)
_MASKED = -2.3819763e38


class Third(NamedTuple):
    """One of query, key and value, in a fused output of `groups` such triples."""

    position: int
    groups: int


@dataclasses.dataclass
class Kit:
    """Its methods take a label for some parameters, and their key in the checkpoint."""

    config: Config
    weights: Checkpoint
    dtype: np.dtype

    def __post_init__(self) -> None:
        config = self.config
        heads, groups = config.num_attention_heads, config.num_attention_heads
        if is_llama_like := hasattr(type(config), "rms_norm_eps"):
            groups = config.num_key_value_heads
        if heads % groups:
            refuse("num_key_value_heads", groups, f"a divisor of its {heads} heads")
        own_size = is_llama_like and getattr(config, "head_dim", None)
        self.head_size = own_size or config.hidden_size // heads
        self.common: Sizes = {"heads": heads}
        self.query_only: Sizes = {}
        if groups != heads:
            self.common = {"head_groups": groups} if groups > 1 else {}
            self.query_only = {"query_heads": heads // groups}
        self.width = {"embedding": config.hidden_size}
        self.keys = {**self.common, "projection": self.head_size}
        self.queries = {**self.common, **self.query_only, "projection": self.head_size}

    def scalar(self, value: float, dtype: np.dtype | None = None) -> jax.Array:
        return jax.device_put(np.asarray(value, dtype or self.dtype))

    def _parameter(self, label: str, data: np.ndarray, axes: Sizes) -> pz.Parameter:
        array = jax.device_put(data.reshape([*axes.values()]), may_alias=True)
        value = pz.nx.NamedArray(
            collections.OrderedDict(axes), array.block_until_ready()
        )
        return pz.Parameter(value=value, label=f"transformer/{label}")

    def linear(
        self,
        label: str,
        key: str,
        inputs: Sizes,
        outputs: Sizes,
        has_bias: bool,
        third: Third | None = None,
        is_input_first: bool = False,
    ) -> Layer:
        """`is_input_first` is for the matrices that GPT-2 stores transposed."""
        count, width = math.prod(outputs.values()), math.prod(inputs.values())

        def read(
            name: str, before: tuple[int, ...], after: tuple[int, ...]
        ) -> np.ndarray:
            shape = *before, count * (3 if third else 1), *after
            data = self.weights.read(f"{key}.{name}", shape, self.dtype)
            if third is None:
                return data
            triples = data.reshape(math.prod(before) * third.groups, 3, -1)
            part = aligned(triples[:, 0].shape, self.dtype)
            part[...] = triples[:, third.position]
            return part

        if is_input_first:
            data, axes = read("weight", (width,), ()), inputs | outputs
        else:
            data, axes = read("weight", (), (width,)), outputs | inputs
        matrix = self._parameter(f"{label}{'/Linear' * has_bias}.weights", data, axes)
        linear = PreciseLinear(matrix, tuple(inputs), tuple(outputs))
        if not has_bias:
            return linear
        bias = self._parameter(f"{label}/AddBias.bias", read("bias", (), ()), outputs)
        return pz.nn.Affine([linear, pz.nn.AddBias(bias, ())])

    def _scale(self, label: str, key: str, axes: Sizes, offset: float = 0) -> Layer:
        data = self.weights.read(f"{key}.weight", (*axes.values(),), _FLOAT32)
        data += offset
        return PreciseLinear(
            self._parameter(f"{label}/scale.weights", data, axes), (), ()
        )

    def _in_float32(self, layers: list[Layer]) -> list[Layer]:
        """A norm's squares overflow in float16, and lose too much in bfloat16."""
        if self.dtype == _FLOAT32:
            return layers
        return [pz.nn.CastToDType(_FLOAT32), *layers, pz.nn.CastToDType(self.dtype)]

    def layer_norm(self, label: str, key: str, epsilon: float) -> Layer:
        data = self.weights.read(f"{key}.bias", (*self.width.values(),), _FLOAT32)
        shift = pz.nn.AddBias(
            self._parameter(f"{label}/shift.bias", data, self.width), ()
        )
        standardize = pz.nn.Standardize(("embedding",), epsilon)
        scale = self._scale(label, key, self.width)
        return pz.nn.LayerNorm(self._in_float32([standardize, scale, shift]))

    def rms_norm(self, label: str, key: str, axes: Sizes, offset: float = 0) -> Layer:
        """`offset` is added to the stored scales."""
        epsilon = self.scalar(self.config.rms_norm_eps, _FLOAT32)
        standardize = pz.nn.RMSStandardize(tuple(axes), epsilon)
        scale = self._scale(label, key, axes, offset)
        return pz.nn.RMSLayerNorm(self._in_float32([standardize, scale]))

    def soft_cap(self, cap: float | None, dtype: np.dtype | None = None) -> list[Layer]:
        return [] if cap is None else [pz.nn.TanhSoftCap(self.scalar(cap, dtype))]

    def attention(
        self,
        query: Sequence[Layer],
        key: Sequence[Layer],
        value: Layer,
        output: Layer,
        scale: float,
        window: int | None = None,
        cap: float | None = None,
    ) -> Layer:
        """From the scaled queries to the pattern, it computes in float32."""
        # A 16-bit scale would round each query a second time.
        rescale = pz.nn.ConstantRescale(self.scalar(scale, _FLOAT32))
        masked = self.scalar(_MASKED, _FLOAT32)
        mask = pz.nn.ApplyCausalAttentionMask(masked)
        if window is not None:
            mask = pz.nn.ApplyCausalSlidingWindowAttentionMask(masked, window)
        letters = {"heads": "h", "head_groups": "hg"}
        letters["query_heads"] = "hq" if self.common else "h"
        common = {name: letters[name] for name in self.common}
        heads = {"seq": "tq", **common, **{x: letters[x] for x in self.query_only}}
        queries, pattern = {**heads, "projection": "p"}, {**heads, "kv_seq": "tkv"}
        keys = {"seq": "tkv", **common, "projection": "p"}
        scores = AttentionScores((queries, keys), pattern)
        mixing = MixValues((dict(pattern), dict(keys)), dict(queries))
        return pz.nn.Attention(
            pz.nn.Sequential([*query, rescale]),
            pz.nn.Sequential([*key]),
            pz.nn.Sequential([value]),
            pz.nn.Sequential(
                [scores, *self.soft_cap(cap, _FLOAT32), mask, pz.nn.Softmax("kv_seq")]
            ),
            pz.nn.Sequential([mixing, output]),
        )

    def positions(self, key: str) -> Layer:
        axes = {"positions": self.config.max_position_embeddings, **self.width}
        data = self.weights.read(key, (*axes.values(),), self.dtype)
        table = self._parameter("position_embedder.embeddings", data, axes)
        return AddPositionEmbedding(pz.nn.EmbeddingTable(table, "positions"))

    def ends(self, key: str, head_key: str = "lm_head.weight") -> tuple[Layer, Layer]:
        """The embedding and the output head. Tied, they share a parameter."""
        axes, weights = (
            {"vocabulary": self.config.vocab_size, **self.width},
            self.weights,
        )
        head_key = head_key if head_key in weights else "lm_head.weight"
        keys, is_tied = [key, head_key], self.config.tie_word_embeddings
        if is_tied:  # Either one may have been left out.
            keys = [x for x in keys if x in weights] or [key]
        first, *rest = (weights.read(x, (*axes.values(),), self.dtype) for x in keys)
        table = head = self._parameter("embedder.embeddings", first, axes)
        if rest and not (is_tied and all(map(np.array_equal, first, rest[0]))):
            head = self._parameter("lm_head.weights", rest[0], axes)
            if is_tied:
                warn(
                    f"{weights.name} has tie_word_embeddings, but {head_key} differs "
                    f"from {key}. They are kept apart, as transformers keeps them."
                )
        lookup = pz.nn.EmbeddingLookup(pz.nn.EmbeddingTable(table, "vocabulary"))
        return lookup, PreciseLinear(head, ("embedding",), ("vocabulary",))

    def model(self, layers: list[Layer], neurons: int) -> model_parts.TransformerLM:
        config = self.config
        metadata = Metadata(
            common_head_axes=self.common,
            query_only_head_axes=self.query_only,
            embedding_dim=config.hidden_size,
            projection_dim=self.head_size,
            mlp_hidden_dim=neurons,
            vocab_size=config.vocab_size,
            activation_dtype=getattr(jnp, self.dtype.name),
            max_positions=max_positions(config),
            padding_ids=_padding_ids(config),
        )
        return LanguageModel(pz.nn.Sequential(layers), metadata)


def _padding_ids(config: Config) -> tuple[int, ...]:
    ids = (getattr(config, f"{x}_token_id", None) for x in ("pad", "eos"))
    return tuple(int(x) for own in ids if own is not None for x in np.ravel(own))


def block(*branches: list[Layer]) -> Layer:
    """Adds the result of each branch to the stream, one after the other."""
    residuals = [pz.nn.Residual(pz.nn.Sequential(branch)) for branch in branches]
    return model_parts.TransformerBlock(residuals)
