"""Cuts a trace at its region calls and links the pieces into a plan.

An inner `jax.jit` would not save a compile: XLA inlines it and compiles each copy.
"""

import collections
import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core as jex_core

from .._base.events import PROGRAM_PREFIX
from .._graph.fingerprint import Fingerprint, fingerprint
from .._graph.graph import Graph, variables_in
from .._graph.plan import Plan, Step
from . import failures
from .executable import executable_for, jit

_LINKED, _FUSED = "region", "fused_region"
_REGION_NAMES = (PROGRAM_PREFIX + _LINKED, PROGRAM_PREFIX + _FUSED)
_SCOPE_PREFIX = "region:"

# Glue that needs no region's result moves to the front if its results are this small.
# A different key sliced out before each block would otherwise be a compile per block.
_MAX_HOISTED_SIZE = 1024


def region_scope(path: str) -> Any:
    """Names the region calls made inside it, so that `link` can tell their paths."""
    return jax.named_scope(_SCOPE_PREFIX + path)


def region_path(eqn: Any) -> str:
    names = [scope.name for scope in eqn.source_info.name_stack.stack]
    ours = [name for name in names if name.startswith(_SCOPE_PREFIX)]
    return ours[-1].removeprefix(_SCOPE_PREFIX) if ours else ""


def stage(graph: Graph, cut: bool) -> Plan:
    """The plan for use under a transformation: one `jit`, which marks a region."""
    registers = {var: index for index, var in enumerate(graph.invars)}
    computed = [
        var for var in graph.outvars if _is_literal(var) or var not in registers
    ]
    inner = Graph.computing(graph.eqns, computed)
    steps = []
    if inner.eqns or computed:
        function = jit(_LINKED if cut else _FUSED, lambda *args: inner.evaluate(*args))
        steps.append(Step(function, [registers[var] for var in inner.invars]))
    fresh = iter(range(len(registers), len(registers) + len(computed)))
    outputs = [
        next(fresh) if _is_literal(var) or var not in registers else registers[var]
        for var in graph.outvars
    ]
    return Plan(len(registers), (), steps, outputs)


def _is_literal(atom: Any) -> bool:
    return isinstance(atom, jex_core.Literal)


def is_region(eqn: Any) -> bool:
    return (
        eqn.primitive.name == "jit"
        and eqn.params["name"] in _REGION_NAMES
        and not eqn.params["jaxpr"].consts
    )


@dataclasses.dataclass
class Piece:
    """A graph to compile, and the registers that it reads and fills."""

    graph: Graph
    mark: Fingerprint
    inputs: list[int]
    outputs: range
    path: str


@dataclasses.dataclass(frozen=True)
class _Region:
    """What linking needs of a region's jaxpr, worked out once for all of its calls."""

    whole: Graph
    graph: Graph
    mark: Fingerprint
    operands: list[int]
    has_regions: bool


_regions: "weakref.WeakKeyDictionary[Any, _Region]" = weakref.WeakKeyDictionary()


def region_of(jaxpr: Any) -> _Region:
    found = _regions.get(jaxpr)
    if found is None:
        whole = Graph.of(jaxpr)
        graph = Graph.computing(whole.eqns, whole.outvars)
        positions = {var: index for index, var in enumerate(whole.invars)}
        operands = [positions[var] for var in graph.invars]
        has_regions = any(map(is_region, whole.eqns))
        found = _Region(whole, graph, fingerprint(graph), operands, has_regions)
        _regions[jaxpr] = found
    return found


def _segments(graph: Graph, hoist: bool) -> tuple[list[list[Any]], list[Any]]:
    """The glue before each region and after the last, and the regions."""
    glue: list[list[Any]] = [[]]
    regions = []
    early = set(graph.invars)
    for eqn in graph.eqns:
        if is_region(eqn):
            regions.append(eqn)
            glue.append([])
        elif not regions or (
            hoist
            and not eqn.effects
            and early.issuperset(variables_in(eqn.invars))
            and all(_is_small(var.aval) for var in eqn.outvars)
        ):
            glue[0].append(eqn)
            early.update(eqn.outvars)
        else:
            glue[-1].append(eqn)
    if hoist and len(regions) > 1:
        _sink_into_last(glue, regions, graph)
    return glue, regions


def _sink_into_last(glue: list[list[Any]], regions: list[Any], graph: Graph) -> None:
    """Returns to the last glue what was hoisted for it alone, to save passing it on."""
    needed = {var for eqn in regions for var in variables_in(eqn.invars)}
    needed.update(
        var for eqns in glue[1:-1] for e in eqns for var in variables_in(e.invars)
    )
    kept = Graph(graph.invars, glue[0], list(needed)).without_dead_code().eqns
    if glue[-1]:
        staying = set(map(id, kept))
        glue[-1][:0] = [eqn for eqn in glue[0] if id(eqn) not in staying]
        glue[0] = list(kept)


def _is_small(aval: Any) -> bool:
    return _is_array(aval) and math.prod(aval.shape) <= _MAX_HOISTED_SIZE


def _is_array(aval: Any) -> bool:
    return type(aval) is jax.core.ShapedArray and aval.dtype != jax.dtypes.float0


class _Linker:
    def __init__(self, input_count: int, hoist: bool = True) -> None:
        self._hoist = hoist
        self.pieces: list[Piece] = []
        self.next_register = input_count

    def emit(
        self, graph: Graph, mark: Fingerprint, inputs: list[int], path: str
    ) -> range:
        outputs = range(self.next_register, self.next_register + len(graph.outvars))
        self.next_register = outputs.stop
        self.pieces.append(Piece(graph, mark, inputs, outputs, path))
        return outputs

    def cut(
        self, graph: Graph, inputs: Sequence[int], path: str, cut: bool
    ) -> list[int]:
        """Emits a graph's pieces and returns the registers of its outputs."""
        glue, regions = (
            _segments(graph, self._hoist) if cut else ([list(graph.eqns)], [])
        )
        exports = _exports(graph, glue, regions)
        if not all(_is_array(atom.aval) for atoms in exports for atom in atoms) and cut:
            # A mutable reference or a token cannot pass from one executable to another.
            return self.cut(graph, inputs, path, cut=False)

        registers = dict(zip(map(id, graph.invars), inputs, strict=True))
        for index, (eqns, outvars) in enumerate(zip(glue, exports, strict=True)):
            if eqns or outvars:
                piece = Graph.computing(eqns, outvars)
                operands = [registers[id(var)] for var in piece.invars]
                outputs = self.emit(piece, fingerprint(piece), operands, path)
                registers.update(zip(map(id, outvars), outputs, strict=True))
            if index < len(regions):
                eqn = regions[index]
                operands = [registers[id(atom)] for atom in eqn.invars]
                results = self._region(eqn, operands, path + region_path(eqn))
                registers.update(zip(map(id, eqn.outvars), results, strict=True))
        return [registers[id(atom)] for atom in graph.outvars]

    def _region(self, eqn: Any, operands: list[int], path: str) -> Sequence[int]:
        region = region_of(eqn.params["jaxpr"])
        if region.has_regions and eqn.params["name"] == PROGRAM_PREFIX + _LINKED:
            return self.cut(region.whole, operands, path, cut=True)
        inputs = [operands[position] for position in region.operands]
        return self.emit(region.graph, region.mark, inputs, path)


def _exports(
    graph: Graph, glue: list[list[Any]], regions: list[Any]
) -> list[list[Any]]:
    """What each stretch of glue must return. The graph's own outputs come first."""
    maker = {
        var: i for i, eqns in enumerate(glue) for eqn in eqns for var in eqn.outvars
    }
    exports: list[dict[int, Any]] = [{} for _ in glue]

    def use(atoms: Sequence[Any], user: int | None, literal_maker: int | None) -> None:
        for atom in atoms:
            index = literal_maker if _is_literal(atom) else maker.get(atom)
            if index is not None and index != user:
                exports[index][id(atom)] = atom

    use(graph.outvars, None, len(glue) - 1)
    for index, eqns in enumerate(glue):
        for eqn in eqns:
            use(eqn.invars, index, None)
        if index < len(regions):
            use(regions[index].invars, None, 0)
    return [list(atoms.values()) for atoms in exports]


def pieces_of(graph: Graph, cut: bool, hoist: bool) -> tuple[list[Piece], list[int]]:
    """A graph's pieces in order, and the registers of its outputs."""
    linker = _Linker(len(graph.invars), hoist)
    outputs = linker.cut(graph, range(len(graph.invars)), "", cut)
    return linker.pieces, outputs


def link(
    graph: Graph, cut: bool, donations: dict[int, int], state_outputs: Sequence[int]
) -> tuple[Plan, list[int]]:
    """The plan for concrete arrays, and the inputs that it donates.

    Args:
        graph: The trace.
        cut: Whether to cut it at its regions.
        donations: For each input that may be given up, the output that replaces it.
        state_outputs: Outputs that a later call may donate.
    """
    count = len(graph.invars)
    linker = _Linker(count)
    outputs = linker.cut(graph, range(count), "", cut)

    # What may be donated later must own its buffer, as must a result that is old state.
    uses = collections.Counter(outputs)
    aliased = [i for i in state_outputs if outputs[i] < count or uses[outputs[i]] > 1]
    aliased += [
        i for i, reg in enumerate(outputs) if reg in donations and i not in aliased
    ]
    if aliased:
        invars = [jex_core.Var(graph.outvars[i].aval) for i in aliased]
        copy = Graph(invars, [], invars)
        copies = linker.emit(copy, fingerprint(copy), [outputs[i] for i in aliased], "")
        for index, register in zip(aliased, copies, strict=True):
            outputs[index] = register

    last_user = {reg: piece for piece in linker.pieces for reg in piece.inputs}
    donated: list[int] = []
    constants: list[Any] = []
    drafts = []
    for piece in linker.pieces:
        # JAX pairs donated inputs with outputs in order, so they follow their targets.
        given_up = [
            (outputs[donations[register]], position)
            for position, register in enumerate(piece.inputs)
            if register in donations
            and last_user[register] is piece
            and piece.inputs.count(register) == 1
            and outputs[donations[register]] in piece.outputs
        ]
        positions = tuple(position for _, position in sorted(given_up))
        donated += [piece.inputs[position] for position in positions]
        executable, vectors = executable_for(piece.graph, piece.mark, positions)
        start = count + len(constants)
        constants += map(jax.device_put, vectors)
        drafts.append((piece, executable, range(start, start + len(vectors))))

    def shifted(register: int) -> int:
        return register if register < count else register + len(constants)

    steps = [
        Step(
            failures.waiting(executable.function, piece.graph)
            if piece.mark.calls_host
            else executable.function,
            [*(shifted(piece.inputs[i]) for i in executable.order), *vectors],
            piece.path,
            executable,
        )
        for piece, executable, vectors in drafts
    ]
    return Plan(count, constants, steps, list(map(shifted, outputs))), donated
