"""Cuts the flat graph of an export into one forward for each call of a module."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from torch import Tensor
from torch.fx import Node

from ..._tree.templates import Slot
from ..program import (
    Access,
    ArrayType,
    Condition,
    CustomGradient,
    Forward,
    Names,
    OperationCall,
)
from ..sizes import Number, Size
from ..structure import Container, Template, leaves_of, mapped, mapped_items
from . import marks, operations
from .errors import UntranslatableError
from .exporting import Export
from .frames import Frame
from .modules import ModuleTree
from .symbols import Expression, TorchNumber, expression_of, hint_of
from .visits import SYMBOLS, Visit


@dataclasses.dataclass
class Translation:
    """The code and constants of each layer, which several exports can add to."""

    forwards: dict[Names, dict[str, Forward]] = dataclasses.field(default_factory=dict)
    constants: dict[Names, list[Tensor]] = dataclasses.field(default_factory=dict)


class _Member(NamedTuple):
    """A module or weight, by all the paths that lead to it."""

    kind: Literal["module", "weight"]
    paths: tuple[Names, ...]


def _is_inside(path: Names, outer: Names) -> bool:
    return len(path) > len(outer) and path[: len(outer)] == outer


def _first_inside(paths: Iterable[Names], outer: Names) -> Names | None:
    return next((path for path in paths if _is_inside(path, outer)), None)


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLS, int, float))


def _type_of(node: Node) -> tuple[object, ...]:
    x = node.meta["val"]
    return x.dtype, *map(expression_of, x.shape)


def cut(tree: ModuleTree, export: Export, translation: Translation) -> None:
    """Adds the forwards and constants of an export to `translation`."""
    root = _Cutter(tree, export, translation).run()
    root.finish(translation.forwards)


class _Cutter:
    """Goes through a graph in order, and gives each node to the frame that is open."""

    def __init__(
        self, tree: ModuleTree, export: Export, translation: Translation
    ) -> None:
        self._tree = tree
        self._export = export
        self._translation = translation
        self._frame = Frame((), None, is_in_torch=False)
        self._homes: dict[Node, Frame] = {}  # The frame that computes each node.
        self._live = self._live_nodes()
        self._backward: set[Node] = set()  # What depends on a cotangent.
        # The paths of each module and weight outside torch, by its first name.
        self._paths = collections.defaultdict[Names, list[Names]](list)
        for names in (tree.module_names, tree.weight_names):
            for path, first_name in names.items():
                if not tree.is_in_torch(path[:-1]):
                    self._paths[first_name].append(path)
        self._pending_writes = dict(export.writes)

    def _live_nodes(self) -> set[Node]:
        """The tensors that a write, or a module's argument or result, depends on."""
        live = set(self._export.writes.values())
        for node in reversed(self._export.graph.nodes):
            if node in live or node.target is marks.boundary:
                live.update(x for x in node.all_input_nodes if not _is_number(x))
        return live

    def run(self) -> Frame:
        """Returns the frame of the whole model."""
        has_started = False
        for node in self._export.graph.nodes:
            try:
                if node.target is marks.boundary:
                    self._cross_boundary(node)
                    has_started = True
                elif has_started and node in self._live:
                    self._add(node)
                self._add_writes(node)
            except UntranslatableError as error:
                raise error.at(self._frame.path) from None
        return self._frame

    def _cross_boundary(self, node: Node) -> None:
        number, is_end, tensors = node.args
        visit = self._export.visits[number]
        if not visit.has_ended:
            return
        if is_end:
            self._end(visit, tensors)
            return
        if number > 0:  # The first call is the model's, whose frame is open already.
            self._frame = self._child_frame(visit, tensors)
        if self._frame.is_in_torch:
            _check_plain(visit.args, visit.kwargs)
        else:
            self._take_arguments(visit, tensors)

    def _child_frame(self, visit: Visit, tensors: list[Node]) -> Frame:
        parent = self._frame
        path = self._place_of(visit)
        frame = Frame(path, parent, is_in_torch=self._tree.is_in_torch(path))
        frame.layer = self._slot(parent, _Member("module", (path,)))
        in_parent = functools.partial(self._leaf_in, parent, tensors)
        frame.args = mapped_items(visit.args, in_parent)
        frame.kwargs = mapped_items(visit.kwargs, in_parent)
        return frame

    def _take_arguments(self, visit: Visit, tensors: list[Node]) -> None:
        """Gives the open frame slots for its arguments, and says what they must be."""
        frame = self._frame
        keywords = dict(zip(visit.kwargs.keys, visit.kwargs.items, strict=True))
        named = self._tree.forwards(frame.path, ()).by_name(visit.args.items, keywords)
        numbers: list[tuple[Expression, Number]] = []

        def in_frame(leaf: object) -> object:
            if type(leaf) is Slot:
                node = tensors[leaf.index]
                if node not in frame.slots:
                    frame.new_slot(node)
                return Slot(frame.slots[node])
            if not isinstance(leaf, SYMBOLS):
                return leaf
            expression = expression_of(leaf)
            if not expression.free_symbols:
                return hint_of(leaf)
            slot = Slot(frame.new_slot())
            numbers.append((expression, slot))
            return slot

        arguments = Container("dict", tuple(named), tuple(named.values()))
        frame.arguments = mapped_items(arguments, in_frame)
        distinct_tensors = list(dict.fromkeys(tensors))
        frame.types, wanted_numbers = _types(frame, distinct_tensors, numbers)
        frame.conditions = [
            Condition(Size("==", (slot, wanted)), source="")
            for (_, slot), wanted in zip(numbers, wanted_numbers, strict=True)
            if wanted is not None
        ]
        frame.conditions += frame.sizes.conditions(
            self._export.env, self._export.assumptions
        )

    def _place_of(self, visit: Visit) -> Names:
        """A shared module's nearest places take its calls in turn."""
        frame = self._frame
        paths = self._paths[visit.path]
        if not paths:
            raise UntranslatableError(
                f"calls {'.'.join(visit.path)!r}, which stays in torch"
            )
        paths = [path for path in paths if _is_inside(path, frame.path)] or paths
        shortest = min(map(len, paths))
        nearest = [path for path in paths if len(path) == shortest]
        turn = frame.turns[visit.path]
        frame.turns[visit.path] += 1
        return nearest[turn % len(nearest)]

    def _end(self, visit: Visit, tensors: list[Node]) -> None:
        """Gives the open frame its result, and goes back to its parent."""
        frame = self._frame
        if frame.is_in_torch:
            _check_plain(visit.result)
            for node in tensors:
                for size in node.meta["val"].shape:
                    hint_of(size)  # Refuses a size that depends on values.
        else:
            in_frame = functools.partial(self._leaf_in, frame, tensors)
            frame.result = mapped(visit.result, in_frame)
        parent = frame.parent
        if parent is None:
            _check_plain(visit.result)
            return

        def new_slot_in_parent(leaf: object) -> Slot | None:
            if type(leaf) is not Slot:
                return None
            return Slot(parent.new_slot(tensors[leaf.index]))

        self._frame = parent
        parent.steps.append(frame)
        frame.outer_result = mapped(visit.result, new_slot_in_parent)
        frame.result_types, _ = _types(parent, tensors, numbers=[])

    def _leaf_in(self, frame: Frame, tensors: list[Node], leaf: object) -> object:
        """A leaf of a visit's template, in terms of a frame's slots."""
        if type(leaf) is Slot:
            return Slot(self._slot(frame, tensors[leaf.index]))
        return self._number(frame, leaf) if isinstance(leaf, SYMBOLS) else leaf

    def _add(self, node: Node) -> None:
        self._homes[node] = self._frame
        if self._frame.is_in_torch or node.op == "get_attr":
            return
        is_backward = not self._backward.isdisjoint(node.all_input_nodes)
        if node.target is marks.custom_gradient:
            self._add_custom_gradient(node)
        elif is_backward or node.target is marks.placeholder:
            self._backward.add(node)
        elif step := self._step(node):
            self._frame.steps.append(step)

    def _step(self, node: Node) -> OperationCall | None:
        if node.target is operator.getitem:  # Its operation has given it a slot.
            return None
        operations.check(node)
        args, kwargs = operations.arguments_of(node, self._operand)
        return operations.step_of(node, args, kwargs, self._results(node))

    def _operand(self, node: Node) -> Number:
        if _is_number(node):
            return self._number(self._frame, node.meta["val"])
        return Slot(self._slot(self._frame, node))

    def _results(self, node: Node) -> tuple[int, ...]:
        """New slots for the results of a node."""
        frame = self._frame
        values = operations.tensors_of(node)
        slots = tuple(frame.new_slot() for _ in values)
        if isinstance(node.meta["val"], Tensor):
            frame.slots[node] = slots[0]
        else:
            frame.slots |= {user: slots[user.args[1]] for user in node.users}
        if node not in self._backward:
            frame.sizes.learn_shape(slots[0], values[0].shape)
        return slots

    def _add_custom_gradient(self, node: Node) -> None:
        frame = self._frame
        name, inputs, outputs, cotangents, gradients = node.args
        cotangent_slots = tuple(frame.new_slot(x) for x in cotangents)
        steps = self._backward_steps() if gradients else None
        self._backward = set()
        gradient_slots: tuple[int | None, ...] = ()
        if steps is not None:
            gradient_slots = tuple(
                None if x is None else self._slot(frame, x) for x in gradients
            )
        read = {slot for slot in gradient_slots if slot is not None}
        filled = set(cotangent_slots)
        for step in steps or ():
            read.update(_slots_in((step.args, step.kwargs)))
            filled.update(step.results)
        custom_gradient = CustomGradient(
            name=name,
            inputs=tuple(self._slot(frame, x) for x in inputs),
            outputs=tuple(self._slot(frame, x) for x in outputs),
            results=self._results(node),
            saved=tuple(sorted(read - filled)),
            cotangents=cotangent_slots,
            steps=steps,
            gradients=gradient_slots,
        )
        frame.steps.append(custom_gradient)

    def _backward_steps(self) -> tuple[OperationCall, ...] | None:
        """The steps that depend on cotangents, or None if one cannot be translated."""
        nodes = sorted(x for x in self._backward if x.target is not marks.placeholder)
        try:
            return tuple(filter(None, map(self._step, nodes)))
        except UntranslatableError:  # Then only differentiating is an error.
            return None

    def _add_writes(self, last: Node) -> None:
        """Sets each variable once its value is made and the old one is read no more."""
        frame = self._frame
        for old, new in list(self._pending_writes.items()):
            if max([new, *old.users]) > last or frame.is_in_torch:
                continue
            paths = self._paths[self._export.weights[old]]
            path = _first_inside(paths, frame.path)
            if path:
                if _type_of(new) != _type_of(old):
                    raise UntranslatableError(
                        f"changes the shape or dtype of `{path[-1]}`"
                    )
                step = Access("write", path[len(frame.path) :], self._slot(frame, new))
                frame.steps.append(step)
            if path or not paths:
                del self._pending_writes[old]

    def _number(self, frame: Frame, size: TorchNumber) -> Number:
        hint_of(size)  # Refuses a size that depends on values.
        return self._expressed(frame, expression_of(size))

    def _expressed(self, frame: Frame, expression: Expression) -> Number:
        """A size in terms of a frame's slots. The parent sends it, if need be."""
        number = frame.sizes.express(expression)
        if number is not None:
            return number
        if frame.parent is None:
            raise UntranslatableError(f"needs the size `{expression}`")
        in_parent = self._expressed(frame.parent, expression)
        slot = frame.new_slot()
        frame.received.append((in_parent, slot))
        frame.sizes.learn(expression, Slot(slot))
        return Slot(slot)

    def _slot(self, frame: Frame, key: Node | _Member) -> int:
        """Where a frame has a value. It is fetched from wherever it is, if need be."""
        if key in frame.slots:
            return frame.slots[key]
        if key in self._export.weights:
            return self._slot(frame, self._weight_of(key))
        if key in self._export.constants:
            return self._fetch_constant(frame, key)
        if isinstance(key, _Member):
            if path := _first_inside(key.paths, frame.path):
                return self._fetch_member(frame, key, path)
        elif child := frame.child_towards(self._homes.get(key)):
            return self._fetch_from_child(frame, key, child)
        assert frame.parent is not None, key
        in_parent = self._slot(frame.parent, key)
        slot = frame.new_slot(key)
        frame.received.append((Slot(in_parent), slot))
        return slot

    def _weight_of(self, node: Node) -> _Member:
        first_name = self._export.weights[node]
        if not self._paths[first_name]:
            raise UntranslatableError(
                f"reads {'.'.join(first_name)!r}, which stays in torch"
            )
        return _Member("weight", tuple(self._paths[first_name]))

    def _fetch_constant(self, frame: Frame, node: Node) -> int:
        constants = self._translation.constants.setdefault(frame.path, [])
        position = len(constants)
        constants.append(self._export.constants[node])
        slot = frame.new_slot(node)
        frame.steps.append(Access("constant", (str(position),), slot))
        return slot

    def _fetch_member(self, frame: Frame, member: _Member, path: Names) -> int:
        tree = self._tree
        slot = frame.new_slot(member)
        is_weight = member.kind == "weight"
        shape = tuple(tree.weights[tree.weight_names[path]].shape) if is_weight else ()
        frame.steps.append(Access(member.kind, path[len(frame.path) :], slot, shape))
        return slot

    def _fetch_from_child(self, frame: Frame, node: Node, child: Frame) -> int:
        if child.is_in_torch:
            raise UntranslatableError(
                f"needs a value that {'.'.join(child.path)!r} does not return"
            )
        in_child = self._slot(child, node)
        slot = frame.new_slot(node)
        child.sent.append((in_child, slot))
        return slot


def _types(
    frame: Frame, nodes: list[Node], numbers: list[tuple[Expression, Number]]
) -> tuple[tuple[ArrayType, ...], list[Number | None]]:
    """What a frame must check of values that come in. It learns the other sizes.

    Returns:
        The type of each node, and what each number must equal, if anything.
    """
    values = [(frame.slots[node], node.meta["val"]) for node in nodes]
    sizes = [
        (expression_of(size), Size("dim", (Slot(slot), axis)))
        for slot, x in values
        for axis, size in enumerate(x.shape)
    ]
    wanted = iter(frame.sizes.match([*sizes, *numbers]))
    types = []
    for slot, x in values:
        shape = tuple(next(wanted) for _ in x.shape)
        types.append(ArrayType(slot, operations.dtype_name(x), shape))
    return tuple(types), list(wanted)


def _slots_in(operand: object) -> Iterator[int]:
    if type(operand) is Slot:
        yield operand.index
    elif type(operand) is Size:
        yield from _slots_in(operand.args)
    elif type(operand) is tuple:
        for item in operand:
            yield from _slots_in(item)


def _check_plain(*templates: Template) -> None:
    """Refuses objects that would reach the caller or torch as mere text."""
    for template in templates:
        for _, leaf in leaves_of(template):
            if isinstance(leaf, str) and leaf.endswith(" object>"):
                kind = leaf[1:].removesuffix(" object>")
                is_cache = "Cache" in kind
                fix = "Pass `use_cache=False` in the example." if is_cache else ""
                raise UntranslatableError(
                    f"passes on a {kind}, which is no tensor", fix
                )
