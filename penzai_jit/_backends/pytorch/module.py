"""A JAX layer as a `torch.nn.Module`.

`torch.compile` traces `forward` and what it calls, except for `_prepare`. So that code
is plain Python over tensors, and everything that involves JAX is in `_prepare`.
"""

import itertools
import operator
import sys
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
from ..._graph.graph import avals_of
from ..._interop import libraries
from ..._interop.libraries.base import explaining_lack_of_memory
from ..._interop.libraries.torch import TORCH_DTYPES, Codec
from ..._signature.call import ROOT, Call, capture
from ..._trace import cache, guesses
from ..._trace.lookup import trace_for
from ..._trace.results import Write, write_all
from ..._tree import nodes
from ..._tree.flatten import Mode, from_numpy, is_key
from ..._tree.patches import IN_PLACE
from ..._tree.places import Place
from ..._tree.templates import Slot, filled
from ..._tree.variables import split_with_values
from ..._wrappers.wrapper import BackendWrapper
from ..computation import Target
from ..executor import computation_of
from .autograd import Autograd, uncompiled
from .modes import in_mode, is_training
from .names import InAxes, WithoutNames
from .tensors import Dtypes, as_state, narrowed, needs_x64, placeholder
from .weights import take_weights

_serials = itertools.count()
_TENSOR = "<penzai_jit tensor>"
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
            array = array if isinstance(array, jax.Array) else from_numpy(array)
            with explaining_lack_of_memory():
                tensor = lib.exposed(lib.copy(lib.kept_from_jax(array)), array.dtype)
            self._types.append((is_key(array.dtype), jax.typeof(array).weak_type))
            self._register(weight.name, weight.role, tensor)

    def _register(self, name: str, role: str, tensor: Tensor) -> None:
        """A dot in a name leads to a submodule, so that `state_dict` has that name."""
        owner, route = self, []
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
            setattr(owner, last, torch.nn.Parameter(tensor, role == "trained"))
        self._names.append([*route, last])

    def _tensors(self) -> list[Tensor]:
        found = []
        for route in self._names:
            item = self
            for name in route:
                item = getattr(item, name)
            found.append(item)
        return found

    def train(self, mode: bool = True) -> Self:
        """Switches the layer's dropout and norms, as the layer's own library would."""
        self._is_switched = True
        return super().train(mode)

    def _layer(self, arrays: Sequence[object], mode: bool | None) -> Any:
        layer = filled(self._template, arrays)
        return layer if mode is None else in_mode(layer, mode)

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
        found = []
        for i, x in enumerate(self._tensors()):
            key, weak = self._types[i]
            if key:
                found.append(jax.ShapeDtypeStruct(tuple(x.shape[:-1]), _KEY))
            else:
                dtype = dtypes[i] if dtypes else x.dtype
                plain = placeholder(x.shape, dtype, ".".join(self._names[i]))
                found.append(plain.update(weak_type=weak))
        return found

    def forward(self, *args: object, **kwargs: object) -> Any:
        # A compiled call would go on using a JAX array's or a variable's first value.
        is_opaque = is_under_torch_func(torch) or not _is_plain((args, kwargs))
        return (uncompiled(self._run) if is_opaque else self._run)(args, kwargs)

    def _run(self, args: Args, kwargs: Kwargs) -> object:
        tensors = self._tensors()

        def abstract(leaf: object) -> object:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            tensors.append(leaf)
            return _TENSOR, len(tensors) - 1, tuple(map(operator.index, leaf.shape))

        arguments = _map(abstract, (args, kwargs))
        wants = torch.is_grad_enabled() and not torch.compiler.is_exporting()
        request = (
            arguments,
            tuple([x.dtype for x in tensors]),
            tuple([wants and x.requires_grad for x in tensors]),
            tensors[0].device if tensors else torch.device("cpu"),
            self.training if self._is_switched else None,
        )
        if not torch.compiler.is_dynamo_compiling():
            return guesses.correcting(lambda: self._prepare(*request).run(tensors))
        name = self._prepare_for_dynamo(*request)
        if getattr(self._compiled.is_current, name):
            return getattr(self._compiled, name).run(tensors)
        return uncompiled(self._run)(args, kwargs)

    @torch.compiler.assume_constant_result
    def _prepare_for_dynamo(self, *request: Any) -> str:
        """Dynamo can guard an object only if an attribute leads to it."""
        name, wiring = f"program{next(_serials)}", self._prepare(*request)
        setattr(self._compiled, name, wiring)

        def is_current() -> bool:
            with jax.enable_x64(needs_x64(request[1])):
                call, _ = self._capture(request[0], request[1], request[-1])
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
    ) -> "_Wiring":
        events.count_call()
        compile = _option(self._template, "compile", False)
        target = Target(libraries.get("torch", device), compile)
        with jax.enable_x64(needs_x64(dtypes)):
            return _Wiring(*self._capture(arguments, dtypes, mode), target, active)

    def _capture(
        self, arguments: object, dtypes: Dtypes, mode: bool | None
    ) -> tuple[Call, list[jax.ShapeDtypeStruct]]:
        """The call, and the placeholder in it for each tensor."""
        layer, placeholders = self._template, self._placeholders(dtypes)
        body = self._layer(placeholders, mode)

        def restore(leaf: Any) -> object:
            if not _is_marker(leaf):
                return leaf
            _, index, shape = leaf
            placeholders.append(placeholder(shape, dtypes[index], "an argument"))
            return placeholders[-1]

        args, kwargs = _map(restore, arguments)
        while isinstance(body, BackendWrapper):
            body = body.body
        regions = _option(layer, "regions", "auto")
        plain = WithoutNames(body, **self._axes)
        return capture(plain, regions, args, kwargs, mode=Mode.ABSTRACT), placeholders

    def extra_repr(self) -> str:
        return type(self._template).__name__


class _Checks(types.ModuleType):
    """Each attribute is the current result of one of the `checks`.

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
    """Those that `torch.compile` has traced. A copy or pickle starts without any."""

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
    return (
        vars(layer).get(name, default) if isinstance(layer, BackendWrapper) else default
    )


def _is_marker(node: Any) -> bool:
    """A tensor's place in the arguments is a plain tuple, so Dynamo can pass it on."""
    is_triple = type(node) is tuple and len(node) == 3
    return is_triple and type(node[0]) is str and node[0] == _TENSOR


def _map(function: Callable[[Any], object], tree: Any) -> Any:
    """A map over leaves that `torch.compile` can follow, for built-in containers."""
    if isinstance(tree, (torch.Tensor, Slot, int, float, str)) or _is_marker(tree):
        return function(tree)
    if type(tree) in (tuple, list):
        return type(tree)([_map(function, item) for item in tree])
    if type(tree) is dict:
        return {key: _map(function, item) for key, item in tree.items()}
    if tree is not None and (parts := nodes.split(tree)):
        return parts.join([_map(function, child) for child in parts.children])
    return tree


def _leaves(tree: object) -> list[Any]:
    return [place.node for place in Place(tree, split=split_with_values).leaves()]


class _Wiring:
    """One trace, wired to a list of tensors: the weights, then the arguments."""

    def __init__(
        self, call: Call, placeholders: Sequence[object], target: Target, active: Mask
    ) -> None:
        lib, trace = target.library, trace_for(call, ROOT)
        guesses.before_running(trace)
        self.trace = trace
        positions = {id(x): position for position, x in enumerate(placeholders)}
        inputs = trace.inputs(call)
        self.positions = [positions.get(id(x), -1) for x in inputs]
        self.in_codecs = [Codec(x.dtype) for x in inputs]

        def constants() -> list[Tensor | None]:
            return [
                None if id(x) in positions else lib.kept_from_jax(x) for x in inputs
            ]

        self.constants = lib.isolated(constants) if -1 in self.positions else []
        mask = tuple(position >= 0 and active[position] for position in self.positions)
        self.autograd = Autograd(computation_of(trace, target), mask, borrows=False)

        avals = avals_of(trace.graph.outvars)
        self.avals, self.out_codecs = avals, [Codec(aval.dtype) for aval in avals]
        slots = map(Slot, range(len(avals)))
        self.result, writes = trace.results.build(call, slots)
        self.states = _state_slots(self.result)
        self.writes: list[tuple[int, int]] = []
        self.argument_writes: list[Write] = []
        for write in writes:
            kind, var, value = write
            if kind is IN_PLACE:
                raise TypeError(
                    f"The layer changes a {type(var).__name__} in place, which a "
                    "module cannot keep.\nReturn the new value, or use a variable."
                )
            if any(var is x for x in call.flat.variables):
                self.argument_writes.append(write)
                continue
            old = [x for x in _leaves(var) if id(x) in positions]
            new = [x.index for x in _leaves(value) if type(x) is Slot]
            if [x.shape for x in old] != [avals[index].shape for index in new]:
                raise ValueError(
                    f"The variable {getattr(var, 'label', var)!r} changes its shape or "
                    "structure in this call, which a module's buffer cannot do.\nGive "
                    "it a first value like the later ones, or call `pj.OnTorch(layer)`."
                )
            self.writes += zip(new, (positions[id(x)] for x in old), strict=True)
        self.written = [position for _, position in self.writes]

    def run(self, tensors: Sequence[Tensor]) -> object:
        inputs = []
        for i, position in enumerate(self.positions):
            if position < 0:
                inputs.append(self.constants[i])
                continue
            x = narrowed(tensors[position], self.in_codecs[i].dtype, "an argument")
            x = x.clone() if position in self.written else x
            inputs.append(self.in_codecs[i].stored(x))
        results = self.autograd.run(inputs)
        outputs = [codec.exposed(results[i]) for i, codec in enumerate(self.out_codecs)]
        for index in self.states:  # Or the next step's backward pass would come here.
            outputs[index] = outputs[index].detach()
        if self.argument_writes:
            self._write_arguments(results)
        with torch.no_grad():
            for output, position in self.writes:
                tensors[position].copy_(outputs[output])
        return _map(lambda x: outputs[x.index] if type(x) is Slot else x, self.result)

    def _write_arguments(self, results: Sequence[Tensor]) -> None:
        """A variable among the arguments, as in a random stream, stays JAX's."""
        lib = self.autograd.library
        slots = (x for write in self.argument_writes for x in _leaves(write.value))
        due = {x.index for x in slots if type(x) is Slot}
        arrays = [
            as_state(lib, x.detach(), self.avals[i]) if i in due else None
            for i, x in enumerate(results)
        ]
        write_all(
            [x._replace(value=filled(x.value, arrays)) for x in self.argument_writes]
        )


def _state_slots(result: object) -> list[int]:
    """The outputs that are in an Equinox `State`."""
    cls = getattr(sys.modules.get("equinox.nn"), "State", ())
    states = [x.node for x in Place(result).walk() if isinstance(x.node, cls)]
    return [x.index for x in _leaves(states) if type(x) is Slot]
