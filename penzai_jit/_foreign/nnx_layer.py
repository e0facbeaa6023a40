"""A torch module as an NNX module."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flax import nnx
from penzai import pz

from .._base.exports import pickled
from .torch_layer import Blueprint, FromTorch

if TYPE_CHECKING:
    import torch


@pickled
class NnxModule(nnx.Module):
    """What `FromTorch.from_module(..., framework="nnx")` returns.

    A module that draws random numbers needs `key`, or `rngs` with a `dropout` stream.

    Attributes:
        parameters: An `nnx.Param` for each, or a plain variable if it is not trained.
        buffers: An `nnx.BatchStat` for each buffer.
        deterministic: The opposite of the module's `training`.
    """

    def __init__(self, layer: FromTorch) -> None:
        kinds = {pz.Parameter: nnx.Param, pz.StateVariable: nnx.Variable}
        parameters = {
            name: kinds[type(variable)](variable.value)
            for name, variable in layer.parameters.items()
        }
        buffers = {
            name: nnx.BatchStat(variable.value)
            for name, variable in layer.buffers.items()
        }
        self.parameters = nnx.data(parameters)
        self.buffers = nnx.data(buffers)
        self.deterministic = not layer.training
        self.blueprint = Blueprint(layer)

    def set_view(self, deterministic: bool | None = None, **_: object) -> None:
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(
        self,
        /,
        *args: object,
        rngs: nnx.Rngs | Callable[[], object] | None = None,
        **kwargs: object,
    ) -> Any:
        if rngs is not None:
            kwargs["key"] = rngs.dropout() if isinstance(rngs, nnx.Rngs) else rngs()
        weights = self.parameters | self.buffers
        variables = {name: pz.StateVariable(x[...]) for name, x in weights.items()}
        olds = {name: x.value for name, x in variables.items()}
        layer = self.blueprint.filled(variables, training=not self.deterministic)
        result = layer(*args, **kwargs)
        for name, variable in variables.items():
            if variable.value is not olds[name]:
                weights[name].set_value(variable.value)
        return result

    def to_module(self) -> "torch.nn.Module":
        """A new torch module with copies of the current weights."""
        weights = {name: x[...] for name, x in (self.parameters | self.buffers).items()}
        layer = self.blueprint.filled(weights, training=not self.deterministic)
        return layer.to_module()
