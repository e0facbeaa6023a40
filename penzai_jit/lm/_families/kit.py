"""Builds Penzai's layers around a checkpoint's weights, for every family.

Labels, axes and the order of leaves are those of Penzai's own transformers.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer import model_parts
from penzai.nn.layer import Layer
from penzai.nn.parameters import ParameterLike

from .._checkpoints.config import Config, refuse
from .._checkpoints.files import Fields
from .._checkpoints.weights import WHOLE, Share, Sizes, Stored
from .._model.language_model import LanguageModel
from .._model.layers import AddPositionEmbedding, Metadata
from .._model.meshes import on_mesh, split_dimension
from .._model.products import AttentionScores, MixValues, PreciseLinear
from . import rope_settings

_FLOAT32 = np.dtype(np.float32)
_MASKED = -2.3819763e38


class Weights(Protocol):
    """Where weights come from: a `Checkpoint`, or for saving, `Blanks`."""

    def parameter(
        self,
        label: str,
        pieces: Sequence[Stored],
        axes: Sizes,
        dtype: np.dtype,
        put: Callable[[np.ndarray], jax.Array],
    ) -> ParameterLike[NamedArray]: ...
    def tie(self, table: Stored, head: Stored) -> bool: ...
    def ignore(self, key: str) -> None: ...


@dataclasses.dataclass
class Kit:
    """The builder of one model's layers, which a family's file puts together.

    Its methods take a label for some parameters, and their key in the checkpoint.
    Where the blocks' heads differ it has those of the first, and `of_block` the others.

    Attributes:
        head_size: The size of one head's query, key or value.
        common: The head axes that queries share with keys and values.
        query_only: The head axes that only queries have.
        width: The axis of the stream.
        keys: All the axes of a token's keys, or of its values.
        queries: All the axes of a token's queries.
    """

    config: Config
    weights: Weights
    dtype: np.dtype
    mesh: jax.sharding.Mesh | None = None

    def __post_init__(self) -> None:
        self.width = {"embedding": self.config.hidden_size}
        # The model is made for the most positions among these. Its blocks' kits add to
        # the same list.
        self._position_limits: list[int] = [self.config.max_position_embeddings]
        self._set_heads(self._block_config(0))

    def of_block(self, index: int) -> "Kit":
        """A kit with one block's config, and so with the sizes of its heads."""
        kit = copy.copy(self)
        kit.config = self._block_config(index)
        kit._set_heads(kit.config)
        return kit

    def _block_config(self, index: int) -> Config:
        if getattr(self.config, "is_heterogeneous", False):
            return self.config.per_layer_config[index]
        return self.config

    def _set_heads(self, config: Config) -> None:
        heads = config.num_attention_heads
        groups = heads
        self.head_size: int = config.hidden_size // heads
        is_llama_like = hasattr(type(config), "rms_norm_eps")
        if is_llama_like:
            groups = config.num_key_value_heads
            self.head_size = getattr(config, "head_dim", None) or self.head_size
        if heads % groups:
            refuse("num_key_value_heads", groups, f"a divisor of its {heads} heads")
        self.common: Sizes = {"heads": heads}
        self.query_only: Sizes = {}
        if groups != heads:
            self.common = {"head_groups": groups} if groups > 1 else {}
            self.query_only = {"query_heads": heads // groups}
        self.keys = {**self.common, "projection": self.head_size}
        self.queries = {**self.common, **self.query_only, "projection": self.head_size}

    def scalar(self, value: float, dtype: np.dtype | None = None) -> jax.Array:
        return self._put(np.asarray(value, dtype or self.dtype))

    def _put(self, data: np.ndarray, split: int | None = None) -> jax.Array:
        if self.mesh is None:
            return jax.device_put(data, may_alias=True)
        return on_mesh(data, self.mesh, split)

    def parameter(
        self, label: str, axes: Sizes, *pieces: Stored, dtype: np.dtype | None = None
    ) -> ParameterLike[NamedArray]:
        label = f"transformer/{label}"
        split = None if self.mesh is None else split_dimension(label, axes, self.mesh)
        put = functools.partial(self._put, split=split)
        return self.weights.parameter(label, pieces, axes, dtype or self.dtype, put)

    def linear(
        self,
        label: str,
        key: str,
        inputs: Sizes,
        outputs: Sizes,
        *,
        has_bias: bool,
        share: Share = WHOLE,
        is_input_first: bool = False,
    ) -> Layer:
        """A matrix, and perhaps a bias.

        Args:
            label: The start of its parameters' labels.
            key: The start of their keys in the checkpoint.
            inputs: The axes that it reads.
            outputs: The axes that it writes.
            has_bias: Whether a bias follows the matrix.
            share: Which of the outputs of a fused matrix these are.
            is_input_first: Whether the matrix is stored transposed, as in GPT-2.
        """
        width = math.prod(inputs.values())
        share_size = math.prod(outputs.values()) // (share.stop - share.start)
        stored_outputs = share_size * share.total
        if is_input_first:
            axes = inputs | outputs
            in_each_row = share._replace(groups=width * share.groups)
            stored = Stored(
                f"{key}.weight",
                (width, stored_outputs),
                in_each_row,
                is_input_first=True,
            )
        else:
            axes = outputs | inputs
            stored = Stored(f"{key}.weight", (stored_outputs, width), share)
        matrix_label = f"{label}/Linear" if has_bias else label
        matrix = self.parameter(f"{matrix_label}.weights", axes, stored)
        linear = PreciseLinear(matrix, tuple(inputs), tuple(outputs))
        if not has_bias:
            return linear
        stored = Stored(f"{key}.bias", (stored_outputs,), share)
        bias = self.parameter(f"{label}/AddBias.bias", outputs, stored)
        return pz.nn.Affine([linear, pz.nn.AddBias(bias, new_axis_names=())])

    def _scale(self, label: str, key: str, axes: Sizes, offset: float = 0) -> Layer:
        stored = Stored(f"{key}.weight", (math.prod(axes.values()),), offset=offset)
        scale = self.parameter(f"{label}/scale.weights", axes, stored, dtype=_FLOAT32)
        return PreciseLinear(scale, in_axis_names=(), out_axis_names=())

    def _in_float32(self, layers: list[Layer]) -> list[Layer]:
        """A norm's squares overflow in float16, and lose too much in bfloat16."""
        if self.dtype == _FLOAT32:
            return layers
        return [pz.nn.CastToDType(_FLOAT32), *layers, pz.nn.CastToDType(self.dtype)]

    def layer_norm(self, label: str, key: str, epsilon: float) -> Layer:
        stored = Stored(f"{key}.bias", tuple(self.width.values()))
        bias = self.parameter(f"{label}/shift.bias", self.width, stored, dtype=_FLOAT32)
        shift = pz.nn.AddBias(bias, new_axis_names=())
        standardize = pz.nn.Standardize(("embedding",), epsilon)
        scale = self._scale(label, key, self.width)
        return pz.nn.LayerNorm(self._in_float32([standardize, scale, shift]))

    def rms_norm(
        self, label: str, key: str | None, axes: Sizes, *, offset: float = 0
    ) -> Layer:
        """An RMS norm across some axes.

        `offset` is added to the stored scales. Without a key, it has no scales.
        """
        epsilon = self.scalar(self.config.rms_norm_eps, _FLOAT32)
        standardize = pz.nn.RMSStandardize(tuple(axes), epsilon)
        scale = [] if key is None else [self._scale(label, key, axes, offset)]
        return pz.nn.RMSLayerNorm(self._in_float32([standardize, *scale]))

    def rope(
        self, settings: Fields | None = None, *, is_partial: bool = False
    ) -> Layer:
        """A RoPE layer. With `is_partial`, it may turn only a part of each head."""
        settings = settings or self.config.rope_parameters
        layer = rope_settings.rope(
            self.config, settings, self.head_size, is_partial=is_partial
        )
        self._position_limits.append(rope_settings.max_positions(self.config, settings))
        return layer

    def ropes_by_kind(self) -> list[Layer]:
        """Each block's RoPE, if the config has one for each of its `layer_types`."""
        kinds = self.config.layer_types
        ropes = {
            x: self.rope(self.config.rope_parameters[x]) for x in sorted(set(kinds))
        }
        return [ropes[kind] for kind in kinds]

    def soft_cap(self, cap: float | None, dtype: np.dtype | None = None) -> list[Layer]:
        return [] if cap is None else [pz.nn.TanhSoftCap(self.scalar(cap, dtype))]

    def attention(
        self,
        *,
        query: Sequence[Layer],
        key: Sequence[Layer],
        value: Layer | Sequence[Layer],
        output: Layer | None,
        scale: float,
        window: int | None = None,
        cap: float | None = None,
        softmax: Layer | None = None,
    ) -> Layer:
        """Causal attention, in float32 from the scaled queries to the pattern.

        Without an `output` it gives each head's mixed values.
        """
        # A 16-bit scale would round each query a second time.
        rescale = pz.nn.ConstantRescale(self.scalar(scale, _FLOAT32))
        masked = self.scalar(_MASKED, _FLOAT32)
        mask = pz.nn.ApplyCausalAttentionMask(masked)
        if window is not None:
            mask = pz.nn.ApplyCausalSlidingWindowAttentionMask(masked, window)
        scores, mixing = self._attention_products()
        softmax = softmax or pz.nn.Softmax("kv_seq")
        scoring = [scores, *self.soft_cap(cap, _FLOAT32), mask, softmax]
        to_value = [value] if isinstance(value, Layer) else list(value)
        to_output = [mixing] if output is None else [mixing, output]
        return pz.nn.Attention(
            input_to_query=pz.nn.Sequential([*query, rescale]),
            input_to_key=pz.nn.Sequential(list(key)),
            input_to_value=pz.nn.Sequential(to_value),
            query_key_to_attn=pz.nn.Sequential(scoring),
            attn_value_to_output=pz.nn.Sequential(to_output),
        )

    def _attention_products(self) -> tuple[AttentionScores, MixValues]:
        """The two einsums, in which each axis has the letters that Penzai gives it."""
        letters = {
            "heads": "h",
            "head_groups": "hg",
            "query_heads": "hq" if self.common else "h",
        }
        common = {name: letters[name] for name in self.common}
        query_only = {name: letters[name] for name in self.query_only}
        queries = {"seq": "tq", **common, **query_only, "projection": "p"}
        pattern = {"seq": "tq", **common, **query_only, "kv_seq": "tkv"}
        keys = {"seq": "tkv", **common, "projection": "p"}
        scores = AttentionScores((queries, keys), pattern)
        mixing = MixValues((dict(pattern), dict(keys)), dict(queries))
        return scores, mixing

    def positions(self, key: str) -> Layer:
        axes = {"positions": self.config.max_position_embeddings, **self.width}
        stored = Stored(key, tuple(axes.values()))
        table = self.parameter("position_embedder.embeddings", axes, stored)
        return AddPositionEmbedding(pz.nn.EmbeddingTable(table, "positions"))

    def ends(self, key: str, head_key: str = "lm_head.weight") -> tuple[Layer, Layer]:
        """The embedding and the output head. Tied, they share a parameter."""
        axes = {"vocabulary": self.config.vocab_size, **self.width}
        stored_table = Stored(key, tuple(axes.values()))
        stored_head = Stored(head_key, tuple(axes.values()))
        is_tied = self.config.tie_word_embeddings and self.weights.tie(
            stored_table, stored_head
        )
        table = self.parameter("embedder.embeddings", axes, stored_table)
        if is_tied:
            head = table
        else:
            head = self.parameter("lm_head.weights", axes, stored_head)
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
            max_positions=max(self._position_limits),
            padding_ids=_padding_ids(config),
        )
        return LanguageModel(pz.nn.Sequential(layers), metadata)


def _padding_ids(config: Config) -> tuple[int, ...]:
    ids: list[int] = []
    for field in "pad_token_id", "eos_token_id":
        one_or_more = getattr(config, field, None)
        if one_or_more is not None:
            ids += map(int, np.ravel(one_or_more))
    return tuple(ids)


def block(*branches: list[Layer]) -> Layer:
    """Adds the result of each branch to the stream, one after the other."""
    residuals = [pz.nn.Residual(pz.nn.Sequential(branch)) for branch in branches]
    return model_parts.TransformerBlock(residuals)
