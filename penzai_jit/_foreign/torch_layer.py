"""A torch module as a layer. torch itself is loaded only with a module."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

from .._base.aliases import Arrays, Aval
from .._base.errors import expect, require
from .._base.exports import public
from .._interop.convert import convert
from .._interop.host import keep_alive
from .._layers.wrapper import option
from .._tree.flatten import is_key
from .._tree.variables import Variable
from .axes import Arguments
from .base import foreign_call, meant_for
from .calls import blamed_on
from .options import ForeignLayer
from .promise import refuse_cache

if TYPE_CHECKING:
    import torch

    from .torch_skeleton import Skeleton

_REQUIRED = dataclasses.MISSING


@public
@pz.pytree_dataclass
class FromTorch(ForeignLayer):
    """Calls a torch module with weights that are Penzai variables.

    Make one with `from_module`. The module gets the layer's positional arguments, and
    those side inputs that its `forward` names or takes as `**options`. One that draws
    random numbers needs the side input `key`, a JAX key, or `random_stream`, a
    `pz.RandomStream`.

    Attributes:
        parameters: A `pz.Parameter` for each of the module's, by its name there.
        buffers: A `pz.StateVariable` for each buffer.
        name: Starts the variables' labels, and names the layer in errors.
        module: The module without its weights.
        training: Whether it runs in training mode.
        axes: As for `FromNumpy`, and so are `out_axes`, `out_like` and `batched`.

    Examples:
        >>> layer = pj.FromTorch.from_module(torch.nn.Linear(8, 3), "probe")
        >>> pj.Jitted(layer)(x).named_shape
        {'features': 3}
    """

    parameters: dict[str, Variable]
    buffers: dict[str, Variable]
    name: str = option(_REQUIRED)
    module: "Skeleton" = option(_REQUIRED)
    training: bool = option(_REQUIRED)
    axes: Sequence[str] | None = option(None)
    out_axes: object = option(None)
    out_like: object = option(None)
    batched: bool = option(False)

    @classmethod
    def from_module(
        cls,
        module: "torch.nn.Module",
        name: str,
        *,
        axes: Sequence[str] | None = None,
        out_axes: object = None,
        out_like: object = None,
        batched: bool = False,
    ) -> "FromTorch":
        """A layer with copies of a module's weights, in its current mode.

        Later changes to the module have no effect. It is itself left as it is, apart
        from the attributes that its hooks or a replaced `forward` set.
        """
        if not isinstance(module, require("torch", "torch").nn.Module):
            raise TypeError(
                f"module must be a torch.nn.Module, not a {type(module).__name__}.\n"
                "Put a function of tensors in the `forward` of one."
            )
        expect(isinstance(name, str), "name", "a string", name)
        from .torch_skeleton import Skeleton

        def variables(kind: type, tensors: dict[str, object]) -> dict[str, Variable]:
            # Sorted, as any edit by JAX's tree functions would leave them.
            arrays = sorted(convert(tensors, "jax").items())
            return {key: kind(value=x, label=f"{name}/{key}") for key, x in arrays}

        skeleton = Skeleton.of(module, name)
        return cls(
            variables(pz.Parameter, dict(module.named_parameters())),
            variables(pz.StateVariable, dict(module.named_buffers())),
            name=name,
            module=skeleton,
            training=module.training,
            axes=axes,
            out_axes=out_axes,
            out_like=out_like,
            batched=batched,
        )

    def to_module(self) -> "torch.nn.Module":
        """A new module with copies of the layer's current weights."""
        return self.module.filled(convert(self._weights(), "torch"), self.training)

    @property
    def _title(self) -> str:
        return f"FromTorch {self.name!r}"

    def _weights(self) -> dict[str, jax.Array]:
        variables = self.parameters | self.buffers
        return {key: getattr(var, "value", var) for key, var in variables.items()}

    def __call__(self, /, *args: object, **side_inputs: Any) -> Any:
        from .torch_task import Weights, task_for

        key = side_inputs.pop("key") if _is_key(side_inputs.get("key")) else None
        kwargs = meant_for(
            self.module.forward, side_inputs, self._title, takes_any=True
        )
        for name, value in kwargs.items():
            refuse_cache(value, f"The argument {name!r} of {self._title}")
        arguments, weights = Arguments(self, args, kwargs), self._weights()
        weights = {name: jnp.asarray(x) for name, x in weights.items()}
        with blamed_on(self._title):
            given = Weights(weights, set(self.buffers), self.training)
            task = task_for(self.module, arguments, given)
        for name in task.written:
            if not isinstance(self.buffers[name], pz.StateVariable):
                raise TypeError(
                    f"{self._title} updates its buffer {name!r}, which is "
                    "frozen.\nFreeze only parameters, with `pz.freeze_params`, or set "
                    "`training` to False."
                )
        if task.written and arguments.is_looped:
            raise ValueError(
                f"{self._title} updates its buffer {task.written[0]!r}, but would be "
                "called once for each element of the axes that it does not see.\nAdd "
                "them to `axes`, pass batched=True, or set `training` to False."
            )
        has_key = key is not None or "random_stream" in side_inputs
        is_random = has_key if task.is_random is None else task.is_random
        seeds = self._seeds(key, side_inputs, arguments) if is_random else []
        state = [Aval(weights[x].shape, weights[x].dtype) for x in task.written]
        call = foreign_call(
            self,
            task,
            arguments,
            [False] * len(weights) + [True] * len(seeds),
            backend="torch",
            out_avals=arguments.batched_avals(task.promise) + state,
            state_count=len(state),
            effects=keep_alive() if self.module.loan else frozenset(),  # For its hooks.
        )
        results = call.bind(*arguments.arrays, *weights.values(), *seeds)
        count = len(results) - len(state)
        result = arguments.named_result(task.promise, results[:count])
        for name, value in zip(task.written, results[count:], strict=True):
            self.buffers[name].value = jax.lax.stop_gradient(value)
        return result

    def _seeds(self, key: Any, side_inputs: Any, arguments: Arguments) -> Arrays:
        if key is None and "random_stream" in side_inputs:
            key = side_inputs["random_stream"].next_key()
        if key is None:
            raise ValueError(
                f"{self._title} draws random numbers, as dropout does in training "
                "mode, and was given no key.\nCall it with `key=jax.random.key(0)` or "
                "`random_stream=...`, or call `.eval()` on the module before "
                "converting it."
            )
        shape = (arguments.size, 2) if arguments.is_looped else (2,)
        return [jax.random.bits(key, shape, np.uint32)]


def _is_key(key: Any) -> bool:
    dtype = getattr(key, "dtype", np.dtype(bool))
    return is_key(dtype) or (dtype == np.uint32 and key.shape == (2,))
