"""The layer that follows a recorded site, in a copy of the model."""

import dataclasses
from typing import Any

import jax
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from ..._base.aliases import Arrays
from ..._base.features import Feature, FeatureRole
from ..._base.internals import RAW_VALUE, raw_value
from ..._edits.mapped import is_mapped, on_whole_batch
from ..._trace import scope
from ..._tree.flatten import is_array
from ..._tree.named import data_of, root_of
from ..._tree.places import Place
from ..._tree.templates import filled, take_leaves

_RUNS_ONCE = frozenset(
    {"BatchTrace", "JVPTrace", "LinearizeTrace", "checkpoint", "jit"}
)


def is_value(node: object) -> bool:
    return is_array(data_of(node))


@pz.pytree_dataclass
class Tap(Feature, pz.nn.Layer):
    """A layer that keeps its input, for `record`.

    Attributes:
        runs: A tuple with the input of each call.
        shifts: None, or an array to add to each inexact one of an input. They are
            zeros, and the derivative by them is that by the input.
    """

    _feature_roles = (
        FeatureRole.WHOLE_RESULT | FeatureRole.PER_POSITION | FeatureRole.SEES_BATCH
    )

    runs: pz.StateVariable[Any] = dataclasses.field(repr=False)
    shifts: pz.StateVariable[Any] = dataclasses.field(repr=False)

    @staticmethod
    def at(site: Place) -> "Tap":
        """A `LayerStack` around the site stacks the values, and splits the shifts."""
        stacks = (x.node for x in site.lineage()[:-1])
        axes = [x.stack_axis for x in stacks if isinstance(x, pz.nn.LayerStack)]
        each = dict.fromkeys(axes, pz.nn.LayerStackVarBehavior.PER_LAYER)
        metadata = {"layerstack_axes": each} if axes else None
        return Tap(
            pz.StateVariable((), label=f"recorded {site.path}", metadata=metadata),
            pz.StateVariable(None, label=f"shifts {site.path}", metadata=metadata),
        )

    def __call__(self, result: object, /, **side_inputs: object) -> object:
        is_stacked = bool(self.runs.metadata)
        loops = scope.transformations_inside() - _RUNS_ONCE
        if loops and not (is_stacked and loops == {"scan"} and not is_mapped()):
            raise ValueError(
                "pj.record needs each site to run exactly once, but this one is "
                f"inside a {min(loops)}.\nSelect the layer around that."
            )
        if is_mapped():  # Then a mapped axis can be put in front, as a positional one.
            result = root_of(result).rebuild(_with_names_last)
        template, places = take_leaves(Place(result), is_array)

        def keep(arrays: Arrays) -> Arrays:
            whole = filled(template, arrays)
            value = root_of(whole).rebuild(_as_named) if is_stacked else whole
            setattr(self.runs, RAW_VALUE, (*raw_value(self.runs), value))
            shifts = raw_value(self.shifts)
            if shifts is None:
                return arrays
            values = [x.node for x in take_leaves(root_of(whole), is_value)[1]]
            return [_shifted(*pair) for pair in zip(values, shifts, strict=True)]

        shifted = on_whole_batch([place.node for place in places], keep)
        return result if raw_value(self.shifts) is None else filled(template, shifted)


def _with_names_last(_: Place, node: object) -> object:
    return node.with_positional_prefix() if isinstance(node, NamedArrayBase) else node


def _as_named(_: Place, node: object) -> object:
    """A `LayerStack` stacks only named arrays."""
    return pz.nx.wrap(node) if is_array(node) else node


def _shifted(x: Any, shift: Any) -> jax.Array:
    """The data of the sum. A stack may have changed the shift's layout."""
    if shift is None:
        return data_of(x)
    if isinstance(x, NamedArrayBase):
        return x.data_array + shift.order_like(x).data_array
    return x + data_of(shift)
