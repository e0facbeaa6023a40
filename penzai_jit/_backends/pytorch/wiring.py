"""Runs one trace on a module's tensors, in code that `torch.compile` can follow."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..._base.aliases import Axes, Mask
from ..._graph.graph import avals_of
from ..._interop.libraries.torch import Codec
from ..._signature.call import ROOT, Call
from ..._trace import guesses
from ..._trace.lookup import trace_for
from ..._trace.results import Write, write_all
from ..._tree import nodes
from ..._tree.patches import IN_PLACE
from ..._tree.places import Place
from ..._tree.templates import Slot, filled
from ..._tree.variables import split_with_values
from ..computation import Target
from ..executor import computation_of
from .autograd import Autograd
from .tensors import as_state, narrowed

TENSOR_MARK = "<penzai_jit tensor>"
Marker = tuple[str, int, Axes]
"""Stands for a tensor among the arguments: `TENSOR_MARK`, its position and its shape.

It is a plain tuple, so that Dynamo can pass it on.
"""


def is_marker(node: object) -> TypeGuard[Marker]:
    if type(node) is not tuple or len(node) != 3:
        return False
    return type(node[0]) is str and node[0] == TENSOR_MARK


def map_leaves(function: Callable[[object], object], tree: Any) -> Any:
    """A map over leaves that `torch.compile` can follow, for built-in containers."""
    if isinstance(tree, (torch.Tensor, Slot, int, float, str)) or is_marker(tree):
        return function(tree)
    if type(tree) in (tuple, list):
        return type(tree)([map_leaves(function, item) for item in tree])
    if type(tree) is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if tree is not None:
        if parts := nodes.split(tree):
            return parts.join([map_leaves(function, child) for child in parts.children])
    return tree


class Wiring:
    """One trace, wired to a list of tensors: the weights, then the arguments.

    Attributes:
        positions: For each input of the trace, its tensor's position, or else -1.
        constants: The inputs that are none of the tensors, in their places.
        result: The layer's result, with a `Slot` for each output of the trace.
        states: The outputs that are in an Equinox `State`.
        writes: For each buffer that is written, the output and the tensor's position.
        argument_writes: The writes to variables that are among the arguments.
    """

    def __init__(
        self, call: Call, placeholders: Sequence[object], target: Target, active: Mask
    ) -> None:
        lib = target.library
        trace = trace_for(call, ROOT)
        guesses.before_running(trace)
        self.trace = trace
        positions = {id(x): position for position, x in enumerate(placeholders)}
        inputs = trace.inputs(call)
        self.positions = [positions.get(id(x), -1) for x in inputs]
        self.in_codecs = [Codec(x.dtype) for x in inputs]

        def constants() -> list[Tensor | None]:
            return [
                None if id(x) in positions else lib.kept_from_jax(x) for x in inputs
            ]

        self.constants = lib.isolated(constants) if -1 in self.positions else []
        mask = tuple(position >= 0 and active[position] for position in self.positions)
        self.autograd = Autograd(computation_of(trace, target), mask, borrows=False)

        avals = avals_of(trace.graph.outvars)
        self.avals = avals
        self.out_codecs = [Codec(aval.dtype) for aval in avals]
        slots = map(Slot, range(len(avals)))
        self.result, writes = trace.results.build(call, slots)
        self.states = _state_slots(self.result)
        self.writes: list[tuple[int, int]] = []
        self.argument_writes: list[Write] = []
        for write in writes:
            kind, variable, value = write
            if kind is IN_PLACE:
                raise TypeError(
                    f"The layer changes a {type(variable).__name__} in place, which a "
                    "module cannot keep.\nReturn the new value, or use a variable."
                )
            if any(variable is x for x in call.flat.variables):
                self.argument_writes.append(write)
                continue
            old = [x for x in _leaves(variable) if id(x) in positions]
            new = [x.index for x in _leaves(value) if type(x) is Slot]
            if [x.shape for x in old] != [avals[index].shape for index in new]:
                label = getattr(variable, "label", variable)
                raise ValueError(
                    f"The variable {label!r} changes its shape or "
                    "structure in this call, which a module's buffer cannot do.\nGive "
                    "it a first value like the later ones, or call `pj.OnTorch(layer)`."
                )
            self.writes += zip(new, (positions[id(x)] for x in old), strict=True)
        self.written = [position for _, position in self.writes]

    def run(self, tensors: Sequence[Tensor]) -> object:
        inputs = []
        for i, position in enumerate(self.positions):
            if position < 0:
                inputs.append(self.constants[i])
                continue
            x = narrowed(tensors[position], self.in_codecs[i].dtype, "an argument")
            if position in self.written:
                x = x.clone()
            inputs.append(self.in_codecs[i].stored(x))
        results = self.autograd.run(inputs)
        outputs = [codec.exposed(results[i]) for i, codec in enumerate(self.out_codecs)]
        for index in self.states:  # Or the next step's backward pass would come here.
            outputs[index] = outputs[index].detach()
        if self.argument_writes:
            self._write_arguments(results)
        with torch.no_grad():
            for output, position in self.writes:
                tensors[position].copy_(outputs[output])
        return map_leaves(
            lambda x: outputs[x.index] if type(x) is Slot else x, self.result
        )

    def _write_arguments(self, results: Sequence[Tensor]) -> None:
        """A variable among the arguments, as in a random stream, stays JAX's."""
        lib = self.autograd.library
        slots = (x for write in self.argument_writes for x in _leaves(write.value))
        due = {x.index for x in slots if type(x) is Slot}
        arrays = [
            as_state(lib, x.detach(), self.avals[i]) if i in due else None
            for i, x in enumerate(results)
        ]
        writes = [
            write._replace(value=filled(write.value, arrays))
            for write in self.argument_writes
        ]
        write_all(writes)


def _leaves(tree: object) -> list[Any]:
    return [place.node for place in Place(tree, split=split_with_values).leaves()]


def _state_slots(result: object) -> list[int]:
    """The outputs that are in an Equinox `State`."""
    state_class = getattr(sys.modules.get("equinox.nn"), "State", ())
    places = Place(result).walk()
    states = [place.node for place in places if isinstance(place.node, state_class)]
    return [x.index for x in _leaves(states) if type(x) is Slot]
