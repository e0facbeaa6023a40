"""`as_torch_module`, apart from the module's class so that torch is loaded on use."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from penzai import pz

from ..._base.errors import expect, require
from ..._base.exports import public
from ..._layers.wrapper import option
from ..._signature.call import check_callable
from ..._tree.places import Place, until

Names = tuple[str, ...]


@public
def as_torch_module(
    layer: Any,
    *,
    in_axes: Sequence[Any] | Mapping[int | str, Any] | None = None,
    out_axes: Sequence[str] | None = None,
) -> Any:
    """Returns a `torch.nn.Module` that computes what `layer` does, in torch.

    The module has its own copy of the weights, and `.to_layer()` returns a layer that
    holds their current values. Penzai's parameters are named by label, and Equinox's by
    path. State variables and other arrays become buffers.

    Args:
        layer: A pure Penzai layer or Equinox module, wrapped or not.
        in_axes: For a layer that takes named arrays, the names of the first argument's
            axes. For several arguments, a list with names or None for each, or a dict
            from position or keyword to names.
        out_axes: The order in which named axes appear in the returned tensors. By
            default those of `in_axes` come first, and the rest follow alphabetically.
    """
    check_callable(layer, "layer")
    if in_axes is None or isinstance(in_axes, Mapping):
        given = dict(in_axes or {})
    elif isinstance(in_axes, str) or all(isinstance(x, str) for x in in_axes):
        given = {0: in_axes}
    else:
        given = dict(enumerate(in_axes))
    inputs = {k: axis_names(v, "in_axes") for k, v in given.items() if v is not None}
    outputs = None if out_axes is None else axis_names(out_axes, "out_axes")
    require("torch", "torch")
    from .module import JaxModule

    return JaxModule(layer, inputs, outputs)


def axis_names(names: Any, what: str) -> Names:
    names = [names] if isinstance(names, str) else names
    ok = isinstance(names, (list, tuple)) and all(isinstance(x, str) for x in names)
    expected = 'distinct axis names, such as ("seq", "embedding")'
    expect(ok and len(set(names)) == len(names), what, expected, names)
    return tuple(names)


@pz.pytree_dataclass
class WithoutNames(pz.Struct):
    """Lets a layer on named arrays be called on plain ones."""

    layer: Any
    in_axes: dict[int | str, Names] = option(dataclasses.MISSING)
    out_axes: Names | None = option(None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.layer(
            *(self._named(x, position) for position, x in enumerate(args)),
            **{keyword: self._named(x, keyword) for keyword, x in kwargs.items()},
        )
        root = Place(result, split=until(pz.nx.is_namedarray))
        return root.rebuild(lambda _, x: self._plain(x))

    def _named(self, x: Any, key: int | str) -> Any:
        names = self.in_axes.get(key)
        if names is None:
            return x
        if getattr(x, "ndim", None) != len(names):
            found = f"the shape {x.shape}" if hasattr(x, "shape") else "no shape"
            raise ValueError(
                f"in_axes gives argument {key} the axes {names}, but it has {found}.\n"
                "Pass a tensor with one axis for each name."
            )
        return pz.nx.wrap(x, *names)

    def _plain(self, x: Any) -> Any:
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
        return x.order_as(*(name for name in order if name in x.named_shape)).data_array
