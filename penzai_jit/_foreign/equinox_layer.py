"""A torch module as an Equinox layer."""

from typing import Any

import equinox as eqx
import jax
from penzai import pz

from .._base.exports import pickled
from .torch_layer import Blueprint, FromTorch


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
        self.parameters = {n: x.value for n, x in weights if type(x) is pz.Parameter}
        state = {n: x.value for n, x in weights if n not in self.parameters}
        self.state_index = eqx.nn.StateIndex(state) if state else None
        self.inference, self.blueprint = not layer.training, Blueprint(layer)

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

    def __call__(self, /, *args: object, **kwargs: Any) -> Any:
        if args and isinstance(args[-1], eqx.nn.State):
            args, kwargs["state"] = args[:-1], args[-1]
        state: Any = kwargs.get("state")
        has_state = isinstance(state, eqx.nn.State)
        # Without a state, `eqx.nn.Sequential` passes a placeholder and expects it back.
        is_pair = has_state or ("state" in kwargs and self.is_stateful())
        inference = kwargs.pop("inference", None)
        for name in ["state"] * is_pair + ["key"] * (kwargs.get("key", 0) is None):
            del kwargs[name]
        values = self._state(state)
        variables = {name: pz.StateVariable(x) for name, x in values.items()}
        weights = self.parameters | (variables if has_state else values)
        training = not (self.inference if inference is None else inference)
        result = self.blueprint.filled(weights, training)(*args, **kwargs)
        if has_state and self.state_index:
            state = state.set(
                self.state_index, {n: x.value for n, x in variables.items()}
            )
        return (result, state) if is_pair else result

    def to_module(self, state: eqx.nn.State | None = None) -> Any:
        """A new torch module with copies of the current weights."""
        weights = self.parameters | self._state(state)
        return self.blueprint.filled(weights, not self.inference).to_module()
