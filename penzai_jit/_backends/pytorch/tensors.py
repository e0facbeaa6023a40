"""Calls a wrapper on torch tensors, and answers with torch tensors."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import torch

from ..._base import events, settings
from ..._base.errors import TURN_ON_X64
from ..._interop import libraries
from ..._interop.libraries.torch import NUMPY_DTYPES, TORCH_DTYPES
from ..._layers.engine import Memory
from ..._trace.lookup import trace_for
from ..._tree.flatten import Mode
from ..._tree.places import Place
from ..computation import Target
from ..executor import Executor, computation_of
from .autograd import Step, Tensor, wanted_gradients

_DOUBLE = (torch.float64, torch.complex128)


def needs_x64(dtypes: Sequence[Any]) -> bool:
    """Double precision is asked for by passing it. int64 is merely torch's default."""
    enabled = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    return enabled or any(dtype in _DOUBLE for dtype in dtypes)


def placeholder(shape: Sequence[int], dtype: Any, place: str) -> Any:
    """What a tensor is traced as, in the current 64-bit mode."""
    if dtype not in NUMPY_DTYPES:
        raise TypeError(
            f"The tensor at {place} has the dtype {dtype}, which JAX lacks.\n"
            "Cast it, for instance with `.float()`."
        )
    canonical = jax.dtypes.canonicalize_dtype(NUMPY_DTYPES[dtype])
    return jax.ShapeDtypeStruct(tuple(shape), canonical)


def narrowed(x: Tensor, dtype: Any, place: str) -> Tensor:
    """A tensor in the torch dtype of its placeholder."""
    if x.dtype == dtype:
        return x
    result = x.to(dtype)
    if not torch.compiler.is_compiling() and not torch.equal(result.to(x.dtype), x):
        raise OverflowError(
            f"The {x.dtype} tensor at {place} holds a value that does not fit in "
            f"{dtype}, the widest type that JAX uses while 64-bit mode is off.\n"
            f"Turn it on with {TURN_ON_X64}, or cast the tensor yourself."
        )
    return result


def call_with_tensors(
    layer: Any, memory: Memory, tensors: Sequence[Tensor], args: Any, kwargs: Any
) -> Any:
    """Calls an `OnTorch` whose arguments hold `tensors`."""
    device = tensors[0].device if layer.device is None else layer.device
    lib = libraries.get("torch", device)
    executor = Executor(Target(lib, layer.compile), layer._weights())
    options, given = settings.current(), {}

    def abstract(at: Place, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        place = ("args" if at.route[0] == 0 else "kwargs") + at.path[3:]
        stand_in = placeholder(leaf.shape, leaf.dtype, place)
        tensor = narrowed(leaf.to(lib.device), TORCH_DTYPES[stand_in.dtype], place)
        given[id(stand_in)] = lib.stored(tensor.resolve_conj(), stand_in.dtype)
        return stand_in

    events.count_call()
    with jax.enable_x64(needs_x64([x.dtype for x in tensors])), memory.lock:
        args, kwargs = Place((args, kwargs)).rebuild(abstract)
        call = memory.capture(
            layer, args, kwargs, options["extra_key"], mode=Mode.ABSTRACT
        )
        trace = trace_for(call)
        inputs = executor.stored_inputs(trace, call, given)
        computation = computation_of(trace, executor.target)
        outputs = Step(computation, wanted_gradients(inputs)).run(inputs)

        # State stays JAX's, so that the model goes on working outside torch.
        borrowed = set(map(id, inputs)).difference(map(id, given.values()))
        results = []
        for index, (x, atom) in enumerate(
            zip(outputs, trace.graph.outvars, strict=True)
        ):
            if index < trace.results.written_count:
                results.append(lib.to_jax(x, atom.aval))
            else:
                x = x.clone() if id(x) in borrowed else x
                results.append(lib.exposed(x, atom.aval.dtype))
        memory.last_trace = weakref.ref(trace)
        result = trace.results.deliver(call, results)
    if options["post_hook"] is not None:
        options["post_hook"](layer, result)
    return result
