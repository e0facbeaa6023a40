"""A torch module as an NNX module."""

from typing import Any

from flax import nnx
from penzai import pz

from .._base.exports import pickled
from .torch_layer import Blueprint, FromTorch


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
        own = {n: kinds[type(x)](x.value) for n, x in layer.parameters.items()}
        self.parameters = nnx.data(own)
        self.buffers = nnx.data(
            {n: nnx.BatchStat(x.value) for n, x in layer.buffers.items()}
        )
        self.deterministic, self.blueprint = not layer.training, Blueprint(layer)

    def set_view(self, deterministic: bool | None = None, **_: object) -> None:
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(self, /, *args: object, rngs: Any = None, **kwargs: Any) -> Any:
        if rngs is not None:
            kwargs["key"] = rngs.dropout() if isinstance(rngs, nnx.Rngs) else rngs()
        own = self.parameters | self.buffers
        variables = {name: pz.StateVariable(x[...]) for name, x in own.items()}
        olds = {name: x.value for name, x in variables.items()}
        result = self.blueprint.filled(variables, not self.deterministic)(
            *args, **kwargs
        )
        for name, variable in variables.items():
            if variable.value is not olds[name]:
                own[name].set_value(variable.value)
        return result

    def to_module(self) -> Any:
        """A new torch module with copies of the current weights."""
        weights = {name: x[...] for name, x in (self.parameters | self.buffers).items()}
        return self.blueprint.filled(weights, not self.deterministic).to_module()
