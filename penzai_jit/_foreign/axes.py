"""Turns named arrays into what foreign code sees, and its results back."""

import collections
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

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
_Input: TypeAlias = "jax.Array | np.ndarray | pz.nx.NamedArrayBase"


def _is_input(node: object) -> bool:
    return pz.nx.is_namedarray(node) or is_array(node)


def template_key(template: object) -> Hashable:
    """Equal for templates that give the same tree when they are filled."""
    flat = Flattener()
    spec = flat.tree(template)
    objects = *flat.statics, *flat.variables
    return spec, *(Identity(x) for x in objects if type(x) is not Slot)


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
        named = [leaf.node for leaf in leaves if pz.nx.is_namedarray(leaf.node)]
        sizes: dict[str, int] = {}
        for x in named:
            sizes |= x.named_shape
        self._positional = max((len(x.positional_shape) for x in named), default=0)
        in_order = sorted(sizes, key=str)
        default = () if self._positional else in_order
        # The named axes that the code sees.
        self._seen = tuple(default if layer.axes is None else layer.axes)
        missing = [name for name in self._seen if name not in sizes]
        if named and missing:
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
        self._batch = {name: sizes[name] for name in in_order if name not in self._seen}
        self.size = math.prod(self._batch.values())
        self.is_looped = bool(self._batch) and not layer.batched
        self._names: list[AxisNames | None] = []  # Of each array's axes that are seen.
        self.has_axis: list[bool] = []  # Whether each array has the batch axis.
        self._declared_names: list[AxisNames | None] = []
        self.arrays = [
            self._plain(self._exact(leaf.node, leaf.path)) for leaf in leaves
        ]

    def _exact(self, x: _Input, path: str) -> _Input:
        """A copy of a NumPy array in JAX's dtype, which must not lose anything."""
        data = data_of(x)
        if not is_numpy(data):
            return x
        dtype = jax.dtypes.canonicalize_dtype(data.dtype.newbyteorder("="))
        with np.errstate(over="ignore"):
            copy = np.array(data).astype(dtype)
        if dtype != data.dtype and not np.array_equal(copy, data, equal_nan=True):
            error = OverflowError if dtype.kind in "iu" else ValueError
            raise error(
                f"The {data.dtype} array at args{path[3:]} of {self._layer._title} "
                f"does not fit in {dtype}, the widest type that JAX uses while 64-bit "
                f"mode is off.\nTurn it on with {TURN_ON_X64}, or cast the array."
            )
        return jnp.asarray(copy) if data is x else with_data(x, copy)

    def _plain(self, x: Any) -> jax.Array:
        """An argument as the code sees it. This notes its names and its batch axis."""
        if not pz.nx.is_namedarray(x):
            self._names.append(None)
            self.has_axis.append(self._is_plain_batch)
            return x[None] if self._is_plain_batch else x
        names = tuple(name for name in self._seen if name in x.named_shape)
        has_axis = self._layer.batched or any(n in x.named_shape for n in self._batch)
        self._names.append(names)
        self.has_axis.append(has_axis)
        batch = self._batch if has_axis else {}
        count = len(x.positional_shape)
        x = x.broadcast_to(x.positional_shape, batch).order_as(*batch, *names)
        if count:  # Penzai has the positional axes first.
            data = jnp.moveaxis(x.data_array, range(count), range(-count, 0))
        else:
            data = jnp.asarray(x.data_array)
        return data.reshape(self.size, *data.shape[len(batch) :]) if has_axis else data

    def share_batch(self, count: int) -> None:
        """Gives the first arrays the batch axis if any has it, as the results do."""
        if not self.is_looped:
            return
        for i in range(count):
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
        return [
            Aval(x.shape[1:] if has_axis else x.shape, x.dtype) for x, has_axis in pairs
        ]

    @property
    def key(self) -> Hashable:
        """All but the arrays' values and the size of the batch."""
        layout = *self.elements, *self.has_axis, self.is_looped
        return template_key(self.template), layout, is_x64_enabled()

    def like_first(self) -> OutputSpec:
        """The result of code that returns its first argument."""
        args, _ = filled(self.template, self.elements)
        template, leaves = take_results(args[0] if args else None)
        avals = []
        for leaf in leaves:
            if isinstance(leaf.node, Aval):
                avals.append(leaf.node)
            elif isinstance(leaf.node, (int, float, complex)):
                avals.append(Aval((), jnp.result_type(type(leaf.node))))
            else:
                return OutputSpec(None, ())
        return OutputSpec(template, tuple(avals))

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
        for x, names in zip(leaves, self._names_from_out_axes(template), strict=True):
            if pz.nx.is_namedarray(x):
                order = dict.fromkeys([*(names or self._seen), *x.named_shape])
                unbatched = x.named_shape.keys() - self._batch.keys()
                names = tuple(name for name in order if name in unbatched)
                shape = (*(x.named_shape[name] for name in names), *x.positional_shape)
            else:
                shape = x.shape
            self._declared_names.append(names)
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            avals.append(Aval(tuple(shape), dtype))
        dtypes = tuple(x.dtype for x in leaves)
        return OutputSpec(template, tuple(avals), declared=dtypes)

    def batched_avals(self, spec: OutputSpec) -> list[Aval]:
        """The results' types over the whole batch."""
        lead = (self.size,) if any(self.has_axis) else ()
        return [Aval((*lead, *x.shape), x.dtype) for x in spec.avals]

    def _names_from_out_axes(self, template: object) -> list[AxisNames | None]:
        layer = self._layer
        return list(_names_by_slot(layer.out_axes, template, layer._title))

    def named_result(self, spec: OutputSpec, results: Arrays) -> object:
        """The layer's result, with the batch's axes and the others' names restored."""
        all_names = self._declared_names or self._names_from_out_axes(spec.template)
        has_axis = any(self.has_axis)
        named = []
        for index, (x, names) in enumerate(zip(results, all_names, strict=True)):
            shape = x.shape[1:] if has_axis else x.shape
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
            named.append(tagged(x, [*self._batch, *names]))
        return filled(spec.template, named)

    def _default_names(self, shape: Axes, index: int, count: int) -> AxisNames | None:
        """The names for one of `count` results, if `out_axes` gives none."""
        if all(names is None for names in self._names):
            return None
        if count == len(self.arrays):  # A result like its argument has the same names.
            argument_shape = self.arrays[index].shape
            if shape == (
                argument_shape[1:] if self.has_axis[index] else argument_shape
            ):
                return self._names[index]
        if not shape or not self._seen:
            return ()
        if 0 <= len(shape) - len(self._seen) <= self._positional:
            return self._seen
        raise ValueError(
            f"{self._layer._title} returns the shape {shape}, which does not match its "
            f"axes {self._seen}.\nName the result's axes with `out_axes`."
        )


def tagged(x: jax.Array, names: Sequence[Hashable]) -> pz.nx.NamedArray:
    """Names the last axes."""
    sizes = zip(names, x.shape[x.ndim - len(names) :], strict=True)
    return pz.nx.NamedArray(collections.OrderedDict(sizes), x)


def _names_by_slot(spec: Any, template: Any, title: str) -> Iterator[AxisNames | None]:
    """The names that `spec`, an `out_axes` option, gives each slot of a result."""
    if spec is None or is_names(spec):
        for place in Place(template).walk():
            if type(place.node) is Slot:
                yield spec
        return
    is_dict = isinstance(template, dict)
    if is_dict and isinstance(spec, dict) and spec.keys() == template.keys():
        spec = [spec[key] for key in template]
        template = list(template.values())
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
