"""Turns named arrays into what foreign code sees, and its results back."""

import collections
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from penzai import pz

from .._base.aliases import Args, Arrays, Aval, Axes, AxisNames, Kwargs
from .._base.context import is_x64_enabled
from .._tree.flatten import BadLeafError, Flattener, from_numpy, is_array, is_numpy
from .._tree.places import Place, until
from .._tree.templates import Slot, filled, take_leaves
from .calls import with_shape
from .options import ForeignLayer, checked_out_like, is_names
from .promise import Promise, split_result, take_results

_SPLIT = until(pz.nx.is_namedarray, split_result)


def _is_input(node: object) -> bool:
    return pz.nx.is_namedarray(node) or is_array(node)


class Arguments:
    """A layer's arguments as plain arrays.

    An array shows its axes in this order: the batch axis if it has one, those of
    `axes`, its positional ones. The batch axis is all other named axes, flattened.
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
        self._batch = {n: sizes[n] for n in in_order if n not in self._seen}
        self.size = math.prod(self._batch.values())
        self.is_looped = bool(self._batch) and not layer.batched
        self._names: list[AxisNames | None] = []
        self.has_axis: list[bool] = []  # Whether each array has the batch axis.
        self._declared_names: list[AxisNames | None] = []
        self.arrays = [self._plain(leaf.node, leaf.path) for leaf in leaves]

    def _plain(self, x: Any, path: str) -> jax.Array:
        if not pz.nx.is_namedarray(x):
            self._names.append(None)
            self.has_axis.append(False)
            try:
                return jnp.asarray(from_numpy(x)) if is_numpy(x) else x
            except BadLeafError as bad:
                raise bad.explain(f"args{path[3:]} of {self._layer._title}") from None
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
    def avals(self) -> list[Aval]:
        """The arrays' types in one call of the foreign code."""
        return [
            with_shape(x, x.shape[1:] if has_axis and self.is_looped else x.shape)
            for x, has_axis in zip(self.arrays, self.has_axis, strict=True)
        ]

    @property
    def key(self) -> Hashable:
        """All but the arrays' values, or None if an object in it might change."""
        flat = Flattener()
        spec = flat.tree(self.template)
        if flat.variables or any(type(x) is not Slot for x in flat.statics):
            return None
        shapes = tuple((x.shape, x.dtype) for x in self.arrays)
        return spec, shapes, tuple(self.has_axis), self.is_looped, is_x64_enabled()

    def declared(self) -> Promise | None:
        """What `out_like` says."""
        out_like = self._layer.out_like
        if out_like is None:
            return None
        if callable(out_like):
            types = [
                jax.ShapeDtypeStruct(x.shape[has_axis:], x.dtype)
                for x, has_axis in zip(self.arrays, self.has_axis, strict=True)
            ]
            args, _ = filled(self.template, types)
            out_like = checked_out_like(out_like(*args))
        template, places = take_results(out_like, _SPLIT)
        leaves = [place.node for place in places]
        lead = (self.size,) if any(self.has_axis) and not self.is_looped else ()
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
            avals.append(Aval((*lead, *shape), dtype))
        advice = "Make the result agree with `out_like`, or correct `out_like`."
        return Promise(template, avals, advice, [x.dtype for x in leaves])

    def batched_avals(self, promise: Promise) -> list[Aval]:
        """The results' types over the whole batch."""
        if self.is_looped:
            return [with_shape(a, (self.size, *a.shape)) for a in promise.avals]
        for aval in promise.avals:
            if any(self.has_axis) and aval.shape[:1] != (self.size,):
                raise ValueError(
                    f"{self._layer._title} was given a batch of {self.size}, but "
                    f"returns the shape {aval.shape}.\nKeep the first axis, or pass "
                    "batched=False."
                )
        return list(promise.avals)

    def _given_names(self, template: object) -> list[AxisNames | None]:
        return list(_names_by_slot(self._layer.out_axes, template, self._layer._title))

    def named_result(self, promise: Promise, results: Arrays) -> object:
        given = self._declared_names or self._given_names(promise.template)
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
        return filled(promise.template, named)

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
