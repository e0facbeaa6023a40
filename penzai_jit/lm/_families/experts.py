"""Builds a mixture of experts, for every family that has one."""

import math
from collections.abc import Sequence
from typing import Literal

from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.nn.layer import Layer
from penzai.nn.parameters import ParameterLike

from .._checkpoints.config import Config, reject
from .._checkpoints.weights import WHOLE, Share, Sizes, Stored
from .._model.activation_functions import Activation
from .._model.experts import EXPERTS, MixtureOfExperts
from .kit import Kit

Layout = Literal["apart", "halves", "interleaved"]
"""How a family's files hold the experts' matrices.

- "apart": each expert's three are tensors of their own.
- "halves": they are stacked in "down_proj" and "gate_up_proj", whose first rows are the
  gate's.
- "interleaved": the stacked matrices are transposed, and the gate has the even columns.
"""


def _count(config: Config, field: str) -> int:
    count = getattr(config, field)
    if count is None:
        reject(field, count, "a whole number")
    return count


def axis(config: Config) -> Sizes:
    """The axis of the experts."""
    return {EXPERTS: _count(config, "num_experts")}


def chosen_count(config: Config) -> int:
    """How many experts each token gets."""
    is_gemma = hasattr(type(config), "top_k_experts")
    field = "top_k_experts" if is_gemma else "num_experts_per_tok"
    count = _count(config, field)
    if count > axis(config)[EXPERTS]:
        reject(field, count, f"at most its {config.num_experts} experts")
    return count


def router_matrix(kit: Kit, label: str, key: str, *, has_bias: bool = False) -> Layer:
    """The logits of the experts in the MLP with that label. `key` is the matrix's."""
    experts = axis(kit.config)
    return kit.linear(f"{label}/router", key, kit.width, experts, has_bias=has_bias)


def mixture(
    kit: Kit,
    label: str,
    key: str,
    *,
    router: Sequence[Layer],
    size: int,
    activation: Activation,
    normalizes: bool,
    layout: Layout,
) -> MixtureOfExperts:
    """A plain mixture, to which a family adds any options with `dataclasses.replace`.

    Args:
        kit: The model's kit.
        label: The label of the MLP.
        key: The start of the experts' keys, which ends in "experts".
        router: The layers from the MLP's input to the logits.
        size: The number of one expert's neurons.
        activation: The function on the gate.
        normalizes: Whether the chosen experts' shares add up to 1.
        layout: How it is saved. It is read from any layout.
    """
    count = chosen_count(kit.config)
    experts = axis(kit.config)
    neurons = {"neurons": size}

    def matrices(name: str, axes: Sizes) -> ParameterLike[NamedArray]:
        stack = _stack(key, name, experts | axes, layout)
        pieces = [
            Stored(f"{key}.{i}.{name}_proj.weight", tuple(axes.values()), stack=stack)
            for i in range(experts[EXPERTS])
        ]
        return kit.parameter(f"{label}/experts_{name}.weights", experts | axes, *pieces)

    return MixtureOfExperts(
        router=pz.nn.Sequential(list(router)),
        gate=matrices("gate", neurons | kit.width),
        up=matrices("up", neurons | kit.width),
        down=matrices("down", kit.width | neurons),
        activation=activation,
        count=count,
        normalizes=normalizes,
    )


def _stack(key: str, name: str, axes: Sizes, layout: Layout) -> Stored | None:
    """Where all the experts' "gate", "up" or "down" matrices are saved together."""
    if layout == "apart":
        return None
    is_interleaved = layout == "interleaved"
    count, outputs, inputs = axes.values()
    share = WHOLE
    if name != "down":
        start = ["gate", "up"].index(name)
        groups = math.prod(axes.values()) if is_interleaved else count
        share = Share(start=start, stop=start + 1, total=2, groups=groups)
        name = "gate_up"
        outputs *= 2
    shape = (count, inputs, outputs) if is_interleaved else (count, outputs, inputs)
    return Stored(f"{key}.{name}_proj", shape, share, is_input_first=is_interleaved)
