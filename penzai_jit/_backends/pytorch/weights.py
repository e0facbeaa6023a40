"""Takes the arrays out of a layer, names them, and puts others back."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from penzai import pz

from ..._base.exports import stored
from ..._layers.wrapper import Wrapper
from ..._tree import nodes, trees
from ..._tree.variables import Variable

Role = Literal["trained", "frozen", "buffer"]

_ROLES: dict[str, Role] = {
    "Parameter": "trained",
    "ParameterValue": "frozen",
    "FrozenParameter": "frozen",
    "StateVariable": "buffer",
    "StateVariableValue": "buffer",
}


@stored
@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for one of a list of arrays."""

    index: int


@dataclasses.dataclass(frozen=True)
class Weight:
    name: str
    role: Role
    array: Any


def _labelled(node: Any) -> tuple[str, Role] | None:
    """The label and role of a Penzai parameter or variable, V1's included."""
    for cls in type(node).__mro__:
        if cls.__name__ in _ROLES and cls.__module__.startswith("penzai."):
            label = node.label if hasattr(node, "label") else node.name
            return str(label), _ROLES[cls.__name__]
    return None


def take_weights(layer: Any) -> tuple[Any, list[Weight]]:
    """A copy of `layer` with a `Slot` for each array, and the arrays."""
    weights: list[Weight] = []
    variables: dict[int, Any] = {}
    tied: dict[tuple[str, int], Slot] = {}

    def visit(node: Any, name: str, role: Role, is_labelled: bool) -> Any:
        if trees.library_of(node) in ("jax", "numpy"):
            is_float = jax.dtypes.issubdtype(node.dtype, np.inexact)
            if (name, id(node)) not in tied or role == "trained":
                tied[name, id(node)] = Slot(len(weights))
                weights.append(Weight(name, role if is_float else "buffer", node))
            return tied[name, id(node)]
        if id(node) in variables:
            return variables[id(node)]
        parts = trees.split(node, enter_variables=True)
        if parts is None:
            return node
        label = None if is_labelled else _labelled(node)
        if label:
            (name, role), is_labelled = label, True
        elif not is_labelled and nodes.is_module_type(type(node)):
            # Equinox trains every float array. Penzai marks what it trains.
            is_fixed = (
                isinstance(node, pz.Struct) or type(node).__name__ == "StateIndex"
            )
            role = "buffer" if is_fixed else "trained"
        adds_step = not (label or isinstance(node, (Wrapper, pz.nx.NamedArrayBase)))
        steps = nodes.child_steps(parts[0], parts[1], len(parts[2]))
        children = [
            visit(child, _joined(name, step) if adds_step else name, role, is_labelled)
            for step, child in zip(steps, parts[2], strict=True)
        ]
        made = parts[0].join(parts[1], children)
        if isinstance(node, Variable):
            variables[id(node)] = made
        return made

    return visit(layer, "", "trained", False), weights


def _joined(name: str, step: str) -> str:
    word = re.sub(r"""^\.|^\[['"]?|['"]?\]$""", "", step)
    return f"{name}.{word}" if name else word


def put_weights(template: Any, array_at: Callable[[int], Any]) -> Any:
    """A new layer, with new variables, from a template of `take_weights`."""
    return trees.map_leaves(
        lambda _, leaf: array_at(leaf.index) if type(leaf) is Slot else leaf,
        template,
        enter_variables=True,
    )
