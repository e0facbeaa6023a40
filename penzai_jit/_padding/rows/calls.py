"""One call of a user's layer, which can be made with other arrays and variables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from penzai.core.named_axes import NamedArrayBase

from ..._base.sequences import are_identical
from ..._edits.positions import SideInputs
from ..._tree import nodes
from ..._tree.flatten import is_array
from ..._tree.named import root_of
from ..._tree.places import Place
from ..._tree.variables import Variable, is_variable, kind_of, split_variable

Data = jax.Array | np.ndarray | jax.ShapeDtypeStruct
"""An array without names, or the type of one."""
Value: TypeAlias = NamedArrayBase | Data
"""A leaf for which `is_value` holds."""

LAYER_ERRORS = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError)
"""What a layer raises at a length that it was not written for."""

_CHANGES_ITSELF = """\
It changes a field or an argument in place, but it was called on a copy.
Keep that value in a `pz.StateVariable`, and set it through the layer's own field."""


class CallInputs(NamedTuple):
    """All the values that a call reads."""

    arrays: list[Value]  # Those of the input, the side inputs and the layer's fields.
    state: list[object]  # The value of each state variable.


class CallOutputs(NamedTuple):
    """All the values that a call gives."""

    result: object
    writes: dict[int, object]  # The new values of state variables, by their positions.


def is_value(node: object) -> bool:
    """Whether a node is an immutable array, named or not, or the type of one."""
    is_plain = is_array(node) and not isinstance(node, jax.Ref)
    return is_plain or isinstance(node, (NamedArrayBase, jax.ShapeDtypeStruct))


def _is_state(node: object) -> bool:
    return is_variable(node) and kind_of(node).is_state


def _split(node: object) -> nodes.Parts | None:
    """Goes into parameters, and stops at named arrays and state variables."""
    if isinstance(node, NamedArrayBase) or _is_state(node):
        return None
    return split_variable(node) if is_variable(node) else nodes.split(node)


def _contents(tree: object) -> list[object]:
    """The objects in a tree, which differ after any change in place."""
    return [place.node for place in Place(tree, split=_split).walk()]


class LayerCall:
    """`layer(x, **side_inputs)`, taken apart.

    Attributes:
        inputs: The values that it has now.
        argument_count: How many of `inputs.arrays`, from the first on, are arguments.
            The others are the layer's fields and parameters.
        variables: The state variables, in the order of `inputs.state`.
    """

    def __init__(self, layer: object, x: object, side_inputs: SideInputs) -> None:
        self._root = Place(((x, dict(side_inputs)), layer), split=_split)
        arguments = self._root.children()[0]
        self.argument_count = len(_arrays_in(arguments))
        leaves = (place.node for place in self._root.leaves())
        variables = {id(leaf): leaf for leaf in leaves if is_variable(leaf)}
        self.variables: list[Variable] = list(variables.values())
        self.inputs = CallInputs(_arrays_in(self._root), self._state())

    def _state(self) -> list[object]:
        return [kind_of(variable).read(variable) for variable in self.variables]

    def run(self, inputs: CallInputs, *, is_traced: bool) -> CallOutputs:
        """Calls the layer with other values, and writes none of its variables.

        A traced call gets a copy of the whole layer. A real one gets the layer itself,
        unless that holds a variable or an array that is replaced.
        """
        copies = list(map(_copy_with, self.variables, inputs.state))
        originals = [*self.inputs.arrays, *self.variables]
        pairs = zip(originals, [*inputs.arrays, *copies], strict=True)
        replacements = {id(old): new for old, new in pairs}
        tree = self._root.rebuild(
            lambda _, node: replacements.get(id(node), node), fresh=is_traced
        )
        (x, side_inputs), layer = tree
        untouched = {id(place.node) for place in self._root.walk()}
        contents_before = _copied_contents(tree, untouched)
        state_before = [_contents(kind_of(copy).read(copy)) for copy in copies]

        result = layer(x, **side_inputs)

        is_intact = are_identical(contents_before, _copied_contents(tree, untouched))
        if not is_intact or (is_traced and self._has_new_state()):
            raise TypeError(_CHANGES_ITSELF)
        values = [kind_of(copy).read(copy) for copy in copies]
        writes = {
            index: value
            for index, value in enumerate(values)
            if not are_identical(_contents(value), state_before[index])
        }
        return CallOutputs(result, writes)

    def _has_new_state(self) -> bool:
        """Whether the code has reached the original of a variable, by a closure."""
        return not are_identical(self._state(), self.inputs.state)

    def write(self, values: Mapping[int, object]) -> None:
        for index, value in values.items():
            variable = self.variables[index]
            kind_of(variable).write(variable, value)


def _arrays_in(root: Place) -> list[Value]:
    """The arrays in a tree. One that is in several places is listed once."""
    leaves = (place.node for place in root.leaves())
    return list({id(leaf): leaf for leaf in leaves if is_value(leaf)}.values())


def _copy_with(variable: Variable, value: object) -> Variable:
    """A new variable. Its value has new containers, which the layer may change."""
    value = root_of(value).rebuild(lambda _, node: node, fresh=True)
    return split_variable(variable).join([value])


def _copied_contents(tree: object, untouched: set[int]) -> Sequence[object]:
    """The children of the nodes that are copies. A change to those would be lost."""
    children: list[object] = []
    pending = [tree]
    while pending:
        node = pending.pop()
        parts = None if id(node) in untouched else _split(node)
        if parts is not None:
            children += parts.children
            pending += parts.children
    return children
