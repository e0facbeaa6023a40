"""Calls a wrapper on torch tensors, and answers with torch tensors."""

import contextlib
from collections.abc import Sequence

import jax
import torch
from torch import Tensor

from ..._base.aliases import Args, Arrays, Aval, Ints, Kwargs
from ..._base.context import is_x64_enabled
from ..._base.errors import TURN_ON_X64
from ..._base.internals import assert_in_graph, is_under_torch_func
from ..._graph.graph import avals_of
from ..._interop.libraries.base import Library, explaining_lack_of_memory
from ..._interop.libraries.torch import NUMPY_DTYPES, TORCH_DTYPES
from ..._signature.call import Call
from ..._trace.trace import Trace
from ..._tree.places import Place
from ..computation import Target
from ..executor import AdapterExecutor, ConvertedWeights, computation_of
from . import autograd

Dtypes = Sequence[torch.dtype]

_DOUBLE = (torch.float64, torch.complex128)


def needs_x64(dtypes: Dtypes) -> bool:
    """Double precision is asked for by passing it. int64 is merely torch's default."""
    return is_x64_enabled() or any(dtype in _DOUBLE for dtype in dtypes)


def placeholder(shape: Ints, dtype: torch.dtype, path: str) -> jax.ShapeDtypeStruct:
    """What a tensor is traced as, in the current 64-bit mode."""
    if dtype not in NUMPY_DTYPES:
        raise TypeError(
            f"The tensor at {path} has the dtype {dtype}, which JAX lacks.\n"
            "Cast it, for instance with `.float()`."
        )
    canonical = jax.dtypes.canonicalize_dtype(NUMPY_DTYPES[dtype])
    return jax.ShapeDtypeStruct(tuple(shape), canonical)


def narrowed(x: Tensor, dtype: torch.dtype, path: str) -> Tensor:
    """A tensor in the torch dtype of its placeholder."""
    if x.dtype == dtype:
        return x
    result = x.to(dtype)
    if torch.compiler.is_compiling():
        if not (x.is_floating_point() or x.is_complex()):
            fits = (result.to(x.dtype) == x).all()
            assert_in_graph(torch, fits, f"A value of {path} does not fit in 32 bits.")
        return result
    whole = torch.func.debug_unwrap(x)  # `vmap` cannot branch on an element.
    if not torch.equal(whole.to(dtype).to(x.dtype), whole):
        raise OverflowError(
            f"The {x.dtype} tensor at {path} holds a value that does not fit in "
            f"{dtype}, the widest type that JAX uses while 64-bit mode is off.\n"
            f"Turn it on with {TURN_ON_X64}, or cast the tensor yourself."
        )
    return result


def as_state(lib: Library, x: Tensor, aval: Aval) -> jax.Array:
    """A variable's new value as a JAX array, also from under `torch.func`."""
    if not is_under_torch_func(torch):
        return lib.to_jax(x, aval)
    whole = torch.func.debug_unwrap(x)
    if whole.shape != x.shape:
        raise ValueError(
            "OnTorch's layer writes a variable under `torch.func.vmap`, with another "
            "value for each element.\nUse `pj.as_torch_module`, and map over its "
            "buffers with `torch.func.functional_call`."
        )
    is_x64 = is_x64_enabled()
    return lib.isolated(lambda: jax.enable_x64(is_x64)(lib.to_jax)(whole, aval))


class TensorExecutor(AdapterExecutor):
    """Runs one call whose arguments hold `tensors`, and answers with tensors."""

    def __init__(
        self, target: Target, weights: ConvertedWeights, tensors: Sequence[Tensor]
    ) -> None:
        super().__init__(target, weights)
        self._x64 = needs_x64([x.dtype for x in tensors])
        self._tensor_arguments: dict[int, Tensor] = {}  # By their placeholders' ids.

    def settings(self) -> contextlib.AbstractContextManager[object]:
        return jax.enable_x64(self._x64)

    def abstract(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments with a placeholder for each tensor, which is kept for `run`."""
        lib = self.target.library

        def replace(place: Place, x: object) -> object:
            if not isinstance(x, Tensor):
                return x
            path = ("args" if place.route[0] == 0 else "kwargs") + place.path[3:]
            abstract = placeholder(x.shape, x.dtype, path)
            tensor = narrowed(x.to(lib.device), TORCH_DTYPES[abstract.dtype], path)
            stored = lib.stored(tensor.resolve_conj(), abstract.dtype)
            self._tensor_arguments[id(abstract)] = stored
            return abstract

        with self.settings():
            return Place((args, kwargs)).rebuild(replace)

    def _stored(self, argument: jax.Array) -> Tensor:
        tensor = self._tensor_arguments.get(id(argument))
        return super()._stored(argument) if tensor is None else tensor

    def run(self, trace: Trace, call: Call) -> Arrays:
        if any(position >= len(call.body.objects) for position in trace.results.edited):
            raise TypeError(
                "The layer changes an argument in place, which OnTorch cannot carry "
                "out of a call with tensors.\nReturn the new value."
            )
        with explaining_lack_of_memory():
            inputs = list(self.stored_inputs(trace, call))
            try:
                return self._run(trace, inputs)
            finally:
                self.target.library.wait()

    def _run(self, trace: Trace, inputs: list[Tensor]) -> Arrays:
        lib = self.target.library
        computation = computation_of(trace, self.target)
        outputs = autograd.run(computation, inputs)
        arguments = self._tensor_arguments.values()
        weights = set(map(id, inputs)).difference(map(id, arguments))
        pairs = list(zip(outputs, avals_of(trace.graph.outvars), strict=True))
        count = trace.results.written_count
        # State stays JAX's, so that the model goes on working outside torch.
        state = [as_state(lib, x, aval) for x, aval in pairs[:count]]
        results: list[Tensor] = [
            lib.exposed(x.clone() if id(x) in weights else x, aval.dtype)
            for x, aval in pairs[count:]
        ]
        return state + results
