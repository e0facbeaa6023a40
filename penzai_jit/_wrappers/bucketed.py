"""The `Bucketed` layer, which pads inputs so that many lengths share one executable.

This module chooses the size. `padded_run.py` runs a trace at that size, and
`shared_trace.py` spares known layers a trace for each length.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from penzai import pz

from .._base import settings
from .._base.aliases import Args, Kwargs, Renderer
from .._base.errors import expect
from .._base.exports import public
from .._base.fields import option, static_field
from .._base.internals import transformations
from .._base.tracebacks import hiding_frames
from .._call.driver import driver_of
from .._padding.executor import PaddingExecutor
from .._padding.shared_trace import call_on_shared_trace
from .._signature.call import ROOT, check_callable
from .._trace import history
from .._trace.executor import Executor
from .._tree import paths
from .._tree.named import length_of, root_of
from .facade import Facade, with_edit_advice
from .jitted import Jitted
from .wrapper import Wrapper, WrapperClass, introduce_to_nnx

_SMALLEST = 16
_DERIVATIVES = frozenset({"JVPTrace", "LinearizeTrace"})


class _Padding(NamedTuple):
    axis: str
    length: int
    added: int


def default_size(length: int) -> int:
    """Rounds a length up to the next of 16, 32, 48, 64, 96, 128, 192 and so on."""
    power = max(1 << (length - 1).bit_length(), _SMALLEST)
    return power * 3 // 4 if 32 < length <= power * 3 // 4 else power


def _can_pad() -> bool:
    """Whether this call should be padded. If not, the body gets the true length.

    Under `jit` or `vmap` the outer transformation decides what is compiled. And when
    wrappers run eagerly, there is no compile to save.
    """
    return transformations() <= _DERIVATIVES and not settings.runs_eagerly()


@public
@with_edit_advice
@pz.pytree_dataclass
class Bucketed(Facade, pz.nn.Layer, metaclass=WrapperClass):
    """Pads an axis to one of a few sizes, so that a new length needs no compile.

    It gives the body's own answer, for any body. The compiled program is padded, and
    masked wherever positions mix, as in attention or a mean. A step that cannot be
    padded, such as a NumPy hook, runs at the true length, with one warning about speed.

    Attributes:
        body: The model to call, usually a `Jitted` one.
        axis: The name of the axis to pad.
        sizes: The lengths to pad to. A longer input is an error. The default is 16, 32,
            48, 64, 96, 128 and so on, up to the body's `metadata.max_positions`.

    Examples:
        >>> model = pj.Bucketed(pj.Jitted(mlp))
        >>> model(pz.nx.ones({"seq": 5, "features": 8})).named_shape
        {'seq': 5, 'features': 2}
    """

    body: Callable[..., Any]
    axis: str = static_field(default="seq")
    sizes: tuple[int, ...] | None = option(None)

    def __post_init__(self) -> None:
        check_callable(self.body, ROOT)
        introduce_to_nnx(self)
        expect(isinstance(self.axis, str), "axis", "the name of an axis", self.axis)
        if self.sizes is not None:
            sizes = [*self.sizes] if isinstance(self.sizes, Iterable) else []
            ok = sizes and all(isinstance(x, numbers.Integral) and x > 0 for x in sizes)
            expect(ok, "sizes", "some positive integers", self.sizes, "", ValueError)
            object.__setattr__(self, "sizes", tuple(sorted(set(map(int, sizes)))))

    @hiding_frames
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        paddings, wrapper = self._paddings(args, kwargs)
        if not paddings:
            return self.body(*args, **kwargs)
        # While `bucketing` is set, traces for new lengths do not count towards the
        # warning that recommends `Bucketed`.
        with history.bucketing.holding(True):
            if len(paddings) == 1:
                axis, _, padding = paddings[0]
                if found := call_on_shared_trace(wrapper, args, kwargs, axis, padding):
                    return found[0]
            executor = self._executor_for(args, kwargs)
            return driver_of(wrapper).call(wrapper, executor, args, kwargs)

    def _for_method(self, name: str) -> "Bucketed":
        body: Any = self.body
        own = (
            body._for_method(name) if isinstance(body, Facade) else getattr(body, name)
        )
        return dataclasses.replace(self, body=own)

    def _call_method(self, name: str, args: Args, kwargs: Kwargs) -> object:
        leaves = root_of((args, kwargs)).leaves()
        if all(length_of(x.node, self.axis) is None for x in leaves):
            return getattr(self.body, name)(*args, **kwargs)
        return self._for_method(name)(*args, **kwargs)

    def _paddings(self, args: Args, kwargs: Kwargs) -> tuple[list[_Padding], Wrapper]:
        """How to pad the axis of each nested `Bucketed`, and the wrapper inside."""
        layer: Any = self
        paddings = []
        while isinstance(layer, Bucketed):
            length = layer._length(args, kwargs)
            size = layer._size(length)
            if length and size > 1 and _can_pad():
                paddings.append(_Padding(layer.axis, length, size - length))
            layer = layer.body
        # A user's subclass of a wrapper may do more in its `__call__`.
        is_ours = isinstance(layer, Wrapper) and type(layer).__module__ == "penzai_jit"
        return paddings, layer if is_ours else Jitted(layer)

    def _executor_for(self, args: Args, kwargs: Kwargs) -> Executor:
        """Returns the executor that pads the traces of this call's true lengths."""
        paddings, wrapper = self._paddings(args, kwargs)
        executor = wrapper._executor()
        for axis, length, padding in paddings:
            # In a trace, an axis with one entry cannot be told from a broadcast one.
            if length > 1:
                executor = PaddingExecutor(executor, axis, padding)
        return executor

    def _length(self, args: Args, kwargs: Kwargs) -> int:
        """Returns the axis's length, which must be the same in all the arguments."""
        roots = paths.roots_of_call(ROOT, None, args, kwargs)[1:]
        leaves = [x for root in roots for x in root_of(root.node, root.path).leaves()]
        found = {length_of(x.node, self.axis): x.path for x in reversed(leaves)}
        lengths = {n: path for n, path in found.items() if n is not None}
        if len(lengths) != 1:
            have = " and ".join(f"{path} has {n}" for n, path in lengths.items())
            raise ValueError(
                f"Bucketed needs one length of the axis {self.axis!r}, but "
                f"{have or 'no argument has that axis'}.\nName it, as in "
                f"`pz.nx.wrap(x, {self.axis!r})`, or pass another `axis`."
            )
        return next(iter(lengths))

    def _size(self, length: int) -> int:
        """Returns the size to which an axis of this length is padded."""
        if self.sizes is None:
            metadata = getattr(self.body, "metadata", None)
            limit = getattr(metadata, "max_positions", math.inf)
            return max(length, int(min(default_size(length), limit)))
        if length > self.sizes[-1]:
            raise ValueError(
                f"The axis {self.axis!r} has {length} entries, but the largest of "
                f"sizes is {self.sizes[-1]}.\nAdd a larger one, or leave sizes out."
            )
        return next(size for size in self.sizes if size >= length)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> Any:
        from .render import render_with

        return render_with(self, f" # pads {self.axis!r}", (), path, subtree_renderer)
