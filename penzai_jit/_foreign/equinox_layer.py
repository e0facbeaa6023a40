"""A torch module as an Equinox layer."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
from penzai import pz

from .._base.exports import pickled
from .torch_layer import Blueprint, FromTorch

if TYPE_CHECKING:
    import torch


@pickled
class EquinoxModule(eqx.nn.StatefulLayer):
    """What `FromTorch.from_module(..., framework="equinox")` returns.

    Called with an `eqx.nn.State`, by keyword or as the last positional argument, it
    returns its result and the new state, as `eqx.nn.BatchNorm` does.

    Attributes:
        parameters: The trained parameters, by their names in the module.
        state_index: Leads to the buffers and the parameters without `requires_grad`.
        inference: The opposite of the module's `training`.
    """

    parameters: dict[str, jax.Array]
    state_index: eqx.nn.StateIndex | None
    inference: bool
    blueprint: Blueprint = eqx.field(static=True)

    def __init__(self, layer: FromTorch) -> None:
        weights = sorted((layer.parameters | layer.buffers).items())
        self.parameters = {
            name: x.value for name, x in weights if type(x) is pz.Parameter
        }
        state = {name: x.value for name, x in weights if name not in self.parameters}
        self.state_index = eqx.nn.StateIndex(state) if state else None
        self.inference = not layer.training
        self.blueprint = Blueprint(layer)

    def is_stateful(self) -> bool:
        return self.state_index is not None

    def _state(self, state: object) -> dict[str, jax.Array]:
        if self.state_index is None:
            return {}
        if isinstance(state, eqx.nn.State):
            return state.get(self.state_index)
        if not isinstance(self.state_index.init, dict):
            raise TypeError(
                f"FromTorch {self.blueprint.layer.name!r} has its buffers in the state "
                "that `make_with_state` gave.\nPass that state."
            )
        return jax.lax.stop_gradient(self.state_index.init)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if args and isinstance(args[-1], eqx.nn.State):
            kwargs["state"] = args[-1]
            args = args[:-1]
        state = kwargs.get("state")
        has_state = isinstance(state, eqx.nn.State)
        # Without a state, `eqx.nn.Sequential` passes a placeholder and expects it back.
        returns_state = has_state or ("state" in kwargs and self.is_stateful())
        inference = kwargs.pop("inference", None)
        if returns_state:
            del kwargs["state"]
        if "key" in kwargs and kwargs["key"] is None:
            del kwargs["key"]
        values = self._state(state)
        variables = {name: pz.StateVariable(x) for name, x in values.items()}
        weights = self.parameters | (variables if has_state else values)
        training = not (self.inference if inference is None else inference)
        layer = self.blueprint.filled(weights, training=training)
        result = layer(*args, **kwargs)
        if isinstance(state, eqx.nn.State) and self.state_index:
            new_values = {name: variable.value for name, variable in variables.items()}
            state = state.set(self.state_index, new_values)
        return (result, state) if returns_state else result

    def to_module(self, state: eqx.nn.State | None = None) -> "torch.nn.Module":
        """A new torch module with copies of the current weights."""
        weights = self.parameters | self._state(state)
        return self.blueprint.filled(weights, training=not self.inference).to_module()
