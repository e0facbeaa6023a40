"""Lets a layer on named arrays be called on plain ones."""

import dataclasses
from collections.abc import Callable
from typing import Any

from penzai import pz

from ..._base.aliases import AxisNames
from ..._base.fields import option
from ..._tree.places import Place, until

InAxes = dict[int | str, AxisNames]


@pz.pytree_dataclass
class WithoutNames(pz.Struct):
    """Names the axes of a layer's arguments, and strips the names off its results."""

    layer: Callable[..., object]
    in_axes: InAxes = option(dataclasses.MISSING)
    out_axes: AxisNames | None = option(None)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        result = self.layer(
            *(self._named(x, position) for position, x in enumerate(args)),
            **{keyword: self._named(x, keyword) for keyword, x in kwargs.items()},
        )
        root = Place(result, split=until(pz.nx.is_namedarray))
        return root.rebuild(lambda _, x: self._plain(x))

    def _named(self, x: Any, key: int | str) -> object:
        names = self.in_axes.get(key)
        if names is None:
            return x
        if getattr(x, "ndim", None) != len(names):
            actual = f"the shape {x.shape}" if hasattr(x, "shape") else "no shape"
            raise ValueError(
                f"in_axes gives argument {key} the axes {names}, but it has {actual}.\n"
                "Pass a tensor with one axis for each name."
            )
        return pz.nx.wrap(x, *names)

    def _plain(self, x: pz.nx.NamedArrayBase) -> object:
        if not pz.nx.is_namedarray(x):
            return x
        order = self.out_axes
        if order is None:
            known = [name for names in self.in_axes.values() for name in names]
            order = tuple(dict.fromkeys([*known, *sorted(x.named_shape, key=str)]))
        if missing := set(x.named_shape).difference(order):
            raise ValueError(
                f"The result has the axes {tuple(x.named_shape)}, but out_axes is "
                f"{order}.\nAdd {', '.join(sorted(map(repr, missing)))} to out_axes."
            )
        names = [name for name in order if name in x.named_shape]
        return x.order_as(*names).data_array
