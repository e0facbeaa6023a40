"""A NumPy function as a layer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from penzai import pz

from .._base.aliases import Args, Aval, Avals, Kwargs, Mask, Renderer
from .._base.context import is_x64_enabled
from .._base.errors import expect
from .._base.exports import pickled, public
from .._base.fields import option, static_field
from .._interop.effects import in_order
from .._interop.libraries.base import Library, Stored, StoredArrays
from .._trace import guesses
from .._tree.places import Place
from .._tree.templates import Slot, filled
from .axes import Arguments
from .base import meant_for, over_batch
from .calls import Cotangents, ForeignCall, Task, TaskRun
from .code import ForeignCode, Guess, blamed_on
from .options import ForeignLayer
from .outputs import Result, matched, to_stored

_NO_VJP = (
    "cannot be differentiated, because it has no `vjp`.\nPass `vjp=`, a function from "
    "the arguments and the result's cotangent to the arguments' cotangents, or apply "
    "`jax.lax.stop_gradient` to its input."
)


@pickled
class HostFunction(ForeignCode):
    """A function whose globals and closure are no part of a signature."""

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        return subtree_renderer(self.__wrapped__, path=path)


@public
@pz.pytree_dataclass
class FromNumpy(ForeignLayer):
    """Calls a NumPy function, with real values, each time the model runs.

    The function gets copies of the layer's positional arguments, and those side inputs
    that its signature names. If it returns None, the first argument passes through,
    with any changes that it has made in place. If there are none, so do derivatives.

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

    fn: Callable[..., Any] = static_field()
    vjp: Callable[..., Any] | None = option(None)
    axes: Sequence[str] | None = option(None)
    out_axes: object = option(None)
    out_like: object = option(None)
    batched: bool = option(False)

    def __post_init__(self) -> None:
        for name in ("fn",) if self.vjp is None else ("fn", "vjp"):
            function = getattr(self, name)
            expect(callable(function), name, "a function of arrays", function)
            if not isinstance(function, HostFunction):
                object.__setattr__(self, name, HostFunction(function))
        super().__post_init__()

    @property
    def _code(self) -> HostFunction:
        assert isinstance(self.fn, HostFunction)
        return self.fn

    @property
    def _title(self) -> str:
        function = self._code.__wrapped__
        while isinstance(function, functools.partial):
            function = function.func
        return f"FromNumpy({getattr(function, '__name__', type(function).__name__)})"

    def __call__(self, /, *args: object, **side_inputs: object) -> Any:
        return guesses.correcting(functools.partial(self._call, args, side_inputs))

    def _call(self, args: Args, side_inputs: Kwargs) -> object:
        code = self._code
        kwargs = meant_for(code.__wrapped__, side_inputs, self._title)
        arguments = Arguments(self, args, kwargs)
        with blamed_on(self._title):
            declared = arguments.declared()
            like_first = arguments.like_first()

        def begin(guess: Guess) -> None:
            guess.spec = declared or like_first
            guess.is_confirmed = bool(declared)

        guess = code.guess_for((arguments.key, declared), begin)
        task = _NumpyTask(self, arguments, guess)
        observer = None
        if not self.vjp and task.spec.avals == like_first.avals:
            arguments.share_batch(len(like_first.avals))
            observing = _NumpyTask(self, arguments, guess, must_observe=True)
            observer = over_batch(observing, arguments)
        guesses.before_running()
        call = ForeignCall(
            over_batch(task, arguments),
            title=self._title,
            backend="numpy",
            out_avals=arguments.batched_avals(task.spec),
            effects=in_order(),
            guess=guess,
            revision=task.revision,
            no_gradient=None if self.vjp else _NO_VJP,
            observer=observer,
            batchable=arguments.has_axis if self.batched else (),
        )
        results = call.bind(*arguments.arrays)
        return arguments.named_result(task.spec, results)


class _NumpyTask(Task):
    """One call of the function, on copies of its arguments.

    A call *observes* if it returns None and changes nothing. With `must_observe` any
    other call raises, because derivatives have been passed through it.
    """

    def __init__(
        self,
        layer: FromNumpy,
        arguments: Arguments,
        guess: Guess,
        *,
        must_observe: bool = False,
    ) -> None:
        self.revision = guess.revision
        self.spec = guess.spec
        self._guess = guess
        self._vjp = layer.vjp
        self._title = layer._title
        self._must_observe = must_observe
        self._template = arguments.template
        self._batch = arguments.batch_index
        self._dtypes = [x.dtype for x in arguments.arrays]
        self._errors = np.geterr()
        self._is_x64 = is_x64_enabled()
        is_ufunc = isinstance(guess.code(), np.ufunc) and not guess.code().signature
        self._axes_error = None if is_ufunc else arguments.axes_error
        self._key = guess, self.revision, layer.vjp, must_observe, self._axes_error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _NumpyTask) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def _copies(self, lib: Library, arrays: StoredArrays) -> StoredArrays:
        pairs = zip(arrays, self._dtypes, strict=True)
        return [lib.exposed(lib.copy(x), dtype) for x, dtype in pairs]

    def _call(self, lib: Library, arrays: StoredArrays) -> tuple[Result, bool]:
        """The result, and whether it is the first argument as that was."""
        copies = self._copies(lib, arrays)
        args, kwargs = filled(self._template, copies)
        with np.errstate(**self._errors):  # Our own rules run with these silenced.
            result = self._guess.code()(*args, **kwargs)
        if result is not None or not args:
            return Result.of(lib, result), result is None
        first = {id(leaf.node) for leaf in Place(args[0]).leaves()}
        triples = zip(copies, arrays, self._dtypes, strict=True)
        edited = {
            id(new)
            for new, old, dtype in triples
            if _differ(new, lib.exposed(old, dtype))
        }
        if edited - first:
            raise ValueError(
                "The function changed an argument other than its first in place, and "
                "that change would be lost.\nReturn the arrays that it has changed."
            )
        return Result.of(lib, args[0]), not edited

    def run(
        self, lib: Library, arrays: StoredArrays, avals: Avals, active: Mask
    ) -> TaskRun:
        with jax.enable_x64(self._is_x64):  # XLA's threads have their own settings.
            call = functools.partial(self._call, lib, arrays)
            result, has_observed = guesses.once(self._guess.family, arrays, call)
            if self._axes_error and not has_observed:
                raise ValueError(self._axes_error)
            size = None if self._batch is None else len(arrays[self._batch])
            actual = self.spec.correction(lib, result, size)
            if actual is not None:
                raise self._guess.corrected(actual, set(), self.spec.mismatch(actual))
            self._guess.is_confirmed = True
            results = self.spec.stored(lib, result, avals)
        if self._must_observe and not has_observed:
            raise NotImplementedError(f"{self._title} {_NO_VJP}")
        kept = list(map(lib.copy, arrays)) if any(active) else []
        return TaskRun(results, functools.partial(self._pull, lib, kept, active))

    def _pull(
        self, lib: Library, arrays: StoredArrays, active: Mask, cotangents: Cotangents
    ) -> StoredArrays:
        args, kwargs = filled(self._template, self._copies(lib, arrays))
        copies = [None if x is None else lib.copy(x) for x in cotangents]
        assert self._vjp
        returned = self._vjp(*args, filled(self.spec.template, copies), **kwargs)
        template = self._template[0]
        if len(args) == 1:
            (template,) = template
            is_single = isinstance(returned, tuple) and len(returned) == 1
            if type(template) is Slot and is_single:
                (returned,) = returned
        advice = "`vjp` must return one cotangent like each positional argument."
        leaves = matched(template, returned, path="result of vjp", advice=advice)
        if any(active[len(leaves) :]):
            raise NotImplementedError(
                "A keyword argument needs a gradient, which `vjp` does not give.\nPass "
                "it by position, or apply `jax.lax.stop_gradient` to it."
            )
        gradients = []
        for leaf, x, is_active in zip(leaves, arrays, active, strict=False):
            if not is_active:
                continue
            if leaf.node is None:
                gradients.append(lib.zeros(x.shape, x.dtype))
            else:
                gradient = to_stored(lib, leaf, Aval(x.shape, x.dtype), advice=advice)
                gradients.append(lib.copy(gradient))
        return gradients


def _differ(a: Stored, b: Stored) -> bool:
    """Comparing bytes is slower, but right for NaN too."""
    return not np.array_equal(a, b) and a.tobytes() != b.tobytes()
