"""Cuts the flat graph of an export into one forward for each call of a module."""

import collections
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.fx import Node

from ..._tree.templates import Slot
from ..program import Access, ArrayType, Condition, CustomGradient, Forward, Names
from ..sizes import Number, Size
from ..structure import Container, leaves_of, mapped
from . import marks, operations
from .errors import UntranslatableError
from .exporting import Export
from .frames import Frame
from .modules import ModuleTree
from .symbols import expression_of, hint_of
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


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLS, int, float))


def _type_of(node: Node) -> tuple[object, ...]:
    return node.meta["val"].dtype, *map(expression_of, node.meta["val"].shape)


def cut(tree: ModuleTree, export: Export, translation: Translation) -> None:
    _Cutter(tree, export, translation).run().finish(translation.forwards)


class _Cutter:
    def __init__(
        self, tree: ModuleTree, export: Export, translation: Translation
    ) -> None:
        self._tree, self._export, self._translation = tree, export, translation
        self._frame = Frame((), None, False)
        self._homes: dict[Node, Frame] = {}
        self._live = self._live_nodes()
        self._backward: set[Node] = set()  # What depends on a cotangent.
        self._paths = collections.defaultdict[Names, list[Names]](list)
        for names in (tree.module_names, tree.weight_names):
            for path, first in names.items():
                if not tree.is_in_torch(path[:-1]):
                    self._paths[first].append(path)
        self._writes = dict(export.writes)

    def _live_nodes(self) -> set[Node]:
        live = set(self._export.writes.values())
        for node in reversed(self._export.graph.nodes):
            if node in live or node.target is marks.boundary:
                live.update(x for x in node.all_input_nodes if not _is_number(x))
        return live

    def run(self) -> Frame:
        has_started = False
        for node in self._export.graph.nodes:
            try:
                if node.target is marks.boundary:
                    number, is_end, tensors = node.args
                    if (visit := self._export.visits[number]).has_ended:
                        (self._end if is_end else self._start)(visit, tensors, number)
                    has_started = True
                elif has_started and node in self._live:
                    self._add(node)
                self._add_writes(node)
            except UntranslatableError as error:
                raise error.at(self._frame.path) from None
        return self._frame

    def _start(self, visit: Visit, tensors: list[Node], number: int) -> None:
        frame = self._frame
        if number:
            parent, path = frame, self._place_of(visit)
            frame = Frame(path, parent, self._tree.is_in_torch(path))
            frame.layer = self._slot(parent, _Member("module", (path,)))
            frame.args, frame.kwargs = (
                self._in_terms_of(parent, x, tensors)
                for x in (visit.args, visit.kwargs)
            )
            self._frame = frame
        if frame.is_in_torch:
            _check_plain((visit.args, visit.kwargs))
            return
        keywords = dict(zip(visit.kwargs.keys, visit.kwargs.items, strict=True))
        named = self._tree.forwards(frame.path, ()).by_name(visit.args.items, keywords)
        given = Container("dict", (*named,), (*named.values(),))
        numbers: list[tuple[Any, Number]] = []

        def own(x: Any) -> Any:
            if type(x) is Slot:
                node = tensors[x.index]
                return Slot(
                    frame.slots[node] if node in frame.slots else frame.new_slot(node)
                )
            if isinstance(x, SYMBOLS) and expression_of(x).free_symbols:
                numbers.append((expression_of(x), slot := Slot(frame.new_slot())))
                return slot
            return hint_of(x) if isinstance(x, SYMBOLS) else x

        frame.arguments = mapped(given, own)
        frame.types, wanted = _types(frame, [*dict.fromkeys(tensors)], numbers)
        tests = (
            Size("==", (x, y))
            for (_, x), y in zip(numbers, wanted, strict=True)
            if y is not None
        )
        frame.conditions = [Condition(x, "") for x in tests]
        frame.conditions += frame.sizes.conditions(
            self._export.env, self._export.assumptions
        )

    def _place_of(self, visit: Visit) -> Names:
        """A shared module's nearest places take its calls in turn."""
        frame, paths = self._frame, self._paths[visit.path]
        if not paths:
            raise UntranslatableError(
                f"calls {'.'.join(visit.path)!r}, which stays in torch"
            )
        paths = [x for x in paths if _is_inside(x, frame.path)] or paths
        nearest = [x for x in paths if len(x) == min(map(len, paths))]
        frame.turns[visit.path] += 1
        return nearest[(frame.turns[visit.path] - 1) % len(nearest)]

    def _end(self, visit: Visit, tensors: list[Node], number: int) -> None:
        frame = self._frame
        if frame.is_in_torch:
            _check_plain([visit.result])
            for size in (n for x in tensors for n in x.meta["val"].shape):
                hint_of(size)  # Refuses a size that depends on values.
        else:
            frame.result = self._in_terms_of(frame, visit.result, tensors)
        if (parent := frame.parent) is None:
            _check_plain([visit.result])
            return
        self._frame = parent
        parent.steps.append(frame)
        frame.outer_result = mapped(
            visit.result,
            lambda x: (
                Slot(parent.new_slot(tensors[x.index])) if type(x) is Slot else None
            ),
        )
        frame.result_types, _ = _types(parent, tensors, [])

    def _in_terms_of(self, frame: Frame, template: Any, tensors: list[Node]) -> Any:
        def own(x: Any) -> Any:
            if type(x) is Slot:
                return Slot(self._slot(frame, tensors[x.index]))
            return self._number(frame, x) if isinstance(x, SYMBOLS) else x

        return mapped(template, own)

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

    def _step(self, node: Node) -> Any:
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
        frame, values = self._frame, operations.tensors_of(node)
        slots = tuple(frame.new_slot() for _ in values)
        if isinstance(node.meta["val"], Tensor):
            frame.slots[node] = slots[0]
        else:
            frame.slots |= {user: slots[user.args[1]] for user in node.users}
        if node not in self._backward:
            frame.sizes.learn_shape(slots[0], values[0].shape)
        return slots

    def _add_custom_gradient(self, node: Node) -> None:
        frame, (name, inputs, outputs, cotangents, gradients) = self._frame, node.args

        def slots(nodes: list[Node | None]) -> Any:
            return tuple(x and self._slot(frame, x) for x in nodes)

        given = tuple(frame.new_slot(x) for x in cotangents)
        nodes = sorted(x for x in self._backward if x.target is not marks.placeholder)
        try:
            steps = tuple(filter(None, map(self._step, nodes))) if gradients else None
        except UntranslatableError:  # Then only differentiating is an error.
            steps = None
        self._backward = set()
        found = slots(gradients) if steps is not None else ()
        read = {i for x in steps or () for i in _slots_in((x.args, x.kwargs))}
        made = {*given, *(i for x in steps or () for i in x.results)}
        saved = tuple(sorted((read | {*found}) - made - {None}))
        ends = slots(inputs), slots(outputs), self._results(node)
        frame.steps.append(CustomGradient(name, *ends, saved, given, steps, found))

    def _add_writes(self, last: Node) -> None:
        """Sets each variable once its value is made and the old one is read no more."""
        frame = self._frame
        for old, new in list(self._writes.items()):
            if max([new, *old.users]) > last or frame.is_in_torch:
                continue
            paths = self._paths[self._export.weights[old]]
            if path := next((x for x in paths if _is_inside(x, frame.path)), None):
                if _type_of(new) != _type_of(old):
                    raise UntranslatableError(
                        f"changes the shape or dtype of `{path[-1]}`"
                    )
                step = Access("write", path[len(frame.path) :], self._slot(frame, new))
                frame.steps.append(step)
            if path or not paths:
                del self._writes[old]

    def _number(self, frame: Frame, size: Any) -> Number:
        hint_of(size)
        return self._expressed(frame, expression_of(size))

    def _expressed(self, frame: Frame, expression: Any) -> Number:
        if (found := frame.sizes.express(expression)) is not None:
            return found
        if frame.parent is None:
            raise UntranslatableError(f"needs the size `{expression}`")
        outer, slot = self._expressed(frame.parent, expression), frame.new_slot()
        frame.received.append((outer, slot))
        frame.sizes.learn(expression, Slot(slot))
        return Slot(slot)

    def _slot(self, frame: Frame, key: Node | _Member) -> int:
        """Where a frame has a value. It is fetched from wherever it is, if need be."""
        if key in frame.slots:
            return frame.slots[key]
        if key in self._export.weights:
            first = self._export.weights[key]
            if not self._paths[first]:
                raise UntranslatableError(
                    f"reads {'.'.join(first)!r}, which stays in torch"
                )
            return self._slot(frame, _Member("weight", (*self._paths[first],)))
        if key in self._export.constants:
            constants = self._translation.constants.setdefault(frame.path, [])
            constants.append(self._export.constants[key])
            access = Access("constant", (str(len(constants) - 1),), frame.new_slot(key))
            frame.steps.append(access)
            return access.slot
        if isinstance(key, _Member):
            if path := next((x for x in key.paths if _is_inside(x, frame.path)), None):
                return self._fetched(frame, key, path)
        elif child := frame.child_towards(self._homes.get(key)):
            if child.is_in_torch:
                raise UntranslatableError(
                    f"needs a value that {'.'.join(child.path)!r} does not return"
                )
            child.sent.append((self._slot(child, key), frame.new_slot(key)))
            return frame.slots[key]
        assert frame.parent is not None, key
        frame.received.append(
            (Slot(self._slot(frame.parent, key)), frame.new_slot(key))
        )
        return frame.slots[key]

    def _fetched(self, frame: Frame, member: _Member, path: Names) -> int:
        tree, slot = self._tree, frame.new_slot(member)
        is_weight = member.kind == "weight"
        shape = tuple(tree.weights[tree.weight_names[path]].shape) if is_weight else ()
        frame.steps.append(Access(member.kind, path[len(frame.path) :], slot, shape))
        return slot


def _types(
    frame: Frame, nodes: list[Node], numbers: list[tuple[Any, Number]]
) -> tuple[tuple[ArrayType, ...], list[Number | None]]:
    """What a frame must check of values that come in. It learns the other sizes."""
    values = [(frame.slots[node], node.meta["val"]) for node in nodes]
    sizes = [
        (expression_of(size), Size("dim", (Slot(slot), axis)))
        for slot, x in values
        for axis, size in enumerate(x.shape)
    ]
    wanted = iter(frame.sizes.match([*sizes, *numbers]))
    types = tuple(
        ArrayType(slot, operations.dtype_name(x), tuple(next(wanted) for _ in x.shape))
        for slot, x in values
    )
    return types, list(wanted)


def _slots_in(value: Any) -> Iterator[int]:
    if type(value) is Slot:
        yield value.index
    elif type(value) in (tuple, Size):
        for x in value.args if type(value) is Size else value:
            yield from _slots_in(x)


def _check_plain(templates: Any) -> None:
    """Refuses objects that would reach the caller or torch as mere text."""
    for _, leaf in (x for template in templates for x in leaves_of(template)):
        if isinstance(leaf, str) and leaf.endswith(" object>"):
            fix = "Pass `use_cache=False` in the example." if "Cache" in leaf else ""
            raise UntranslatableError(
                f"passes on a {leaf[1:-8]}, which is no tensor", fix
            )
