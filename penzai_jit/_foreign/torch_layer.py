"""A torch module as a layer. torch itself is loaded only with a module."""

import dataclasses
import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

from .._base.aliases import Args, Arrays, Aval, Kwargs
from .._base.context import is_transformed
from .._base.errors import expect, expect_one_of, require
from .._base.exports import pickled, public
from .._base.fields import option
from .._interop import libraries
from .._interop.convert import convert
from .._interop.effects import in_order
from .._trace import guesses
from .._tree.flatten import is_key
from .._tree.variables import Variable, is_variable
from . import enclosing
from .axes import Arguments
from .base import meant_for, over_batch
from .calls import ForeignCall
from .code import Guess, blamed_on
from .options import ForeignLayer
from .outputs import refuse_cache

if TYPE_CHECKING:
    import torch

    from .torch_call import TorchCall
    from .torch_skeleton import Skeleton

_REQUIRED = dataclasses.MISSING
_OTHER_LAYERS = {"equinox": "EquinoxModule", "nnx": "NnxModule"}
_TRIAL_FAILED = """\
That was a trial run on made-up values, to learn the result's shape. If only those \
values are at fault, declare the result with `out_like`."""


@public
@pz.pytree_dataclass
class FromTorch(ForeignLayer):
    """Calls a torch module with weights that are Penzai variables.

    Make one with `from_module`. The module gets the layer's positional arguments, and
    those side inputs that its `forward` names or takes as `**options`. One that draws
    random numbers needs the side input `key`, a JAX key, or `random_stream`, a
    `pz.RandomStream`.

    Attributes:
        parameters: A `pz.Parameter` for each of the module's, by its name there. One
            without `requires_grad` is a `pz.StateVariable`, so that it does not train.
        buffers: A `pz.StateVariable` for each buffer.
        name: Starts the variables' labels, and names the layer in errors.
        module: The module without its weights.
        training: Whether it runs in training mode.
        axes: As for `FromNumpy`, and so are `out_axes`, `out_like` and `batched`.
        device: Where the module runs, such as "cpu" or "cuda:1". By default that is the
            GPU, if JAX and torch both have one.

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
    device: str | None = option(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device is not None:
            self.__dict__["device"] = str(libraries.get("torch", self.device).device)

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
        device: "str | torch.device | None" = None,
        framework: Literal["penzai", "equinox", "nnx"] = "penzai",
    ) -> Any:
        """A layer with copies of a module's weights, in its current mode.

        Later changes to the module have no effect. It is itself left as it is, apart
        from the attributes that its hooks or a replaced `forward` set. With another
        `framework`, the layer is a module of that library, and holds its weights, state
        and mode as that library's own layers do.
        """
        expect_one_of(("penzai", *_OTHER_LAYERS), "framework", framework)
        if not isinstance(module, require("torch", "torch").nn.Module):
            raise TypeError(
                f"module must be a torch.nn.Module, not a {type(module).__name__}.\n"
                "Put a function of tensors in the `forward` of one."
            )
        expect(isinstance(name, str), "name", "a string", name)
        from .torch_skeleton import Skeleton

        skeleton = Skeleton.of(module, name)

        def variables(tensors: "dict[str, torch.Tensor]") -> dict[str, Variable]:
            by_key = {}
            # Sorted, as any edit by JAX's tree functions would leave them.
            for key, x in sorted(convert(tensors, "jax").items()):
                is_trained = key in parameters and key not in skeleton.frozen
                kind = pz.Parameter if is_trained else pz.StateVariable
                by_key[key] = kind(value=x, label=f"{name}/{key}")
            return by_key

        parameters = dict(module.named_parameters())
        layer = cls(
            variables(parameters),
            variables(dict(module.named_buffers())),
            name=name,
            module=skeleton,
            training=module.training,
            axes=axes,
            out_axes=out_axes,
            out_like=out_like,
            batched=batched,
            device=None if device is None else str(device),
        )
        if framework == "penzai":
            return layer
        layer_module = importlib.import_module(f".{framework}_layer", __package__)
        return getattr(layer_module, _OTHER_LAYERS[framework])(layer)

    def to_module(self) -> "torch.nn.Module":
        """A new module with copies of the layer's current weights."""
        weights = convert(self._weights(), "torch")
        return self.module.filled(weights, training=self.training)

    @property
    def _title(self) -> str:
        return f"FromTorch {self.name!r}"

    def _weights(self) -> dict[str, jax.Array]:
        variables = self.parameters | self.buffers
        return {key: getattr(var, "value", var) for key, var in variables.items()}

    def __call__(self, /, *args: object, **side_inputs: Any) -> Any:
        key = side_inputs.pop("key") if _is_key(side_inputs.get("key")) else None
        if key is None and "random_stream" in side_inputs:
            key = side_inputs["random_stream"].next_key()
        return guesses.correcting(functools.partial(self._call, args, side_inputs, key))

    def _call(self, args: Args, side_inputs: Kwargs, key: jax.Array | None) -> object:
        from .torch_call import TorchCall
        from .torch_task import TorchTask

        skeleton = self.module
        title = self._title
        kwargs = meant_for(skeleton.forward, side_inputs, title, takes_any=True)
        for name, value in kwargs.items():
            refuse_cache(value, f"The argument {name!r} of {title}")
        arguments = Arguments(self, args, kwargs)
        if arguments.axes_error:
            raise ValueError(arguments.axes_error)
        holders = self.parameters | self.buffers
        weights = {name: jnp.asarray(x) for name, x in self._weights().items()}
        for name in skeleton.frozen & weights.keys():
            weights[name] = jax.lax.stop_gradient(weights[name])
        operands = [*arguments.arrays, *weights.values()]
        call = TorchCall(
            template=arguments.template,
            count=len(arguments.arrays),
            names=tuple(weights),
            buffers=frozenset(self.buffers),
            dtypes=[x.dtype for x in operands],
            training=self.training,
            batch=arguments.batch_index,
        )
        types = tuple(Aval(x.shape, x.dtype) for x in weights.values())
        with blamed_on(title):
            guess = self._guess(call, arguments, types, has_key=key is not None)
        task = TorchTask(
            call,
            guess,
            variables=frozenset(name for name, x in holders.items() if is_variable(x)),
            is_looped=arguments.is_looped,
            title=title,
        )

        seed_shape = (arguments.size, 2) if arguments.is_looped else (2,)
        seeds = [] if key is None else [jax.random.bits(key, seed_shape, np.uint32)]
        # After the arguments come the weights and the seed. Only the seed is looped.
        looped = [False] * len(weights) + [True] * len(seeds)
        batchable = arguments.has_axis + [False] * len(looped) if self.batched else []
        state = [
            Aval(weights[name].shape, weights[name].dtype) for name in task.written
        ]
        guesses.before_running()
        foreign_call = ForeignCall(
            over_batch(task, arguments, looped=looped),
            title=title,
            backend="torch",
            out_avals=arguments.batched_avals(task.spec) + state,
            # A module that may change has state or hooks.
            effects=in_order() if guess.may_change else frozenset(),
            guess=guess,
            revision=task.revision,
            state_count=len(state),
            batchable=batchable,
            has_seed=bool(seeds),
            device=self.device,
        )
        results: Arrays = foreign_call.bind(*operands, *seeds)

        count = len(task.spec.avals)
        outputs = results[:count]
        if is_transformed():
            trained = [
                weights[name] for name, x in holders.items() if type(x) is pz.Parameter
            ]
            outputs = enclosing.checked(outputs, trained, title)
        result = arguments.named_result(task.spec, outputs)
        for name, new in zip(task.written, results[count:], strict=True):
            old = weights[name]
            is_trained = name in self.parameters and name not in skeleton.frozen
            if is_trained and isinstance(old, jax.core.Tracer):
                new = _in_place_of(old, new)
            holders[name].value = new
        return result

    def _guess(
        self,
        call: "TorchCall",
        arguments: Arguments,
        types: Sequence[Aval],
        *,
        has_key: bool,
    ) -> Guess:
        """What to expect of a call whose weights have these `types`."""
        from .torch_trial import try_out

        skeleton = self.module
        declared = arguments.declared()

        def begin(guess: Guess) -> None:
            guess.spec = declared or arguments.like_first()
            guess.may_change = self.training or not skeleton.is_stock

        key = arguments.key, declared, call.names, types, self.training, has_key
        guess = skeleton.guess_for(key, begin)
        has_values = guesses.can_be_corrected() and not skeleton.is_from_trace
        is_known = guess.is_confirmed or guess.is_from_trial
        if not is_known and (skeleton.is_stock or not has_values):
            # Under `vmap` the batch is larger than it seems, and batch norm needs two.
            lead = () if call.batch is None else (max(arguments.size, 2),)
            pairs = zip(arguments.elements, arguments.has_axis, strict=True)
            avals = [
                Aval((*lead, *x.shape) if has_axis else x.shape, x.dtype)
                for x, has_axis in pairs
            ]
            error = try_out(
                libraries.get("torch", self.device),
                guess,
                call,
                [*avals, *types],
                title=self._title,
                has_key=has_key,
            )
            if error and not (has_values or declared):
                error.add_note(_TRIAL_FAILED)
                raise error
        return guess


@jax.custom_jvp
def _in_place_of(old: jax.Array, new: jax.Array) -> jax.Array:
    """As in torch, a parameter that was written to still collects its gradient."""
    return new


_in_place_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


@pickled
class Blueprint:
    """A `FromTorch` without its weights, for a static field of another library."""

    def __init__(self, layer: FromTorch) -> None:
        self.layer = dataclasses.replace(layer, parameters={}, buffers={})
        self._buffers = frozenset(layer.buffers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blueprint) and other.layer.module is self.layer.module

    def __hash__(self) -> int:
        return hash(self.layer.module)

    def filled(self, weights: Mapping[str, Any], *, training: bool) -> FromTorch:
        """The layer with these weights, which may be arrays or variables."""
        names = sorted(weights)
        parameters = {
            name: weights[name] for name in names if name not in self._buffers
        }
        buffers = {name: weights[name] for name in names if name in self._buffers}
        return dataclasses.replace(
            self.layer, parameters=parameters, buffers=buffers, training=training
        )


def _is_key(key: Any) -> bool:
    dtype = getattr(key, "dtype", np.dtype(bool))
    return is_key(dtype) or (dtype == np.uint32 and key.shape == (2,))
