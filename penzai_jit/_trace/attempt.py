"""Runs a body once on tracers."""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax

from .._base.aliases import Arrays
from .._graph import passes
from .._graph.graph import Graph
from .._signature.call import Call
from .._signature.code import is_user_class
from .._signature.snapshot import Snapshot
from .._tree import nodes, paths
from .._tree.flatten import Mode
from . import blame
from .journal import Journal
from .results import Results
from .sandbox import Aftermath, Sandbox
from .scope import Scope
from .side_effects import SideEffects


class NotARegion(BaseException):
    """A layer cannot be traced apart from its caller with the same outcome.

    It may be raised inside the layer's code, whose `except Exception` must not stop it.
    """


class Attempt:
    """One run of a call's body on tracers. It leaves the call with a new snapshot.

    With `name_inputs`, JAX's errors name inputs by path, which takes time.
    """

    aftermath: Aftermath

    def __init__(self, call: Call, scope: Scope, pinned: Collection[int]) -> None:
        self.call, self._scope, self.pinned = call, scope, pinned
        self.journal, self.results = Journal(call), Results()

    def run(self, name_inputs: bool) -> SideEffects:
        call, path = self.call, self._scope.path

        def apply(inputs: Any) -> Arrays:
            return self._apply(list(inputs.values()) if name_inputs else inputs)

        # Given arrays, JAX would look up their layouts, which a trace does not use.
        inputs: Any = [x if type(x) is jax.Ref else jax.typeof(x) for x in call.arrays]
        if name_inputs:
            roots = [(path, call.body.spec), *call.arguments.roots()]
            names = _distinct([x.path for x in paths.array_places(roots)])
            inputs = collections.OrderedDict(zip(names, inputs, strict=True))
        closed = jax.make_jaxpr(apply)(inputs)
        rewrites = (
            passes.AFTER_USER_CODE if self.journal.snapshot else passes.AFTER_TRACE
        )
        self.graph, self.consts = passes.run(rewrites, Graph.of(closed)), closed.consts
        self.journal.conclude(self.graph)
        return SideEffects(call, self.aftermath, self.journal, self.graph, path)

    def _apply(self, arrays: Arrays) -> Arrays:
        call, journal, path = self.call, self.journal, self._scope.path
        build = functools.partial(Sandbox, call, arrays, self.pinned)
        # Only a class that the user has registered runs their code as it is rebuilt.
        classes = [*call.body.classes, *(kind.cls for kind in call.flat.kinds)]
        is_heard = any(
            not nodes.is_module_type(x) and is_user_class(x) for x in classes
        )
        box = journal.run(build, lambda _: None) if is_heard else build()
        try:
            with self._scope.around(box.body), box.guarded():
                run = functools.partial(box.body, *box.args, **box.kwargs)
                result = journal.run(run, functools.partial(self._check, box))
        except Exception as error:
            given = box.body, box.args, box.kwargs
            blame.annotate(error, paths.places_in_call(path, *given))
            raise
        for var, origin in box.hidden_writes:
            raise blame.hidden_write(var, journal.describe(origin, path), path)
        outputs, self.aftermath = self.results.flatten(call, box, arrays, result)
        return outputs

    def _check(self, sandbox: Sandbox, snapshot: Snapshot) -> None:
        """Looks at what the code that is about to run can reach."""
        describe, path = self.journal.describe, self._scope.path
        if snapshot.generators and self.call.flat.mode is Mode.REGION:
            where = describe(snapshot.generators[0], path)
            raise NotARegion(f"can advance {where}, whose state is hidden")
        blame.check_hidden_effects(
            [(describe(x, path), y) for y, x in snapshot.effects]
        )
        sandbox.guard(snapshot)


def _distinct(names: Sequence[str]) -> list[str]:
    counts = collections.Counter(names)
    return [x if counts[x] == 1 else f"{x} #{i}" for i, x in enumerate(names)]
