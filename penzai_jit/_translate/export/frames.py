"""One module's forward while it is being put together."""

import collections
from collections.abc import Hashable

from ..._tree.templates import Slot
from ..program import ArrayType, Condition, Forward, ForwardStep, ModuleCall, Names
from ..sizes import Number
from ..structure import Container, Template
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
        turns: How often it has called each module, by that module's first name.
    """

    # What the parent needs for its step.
    layer: int
    args: Container
    kwargs: Container
    outer_result: Template = None
    result_types: tuple[ArrayType, ...] = ()

    def __init__(
        self, path: Names, parent: "Frame | None", *, is_in_torch: bool
    ) -> None:
        self.path = path
        self.parent = parent
        self.is_in_torch = is_in_torch
        self.slots: dict[Hashable, int] = {}
        self.sizes = KnownSizes()
        self.steps: list[ForwardStep | Frame] = []
        self.received: list[tuple[Number, int]] = []
        self.sent: list[tuple[int, int]] = []
        self.turns = collections.Counter[Names]()
        self.arguments = Container("dict", (), ())
        self.types: tuple[ArrayType, ...] = ()
        self.conditions: list[Condition] = []
        self.result: Template = None
        self._slot_count = 0

    def new_slot(self, key: Hashable = None) -> int:
        """A slot that is not yet used. With a `key`, it is noted in `slots`."""
        slot = self._slot_count
        self._slot_count += 1
        if key is not None:
            self.slots[key] = slot
        return slot

    def child_towards(self, frame: "Frame | None") -> "Frame | None":
        """The frame that this one has called on the way to another, if any."""
        while frame is not None and frame.parent is not self:
            frame = frame.parent
        return frame

    def finish(self, forwards: dict[Names, dict[str, Forward]]) -> Forward:
        """Adds its forward, and those of its children, to those for each path."""
        steps = [
            step.call(forwards) if isinstance(step, Frame) else step
            for step in self.steps
        ]
        forward = Forward(
            arguments=self.arguments,
            types=self.types,
            conditions=tuple(self.conditions),
            steps=tuple(steps),
            result=self.result,
            received=tuple(slot for _, slot in self.received),
            sent=tuple(Slot(slot) for slot, _ in self.sent),
        )
        variants = forwards.setdefault(self.path, {})
        return variants.setdefault(forward.digest, forward)

    def call(self, forwards: dict[Names, dict[str, Forward]]) -> ModuleCall:
        """Finishes the frame, and returns the step by which its parent calls it."""
        assert self.parent is not None
        outer = self.parent.path
        is_inside = self.path[: len(outer)] == outer
        return ModuleCall(
            layer=self.layer,
            path=self.path[len(outer) :] if is_inside else self.path,
            forward="" if self.is_in_torch else self.finish(forwards).digest,
            args=self.args,
            kwargs=self.kwargs,
            result=self.outer_result,
            types=self.result_types,
            sent=tuple(value for value, _ in self.received),
            received=tuple(slot for _, slot in self.sent),
        )
