"""`as_torch_module`, apart from the module's class so that torch is loaded on use."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ..._base.errors import axis_names, expect, require
from ..._base.exports import public
from ..._signature.call import check_callable
from ..._tree.places import naming_cycles

if TYPE_CHECKING:
    from .module import JaxModule

_InAxes = Sequence[Sequence[str] | None] | Mapping[int | str, Sequence[str] | None]


@public
@naming_cycles
def as_torch_module(
    layer: Callable[..., object],
    *,
    in_axes: _InAxes | None = None,
    out_axes: Sequence[str] | None = None,
) -> "JaxModule":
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

    Examples:
        >>> pj.as_torch_module(mlp, in_axes=["features"])(torch.ones(8)).shape
        torch.Size([2])
    """
    check_callable(layer, "layer")
    is_listed = in_axes is None or isinstance(in_axes, Iterable)
    expect(is_listed, "in_axes", "axis names, or a list or dict of them", in_axes)
    inputs = {
        key: axis_names(names, "in_axes")
        for key, names in _by_argument(in_axes).items()
        if names is not None
    }
    outputs = None if out_axes is None else axis_names(out_axes, "out_axes")
    require("torch", "torch")
    from .module import JaxModule

    return JaxModule(layer, inputs, outputs)


def _by_argument(in_axes: _InAxes | None) -> Mapping[int | str, object]:
    """What `in_axes` says of each argument, by its position or keyword."""
    if in_axes is None or isinstance(in_axes, Mapping):
        return dict(in_axes or {})
    if isinstance(in_axes, str) or all(isinstance(x, str) for x in in_axes):
        return {0: in_axes}
    return dict(enumerate(in_axes))
