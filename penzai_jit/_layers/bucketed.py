"""The `Bucketed` layer, which pads inputs so that many lengths share one executable.

This module chooses the size. `padded_call.py` pads, calls and crops, and `causality.py`
checks that the padding does not change the answer.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from penzai import pz

from .._base import settings
from .._base.aliases import Args, Kwargs, Renderer
from .._base.errors import expect
from .._base.exports import public
from .._base.internals import transformations
from .._base.tracebacks import hiding_frames
from .._signature.call import ROOT, check_callable
from .._trace import history
from .._tree import paths
from .facade import Facade
from .padded_call import PaddedCall
from .padding import length_of, root_of
from .wrapper import option

_SMALLEST = 16
_DERIVATIVES = frozenset({"JVPTrace", "LinearizeTrace"})


def default_size(length: int) -> int:
    """Rounds a length up to the next of 16, 32, 48, 64, 96, 128, 192 and so on."""
    power = max(1 << (length - 1).bit_length(), _SMALLEST)
    return power * 3 // 4 if 32 < length <= power * 3 // 4 else power


def _can_pad() -> bool:
    """Whether this call should be padded. If not, the body gets the true length.

    Checking a body takes concrete values, which exist under differentiation but not
    under `jit` or `vmap`. And when wrappers run eagerly, there is no compile to save.
    """
    return transformations() <= _DERIVATIVES and not settings.runs_eagerly()


@public
@pz.pytree_dataclass
class Bucketed(Facade, pz.nn.Layer):
    """Pads an axis to one of a few sizes, so that a new length needs no compile.

    It pads the end of that axis in every named array among the arguments, calls `body`,
    and crops the result and any variables that the body wrote. That is correct only if
    the body is causal: no position may depend on a later one. So each new trace is also
    run with other padding and at another size, and a `ValueError` is raised if the
    answer changes.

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
    axis: str = dataclasses.field(default="seq", metadata={"pytree_node": False})
    sizes: tuple[int, ...] | None = option(None)

    def __post_init__(self) -> None:
        check_callable(self.body, ROOT)
        expect(isinstance(self.axis, str), "axis", "the name of an axis", self.axis)
        if self.sizes is not None:
            sizes = [*self.sizes] if isinstance(self.sizes, Iterable) else []
            ok = sizes and all(isinstance(x, numbers.Integral) and x > 0 for x in sizes)
            expect(ok, "sizes", "some positive integers", self.sizes, "", ValueError)
            object.__setattr__(self, "sizes", tuple(sorted(set(map(int, sizes)))))

    @hiding_frames
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        length = self._length(args, kwargs)
        size = self._size(length)
        # While `bucketing` is set, traces for new lengths do not count towards the
        # warning that recommends `Bucketed`.
        can_pad = _can_pad()
        with history.bucketing.holding(can_pad):
            if size == length or not length or not can_pad:
                return self.body(*args, **kwargs)
            call = PaddedCall(self.body, args, kwargs, self.axis, length)
            return call.run(size, functools.partial(self._other_size, length, size))

    def _padded(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Returns the arguments padded as a call would pad them, without any check."""
        length = self._length(args, kwargs)
        if not (length and _can_pad()):
            return args, kwargs
        return PaddedCall(self.body, args, kwargs, self.axis, length).resized(
            self._size(length)
        )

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

    def _other_size(self, length: int, size: int) -> int:
        """Returns a second size at which to run the body, to compare with `size`.

        That run costs a compile, so it prefers a bucket, which a later call may need
        anyway: the next smaller one, else the next larger one, else the true length.
        """
        sizes = self.sizes or sorted(
            {*map(self._size, range(1, size + 1, 8)), self._size(32)}
        )
        smaller, larger = [x for x in sizes if x < size], [x for x in sizes if x > size]
        return [*smaller[-1:], *larger[:1], length][0]

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> Any:
        from .render import render_with

        return render_with(self, f" # pads {self.axis!r}", (), path, subtree_renderer)
