"""Tells a transformer's own parts from the layers that a user has put among them.

Counting sublayers would go wrong after any edit. So a part with weights is known by the
label that its family's file gave them, and any other part by its class.
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from penzai import pz
from penzai.core.named_axes import NamedArrayBase
from penzai.models.transformer.model_parts import TransformerBlock

from ..._base.features import FeatureRole, has_role
from ..._padding.known_layers import innermost_layers
from ..._tree import nodes
from ..._tree.places import Place, until
from .._model.experts import MixtureOfExperts
from .._model.layers import AddPositionEmbedding
from .._model.rope import ApplyScaledRoPE
from .._sharing import Recall, Store

ATTENTION = "pre_attention_norm", "attention", "post_attention_norm"
MLP = "pre_ffw_norm", "mlp", "mlp_stand_in", "post_ffw_norm"
NORM_ROLES = (
    "pre_attention_norm",
    "post_attention_norm",
    "pre_ffw_norm",
    "post_ffw_norm",
    "final_norm",
)
HEAD = "lm_head", "embedder"
MLP_INPUT = "mlp/in", "mlp/value_linear"
MLP_OUTPUT = "mlp/out", "mlp/out_linear"
DELTA_NET = "attention/decay"  # No other kind of block has these weights.


class MlpStandIn:
    """The base class of a layer that runs in an MLP's place, and has its sites."""

    __slots__ = ()


_PARAMETERS = pz.Parameter, pz.ParameterValue, pz.ParameterSlot
_LABEL = re.compile(
    r"/block_\d+/((\w+)(?:/\w+)?)|/(embedder|per_layer_inputs|final_norm|lm_head)\b"
)
_BY_CLASS: dict[type, str] = {
    MlpStandIn: "mlp_stand_in",
    TransformerBlock: "block",
    AddPositionEmbedding: "positions",
    MixtureOfExperts: "experts",
    Recall: "recall",
    Store: "store",
    pz.nn.ConstantRescale: "rescale",
    pz.nn.Elementwise: "activation",
    pz.nn.LayerStack: "stack",
    pz.nn.Softmax: "softmax",
    ApplyScaledRoPE: "rope",
    pz.nn.ApplyRoPE: "rope",
    pz.nn.ApplyRoPEToSubset: "rope",
}
_LINEAR = pz.nn.Linear, pz.nn.ConstantRescale, pz.nn.Identity


class Roles:
    """What each layer is or holds, such as "softmax" or "attention/query".

    It serves one look at a model, during which the model must not change.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, frozenset[str]]] = {}

    def has(self, node: object, *roles: str) -> bool:
        if _BY_CLASS.get(type(node)) in roles:  # This spares a walk of each block.
            return True
        return not self._of(node).isdisjoint(roles)

    def find(self, steps: Sequence[object], *roles: str, start: int = 0) -> int | None:
        """The index of the first step, from `start` on, with one of the roles."""
        for index in range(start, len(steps)):
            if self.has(steps[index], *roles):
                return index
        return None

    def _of(self, node: object) -> frozenset[str]:
        if id(node) not in self._known:
            # The entry holds the node, so that its id stays in use.
            self._known[id(node)] = node, frozenset(self._roles_in(node))
        return self._known[id(node)][1]

    def _roles_in(self, node: Any) -> Iterable[str]:
        cls: type = type(node)
        sort, by_class = _sort_and_roles(cls)
        if sort == "parameter":
            return _roles_of_label(node.label) if isinstance(node.label, str) else ()
        if sort == "site":  # Its sublayers are the user's.
            return self._of(getattr(node, "projection", None))
        parts = nodes.split(node) if sort == "other" else None
        return by_class.union(*map(self._of, parts.children)) if parts else ()


@functools.lru_cache(maxsize=256)
def _sort_and_roles(cls: type) -> tuple[str, frozenset[str]]:
    """How to look at an instance, and the roles that its class gives it."""
    roles = frozenset(_BY_CLASS[base] for base in cls.__mro__ if base in _BY_CLASS)
    if issubclass(cls, _PARAMETERS):
        return "parameter", roles
    if has_role(cls, FeatureRole.PLACEHOLDER):
        return "site", roles
    return "array" if issubclass(cls, NamedArrayBase) else "other", roles


def _roles_of_label(label: str) -> Iterable[str]:
    match = _LABEL.search(label)
    return filter(None, match.groups()) if match else ()


def is_ending_weight(layer: object) -> bool:
    """Whether it is the gain of the final norm, or the output head's matrix."""
    return _has_weights_of(layer, ("final_norm", *HEAD))


def _has_weights_of(layer: object, roles: Collection[str]) -> bool:
    label = getattr(getattr(layer, "weights", None), "label", None)
    return isinstance(label, str) and any(x in roles for x in _roles_of_label(label))


def steps_of(*layers: pz.nn.Layer) -> list[pz.nn.Layer]:
    """The layers in turn, with each plain `Sequential` replaced by what is in it."""
    steps = []
    for layer in layers:
        if type(layer) is pz.nn.Sequential:
            steps += steps_of(*layer.sublayers)
        else:
            steps.append(layer)
    return steps


def blocks_in(transformer: object) -> list[TransformerBlock]:
    def is_block(node: object) -> bool:
        return issubclass(type(node), TransformerBlock)

    places = Place(transformer, split=until(is_block)).walk()
    return [place.node for place in places if is_block(place.node)]


def matrices_in(node: object, *roles: str) -> Iterator[pz.nn.Linear]:
    """The linear layers in a node whose weights have one of these roles."""

    def is_matrix(x: object) -> bool:
        return pz.nn.Linear in type(x).__mro__

    for place in Place(node, split=until(is_matrix)).walk():
        if is_matrix(place.node) and _has_weights_of(place.node, roles):
            yield place.node


def is_linear(layer: object) -> bool:
    """Whether it is a matrix, or a sum or chain of them as in a low-rank adapter."""
    if pz.nn.BranchAndMultiplyTogether in (type(x.node) for x in Place(layer).walk()):
        return False
    return all(issubclass(type(x.node), _LINEAR) for x in innermost_layers(layer))
