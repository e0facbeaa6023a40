"""A JAX layer as a `torch.nn.Module`.

`torch.compile` traces `forward` and what it calls, except for `_prepare`. So that code
is plain Python over tensors, and everything that involves JAX is in `_prepare`.
"""

import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import torch
from torch import Tensor

from ..._base import events
from ..._base.aliases import Args, AxisNames, Kwargs, Mask
from ..._base.exports import pickled
from ..._base.internals import is_under_torch_func
from ..._base.tracebacks import hiding_frames
from ..._interop import libraries
from ..._interop.libraries.base import explaining_lack_of_memory
from ..._interop.libraries.torch import TORCH_DTYPES, is_exporting
from ..._signature.call import Call, capture
from ..._trace import cache, guesses
from ..._tree.flatten import Mode, from_numpy, is_key
from ..._tree.templates import filled
from ..._wrappers.wrapper import BackendWrapper
from ..computation import Target
from .autograd import uncompiled
from .modes import in_mode, is_training
from .names import InAxes, WithoutNames
from .tensors import Dtypes, needs_x64, placeholder
from .weights import take_weights
from .wiring import TENSOR_MARK, Wiring, is_marker, map_leaves

_serials = itertools.count()
_KEY = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


@pickled
class JaxModule(torch.nn.Module):
    """What `as_torch_module` returns."""

    _is_switched = False  # Until `train` or `eval`, the layer's parts keep their modes.

    def __init__(
        self, layer: object, in_axes: InAxes, out_axes: AxisNames | None
    ) -> None:
        super().__init__()
        self._template, weights = take_weights(layer)
        self.training = is_training(layer)
        self._axes = {"in_axes": in_axes, "out_axes": out_axes}
        self._compiled = Programs()
        self._names: list[list[str]] = []
        self._types: list[tuple[bool, bool]] = []
        """For each weight, whether it is a random key and whether its type is weak."""
        lib = libraries.get("torch", _option(layer, "device", "cpu"))
        for weight in weights:
            array = weight.array
            if not isinstance(array, jax.Array):
                array = from_numpy(array)
            with explaining_lack_of_memory():
                tensor = lib.exposed(lib.copy(lib.kept_from_jax(array)), array.dtype)
            self._types.append((is_key(array.dtype), jax.typeof(array).weak_type))
            self._register(weight.name, weight.role, tensor)

    def _register(self, name: str, role: str, tensor: Tensor) -> None:
        """A dot in a name leads to a submodule, so that `state_dict` has that name."""
        owner = self
        route = []
        *parents, last = name.split(".")
        for part in parents:
            group = WeightGroup()
            while not part or type(getattr(owner, part, group)) is not WeightGroup:
                part += "_"
            if not hasattr(owner, part):
                owner.add_module(part, group)
            owner = getattr(owner, part)
            route.append(part)
        while not last or hasattr(owner, last):
            last += "_"
        if role == "buffer":
            owner.register_buffer(last, tensor)
        else:
            parameter = torch.nn.Parameter(tensor, requires_grad=role == "trained")
            setattr(owner, last, parameter)
        self._names.append([*route, last])

    def _tensors(self) -> list[Tensor]:
        tensors = []
        for route in self._names:
            item = self
            for name in route:
                item = getattr(item, name)
            tensors.append(item)
        return tensors

    def train(self, mode: bool = True) -> Self:
        """Switches the layer's dropout and norms, as the layer's own library would."""
        self._is_switched = True
        return super().train(mode)

    def _layer(self, arrays: Sequence[object], mode: bool | None) -> Any:
        """The layer with these weights. A `mode` of None leaves its parts' modes."""
        layer = filled(self._template, arrays)
        return layer if mode is None else in_mode(layer, training=mode)

    def to_layer(self) -> Any:
        """A new layer like the one given, with copies of the current weights."""
        arrays = []
        for tensor, aval in zip(self._tensors(), self._placeholders(), strict=True):
            lib = libraries.get("torch", tensor.device)
            if not is_key(aval.dtype):
                tensor = tensor.to(TORCH_DTYPES[aval.dtype])
            arrays.append(lib.to_jax(lib.stored(tensor.detach(), aval.dtype), aval))
        return self._layer(arrays, self.training if self._is_switched else None)

    def _placeholders(self, dtypes: Dtypes = ()) -> list[jax.ShapeDtypeStruct]:
        placeholders = []
        for i, x in enumerate(self._tensors()):
            is_random_key, is_weak = self._types[i]
            if is_random_key:
                placeholders.append(jax.ShapeDtypeStruct(tuple(x.shape[:-1]), _KEY))
            else:
                dtype = dtypes[i] if dtypes else x.dtype
                plain = placeholder(x.shape, dtype, ".".join(self._names[i]))
                placeholders.append(plain.update(weak_type=is_weak))
        return placeholders

    def forward(self, *args: object, **kwargs: object) -> Any:
        # A compiled call would go on using a JAX array's or a variable's first value.
        is_opaque = is_under_torch_func(torch) or not _is_plain((args, kwargs))
        run = uncompiled(self._run) if is_opaque else self._run
        return run(args, kwargs)

    def _run(self, args: Args, kwargs: Kwargs) -> object:
        tensors = self._tensors()

        def abstract(leaf: object) -> object:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            tensors.append(leaf)
            shape = tuple(map(operator.index, leaf.shape))
            return TENSOR_MARK, len(tensors) - 1, shape

        arguments = map_leaves(abstract, (args, kwargs))
        wants_gradients = torch.is_grad_enabled() and not is_exporting()
        dtypes = tuple([x.dtype for x in tensors])
        active = tuple([wants_gradients and x.requires_grad for x in tensors])
        device = tensors[0].device if tensors else torch.device("cpu")
        mode = self.training if self._is_switched else None
        if not torch.compiler.is_dynamo_compiling():

            def attempt() -> object:
                wiring = self._prepare(arguments, dtypes, active, device, mode)
                return wiring.run(tensors)

            return guesses.correcting(attempt)
        name = self._prepare_for_dynamo(arguments, dtypes, active, device, mode)
        if getattr(self._compiled.is_current, name):
            return getattr(self._compiled, name).run(tensors)
        return uncompiled(self._run)(args, kwargs)

    @torch.compiler.assume_constant_result
    def _prepare_for_dynamo(
        self,
        arguments: object,
        dtypes: Dtypes,
        active: Mask,
        device: torch.device,
        mode: bool | None,
    ) -> str:
        """Keeps what `_prepare` gives in `_compiled`, and returns its name there.

        Dynamo can guard an object only if an attribute leads to it.
        """
        name = f"program{next(_serials)}"
        wiring = self._prepare(arguments, dtypes, active, device, mode)
        setattr(self._compiled, name, wiring)

        def is_current() -> bool:
            with jax.enable_x64(needs_x64(dtypes)):
                call, _ = self._capture(arguments, dtypes, mode)
                return cache.search(call) is wiring.trace

        self._compiled.is_current.checks[name] = is_current
        return name

    @hiding_frames
    def _prepare(
        self,
        arguments: object,
        dtypes: Dtypes,
        active: Mask,
        device: torch.device,
        mode: bool | None,
    ) -> Wiring:
        """The trace for a call. `dtypes` and `active` cover weights, then arguments."""
        events.count_call()
        compile = _option(self._template, "compile", False)
        target = Target(libraries.get("torch", device), compile=compile)
        with jax.enable_x64(needs_x64(dtypes)):
            call, placeholders = self._capture(arguments, dtypes, mode)
            return Wiring(call, placeholders, target, active)

    def _capture(
        self, arguments: object, dtypes: Dtypes, mode: bool | None
    ) -> tuple[Call, list[jax.ShapeDtypeStruct]]:
        """The call, and the placeholder in it for each tensor."""
        layer = self._template
        placeholders = self._placeholders(dtypes)
        body = self._layer(placeholders, mode)

        def restore(leaf: object) -> object:
            if not is_marker(leaf):
                return leaf
            _, index, shape = leaf
            placeholders.append(placeholder(shape, dtypes[index], "an argument"))
            return placeholders[-1]

        args, kwargs = map_leaves(restore, arguments)
        while isinstance(body, BackendWrapper):
            body = body.body
        regions = _option(layer, "regions", "auto")
        plain = WithoutNames(body, **self._axes)
        return capture(plain, regions, args, kwargs, mode=Mode.ABSTRACT), placeholders

    def extra_repr(self) -> str:
        return type(self._template).__name__


class _Checks(types.ModuleType):
    """A namespace in which each attribute is the result of one of the `checks`.

    Dynamo reads a Python module's attribute again before each call, and compiles again
    if it has changed. Of any other object, it would trace `__getattr__` once.
    """

    def __init__(self) -> None:
        super().__init__("checks")
        self.checks: dict[str, Callable[[], bool]] = {}

    def __getattr__(self, name: str) -> bool:
        if name not in self.checks:
            raise AttributeError(name)
        return self.checks[name]()


@pickled
class Programs:
    """The programs that `torch.compile` has traced. A copy or pickle has none."""

    def __init__(self) -> None:
        self.is_current = _Checks()  # Whether what each one's trace read is unchanged.

    def __reduce__(self) -> tuple[type, Args]:
        return Programs, ()


@pickled
class WeightGroup(torch.nn.Module):
    """Holds the weights whose names have one prefix."""

    def _refuse_hook(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "This submodule only holds weights and is never called, so the hook would "
            "not fire.\nInsert a `pj.FromNumpy` in the layer, or hook the whole module."
        )

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook
    register_backward_hook = _refuse_hook


def _is_plain(tree: object) -> bool:
    if type(tree) is dict:
        return _is_plain(list(tree.values()))
    if isinstance(tree, (tuple, list)):
        return all(_is_plain(item) for item in tree)
    return tree is None or isinstance(tree, (torch.Tensor, int, float, str))


def _option(layer: object, name: str, default: object) -> Any:
    if isinstance(layer, BackendWrapper):
        return vars(layer).get(name, default)
    return default
