"""A NumPy function as a layer."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from penzai import pz

from .._base.aliases import Aval, Avals, Mask, Renderer
from .._base.context import is_transformed
from .._base.errors import expect
from .._base.exports import pickled, public
from .._interop import libraries
from .._interop.host import keep_alive
from .._interop.libraries.base import Library, StoredArrays
from .._layers.wrapper import option
from .._signature.stamps import Sealed
from .._tree.templates import Slot, filled
from .axes import Arguments
from .base import foreign_call, meant_for
from .calls import Cotangents, Task, blamed_on, example
from .options import ForeignLayer
from .promise import Promise, matched, take_results, to_stored
from .rehearsal import twin_of

_NO_VJP = (
    "cannot be differentiated, because it has no `vjp`.\nPass `vjp=`, a function from "
    "the arguments and the result's cotangent to the arguments' cotangents, or apply "
    "`jax.lax.stop_gradient` to its input."
)


@pickled
class HostFunction(Sealed):
    """A function whose globals and closure are no part of a signature."""

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> Any:
        return subtree_renderer(self.__wrapped__, path=path)


@public
@pz.pytree_dataclass
class FromNumpy(ForeignLayer):
    """Calls a NumPy function, with real values, each time the model runs.

    The function gets copies of the layer's positional arguments, and those side inputs
    that its signature names. If it returns None, the first argument passes through,
    and so do its derivatives.

    Attributes:
        fn: The function.
        vjp: Its derivative, called as `vjp(*args, cotangent)`. It returns the cotangent
            of the argument, or a tuple of them if there are several.
        axes: The named axes that the function sees, in order. Others are batched.
        out_axes: The names of the result's axes. By default `axes`.
        out_like: Arrays or `jax.ShapeDtypeStruct`s like the result for one element of
            the batch, or a function from the arguments' types to those.
        batched: Whether the function takes a whole batch along a first axis. Otherwise
            it is called for each element.

    Examples:
        >>> y = pj.Jitted(pj.FromNumpy(print, axes=["features"]))(x)
        [1. 1. 1. 1. 1. 1. 1. 1.]
    """

    fn: Callable[..., Any] = dataclasses.field(metadata={"pytree_node": False})
    vjp: Callable[..., Any] | None = option(None)
    axes: Sequence[str] | None = option(None)
    out_axes: object = option(None)
    out_like: object = option(None)
    batched: bool = option(False)

    def __post_init__(self) -> None:
        for name in ["fn"] + ["vjp"] * (self.vjp is not None):
            function = getattr(self, name)
            expect(callable(function), name, "a function of arrays", function)
            if not isinstance(function, HostFunction):
                object.__setattr__(self, name, HostFunction(function))
        super().__post_init__()

    @property
    def _function(self) -> Callable[..., object]:
        return self.fn.__wrapped__  # type: ignore[attr-defined]

    @property
    def _title(self) -> str:
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        return f"FromNumpy({getattr(function, '__name__', type(function).__name__)})"

    def __call__(self, /, *args: object, **side_inputs: object) -> Any:
        kwargs = meant_for(self._function, side_inputs, self._title)
        arguments = Arguments(self, args, kwargs)
        task = _NumpyTask(self, arguments)
        with blamed_on(self._title):
            task.promise = arguments.declared() or task.infer(arguments)
        if may_observe := not self.vjp and task.may_observe(arguments):
            arguments.share_batch(len(task.promise.avals))
        call = foreign_call(
            self,
            task,
            arguments,
            (),
            backend="numpy",
            out_avals=arguments.batched_avals(task.promise),
            effects=keep_alive(),
            no_gradient=None if self.vjp else _NO_VJP,
            may_observe=may_observe,
        )
        return arguments.named_result(task.promise, call.bind(*arguments.arrays))


class _NumpyTask(Task):
    promise: Promise

    def __init__(self, layer: FromNumpy, arguments: Arguments) -> None:
        self._function, self._vjp = layer._function, layer.vjp
        self._template, self._title = arguments.template, layer._title
        self._dtypes = [x.dtype for x in arguments.arrays]
        self._ready: list[object] = []
        self._errors: Any = np.geterr()
        self._key = arguments.key or object()
        self._returns_value = False  # As far as a trial has shown.
        self._must_observe = False

    @functools.cached_property
    def _identity(self) -> Hashable:
        return Sealed(self._function), self._vjp, self._key, repr(self.promise)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _NumpyTask)
            and other._identity == self._identity
            and other._must_observe == self._must_observe
        )

    def __hash__(self) -> int:
        return hash(self._identity)

    def may_observe(self, arguments: Arguments) -> bool:
        """Whether it could return None, for all that is known while tracing."""
        args, _ = filled(self._template, arguments.avals)
        first = [leaf.node for leaf in take_results(args[:1])[1]]
        is_like = [(x.shape, x.dtype) for x in first if isinstance(x, Aval)] == [
            (x.shape, x.dtype) for x in self.promise.avals
        ]
        return is_like and not self._returns_value

    def observing(self) -> Task:
        task = copy.copy(self)
        task._must_observe = True
        return task

    def _arguments(self, lib: Library, arrays: StoredArrays) -> Any:
        pairs = zip(arrays, self._dtypes, strict=True)
        copies = [lib.exposed(lib.copy(x), dtype) for x, dtype in pairs]
        return filled(self._template, copies)

    def _call(
        self, function: Callable[..., Any], lib: Library, xs: StoredArrays
    ) -> Any:
        args, kwargs = self._arguments(lib, xs)
        with np.errstate(**self._errors):  # Our own rules run with these silenced.
            result = function(*args, **kwargs)
        if result is not None:
            self._returns_value = True
            if self._must_observe:
                raise NotImplementedError(f"{self._title} {_NO_VJP}")
        return self._arguments(lib, xs)[0][0] if result is None and args else result

    def infer(self, arguments: Arguments) -> Promise:
        lib = libraries.get("numpy")
        if not is_transformed() and arguments.size:
            # The first call is due anyway, so its result is kept for `run`.
            arrays = list(map(lib.from_jax, arguments.arrays))
            if arguments.is_looped:
                arrays = example(arrays, arguments.has_axis, 0)
            self._ready.append(self._call(self._function, lib, arrays))
            return Promise.like(lib, self._ready[0])

        arrays = [_made_up(aval, lib) for aval in arguments.avals]
        if twin := twin_of(self._function):
            try:
                quiet = np.errstate(all="ignore")(twin)
                return Promise.like(lib, self._call(quiet, lib, arrays))
            except Exception:  # If that is real, the call with real values will say so.
                pass
        advice = (
            "The function could not be tried ahead, so its result was assumed to be "
            "like its first argument. Declare it with `out_like`."
        )
        assumed = Promise.like(lib, self._call(lambda *_, **__: None, lib, arrays))
        return dataclasses.replace(assumed, advice=advice)

    def run(self, lib: Library, arrays: StoredArrays, avals: Avals) -> StoredArrays:
        ready = self._ready
        result = ready.pop() if ready else self._call(self._function, lib, arrays)
        # The function may keep what it returns, and change it later.
        return list(map(lib.copy, self.promise.check(lib, result, avals)))

    def pull(
        self, lib: Library, arrays: StoredArrays, cotangents: Cotangents, active: Mask
    ) -> StoredArrays:
        args, kwargs = self._arguments(lib, arrays)
        copies = [None if x is None else lib.copy(x) for x in cotangents]
        assert self._vjp
        found = self._vjp(*args, filled(self.promise.template, copies), **kwargs)
        template = self._template[0]
        if len(args) == 1:
            (template,) = template
            if type(template) is Slot and isinstance(found, tuple) and len(found) == 1:
                (found,) = found
        advice = "`vjp` must return one cotangent like each positional argument."
        leaves = matched(template, found, "result of vjp", advice)
        if any(active[len(leaves) :]):
            raise NotImplementedError(
                "A keyword argument needs a gradient, which `vjp` does not give.\nPass "
                "it by position, or apply `jax.lax.stop_gradient` to it."
            )
        return [
            lib.zeros(x.shape, x.dtype)
            if g.node is None
            else lib.copy(to_stored(lib, g, Aval(x.shape, x.dtype), advice))
            for g, x, wanted in zip(leaves, arrays, active, strict=False)
            if wanted
        ]


def _made_up(aval: Aval, lib: Library) -> np.ndarray:
    """Values in the domain of most functions: valid indices, and regular matrices."""
    if not jax.dtypes.issubdtype(aval.dtype, np.inexact):
        return lib.zeros(aval.shape, lib.dtype(aval.dtype))
    values = np.random.default_rng(0).uniform(0.25, 0.75, aval.shape)
    if aval.ndim > 1 and aval.shape[-1] == aval.shape[-2]:
        size = aval.shape[-1]
        values = (values + values.mT) / (4 * size + 1) + np.eye(size) / 2
    return np.asarray(values).astype(aval.dtype)
