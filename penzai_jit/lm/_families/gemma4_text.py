"""Gemma 4's text model.

Its blocks are Gemma 3's, with a norm on the values and a last factor on the stream. The
heads of those with full attention are larger. A config may add three things:

- Each block has a third branch, which reads a *per-layer embedding* of the token.
- The last blocks reuse the keys and values of the latest earlier block of their kind.
- A mixture of experts runs beside each MLP.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock, TransformerLM
from penzai.nn.layer import Layer

from .._checkpoints.config import Config, refuse, reject
from .._checkpoints.weights import Sizes, Stored
from .._model.products import PreciseLinear
from .._sharing import Pick, Recall, SharingSequential, Store
from . import experts, settings
from .kit import Kit, block
from .llama import Parts, Variant

ACCEPTS = "per_layer_config", "use_bidirectional_attention"
OVERFLOWS_FLOAT16 = True

_TOKENS = "tokens"
_PER_LAYER = "per_layer_inputs"
_BLOCK_AXIS = "for_block"
_ENTRY_AXIS = "per_layer"


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    variant = Variant(
        input_bias=config.attention_bias,
        output_bias=config.attention_bias,
        windows=settings.windows(config),
        head_norms="each",
        has_post_norms=True,
        activation_field="hidden_activation",
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )
    lenders = _lenders(config)
    builders = [
        _BlockBuilder(kit.of_block(index), variant, index, lenders)
        for index in range(config.num_hidden_layers)
    ]
    blocks = (builder.block() for builder in builders)
    layers = Parts(kit, variant).with_ends(blocks)
    names = [name for kind in lenders for name in _shared_names(kind)]
    if _per_layer_size(config):
        layers.insert(2, _per_layer_inputs(kit))  # After the embedding and its scale.
        layers.insert(0, Store([], _TOKENS))
        names += [_TOKENS, _PER_LAYER]
    model = kit.model(layers, config.intermediate_size)
    if not names:
        return model
    return dataclasses.replace(model, body=SharingSequential(layers, tuple(names)))


def _per_layer_size(config: Config) -> int:
    return _option(config, "hidden_size_per_layer_input") or 0


def _option(config: Config, field: str) -> Any:
    """A setting, or None in the unified family, which ignores it even in a file."""
    return getattr(config, field) if hasattr(type(config), field) else None


def _shared_names(kind: str) -> tuple[str, str]:
    return f"keys of {kind}", f"values of {kind}"


def _lenders(config: Config) -> dict[str, int]:
    """For each kind of block that reuses keys and values, the block that makes them."""
    kinds = config.layer_types
    count = config.num_kv_shared_layers or 0
    first_borrower = max(len(kinds) - count, 0)
    latest = {kind: index for index, kind in enumerate(kinds[:first_borrower])}
    if not latest.keys() >= set(kinds):
        expected = "small enough to leave one block of each kind its own keys"
        reject("num_kv_shared_layers", count, expected)
    return {kind: latest[kind] for kind in kinds[first_borrower:]}


def _per_layer_inputs(kit: Kit) -> Layer:
    """Stores all blocks' per-layer embeddings, from the token and its embedding."""
    config = kit.config
    rows = config.vocab_size_per_layer_input
    if rows < config.vocab_size:
        refuse("vocab_size_per_layer_input", rows, "a row there for every token")
    entries = {_ENTRY_AXIS: _per_layer_size(config)}
    axes = {_BLOCK_AXIS: config.num_hidden_layers, **entries}
    stored = Stored("embed_tokens_per_layer.weight", (rows, math.prod(axes.values())))
    table = kit.parameter(f"{_PER_LAYER}/table", {"token": rows, **axes}, stored)

    def times(factor: float) -> Layer:
        return pz.nn.ConstantRescale(kit.scalar(factor))

    from_embedding = [
        kit.linear(
            f"{_PER_LAYER}/projection",
            "per_layer_model_projection",
            kit.width,
            axes,
            has_bias=False,
        ),
        times(config.hidden_size**-0.5),
        kit.rms_norm(f"{_PER_LAYER}/norm", "per_layer_projection_norm", entries),
    ]
    from_token = [
        Recall(_TOKENS),
        pz.nn.EmbeddingLookup(pz.nn.EmbeddingTable(table, "token")),
        times(_per_layer_size(config) ** 0.5),
    ]
    branches = [pz.nn.Sequential(from_embedding), pz.nn.Sequential(from_token)]
    return Store([pz.nn.BranchAndAddTogether(branches), times(2**-0.5)], _PER_LAYER)


class _BlockBuilder:
    """Builds one block, with a kit that has the sizes of its heads."""

    def __init__(
        self, kit: Kit, variant: Variant, index: int, lenders: dict[str, int]
    ) -> None:
        self._kit = kit
        self._parts = Parts(kit, variant)
        self._index = index
        self._label = f"block_{index}"
        self._key = f"layers.{index}"
        self._kind = kit.config.layer_types[index]
        self._lender = lenders.get(self._kind)
        self._borrows = self._lender is not None and index > self._lender
        self._window = variant.windows[index] if variant.windows else None
        self._rope = kit.rope(kit.config.rope_parameters[self._kind])

    def block(self) -> Layer:
        config = self._kit.config
        is_wide = self._borrows and config.use_double_wide_mlp
        size = config.intermediate_size * (2 if is_wide else 1)
        attention = self._attention()
        mlp = self._parts.mlp(f"{self._label}/mlp", f"{self._key}.mlp", size)
        first, second = self._parts.branches(self._index, attention, mlp)
        if _option(config, "enable_moe_block"):
            *dense, last_norm = second
            second = [self._beside_experts(dense), last_norm]
        branches = [first, second]
        if _per_layer_size(config):
            branches.append(self._per_layer_branch())
        scale = self._factors("stream_scale", "layer_scalar", axes={})
        return TransformerBlock([*block(*branches).sublayers, scale])

    def _factors(self, label: str, key: str, *, axes: Sizes) -> PreciseLinear:
        stored = Stored(f"{self._key}.{key}", (math.prod(axes.values()),))
        weights = self._kit.parameter(f"{self._label}/{label}.weights", axes, stored)
        return PreciseLinear(weights, in_axis_names=(), out_axis_names=())

    def _norm(self, label: str, key: str | None) -> Layer:
        stored_key = key and f"{self._key}.{key}"
        return self._kit.rms_norm(f"{self._label}/{label}", stored_key, self._kit.width)

    def _attention(self) -> Layer:
        label = f"{self._label}/attention"
        key = f"{self._key}.self_attn"
        query = [*self._parts.to_heads(label, key, "query"), self._rope]
        keys, values = self._keys_and_values(label, key)
        return self._kit.attention(
            query=query,
            key=keys,
            value=values,
            output=self._parts.from_heads(label, key),
            scale=1.0,
            window=self._window,
        )

    def _keys_and_values(self, label: str, key: str) -> tuple[list[Layer], list[Layer]]:
        kit = self._kit
        key_name, value_name = _shared_names(self._kind)
        if self._borrows:
            for name in "k_proj", "v_proj", "k_norm", "v_norm":
                kit.weights.ignore(f"{key}.{name}")  # Some files have them anyway.
            return [Recall(key_name)], [Recall(value_name)]
        keys = [*self._parts.to_heads(label, key, "key"), self._rope]
        if kit.config.attention_k_eq_v and self._kind == "full_attention":
            values = keys[:1]
        else:
            values = self._parts.to_heads(label, key, "value")
        one_head = {"projection": kit.head_size}
        values.append(kit.rms_norm(f"{label}/value_norm", None, one_head))
        if self._index == self._lender:
            keys.append(Store([], key_name))
            values.append(Store([], value_name))
        return keys, values

    def _beside_experts(self, dense: list[Layer]) -> Layer:
        """The sum of the dense MLP and the experts, each between its own norms."""
        kit = self._kit
        config = kit.config
        label = f"{self._label}/mlp"
        router = [
            self._norm("mlp/router_norm", None),
            self._factors("mlp/router_scale", "router.scale", axes=kit.width),
            pz.nn.ConstantRescale(kit.scalar(config.hidden_size**-0.5)),
            experts.router_matrix(kit, label, f"{self._key}.router.proj"),
        ]
        mixture = experts.mixture(
            kit,
            label,
            f"{self._key}.experts",
            router=router,
            size=config.moe_intermediate_size,
            activation=settings.activation(config, "hidden_activation"),
            normalizes=True,
            layout="halves",
        )
        scales = self._factors(
            "mlp/experts_scale", "router.per_expert_scale", axes=experts.axis(config)
        )
        mixture = dataclasses.replace(
            mixture,
            scales=scales.weights,
            before=self._norm("mlp/pre_experts_norm", "pre_feedforward_layernorm_2"),
        )
        after_dense = self._norm("mlp/post_dense_norm", "post_feedforward_layernorm_1")
        after = self._norm("mlp/post_experts_norm", "post_feedforward_layernorm_2")
        branches = [[*dense, after_dense], [mixture, after]]
        return pz.nn.BranchAndAddTogether(list(map(pz.nn.Sequential, branches)))

    def _per_layer_branch(self) -> list[Layer]:
        kit = self._kit
        entries = {_ENTRY_AXIS: _per_layer_size(kit.config)}

        def linear(label: str, key: str, inputs: Sizes, outputs: Sizes) -> Layer:
            label = f"{self._label}/per_layer/{label}"
            key = f"{self._key}.{key}"
            return kit.linear(label, key, inputs, outputs, has_bias=False)

        gate = linear("gate", "per_layer_input_gate", kit.width, entries)
        own = Pick(kit.scalar(self._index, np.dtype(np.int32)), _BLOCK_AXIS)
        branches = [[gate, self._parts.activation], [Recall(_PER_LAYER), own]]
        return [
            pz.nn.BranchAndMultiplyTogether(list(map(pz.nn.Sequential, branches))),
            linear("output", "per_layer_projection", entries, kit.width),
            self._norm("per_layer/norm", "post_per_layer_input_norm"),
        ]
