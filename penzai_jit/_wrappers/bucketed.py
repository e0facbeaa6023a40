"""The `Bucketed` layer, which pads inputs so that many lengths share one executable.

This module chooses the size. `_padding/` runs a trace at that size.
"""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from penzai import pz

from .._base import settings
from .._base.aliases import Args, Kwargs, Renderer
from .._base.errors import expect
from .._base.exports import public
from .._base.fields import option, static_field
from .._base.tracebacks import hiding_frames
from .._call.steps import CALLING, PreparedCall, Purpose
from .._padding.arrays import is_only_differentiated
from .._padding.executor import Padding
from .._padding.shared_trace import with_padding
from .._signature.call import ROOT
from .._trace import scope
from .._trace.regions import with_body
from .._tree import paths
from .._tree.named import length_of, root_of
from .access import is_plain_wrapper, prepare, wrappers_around
from .facade import with_edit_advice
from .jitted import Jitted
from .state import state_of
from .wrapper import BackendWrapper, Wrapper, drive

_SMALLEST = 16


def default_size(length: int) -> int:
    """Rounds a length up to the next of 16, 32, 48, 64, 96, 128, 192 and so on."""
    power = max(1 << (length - 1).bit_length(), _SMALLEST)
    return power * 3 // 4 if 32 < length <= power * 3 // 4 else power


def _can_pad() -> bool:
    """Whether this call should be padded. If not, the body gets the true length.

    Under `jit` or `vmap` the outer transformation decides what is compiled. And when
    wrappers run eagerly, there is no compile to save.
    """
    return is_only_differentiated() and not settings.runs_eagerly()


def _sorted_sizes(sizes: object) -> tuple[int, ...]:
    listed = [*sizes] if isinstance(sizes, Iterable) else []
    are_positive = all(isinstance(x, numbers.Integral) and int(x) > 0 for x in listed)
    expect(
        listed and are_positive,
        "sizes",
        "some positive integers",
        sizes,
        error=ValueError,
    )
    return tuple(sorted(set(map(int, listed))))


def _padded_call(
    inner: Wrapper,
    paddings: list[Padding],
    args: Args,
    kwargs: Kwargs,
    purpose: Purpose,
) -> PreparedCall:
    # Padding copies the arrays, so donating them would gain nothing.
    as_given = purpose._replace(may_donate=False, may_trace_integers=False)
    prepared = prepare(inner, args, kwargs, as_given)
    return with_padding(prepared, paddings, may_share_trace=purpose.may_share_trace)


@public
@with_edit_advice
@pz.pytree_dataclass
class Bucketed(Wrapper, pz.nn.Layer):
    """Pads an axis to one of a few sizes, so that a new length needs no compile.

    It gives the body's own answer, for any body. The compiled program is padded, and
    masked wherever positions mix, as in attention or a mean. A step that cannot be
    padded, such as a NumPy hook, runs at the true length, with one warning about speed.

    Attributes:
        body: The model to call. One that is not a wrapper is compiled as by `Jitted`.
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
        super().__post_init__()
        expect(isinstance(self.axis, str), "axis", "the name of an axis", self.axis)
        if self.sizes is not None:
            object.__setattr__(self, "sizes", _sorted_sizes(self.sizes))

    @hiding_frames
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        paddings, inner = self._paddings(args, kwargs)
        if paddings:
            return drive(_padded_call(inner, paddings, args, kwargs, CALLING))
        if scope.active.value:  # An outer wrapper compiles it, and has its regions.
            return self.body(*args, **kwargs)
        return self._wrapped_body()(*args, **kwargs)

    def _prepare(self, args: Args, kwargs: Kwargs, purpose: Purpose) -> PreparedCall:
        paddings, inner = self._paddings(args, kwargs)
        if paddings:
            return _padded_call(inner, paddings, args, kwargs, purpose)
        return prepare(inner, args, kwargs, purpose)

    def _wrapped_body(self) -> Wrapper:
        """The body if it is a plain wrapper, or else one `Jitted` for all calls."""
        if is_plain_wrapper(self.body):
            return self.body
        derived = state_of(self).derived
        if "__call__" not in derived or derived["__call__"].body is not self.body:
            derived["__call__"] = Jitted(self.body)
        return derived["__call__"]

    def _for_method(self, name: str) -> Wrapper:
        if isinstance(self.body, Wrapper):
            return with_body(self, self.body._for_method(name))
        return super()._for_method(name)

    def _call_method(self, name: str, args: Args, kwargs: Kwargs) -> object:
        leaves = root_of((args, kwargs)).leaves()
        if all(length_of(x.node, self.axis) is None for x in leaves):
            return getattr(self.body, name)(*args, **kwargs)
        return self._for_method(name)(*args, **kwargs)

    def _paddings(self, args: Args, kwargs: Kwargs) -> tuple[list[Padding], Wrapper]:
        """How to pad the axis of each nested `Bucketed`, and the wrapper inside."""
        layer: Wrapper = self
        paddings = []
        while isinstance(layer, Bucketed):
            length = layer._length(args, kwargs)
            size = layer._size(length)
            if length and size > 1 and _can_pad():
                paddings.append(Padding(layer.axis, length, added=size - length))
            layer = layer._wrapped_body()
        return paddings, layer

    def _length(self, args: Args, kwargs: Kwargs) -> int:
        """Returns the axis's length, which must be the same in all the arguments."""
        roots = paths.roots_of_call(ROOT, None, args, kwargs)[1:]
        leaves = [x for root in roots for x in root_of(root.node, root.path).leaves()]
        first_paths = {length_of(x.node, self.axis): x.path for x in reversed(leaves)}
        lengths = {n: path for n, path in first_paths.items() if n is not None}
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

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        from .render import render_with

        return render_with(
            self,
            f" # pads {self.axis!r}",
            lines=(),
            path=path,
            renderer=subtree_renderer,
        )


def bucket_size(model: object, axis: str, length: int) -> int | None:
    """The size to which a model would pad an axis, or None if it would not."""
    for wrapper in wrappers_around(model):
        if isinstance(wrapper, BackendWrapper):  # Any inside it runs in its trace.
            break
        if isinstance(wrapper, Bucketed) and wrapper.axis == axis:
            return wrapper._size(length) if length and _can_pad() else None
    return None
