"""One module's forward while it is being put together."""

import collections
from collections.abc import Hashable
from typing import Any

from ..._tree.templates import Slot
from ..program import ArrayType, Condition, Forward, ForwardStep, ModuleCall, Names
from ..sizes import Number
from ..structure import Container
from .symbols import KnownSizes


class Frame:
    """A call of the module at `path`, by the `parent` frame.

    A frame stays open to change after its call has ended, because a later step
    elsewhere may need one of its values.

    Attributes:
        slots: Where it has each node of the graph, or each weight or module by name.
        steps: With a child's frame in place of that call.
        received: For each value from its parent, what that is there and its slot here.
        sent: For each value for its parent, its slot here and there.
    """

    # What the parent needs for its step.
    layer: int
    args: Container
    kwargs: Container
    outer_result: Any = None
    result_types: tuple[ArrayType, ...] = ()

    def __init__(self, path: Names, parent: "Frame | None", is_in_torch: bool) -> None:
        self.path, self.parent, self.is_in_torch = path, parent, is_in_torch
        self.slots: dict[Hashable, int] = {}
        self.sizes = KnownSizes()
        self.steps: list[ForwardStep | Frame] = []
        self.received: list[tuple[Number, int]] = []
        self.sent: list[tuple[int, int]] = []
        self.turns = collections.Counter[Names]()
        self.arguments = Container("dict", (), ())
        self.types: tuple[ArrayType, ...] = ()
        self.conditions: list[Condition] = []
        self.result: Any = None
        self._count = 0

    def new_slot(self, key: Hashable = None) -> int:
        if key is not None:
            self.slots[key] = self._count
        self._count += 1
        return self._count - 1

    def child_towards(self, frame: "Frame | None") -> "Frame | None":
        """The frame that this one has called on the way to another, if any."""
        while frame is not None and frame.parent is not self:
            frame = frame.parent
        return frame

    def finish(self, forwards: dict[Names, dict[str, Forward]]) -> Forward:
        """Adds its forward, and those of its children, to those for each path."""
        steps = (x.call(forwards) if isinstance(x, Frame) else x for x in self.steps)
        forward = Forward(
            self.arguments,
            self.types,
            tuple(self.conditions),
            tuple(steps),
            self.result,
            tuple(slot for _, slot in self.received),
            tuple(Slot(slot) for slot, _ in self.sent),
        )
        return forwards.setdefault(self.path, {}).setdefault(forward.digest, forward)

    def call(self, forwards: dict[Names, dict[str, Forward]]) -> ModuleCall:
        assert self.parent is not None
        outer = self.parent.path
        return ModuleCall(
            self.layer,
            self.path[len(outer) :] if self.path[: len(outer)] == outer else self.path,
            "" if self.is_in_torch else self.finish(forwards).digest,
            self.args,
            self.kwargs,
            self.outer_result,
            self.result_types,
            tuple(value for value, _ in self.received),
            tuple(slot for _, slot in self.sent),
        )
