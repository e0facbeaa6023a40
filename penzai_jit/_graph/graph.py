"""A jaxpr without constants: the form in which traces are kept and cut."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core as jex_core

from .._base.context import DEBUG_INFO

HOST_CALL = "penzai_jit_host_call"
"""The primitive that runs another library's code. Its `call` may have a `graph`."""


def variables_in(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, jex_core.Literal)]


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (jex_core.Jaxpr, jex_core.ClosedJaxpr))


class Graph(NamedTuple):
    invars: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> "Graph":
        """The graph of an open or closed jaxpr. Constants become the first inputs."""
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        return cls([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)

    @classmethod
    def computing(cls, eqns: Sequence[Any], outvars: Sequence[Any]) -> "Graph":
        """A graph whose inputs are what the equations need, in order of first use."""
        made = {var for eqn in eqns for var in eqn.outvars}
        used = variables_in([*(var for eqn in eqns for var in eqn.invars), *outvars])
        return cls(
            [var for var in dict.fromkeys(used) if var not in made], eqns, outvars
        )

    def without_dead_code(self) -> "Graph":
        live = set(variables_in(self.outvars))
        kept = []
        for eqn in reversed(self.eqns):
            if eqn.effects or not live.isdisjoint(eqn.outvars):
                kept.append(eqn)
                live.update(variables_in(eqn.invars))
        return self._replace(eqns=kept[::-1])

    def all_eqns(self) -> Iterator[Any]:
        """Its equations and those of inner jaxprs, each jaxpr once."""
        pending, seen = list(self.eqns), set()
        while pending:
            eqn = pending.pop()
            yield eqn
            if eqn.primitive.name == HOST_CALL and eqn.params["call"].graph:
                pending += eqn.params["call"].graph.eqns
            for jaxpr in jex_core.jaxprs_in_params(eqn.params):
                if id(jaxpr) not in seen:
                    seen.add(id(jaxpr))
                    pending += jaxpr.eqns

    def has_host_calls(self) -> bool:
        return any(eqn.primitive.name == HOST_CALL for eqn in self.all_eqns())

    def evaluate(self, *args: Any) -> list[Any]:
        jaxpr = jex_core.Jaxpr(
            (), self.invars, self.outvars, self.eqns, debug_info=DEBUG_INFO
        )
        return jax.core.eval_jaxpr(jaxpr, (), *args)
