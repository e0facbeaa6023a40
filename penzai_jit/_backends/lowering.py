"""Turns a graph into a Python function over another library's arrays."""

import contextlib
import functools
import time
from collections.abc import Hashable, Iterator
from types import ModuleType

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from .._base import events
from .._base.aliases import Arrays, Aval, Axes, Eqn, Jaxpr
from .._base.context import is_x64_enabled
from .._base.internals import settings_of
from .._base.progress import progress
from .._graph import passes, programs
from .._graph.fingerprint import fingerprint
from .._graph.graph import Graph, avals_of, consts_of
from .._graph.region_calls import Region, is_region
from .._interop.libraries.base import (
    Function,
    Library,
    Stored,
    StoredArrays,
    UnsupportedError,
    plain_dtype,
)
from . import rules, user_rules  # noqa: F401  `rules` fills the table.
from .table import RULES, RUN_EVERY_TIME, Implementation, Inline, Op, Rewrite, View
from .writer import Line, Value, Writer

# A larger constant is made on each call, so that the cache does not hold it.
_MAX_FOLDED_SIZE = 1 << 18
_NO_FORWARD_MODE = """\
The layer at {} has a `custom_vjp` function, which forward mode cannot differentiate.
Use reverse mode, or give that function a `custom_jvp` rule."""


class MissingRuleError(NotImplementedError):
    """A trace uses primitives that a library has no rule for."""


def lower(
    graph: Graph, consts: Arrays, lib: Library, *, compile: bool, path: str
) -> Function:
    """The function of a graph whose first inputs have the values `consts`."""
    lowering = _Lowering(lib, compile=compile)

    def work() -> Function:
        with _tracing_rewrites(), lib.running():
            if consts:
                function = lowering.program(graph, consts, path)
            else:
                function = lowering.shared(graph, path)
        if lowering.missing:
            listed = "".join(f"  {line}\n" for line in dict.fromkeys(lowering.missing))
            raise MissingRuleError(
                f"The layer at {path} cannot run on {lib.name}, which has no rule "
                f"for:\n{listed}"
                f'Add one with `pj.register_primitive(name, "{lib.name}", rule)`, '
                "or keep that part of the model outside the adapter."
            )
        return function

    return lib.isolated(work)


@contextlib.contextmanager
def _tracing_rewrites() -> Iterator[None]:
    with (
        jax.core.eval_context(),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


class _Lowering:
    """The state that the functions of one graph share while they are written."""

    def __init__(self, lib: Library, *, compile: bool) -> None:
        self.lib = lib
        self.compile = compile
        self.is_x64 = is_x64_enabled()
        self.missing: list[str] = []
        self.stack: list[Eqn] = []
        """The equation being lowered, after those that it is inside."""

    def note_missing(self, error: UnsupportedError, path: str) -> None:
        # Inside one of JAX's own jitted functions, no line of the caller is recorded.
        lines = (source_info_util.summarize(x.source_info) for x in self.stack[::-1])
        where = next(filter(None, lines), path)
        what = f"{self.stack[-1].primitive.name} {error}".strip()
        self.missing.append(f"{what}, used at {where}")

    def shared(self, graph: Graph, path: str) -> Function:
        """The function of a graph without constants, which equal graphs share."""
        key = (fingerprint(graph), self.lib, self.compile)
        function = programs.find(key) or self.program(graph, (), path)
        return function if self.missing else programs.keep(key, function, graph)

    def program(self, graph: Graph, consts: Arrays, path: str) -> Function:
        """A new function for a graph."""
        start = time.perf_counter()
        inner = _Translator(self, path)
        function = inner.function(graph, consts)
        reason = f"a new program for {self.lib.name}"
        events.record("lower", path, reason, time.perf_counter() - start)
        if self.compile and not inner.has_regions:
            return _compiled(self.lib.xp, function, path)
        return function


def _compiled(xp: ModuleType, function: Function, path: str) -> Function:
    """`torch.compile`, which does its work in the first call."""

    def entry(*arrays: Stored) -> StoredArrays:
        return function(*arrays)

    # Dynamo keeps a few compilations for each code object, and would run all functions
    # that have no source file through one of its own.
    entry.__code__ = entry.__code__.replace()
    compiled = xp.compile(entry, dynamic=False)
    is_first = True

    def run(*arrays: Stored) -> StoredArrays:
        nonlocal is_first
        if not is_first or xp.compiler.is_compiling():
            return compiled(*arrays)
        start = time.perf_counter()
        with progress("Compiling with torch", 1, "program"):
            results = compiled(*arrays)
        is_first = False
        seconds = time.perf_counter() - start
        events.record("compile", path, "torch.compile", seconds)
        return results

    return run


def _needs_values(eqn: Eqn) -> bool:
    """Whether it reads an array back into Python, itself or in the body of a scan."""
    name = eqn.primitive.name
    inside = Graph((), [eqn], ()).traits.primitives if name == "scan" else ()
    return not (RUN_EVERY_TIME - {"scan"}).isdisjoint([name, *inside])


class _Translator:
    """Writes the function for one graph, by applying each equation's rule."""

    def __init__(self, lowering: _Lowering, path: str) -> None:
        self.has_regions = False
        self._lowering = lowering
        self._lib = lowering.lib
        self._path = path
        self._writer = Writer(lowering.lib)
        self._known: dict[Hashable, list[Value]] = {}
        self._in_rewrite = False

    def function(self, graph: Graph, consts: Arrays) -> Function:
        inputs = [Value(x.shape) for x in avals_of(graph.invars[len(consts) :])]
        return self._writer.function(inputs, self._inline(graph, consts, inputs))

    def _inner_function(self, jaxpr: Jaxpr, *, is_compiled: bool) -> Function:
        inner = _Translator(self._lowering, self._path)
        function = inner.function(Graph.of(jaxpr), consts_of(jaxpr))
        self.has_regions |= inner.has_regions
        if is_compiled and not inner.has_regions:
            return _compiled(self._lib.xp, function, self._path)
        return function

    def _constant(self, value: jax.Array | np.ndarray, aval: Aval) -> Value:
        if not isinstance(value, jax.Array) and aval.dtype != jax.dtypes.float0:
            value = np.asarray(value).astype(aval.dtype)
            if not aval.shape:
                key = (aval.dtype, value.tobytes())
                if key not in self._known:
                    self._known[key] = [Value((), self._lib.kept_from_jax(value))]
                return self._known[key][0]
        return Value(aval.shape, self._lib.kept_from_jax(value))

    def _inline(self, graph: Graph, consts: Arrays, inputs: list[Value]) -> list[Value]:
        known = map(self._constant, consts, avals_of(graph.invars))
        graph = passes.run(passes.BEFORE_LOWERING, graph)
        return graph.interpret([*known, *inputs], self._literal, self._apply)

    def _literal(self, x: Literal) -> Value:
        return self._constant(x.val, *avals_of([x]))

    def _apply(self, eqn: Eqn, operands: list[Value]) -> list[Value]:
        self._lowering.stack.append(eqn)
        try:
            return self._once(eqn, operands)
        except UnsupportedError as error:
            if self._in_rewrite:  # The user's equation takes the blame.
                raise
            self._lowering.note_missing(error, self._path)
            return [Value(getattr(var.aval, "shape", ())) for var in eqn.outvars]
        finally:
            self._lowering.stack.pop()

    def _once(self, eqn: Eqn, operands: list[Value]) -> list[Value]:
        """Reuses the results of an equal equation on the same operands."""
        avals = avals_of(eqn.invars)  # A bitcast may keep its `Value`.
        key: Hashable = (eqn.primitive, *operands, *avals, *eqn.params.items(), eqn.ctx)
        try:
            hash(key)
        except TypeError:
            key = None
        # Floats can be equal and differ, as 0.0 and -0.0 do.
        floats = (isinstance(x, (float, np.floating)) for x in eqn.params.values())
        if key is None or eqn.effects or any(floats):
            return self._equation(eqn, operands)
        if key not in self._known:
            self._known[key] = self._equation(eqn, operands)
        return self._known[key]

    def _equation(self, eqn: Eqn, operands: list[Value]) -> list[Value]:
        if is_region(eqn):
            return self._region(eqn, operands)
        lib = self._lib
        # Dynamo cannot trace these. It would compile their Python for each layer anew,
        # up to its limit, so it is given only the graphs inside them.
        is_outside_dynamo = self._lowering.compile and _needs_values(eqn)
        op = Op(
            lib,
            eqn,
            layouts=[value.layout for value in operands],
            lower=functools.partial(
                self._inner_function, is_compiled=is_outside_dynamo
            ),
            is_x64=self._lowering.is_x64,
        )
        user_rule = user_rules.find(op)
        outs = op.outs
        if op.name == "custom_lin":
            raise TypeError(_NO_FORWARD_MODE.format(self._path))
        if user_rule is None and op.name not in RULES:
            raise UnsupportedError("")
        for aval in op.ins + outs:
            if type(aval) is not jax.core.ShapedArray:
                raise UnsupportedError(f"on {aval}")
            if op.name != "jit":  # What is inside says more.
                lib.dtype(aval.dtype)  # Raises if the library lacks it.
        if outs and not (eqn.effects or any(aval.size for aval in outs)):
            return [
                Value(aval.shape, lib.zeros(aval.shape, lib.dtype(aval.dtype)))
                for aval in outs
            ]

        implementation: Implementation = user_rule or RULES[op.name](op)
        if isinstance(implementation, View):
            value = operands[0]
            if implementation.order is not None:
                value = self._writer.permute(value, tuple(implementation.order))
            return [self._writer.reshape(value, op.out.shape)]
        if isinstance(implementation, Inline):
            jaxpr, positions = implementation
            if positions is not None:
                operands = [operands[position] for position in positions]
            return self._inline(Graph.of(jaxpr), consts_of(jaxpr), operands)
        if isinstance(implementation, Rewrite):
            return self._rewritten(op, implementation, operands)
        if is_outside_dynamo:
            implementation = lib.xp.compiler.disable(implementation)
        line = Line(
            implementation,
            operands,
            results=[Value(aval.shape) for aval in outs],
            unpacks=eqn.primitive.multiple_results,
            has_effects=bool(eqn.effects),
        )
        is_small = all(aval.size <= _MAX_FOLDED_SIZE for aval in outs)
        folds = is_small and not user_rule and op.name not in RUN_EVERY_TIME
        return self._writer.add(line, folds=folds)

    def _region(self, eqn: Eqn, operands: list[Value]) -> list[Value]:
        self.has_regions = True
        region = Region.of(eqn)
        function = self._lowering.shared(region.graph, self._path + region.path)
        line = Line(
            function,
            operands=[operands[position] for position in region.positions],
            results=[Value(aval.shape) for aval in avals_of(eqn.outvars)],
            unpacks=True,
            has_effects=bool(eqn.effects),
        )
        return self._writer.add(line, folds=False)

    def _rewritten(
        self, op: Op, rewrite: Rewrite, operands: list[Value]
    ) -> list[Value]:
        def seen_type(aval: Aval) -> tuple[Axes, np.dtype]:
            dtype = aval.dtype
            return aval.shape, dtype if rewrite.keeps_keys else plain_dtype(dtype)

        with settings_of(op.eqn):
            types = [jax.ShapeDtypeStruct(*seen_type(aval)) for aval in op.ins]
            closed = jax.make_jaxpr(rewrite.function)(*types)
        out_types = list(map(seen_type, closed.out_avals))
        assert out_types == list(map(seen_type, op.outs)), (op.eqn, out_types)
        was_in_rewrite = self._in_rewrite
        self._in_rewrite = True
        try:
            return self._inline(Graph.of(closed), closed.consts, operands)
        finally:
            self._in_rewrite = was_in_rewrite
