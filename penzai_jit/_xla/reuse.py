"""Runs linked pieces, and skips those whose outputs are kept or are not needed."""

import functools
from collections.abc import Callable, Collection, Sequence

import jax

from .._base import events, kept, settings
from .._base.aliases import Arrays
from .._base.context import current_context, is_debugging
from .._signature.call import ROOT
from . import recipes
from .link import Launch, Linked
from .meshes import copy_of
from .recipes import Recipe


class Schedule:
    """Decides which pieces of one call must run, given what is kept in a `store`.

    A piece runs if it has a callback, or if its outputs are needed and not kept. So
    after an edit in block 20 only block 19's outputs must still be there.

    Args:
        linked: The pieces.
        inputs: The call's arrays.
        store: Where outputs are looked up and kept.
        varying: The positions of inputs that will not come again, so that nothing is
            to be kept of the pieces that they reach.

    Attributes:
        keys: For each piece, the recipe of its run, or None if that is unknown.
        runs: For each piece, whether it must run.
    """

    def __init__(
        self,
        linked: Linked,
        inputs: Arrays,
        store: kept.OutputStore,
        varying: Collection[int] = (),
    ) -> None:
        self._linked = linked
        self._inputs = inputs
        self._store = store
        self.keys = _keys(linked, inputs, {*varying, *linked.donated})
        self._stored = list(map(self._lookup, self.keys))
        self.runs: list[bool] = []
        needed = set(linked.outputs)
        backwards = zip(linked.launches[::-1], self._stored[::-1], strict=True)
        for launch, stored in backwards:
            is_due = stored is None and not needed.isdisjoint(launch.outputs)
            must_run = is_due or not launch.executable.is_pure
            self.runs.append(must_run)
            if must_run:
                needed.update(launch.inputs)
        self.runs.reverse()

    def _lookup(self, key: Recipe) -> Arrays | None:
        return self._store.get(key, is_use=False) if key else None

    def pieces(self) -> tuple[events.PieceRun, ...]:
        paths = (ROOT + launch.path for launch in self._linked.launches)
        return tuple(map(events.PieceRun, paths, self.runs))

    def run(self, keeps_results: bool = True) -> Arrays:
        """Returns the outputs, none of which is a kept array.

        The caller may donate or delete those, or let torch write to their memory. So a
        result is copied when it is kept, and again when it is taken.
        """
        linked = self._linked
        limit = settings.current()["reuse_bytes"]
        results = set(linked.outputs)
        input_count = len(self._inputs)

        def with_results_copied(launch: Launch, arrays: Arrays) -> Arrays:
            pairs = zip(launch.outputs, arrays, strict=True)
            return [copy_of(x) if register in results else x for register, x in pairs]

        def skip(launch: Launch, stored: Arrays | None, *_: object) -> Sequence[object]:
            if stored is None:  # Nothing needs its outputs.
                return [None] * len(launch.outputs)
            return with_results_copied(launch, stored)

        def run_and_keep(launch: Launch, key: bytes, *operands: jax.Array) -> Arrays:
            # JAX may hand an input back as it is, and that could be a model's weight.
            operand_ids = set(map(id, operands))
            returned = launch.function()(*operands)
            outputs = [copy_of(x) if id(x) in operand_ids else x for x in returned]
            is_wanted = keeps_results or results.isdisjoint(launch.outputs)
            if is_wanted and kept.size_of(outputs) <= limit:
                call_inputs = [
                    self._inputs[i] for i in launch.inputs if i < input_count
                ]
                sources = filter(recipes.is_known_by_identity, call_inputs)
                self._store.put(
                    key,
                    with_results_copied(launch, outputs),
                    sources=sources,
                    limit=limit,
                )
            return outputs

        functions: list[Callable[..., Sequence[object]] | None] = []
        steps = zip(linked.launches, self.keys, self._stored, self.runs, strict=True)
        for launch, key, stored, runs in steps:
            if runs:
                functions.append(
                    functools.partial(run_and_keep, launch, key) if key else None
                )
                continue
            functions.append(functools.partial(skip, launch, stored))
            if key:
                self._store.get(key)  # It counts as used, even if nothing needs it now.
        if events.logs:
            events.record_run(self.pieces())
        return linked.plan.replacing(functions).run(self._inputs)


def _keys(linked: Linked, inputs: Arrays, unknown: set[int]) -> list[Recipe]:
    """For each piece, the digest of its program and its inputs."""
    if is_debugging():  # Only a program that runs is checked for NaNs.
        return [None] * len(linked.launches)
    by_register = [
        None if i in unknown else recipes.of_input(x) for i, x in enumerate(inputs)
    ]
    context = recipes.tag_of(current_context())
    keys = []
    for launch in linked.launches:
        operands = [by_register[i] for i in launch.inputs]
        key = None
        if launch.executable.is_pure and None not in operands:
            joined = b"".join(filter(None, operands))
            key = recipes.digest(context, launch.recipe, joined)
        keys.append(key)
        by_register += recipes.of_outputs(key, len(launch.outputs))
    return keys
