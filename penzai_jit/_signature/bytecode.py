"""Reads from a function's bytecode which names it uses, and what it does with each.

    run.alpha * x           run: {(".alpha",)}          alpha: {WHOLE}
    TABLE["small"] + 1      TABLE: {(("small",),)}
    calls += 1              calls: {UPDATE, STORE}
    helper(config)          helper: {CALL}              config: {WHOLE}

A use is the path of steps that is applied to the value: an attribute such as ".alpha",
a constant subscript in a tuple of its own, or one of the endings below. Whatever this
module does not recognise is `WHOLE`, which means that any part of the value may be
read. So an unknown instruction can cost a trace, but never gives a stale answer.
"""

import collections
import dis
import functools
import re
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

Use = tuple[str | tuple[Hashable], ...]
Uses = frozenset[Use]

WHOLE: Use = ()
CALL: Use = ("call",)
STORE: Use = ("store",)  # The name or the item is assigned or deleted.
UPDATE: Use = ("update",)  # `+=` or another augmented assignment.
SET_ATTRIBUTE: Use = ("set attribute",)
ANY_ITEM = "any item"  # The step for a subscript that is not a constant.

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "KW_NAMES")
_IGNORED = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
_DOTTED = re.compile(r"(?:^|\.)(\w+)")


class Names(NamedTuple):
    """What one code object names, apart from the code nested in it."""

    globals: tuple[str, ...]  # The globals that it reads or assigns.
    cells: frozenset[str]
    attributes: frozenset[str]
    """Attribute names, and strings that `getattr` or `str.format` might be given."""
    imports: tuple[str, ...]  # A relative one starts with dots.
    uses: Mapping[str, Uses]  # For each global, cell and attribute.
    tests_identity: bool  # Whether it has `is` or `id`, other than `is None`.
    compares_or_formats: bool  # Whether it has `==`, `in`, `%` or an f-string.


class _Listing:
    """The instructions of some code, and which one takes each loaded value."""

    def __init__(self, code: types.CodeType) -> None:
        steps = [x for x in dis.get_instructions(code) if x.opname not in _IGNORED]
        self.steps = steps
        # `table[key]`, `table(x)` and `table += x` start in the source where `table`
        # does. So the next instruction with that start is the one that takes `table`.
        self._consumers: dict[int, int] = {}
        starts: dict[object, int] = {}
        for index, step in reversed(list(enumerate(steps))):
            span = step.positions
            if span and span.col_offset is not None and step.opname != "COPY":
                later = starts.get((span.lineno, span.col_offset))
                # In generated code, all the parts of a statement may have one span.
                if later is not None and steps[later].positions != span:
                    self._consumers[index] = later
                starts[span.lineno, span.col_offset] = index

    def uses(self, index: int, *, follows_alias: bool = True) -> set[Use]:
        """What is done with the value that the instruction at `index` produces."""
        steps = self.steps
        following = steps[index + 1]
        if following.opname == "STORE_FAST" and follows_alias:
            return self._uses_of_local(following.argval)
        is_attribute = following.opname in _ATTRIBUTE_LOADS
        end = index + 1 if is_attribute else self._consumers.get(index)
        if end is None:
            return {WHOLE}
        consumer = steps[end]
        op = consumer.opname
        if op in _ATTRIBUTE_LOADS:
            call = self._consumers.get(end)
            if consumer.argval == "get" and call and steps[call].opname == "CALL":
                arguments = steps[end + 1 : call]
                if arguments and all(x.opname in _CONSTANTS for x in arguments):
                    return {(".get", (arguments[0].argval,))}
            return {(f".{consumer.argval}",)}
        if op.endswith("_SUBSCR") or consumer.argrepr == "[]":
            key = [x for x in steps[index + 1 : end] if x.opname != "COPY"]
            is_constant = len(key) == 1 and key[0].opname in _CONSTANTS
            step = (key[0].argval,) if is_constant else ANY_ITEM
            if "BINARY" not in op:
                return {(step, *STORE)}
            return {(step, *use) for use in self.uses(end, follows_alias=follows_alias)}
        if op in ("STORE_ATTR", "DELETE_ATTR"):
            return {SET_ATTRIBUTE}
        if is_update(consumer):
            return {UPDATE}
        return {CALL} if op in _CALLS else {WHOLE}

    def _uses_of_local(self, name: str) -> set[Use]:
        uses: set[Use] = set()
        for index, step in enumerate(self.steps):
            if "LOAD_FAST" in step.opname and step.argval == name:
                uses |= self.uses(index, follows_alias=False)
            elif "LOAD_FAST" in step.opname and name in _locals_of(step):
                uses.add(WHOLE)
        return uses or {WHOLE}


def _locals_of(step: dis.Instruction) -> tuple[str, ...]:
    """The names that an instruction loads. From Python 3.13 there may be two."""
    return step.argval if type(step.argval) is tuple else (step.argval,)


def is_update(step: dis.Instruction) -> bool:
    """Whether an instruction is `+=` or another augmented assignment."""
    return step.opname == "BINARY_OP" and step.argrepr.endswith("=")


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """What a code object names, and what it does with each name."""
    listing = _Listing(code)
    uses = collections.defaultdict[str, set[Use]](set)
    global_names: dict[str, None] = {}
    cells = set()
    imports = []
    tests_identity = False
    compares_or_formats = False
    strings = (const for const in code.co_consts if type(const) is str)
    attributes = {word for text in strings for word in _DOTTED.findall(text)}
    for word in attributes:
        uses[word].add(WHOLE)
    for index, step in enumerate(listing.steps):
        op = step.opname
        name = step.argval
        is_of_constant = listing.steps[index - 1].opname in _CONSTANTS
        tests_identity |= op == "IS_OP" and not is_of_constant
        is_binary = op == "CONTAINS_OP" or step.argrepr == "%"
        is_binary |= op == "COMPARE_OP" and name in ("==", "!=")
        compares_or_formats |= op.startswith("FORMAT")
        compares_or_formats |= is_binary and not is_of_constant
        if op == "MATCH_CLASS":  # It reads attributes that are named elsewhere.
            uses["getattr"].add(CALL)
        if op == "IMPORT_NAME":
            level = listing.steps[index - 2].argval  # The dots of a relative import.
            imports.append("." * level + name)
            attributes.update(name.split("."))
            for part in name.split("."):
                uses[part].add(WHOLE)
        if op in _GLOBAL_LOADS or op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            global_names[name] = None
        elif op.endswith("DEREF"):
            cells.add(name)
        elif op in (*_ATTRIBUTE_LOADS, "IMPORT_FROM", "STORE_ATTR", "DELETE_ATTR"):
            attributes.add(name)
        else:
            continue
        is_store = op.startswith(("STORE", "DELETE"))
        uses[name] |= {STORE} if is_store else listing.uses(index)
    return Names(
        globals=tuple(global_names),
        cells=frozenset(cells),
        attributes=frozenset(attributes),
        imports=tuple(imports),
        uses={name: frozenset(uses_of_name) for name, uses_of_name in uses.items()},
        tests_identity=tests_identity or "id" in global_names,
        compares_or_formats=compares_or_formats,
    )


@functools.lru_cache(maxsize=4096)
def updates_in(code: types.CodeType) -> Mapping[int, tuple[str, ...]]:
    """The offset of each `+=` or its like, with the variables in that statement."""
    steps = list(dis.get_instructions(code))
    updates = {}
    for end in filter(is_update, steps):
        names: list[str] = []
        for step in reversed(steps[: steps.index(end)]):
            if not _is_within(step.positions, end.positions):
                break
            if step.opname in (*_GLOBAL_LOADS, "LOAD_DEREF") or "FAST" in step.opname:
                names += _locals_of(step)
        updates[end.offset] = tuple(names)
    return updates


def _is_within(part: dis.Positions | None, whole: dis.Positions | None) -> bool:
    if not (part and whole) or None in (*part, *whole):
        return False
    return (part.lineno, part.col_offset) >= (whole.lineno, whole.col_offset)


def span_of(position: dis.Positions | None) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which an instruction's source starts, and ends."""
    line, end_line, column, end_column = (x or 0 for x in position or dis.Positions())
    return (line, column), (end_line, end_column)


def is_inside(part: dis.Instruction, whole: dis.Instruction) -> bool:
    """Whether one instruction's source is a part of another's, or all of it."""
    start, end = span_of(part.positions)
    outer_start, outer_end = span_of(whole.positions)
    return outer_start <= start and end <= outer_end


def nested_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of the lambdas and functions defined inside it."""
    yield code
    for const in code.co_consts:
        if type(const) is types.CodeType:
            yield from nested_in(const)
