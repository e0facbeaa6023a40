"""Runs a copy of a body once on tracers, to get its graph."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.extend import core as jex_core

from .._base import internals
from .._base.aliases import Arrays
from .._base.tracebacks import warn
from .._graph import passes
from .._graph.graph import Graph
from .._graph.passes.closed import add_closed_blocks, closed_weights
from .._graph.rule_checks import without_derivative
from .._signature.bytecode import names_in
from .._signature.call import Call
from .._signature.code import is_user_class
from .._signature.snapshot import Snapshot, holds_tracer, tracers_in
from .._signature.spans import positions_outside
from .._tree import nodes, paths
from .._tree.flatten import Mode, is_array
from .._tree.places import Place
from .._tree.variables import is_variable
from . import blame, isolation
from .callbacks import HostCode
from .derivative_rules import MOVED_ON
from .observer import Observer
from .restoring import on_exit, restoring, set_until_exit
from .results import Results
from .sandbox import Sandbox
from .scope import Scope
from .stand_ins import Unbuilt

_LEFT_TRACER = """\
The layer at {} left a traced value in {}. Its Python code runs only while it is \
traced, and a tracer has no numbers.
To record a value on every call, insert `pj.Peek(seen.append)` or Penzai's \
`SaveIntermediate`."""
_CACHED_TRACER = """\
The layer at {} left a traced value in the cache of {}. No later call could use that \
entry, so it has been dropped, and each trace computes it again.
Build the value with NumPy, or inside `with jax.ensure_compile_time_eval():`."""


class Attempt:
    """One run of a call's body on tracers, which happens as this is constructed.

    It leaves the call with a new snapshot. A `Trace` keeps what later calls need of it.

    Args:
        call: The call to trace.
        scope: The body's path and regions.
        pinned: The positions of the call's objects to use as they are, and not copy.
        unbuilt: The closed blocks that get stand-ins.

    Attributes:
        graph: The body's equations. Its first inputs are the `consts`.
        results: The layout of the graph's outputs.
        observer: What the body's code has read and changed.
        error: What a region raised. The graph then has the writes that came before.
    """

    def __init__(
        self,
        call: Call,
        scope: Scope,
        pinned: Collection[int] = (),
        unbuilt: Sequence[Unbuilt] = (),
    ) -> None:
        self._unbuilt = unbuilt
        # Given arrays, JAX would look up their layouts, which a trace does not use.
        self._types: list[Any] = [
            x if type(x) is jax.Ref else jax.typeof(x) for x in call.arrays
        ]
        spans = (block.span.arrays for block, _ in unbuilt)
        self._traced_positions = positions_outside(spans, len(call.arrays))
        self.call = call
        self._scope = scope
        self.pinned = pinned
        self.path = scope.path
        self.results = Results()
        self.observer = Observer(call, scope.path)
        self.error: Exception | None = None
        self._copies: dict[int, int] = {}  # From the id of each copy to its position.
        self._leaky_memos: list[str] = []  # Words for each cache that kept a tracer.
        closed = restoring(self._make_jaxpr)
        graph = Graph.of(closed)
        if unbuilt:
            graph = add_closed_blocks(graph, self._types, self._traced_positions)
        graph = passes.cut_out_blocks(graph, scope.inlined)
        rewrites = (
            passes.AFTER_USER_CODE if self.observer.snapshot else passes.AFTER_TRACE
        )
        self.graph = passes.run(rewrites, graph)
        self.consts = closed.consts
        self.observer.conclude(self.graph)

    def _make_jaxpr(self) -> jex_core.ClosedJaxpr:
        # Ctrl-C inside JAX's own clean-up would leave this thread tracing for good.
        on_exit(jex_core.set_current_trace(jex_core.find_top_trace(())).__enter__)

        def apply(inputs: Arrays) -> Arrays:
            by_position: list[Any] = [None] * len(self._types)
            for position, tracer in zip(self._traced_positions, inputs, strict=True):
                by_position[position] = tracer
            return restoring(functools.partial(self._apply, by_position))

        return jax.make_jaxpr(apply)([self._types[i] for i in self._traced_positions])

    def _apply(self, inputs: list[Any]) -> Arrays:
        """Runs a copy of the body on tracers, and returns the graph's outputs."""
        observer = self.observer
        path = self.path
        set_until_exit(observer, "inputs", inputs)
        on_exit(self._drop_cached_tracers, id(jex_core.find_top_trace(())))
        sandbox = self._make_sandbox(inputs)
        on_exit(sandbox.let_go)
        result = self._run_body(sandbox)
        if sandbox.hidden_writes:
            var, origin = sandbox.hidden_writes[0]
            raise blame.hidden_write(var, observer.describe(origin), path)
        self._copies = sandbox.watch.positions()
        # A tracer that was stored in the model or an argument gets its real value.
        slots = [
            (mutation.owner, key)
            for mutation, key in observer.leaks()
            if mutation.is_in_call()
        ]
        outputs = self.results.flatten(
            self.call, sandbox, inputs=inputs, result=result, slots=slots, path=path
        )
        if change := observer.moved_rule():
            message = MOVED_ON.format(path=path, change=change)
            return without_derivative(outputs, message)
        return outputs

    def _make_sandbox(self, inputs: list[Any]) -> Sandbox:
        trace = jex_core.find_top_trace(())

        def fetch(weights: range) -> Arrays:
            positions = slice(weights.start, weights.stop)
            # The code that needs them may be inside a transformation of its own.
            with jex_core.set_current_trace(trace):
                tracers = closed_weights(weights, self._types[positions], inputs[-1])
            inputs[positions] = tracers
            return tracers

        build = functools.partial(
            Sandbox, self.call, inputs, self.pinned, unbuilt=self._unbuilt, fetch=fetch
        )
        # Only a class that the user has registered runs their code as it is rebuilt.
        classes = [
            cls
            for cls in self.call.classes()
            if not (nodes.is_module_type(cls) or nodes.is_nnx_module_type(cls))
        ]
        if any(map(is_user_class, classes)):
            return self.observer.run(build, lambda _: None)
        return build()

    def _run_body(self, sandbox: Sandbox) -> object:
        """The body's result, or None if it is a region and has raised `self.error`."""
        call = self.call
        body = functools.partial(sandbox.body, *sandbox.args, **sandbox.kwargs)
        check = functools.partial(self._check, sandbox)
        observed = functools.partial(self.observer.run, body, check)
        isolated = functools.partial(sandbox.isolated, observed)
        run = functools.partial(self._scope.run, sandbox.body, isolated)
        try:
            if self.observer.snapshot and call.flat.mode is not Mode.REGION:
                return isolation.isolated(run, self.path)
            return run()
        except Exception as error:
            if not self._scope.is_path_uncertain:
                places = paths.places_in_call(
                    self.path, sandbox.body, sandbox.args, sandbox.kwargs
                )
                roots = call.roots(self.path)
                blame.annotate(error, places, roots, traced=self._traced_positions)
            if call.flat.mode is not Mode.REGION:
                raise
            self.error = error  # The parent may catch it, and then read a variable.
            return None

    def _check(self, sandbox: Sandbox, snapshot: Snapshot) -> None:
        """Looks at what the code that is about to run can reach."""
        describe = self.observer.describe
        effects = [(describe(origin), impl) for impl, origin in snapshot.effects]
        blame.check_hidden_effects(effects)
        sandbox.protect(snapshot)

    def _drop_cached_tracers(self, trace_id: int) -> None:
        """Removes this trace's tracers from the user's `lru_cache` functions.

        Or the next trace, and the unwrapped model, would fail on a dead tracer.
        """

        def is_ours(result: object) -> bool:
            return any(internals.is_from(x, trace_id) for x in tracers_in([result]))

        for memo, origin in self.observer.memos_with(is_ours):
            internals.drop_memo_results(memo, is_ours)
            self._leaky_memos.append(self.observer.describe(origin))

    def why_not_kept(self) -> str | None:
        """What the body does that each call must do again, if there is anything."""
        for mutation, _ in self.observer.leaks():
            if mutation.is_in_call():
                return f"stores an array in {self.observer.describe(mutation.origin)}"
        if self.pinned and self.observer.side_effects():
            return "changes an object that it is given and also reaches another way"
        return self.observer.why_not_repeatable()

    def warn_of_leaks(self) -> None:
        leaks = [(_CACHED_TRACER, where) for where in self._leaky_memos]
        for mutation, _ in self.observer.leaks():
            # If it had a tracer before, an earlier trace has warned.
            if not (mutation.is_in_call() or holds_tracer([*mutation.old.values()])):
                leaks.append((_LEFT_TRACER, self.observer.describe(mutation.origin)))
        for message, where in dict.fromkeys(leaks):
            warn(message.format(self.path, where))

    def callback_targets(self) -> set[int]:
        """The positions of the copies that a callback would write to, in vain."""
        targets = map(id, HostCode(self.graph.traits.callbacks).targets())
        return {self._copies[key] for key in targets if key in self._copies}

    def compared_with_originals(self) -> set[int]:
        """The positions of the copies that the code can tell from their originals.

        It can if it also reaches the original, by a global or a closure, and then tests
        identity or edits the copy. Weights are left out, as they must stay inputs.
        """
        call = self.call
        sharing = call.sharing()
        code_objects = call.body_snapshot.traced.code_objects
        can_tell = self.results.edited or any(
            names_in(code).tests_identity for code in code_objects
        )
        if not (can_tell and sharing):
            return set()
        positions = set()
        for position, _ in sharing.with_statics:
            leaves = [place.node for place in Place(call.objects()[position]).leaves()]
            in_body = position < len(call.body.objects)
            has_weights = any(
                is_variable(leaf) or (in_body and is_array(leaf)) for leaf in leaves
            )
            if not has_weights:
                positions.add(position)
        return positions
