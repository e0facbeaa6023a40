"""`pj.Peek`: a hook that gets its input whole, and cannot change it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from .._base.aliases import Avals, Mask
from .._base.context import is_transformed, is_x64_enabled
from .._base.errors import expect
from .._base.exports import public
from .._base.fields import static_field
from .._interop.effects import in_order
from .._interop.libraries.base import Library, StoredArrays
from .._trace import guesses
from .._tree.flatten import is_array, is_key, is_numpy
from .._tree.named import data_of, with_data
from .._tree.places import Place, until
from .._tree.templates import filled, take_leaves
from .._tree.variables import split_with_values
from .axes import tagged, template_key
from .calls import ForeignCall, Task, TaskRun, no_pullback
from .code import Guess
from .numpy_layer import HostFunction
from .peek_display import keep_in_cell, show

T = TypeVar("T")

_SPLIT = until(pz.nx.is_namedarray, split_with_values)
_SHOW = HostFunction(show)
_ALIGNMENT = 64
"""XLA uses NumPy's memory as it is, if that starts at a multiple of this many bytes."""


@public
@pz.pytree_dataclass
class Peek(pz.nn.Layer):
    """Passes its input on, and shows the real value each time the model runs.

    Derivatives of any kind pass through. Under `jax.vmap` each element is a value of
    its own, and so is each row of a padded batch, without its padding.

    Attributes:
        function: Gets a copy of the value, with its axis names and tree structure.
            Its result is ignored. By default treescope shows the value, in the
            notebook's cell that made the call, or else as text. The model's program
            waits for the function, so compute with `to_numpy(value)` there: a large
            JAX operation hangs if XLA has no other thread free.
        label: A text to show in front of the value. Errors name the layer by it.

    Examples:
        >>> seen = []
        >>> y = pj.Jitted(pj.Peek(seen.append))(x)
        >>> seen[0].named_shape
        {'features': 8}
    """

    function: Callable[[Any], object] | None = static_field(default=None)
    label: str | None = static_field(default=None)

    def __post_init__(self) -> None:
        is_text = self.label is None or isinstance(self.label, str)
        expect(is_text, "label", "a string", self.label)
        if self.function is None or isinstance(self.function, HostFunction):
            return
        fix = "To label what is shown, pass `label=`."
        expect(callable(self.function), "function", "a function", self.function, fix)
        object.__setattr__(self, "function", HostFunction(self.function))

    def __call__(self, x: T, /, **side_inputs: object) -> T:
        template, places = take_leaves(Place(x, split=_SPLIT), _goes_through_jax)
        leaves = [_with_names_last(place.node) for place in places]
        arrays = [_as_numbers(data_of(leaf)) for leaf in leaves]
        code = self.function
        if code is None:
            code = _SHOW
            keep_in_cell()
        assert isinstance(code, HostFunction)
        task = _PeekTask(
            guess=code.guess_for(Peek, _confirm),
            template=template,
            structure=template_key(template) if is_transformed() else None,
            forms=tuple(map(_Form.of, leaves, arrays)),
            extra_args=(self.label,) if self.function is None else (),
            is_x64=is_x64_enabled(),
        )
        guesses.before_running()
        call = ForeignCall(
            task,
            title="Peek" if self.label is None else f"Peek({self.label!r})",
            backend="numpy",
            out_avals=(),  # So no derivative passes through the call.
            effects=in_order(),
            guess=task.guess,
        )
        call.bind(*arrays)
        return x


def _goes_through_jax(node: object) -> bool:
    """An eager call keeps NumPy's arrays out of JAX, which would narrow their dtype."""
    data = data_of(node)
    return is_array(data) and (is_transformed() or not is_numpy(data))


def _with_numpy_copied(_: Place, node: Any) -> object:
    data = data_of(node)
    if not is_numpy(data):
        return node
    return data.copy() if data is node else with_data(node, data.copy())


def _with_names_last(leaf: object) -> object:
    return leaf.with_positional_prefix() if isinstance(leaf, NamedArrayBase) else leaf


def _as_numbers(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if is_key(array.dtype) else jnp.asarray(array)


def _confirm(guess: Guess) -> None:
    """There is no result to guess. The guess only holds the function, weakly."""
    guess.is_confirmed = True


class _Form(NamedTuple):
    """What a leaf has besides the numbers that reach the host."""

    dtype: np.dtype
    names: tuple[Hashable, ...] | None
    key_impl: Any  # For random keys, their kind.

    @classmethod
    def of(cls, leaf: Any, numbers: jax.Array) -> "_Form":
        data = data_of(leaf)
        return cls(
            dtype=numbers.dtype,
            names=tuple(leaf.named_shape) if pz.nx.is_namedarray(leaf) else None,
            key_impl=jax.random.key_impl(data) if is_key(data.dtype) else None,
        )

    def restored(self, lib: Library, stored: Any) -> object:
        """A copy of the leaf."""
        data = _copy_on_cpu(lib.exposed(stored, self.dtype))
        if self.key_impl is not None:
            data = jax.random.wrap_key_data(data, impl=self.key_impl)
        return data if self.names is None else tagged(data, self.names)


def _copy_on_cpu(array: np.ndarray) -> jax.Array:
    """A copy that is ready at once. XLA would make its own on a thread that is busy."""
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    with jax.default_device("cpu"):  # It is not committed, so it can go anywhere later.
        return jax.device_put(copy, may_alias=True)


@dataclasses.dataclass(frozen=True)
class _PeekTask(Task):
    """Puts the value together again on the host, and hands it to the function."""

    guess: Guess
    template: object = dataclasses.field(compare=False)
    structure: Hashable  # The template's key. An eager call is never compared.
    forms: tuple[_Form, ...]
    extra_args: tuple[object, ...]
    is_x64: bool

    def run(
        self, lib: Library, arrays: StoredArrays, avals: Avals, active: Mask
    ) -> TaskRun:
        hand_over = functools.partial(self._hand_over, lib, arrays)
        with jax.enable_x64(self.is_x64):  # XLA's threads have their own settings.
            guesses.once(self.guess.family, arrays, hand_over)
        return TaskRun([], no_pullback)

    def _hand_over(self, lib: Library, arrays: StoredArrays) -> None:
        pairs = zip(self.forms, arrays, strict=True)
        leaves = [form.restored(lib, stored) for form, stored in pairs]
        template = Place(self.template, split=_SPLIT).rebuild(_with_numpy_copied)
        self.guess.code()(filled(template, leaves), *self.extra_args)
