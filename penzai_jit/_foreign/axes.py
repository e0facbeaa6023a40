"""Turns named arrays into what foreign code sees, and its results back."""

import collections
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

from .._base.aliases import Args, Arrays, Aval, Axes, AxisNames, Kwargs
from .._base.context import is_x64_enabled
from .._base.errors import TURN_ON_X64
from .._signature.stamps import Identity
from .._tree.flatten import Flattener, is_array, is_numpy
from .._tree.named import data_of, with_data
from .._tree.places import Place, until
from .._tree.templates import Slot, filled, take_leaves
from .options import ForeignLayer, checked_out_like, is_names
from .outputs import OutputSpec, split_result, take_results

_SPLIT = until(pz.nx.is_namedarray, split_result)


def _is_input(node: object) -> bool:
    return pz.nx.is_namedarray(node) or is_array(node)


class Arguments:
    """A layer's arguments as plain arrays.

    An array shows its axes in this order: the batch axis if it has one, those of
    `axes`, its positional ones. The batch axis is all other named axes, flattened.
    Without any named array, each array is one element of a batch.

    `template` is `(args, kwargs)` with a `Slot` for each of the `arrays`. If the batch
    `is_looped`, the foreign code is called for each of its `size` elements.
    """

    def __init__(self, layer: ForeignLayer, args: Args, kwargs: Kwargs) -> None:
        self._layer = layer
        root = Place((args, kwargs), split=_SPLIT)
        self.template, leaves = take_leaves(root, _is_input)
        named = [x.node for x in leaves if pz.nx.is_namedarray(x.node)]
        sizes: dict[str, int] = {}
        for x in named:
            sizes |= x.named_shape
        self._positional = max((len(x.positional_shape) for x in named), default=0)
        in_order = sorted(sizes, key=str)
        default = () if self._positional else in_order
        self._seen = tuple(default if layer.axes is None else layer.axes)
        if named and (missing := [name for name in self._seen if name not in sizes]):
            raise ValueError(
                f"{layer._title} has the axes {self._seen}, but its input has no "
                f"{missing[0]!r}.\nChoose `axes` from {tuple(sizes)}."
            )
        self.axes_error = None  # For code whose answer may depend on the axes' order.
        if layer.axes is None and len(self._seen) > 1:
            self.axes_error = (
                f"{layer._title} gets an input with the axes {self._seen}, and cannot "
                "know which order its code expects.\nList the ones that it should see "
                f"in `axes`, as in `axes={list(self._seen[:1])}`."
            )
        self._is_plain_batch = layer.batched and not named
        self._batch = {n: sizes[n] for n in in_order if n not in self._seen}
        self.size = math.prod(self._batch.values())
        self.is_looped = bool(self._batch) and not layer.batched
        self._names: list[AxisNames | None] = []
        self.has_axis: list[bool] = []  # Whether each array has the batch axis.
        self._declared_names: list[AxisNames | None] = []
        self.arrays = [self._plain(self._exact(x.node, x.path)) for x in leaves]

    def _exact(self, x: Any, path: str) -> Any:
        """A copy of a NumPy array in JAX's dtype, which must not lose anything."""
        if not is_numpy(data := data_of(x)):
            return x
        dtype = jax.dtypes.canonicalize_dtype(data.dtype.newbyteorder("="))
        with np.errstate(over="ignore"):
            copy = np.array(data).astype(dtype)
        if dtype != data.dtype and not np.array_equal(copy, data, equal_nan=True):
            raise (OverflowError if dtype.kind in "iu" else ValueError)(
                f"The {data.dtype} array at args{path[3:]} of {self._layer._title} "
                f"does not fit in {dtype}, the widest type that JAX uses while 64-bit "
                f"mode is off.\nTurn it on with {TURN_ON_X64}, or cast the array."
            )
        return jnp.asarray(copy) if data is x else with_data(x, copy)

    def _plain(self, x: Any) -> jax.Array:
        if not pz.nx.is_namedarray(x):
            self._names.append(None)
            self.has_axis.append(self._is_plain_batch)
            return x[None] if self._is_plain_batch else x
        own = tuple(name for name in self._seen if name in x.named_shape)
        has_axis = self._layer.batched or any(n in x.named_shape for n in self._batch)
        self._names.append(own)
        self.has_axis.append(has_axis)
        batch, count = self._batch if has_axis else {}, len(x.positional_shape)
        x = x.broadcast_to(x.positional_shape, batch).order_as(*batch, *own).data_array
        x = jnp.moveaxis(x, range(count), range(-count, 0)) if count else jnp.asarray(x)
        return x.reshape(self.size, *x.shape[len(batch) :]) if has_axis else x

    def share_batch(self, count: int) -> None:
        """Gives the first arrays the batch axis if any has it, as the results do."""
        for i in range(count * self.is_looped):
            if not self.has_axis[i]:
                self.arrays[i] = jax.lax.broadcast(self.arrays[i], [self.size])
                self.has_axis[i] = True

    @property
    def batch_index(self) -> int | None:
        """Which array shows the size of the batch to the code, if that sees one."""
        is_seen = any(self.has_axis) and not self.is_looped
        return self.has_axis.index(True) if is_seen else None

    @property
    def elements(self) -> list[Aval]:
        """The arrays' types, without the batch axis."""
        pairs = zip(self.arrays, self.has_axis, strict=True)
        return [Aval(x.shape[has_axis:], x.dtype) for x, has_axis in pairs]

    @property
    def key(self) -> Hashable:
        """All but the arrays' values and the size of the batch."""
        flat = Flattener()
        spec = flat.tree(self.template)
        objects = *flat.statics, *flat.variables
        others = [Identity(x) for x in objects if type(x) is not Slot]
        layout = *self.elements, *self.has_axis, self.is_looped
        return spec, *others, layout, is_x64_enabled()

    def like_first(self) -> OutputSpec:
        """The result of code that returns its first argument."""
        args, _ = filled(self.template, self.elements)
        template, leaves = take_results(args[0] if args else None)
        types = (
            x if isinstance(x, Aval) else Aval((), jnp.result_type(type(x)))
            for x in (leaf.node for leaf in leaves)
            if isinstance(x, (Aval, int, float, complex))
        )
        avals = tuple(types)
        return OutputSpec(
            *((template, avals) if len(avals) == len(leaves) else (None, ()))
        )

    def declared(self) -> OutputSpec | None:
        """What `out_like` says."""
        out_like = self._layer.out_like
        if out_like is None:
            return None
        if callable(out_like):
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.elements]
            args, _ = filled(self.template, types)
            out_like = checked_out_like(out_like(*args))
        template, places = take_results(out_like, _SPLIT)
        leaves = [place.node for place in places]
        avals = []
        for x, names in zip(leaves, self._given_names(template), strict=True):
            if pz.nx.is_namedarray(x):
                order = dict.fromkeys([*(names or self._seen), *x.named_shape])
                own = x.named_shape.keys() - self._batch.keys()
                names = tuple(name for name in order if name in own)
                shape = (*(x.named_shape[name] for name in names), *x.positional_shape)
            else:
                shape = x.shape
            self._declared_names.append(names)
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            avals.append(Aval(tuple(shape), dtype))
        return OutputSpec(template, tuple(avals), tuple(x.dtype for x in leaves))

    def batched_avals(self, spec: OutputSpec) -> list[Aval]:
        """The results' types over the whole batch."""
        lead = (self.size,) * any(self.has_axis)
        return [Aval((*lead, *x.shape), x.dtype) for x in spec.avals]

    def _given_names(self, template: object) -> list[AxisNames | None]:
        return list(_names_by_slot(self._layer.out_axes, template, self._layer._title))

    def named_result(self, spec: OutputSpec, results: Arrays) -> object:
        given = self._declared_names or self._given_names(spec.template)
        has_axis, named = any(self.has_axis), []
        for index, (x, names) in enumerate(zip(results, given, strict=True)):
            shape = x.shape[has_axis:]
            if names is None and self._layer.out_axes is None:
                names = self._default_names(shape, index, len(results))
            if names is None and not self._batch:
                named.append(x.reshape(shape))
                continue
            names = names or ()
            if len(names) > len(shape) or not self._batch.keys().isdisjoint(names):
                raise ValueError(
                    f"{self._layer._title} returns the shape {shape}, batched over "
                    f"{tuple(self._batch)}, which cannot have the axes {names}.\nGive "
                    "`out_axes` one new name for each axis of the result."
                )
            x = x.reshape((*self._batch.values(), *shape))
            count = len(self._batch) + len(names)
            if count < x.ndim:
                x = jnp.moveaxis(x, range(count), range(-count, 0))
            named.append(_tagged(x, [*self._batch, *names]))
        return filled(spec.template, named)

    def _default_names(self, shape: Axes, index: int, count: int) -> AxisNames | None:
        if all(names is None for names in self._names):
            return None
        if count == len(self.arrays):  # A result like its argument has the same names.
            if shape == self.arrays[index].shape[self.has_axis[index] :]:
                return self._names[index]
        if not shape or not self._seen:
            return ()
        if 0 <= len(shape) - len(self._seen) <= self._positional:
            return self._seen
        raise ValueError(
            f"{self._layer._title} returns the shape {shape}, which does not match its "
            f"axes {self._seen}.\nName the result's axes with `out_axes`."
        )


def _tagged(x: jax.Array, names: Sequence[Hashable]) -> pz.nx.NamedArray:
    """Names the last axes."""
    sizes = zip(names, x.shape[x.ndim - len(names) :], strict=True)
    return pz.nx.NamedArray(collections.OrderedDict(sizes), x)


def _names_by_slot(spec: Any, template: Any, title: str) -> Iterator[AxisNames | None]:
    if spec is None or is_names(spec):
        yield from (spec for x in Place(template).walk() if type(x.node) is Slot)
        return
    is_dict = isinstance(template, dict)
    if is_dict and isinstance(spec, dict) and spec.keys() == template.keys():
        spec, template = [spec[key] for key in template], list(template.values())
    if (
        isinstance(spec, dict)
        or not isinstance(template, (tuple, list))
        or len(spec) != len(template)
    ):
        raise ValueError(
            f"The out_axes of {title} do not have the structure of its result.\nGive "
            "one tuple of names for all arrays, or one for each part of the result."
        )
    for part, child in zip(spec, template, strict=True):
        yield from _names_by_slot(part, child, title)
