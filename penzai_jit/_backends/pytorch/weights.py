"""Takes the arrays out of a layer, and names them as a torch module's weights."""

import itertools
import operator
import re
from typing import Literal, NamedTuple

import jax
import numpy as np
from penzai import pz

from ..._tree import nodes
from ..._tree.flatten import is_array
from ..._tree.places import Place
from ..._tree.templates import Slot
from ..._tree.variables import kind_of, split_with_values
from ..._wrappers.wrapper import BackendWrapper

Role = Literal["trained", "frozen", "buffer"]

_ROLES: dict[str, Role] = {
    "Parameter": "trained",
    "ParameterValue": "frozen",
    "FrozenParameter": "frozen",
    "StateVariable": "buffer",
    "StateVariableValue": "buffer",
}


class Weight(NamedTuple):
    """One array of a layer, with its name and role in a module."""

    name: str
    role: Role
    array: jax.Array | np.ndarray


def take_weights(layer: object) -> tuple[object, list[Weight]]:
    """A copy of `layer` with a `Slot` for each array, and the arrays."""
    weights: list[Weight] = []
    tied: dict[tuple[str, int], Slot] = {}

    def take(place: Place, node: jax.Array | np.ndarray) -> object:
        if not is_array(node):
            return node
        name, role = _name_and_role(place)
        if (name, id(node)) not in tied or role == "trained":
            tied[name, id(node)] = Slot(len(weights))
            is_float = jax.dtypes.issubdtype(node.dtype, np.inexact)
            weights.append(Weight(name, role if is_float else "buffer", node))
        return tied[name, id(node)]

    template = Place(layer, split=split_with_values).rebuild(take, fresh=True)
    return template, weights


def _name_and_role(leaf: Place) -> tuple[str, Role]:
    """The outermost label above an array, or else the root, starts its name."""
    words: list[str] = []
    role: Role = "trained"
    is_labelled = False
    for above, place in itertools.pairwise(leaf.lineage()):
        node = above.node
        penzai_role = None if is_labelled else _penzai_role(node)
        if penzai_role:
            label = node.label if hasattr(node, "label") else node.name
            words = [str(label)]
            role = penzai_role
            is_labelled = True
            continue
        if not is_labelled and nodes.is_module_type(type(node)):
            # Equinox trains every float array. Penzai marks what it trains.
            is_state = type(node).__name__ == "StateIndex"
            role = "buffer" if is_state or isinstance(node, pz.Struct) else "trained"
        if nodes.is_nnx_variable_type(type(node)):
            role = "buffer" if kind_of(node).is_state else "trained"
        if not isinstance(node, (BackendWrapper, pz.nx.NamedArrayBase)):
            words.append(re.sub(r"""^\.|^\[['"]?|['"]?\]$""", "", place.step))
    return ".".join(itertools.dropwhile(operator.not_, words)), role


def _penzai_role(node: object) -> Role | None:
    """The role of a Penzai parameter or variable, V1's included."""
    for cls in type(node).__mro__:
        if cls.__name__ in _ROLES and cls.__module__.startswith("penzai."):
            return _ROLES[cls.__name__]
    return None
