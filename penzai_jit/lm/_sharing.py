"""Values that pass between a model's blocks beside the stream, as in Gemma 4.

Each call makes a new variable for each such value, and hands those to its layers as a
side input. So the model holds no state, and the stream stays one array that any layer
between two blocks can take.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
from penzai import pz
from penzai.core.named_axes import NamedArray

from .._base.exports import pickled
from .._base.features import Feature, FeatureRole
from .._base.fields import static_field
from .._edits.positions import SideInputs
from .._tree.places import Place

SHARED = "shared_values"
"""The name of the side input."""

SharedValues: TypeAlias = Mapping[str, pz.StateVariable[NamedArray | None]]

_NOT_STORED = """\
This layer reads {name!r}, which an earlier layer of the model stores in the same call.
Call the whole model, and keep the block that stores it. To take that block's effect \
away, patch its "attn_out" and "mlp_out" with zeros."""


def new_shared_values(names: tuple[str, ...]) -> SharedValues:
    return {name: pz.StateVariable(None, label=f"shared {name}") for name in names}


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class SharingSequential(pz.nn.Sequential):
    """A `pz.nn.Sequential` in which a `Store` can hand a value to a later `Recall`.

    Attributes:
        names: The names of those values.
    """

    names: tuple[str, ...] = static_field()

    def __call__(self, x: object, /, **side_inputs: object) -> Any:
        shared = {SHARED: new_shared_values(self.names)}
        return super().__call__(x, **side_inputs | shared)


@pickled
@pz.pytree_dataclass
class Store(Feature, pz.nn.Layer):
    """Passes its input on, and keeps what some layers make of it for the whole call.

    Attributes:
        sublayers: Those layers, in turn. Without any, it keeps the input itself.
        name: The name by which a `Recall` gets the value.
    """

    _feature_roles = FeatureRole.GROUP

    sublayers: list[pz.nn.Layer]
    name: str = static_field()

    def __call__(self, x: NamedArray, /, **side_inputs: Any) -> NamedArray:
        value = pz.nn.Sequential(self.sublayers)(x, **side_inputs)
        if SHARED in side_inputs:  # A block that is called alone has no later ones.
            side_inputs[SHARED][self.name].value = value
        return x


@pickled
@pz.pytree_dataclass
class Recall(Feature, pz.nn.Layer):
    """Ignores its input, and returns the value that was stored under a name."""

    _feature_roles = FeatureRole.PER_POSITION

    name: str = static_field()

    def __call__(self, x: object, /, **side_inputs: Any) -> NamedArray:
        variable = side_inputs.get(SHARED, {}).get(self.name)
        if variable is None or variable.value is None:
            raise ValueError(_NOT_STORED.format(name=self.name))
        return variable.value


@pickled
@pz.pytree_dataclass
class Pick(Feature, pz.nn.Layer):
    """Takes one entry along an axis. As the index is an array, blocks share a trace."""

    _feature_roles = FeatureRole.PER_POSITION

    index: jax.Array
    axis: str = static_field()

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        return pz.nx.nmap(jax.lax.dynamic_index_in_dim)(
            x.untag(self.axis), self.index, keepdims=False
        )


def uses_shared_values(layer: object) -> bool:
    return any(type(place.node) in (Store, Recall) for place in Place(layer).walk())


def side_inputs_for(layer: object, side_inputs: SideInputs) -> SideInputs:
    """The side inputs, without any shared values that this layer has no use for."""
    if SHARED not in side_inputs or uses_shared_values(layer):
        return side_inputs
    return {name: value for name, value in side_inputs.items() if name != SHARED}
