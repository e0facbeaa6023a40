"""Runs `torch.export` on a private copy of a module."""

import collections
import contextlib
import dataclasses
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import Module

from ..._base import internals
from ..._foreign.torch_borrowing import Intercepting, Loan
from ..program import Names
from . import (
    aliases,
    causal_hints,
    older_torch,
    overlaps,
    python_state,
    stubs,
    symbols,
    torchscript,
)
from .autograd import exporting_backward
from .errors import TORCH_ERRORS, UntranslatableError, summary_of
from .modules import Example, ModuleTree, modules_of
from .operations import decompositions
from .symbols import Assumption
from .visits import Visit, Visits


@dataclasses.dataclass
class Export:
    """A flat graph without views or writes, and what is needed to cut it by module.

    Attributes:
        weights: The first name of the weight that an input of the graph stands for.
        writes: The new value of each input that the call changes.
        env: torch's record of the symbolic sizes.
    """

    graph: Graph
    visits: list[Visit]
    weights: dict[Node, Names]
    constants: dict[Node, Tensor]
    writes: dict[Node, Node]
    env: ShapeEnv
    assumptions: list[Assumption]


class _FlatModule(Module):
    """Takes the weights and the example's tensors, and returns the replaced buffers.

    The model is hidden from torch, which would put proxies in place of shared modules.
    """

    def __init__(
        self, run: Callable[[list[Tensor], list[Tensor]], list[Tensor]]
    ) -> None:
        super().__init__()
        self.run = run

    def forward(self, weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        return self.run(weights, inputs)


class _Lessons(NamedTuple):
    """What an export has learnt from those that failed before it."""

    fixed_axes: int = 1
    """Sizes of 1 count as fixed from this axis on. Before it they are a batch's."""
    stubbed: frozenset[Names] = frozenset()
    """The modules that stay in torch and cannot be exported."""
    changed: frozenset[python_state.Attribute] = frozenset()
    """The plain attributes that a call changes, and so must not read first."""


def export(tree: ModuleTree, example: Example) -> Export:
    """Exports a call, and tries again for as long as a failure teaches something."""
    lessons = _Lessons()
    while True:
        try:
            outcome = _Exporter(tree, example, lessons).export()
        except UntranslatableError as error:
            if error.path in tree.kept - lessons.stubbed:
                outcome = lessons._replace(stubbed=lessons.stubbed | {error.path})
            elif error.__cause__ and lessons.fixed_axes and example.has_one_row():
                outcome = lessons._replace(fixed_axes=0)
            else:
                raise
        if isinstance(outcome, Export):
            return outcome
        lessons = outcome


@contextlib.contextmanager
def _without_torchs_complaints() -> Iterator[None]:
    """torch logs a traceback before it raises. We report the error, or try again."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING or record.thread != thread

    names = list(logging.root.manager.loggerDict)
    loggers = [logging.getLogger(name) for name in names if name.startswith("torch.")]
    for logger in loggers:
        logger.addFilter(is_shown)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_shown)


class _Exporter:
    """One attempt at an export, on a private copy of its own."""

    def __init__(self, tree: ModuleTree, example: Example, lessons: _Lessons) -> None:
        self._tree = tree
        self._example = example
        self._lessons = lessons
        self._module = tree.private_copy({id(x): x for x in tree.weights.values()})
        self._modules = modules_of(self._module)
        self._translated = {
            path: module
            for path, module in self._modules.items()
            if not tree.is_in_torch(path)
        }
        self._stored_views = overlaps.StoredViews(tree.weights)
        for path, module in self._translated.items():
            self._stored_views.add_module(path, tree.places[path], module)
        stubs.install(tree, self._modules, example, lessons.stubbed)
        causal_hints.install(self._modules.values())
        self._visits = Visits(self._modules, tree.kept)
        # The buffers that the call replaces, and the attributes that it changes.
        self._replaced: list[Names] = []
        self._changed: set[python_state.Attribute] = set()

    def export(self) -> Export | _Lessons:
        """The export, or else how to try again."""
        lessons = self._lessons
        weights = list(self._tree.weights.values())
        inputs = self._example.tensors()
        weight_axes = [None] * len(weights)
        input_axes = [self._dynamic_axes(x) for x in inputs]
        with (
            self._naming_the_module(),
            warnings.catch_warnings(action="ignore"),
            _without_torchs_complaints(),
            python_state.keeping_generators(),
            internals.treating_sizes_alike(torch),
            older_torch.with_later_size_rules(),
            torchscript.showing_arguments(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            program = torch.export.export(
                _FlatModule(self._run),
                (weights, inputs),
                dynamic_shapes=(weight_axes, input_axes),
                strict=False,
            )
            if self._changed and not lessons.changed:
                return lessons._replace(changed=frozenset(self._changed))
            aliases.prepare(program.graph_module)
            squeezed = list(symbols.squeeze_assumptions(program.graph))
            if lessons.fixed_axes and not all(is_right for _, is_right in squeezed):
                return lessons._replace(fixed_axes=0)
            program = program.run_decompositions(decompositions())
        return self._read(program, [size for size, _ in squeezed])

    def _dynamic_axes(self, x: Tensor) -> dict[int, object]:
        return {
            axis: torch.export.Dim.AUTO
            for axis, size in enumerate(x.shape)
            if size > 1 or (size == 1 and axis < self._lessons.fixed_axes)
        }

    @contextlib.contextmanager
    def _naming_the_module(self) -> Iterator[None]:
        try:
            yield
        except UntranslatableError as error:
            error.at(self._visits.path)
            raise
        except TORCH_ERRORS as error:
            path = self._visits.path
            reason = f"fails under torch.export ({summary_of(error)})"
            fix = ""
            if "DataDependent" in type(error).__name__:
                reason = "lets the values of a tensor decide a branch or a size"
                fix = causal_hints.fix_for(self._modules[path])
            raise UntranslatableError(reason, fix).at(path) from error

    def _run(self, weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        """The call that torch follows. It returns the buffers that were replaced."""
        tree = self._tree
        old_weights = dict(zip(tree.weights, weights, strict=True))
        # A shared module gets its weights once, or it would keep the first set.
        state = {
            ".".join(name): old_weights[first_name]
            for name, first_name in tree.weight_names.items()
            if name[:-1] in self._modules
        }
        # The caller's arrays are immutable, so writes go to copies.
        args, kwargs = self._example.filled([x.clone() for x in inputs])
        before = python_state.attributes_of(self._translated)
        self._refuse_reads()
        # A closure may hold one of the user's weights, which torch would really write.
        substituting = Loan(tree.root).substituting(dict(state))
        with (
            # If the export saw torch's own error, it would print the whole graph.
            self._naming_the_module(),
            self._visits,
            exporting_backward(self._visits.paused),
            Intercepting(self._stored_views.call_unless_viewing),
            substituting,
        ):
            torch.func.functional_call(
                self._module, state, args, kwargs, tie_weights=False
            )
        after = python_state.attributes_of(self._translated)
        self._changed = {attribute for attribute, _ in after.items() - before.items()}
        replacements = self._replacements(old_weights, state)
        self._replaced = list(replacements)
        return list(replacements.values())

    def _refuse_reads(self) -> None:
        """Watches the attributes that an earlier attempt saw change."""
        watched = collections.defaultdict(set)
        for path, name in self._lessons.changed:
            watched[path].add(name)
        for path, names in watched.items():
            python_state.refuse_reads(path, self._translated[path], names)

    def _replacements(
        self, old_weights: Mapping[Names, Tensor], state: Mapping[str, Tensor]
    ) -> dict[Names, Tensor]:
        """The tensors that the call has assigned in `state`, by their first names."""
        replacements = {}
        for name, first_name in self._tree.weight_names.items():
            if name[:-1] in self._modules and not self._tree.is_in_torch(name):
                new = state[".".join(name)]
                if new is not old_weights[first_name]:
                    replacements[first_name] = new
        for name, new in replacements.items():
            if not isinstance(new, Tensor) or new.ndim != old_weights[name].ndim:
                reason = f"changes the shape of `{name[-1]}`"
                raise UntranslatableError(reason).at(name[:-1])
        return replacements

    def _read(self, program: ExportedProgram, squeezed: list[torch.SymInt]) -> Export:
        nodes = {node.name: node for node in program.graph.nodes}
        signature = program.graph_signature
        inputs = [nodes[name] for name in signature.user_inputs]
        weight_nodes = dict(zip(self._tree.weights, inputs, strict=False))
        weights = {node: name for name, node in weight_nodes.items()}

        constants = {
            nodes[name]: program.constants[key]
            for name, key in signature.inputs_to_lifted_tensor_constants.items()
        }
        names_by_id = {id(x): name for name, x in self._tree.weights.items()}
        for node, constant in constants.items():
            # Code that the user has attached can reach the original's weights.
            if id(constant) in names_by_id:
                weights[node] = names_by_id[id(constant)]
            elif node.users:
                self._stored_views.check(constant)

        writes = {
            nodes[target]: nodes[name]
            for name, target in signature.user_inputs_to_mutate.items()
        }
        for name, output in zip(self._replaced, signature.user_outputs, strict=True):
            writes[weight_nodes[name]] = nodes[output]
        if signature.buffers_to_mutate:
            raise UntranslatableError("writes to a tensor that is no buffer").at(())

        values = [node.meta.get("val") for node in nodes.values()]
        env = next(x.fake_mode.shape_env for x in values if isinstance(x, Tensor))
        return Export(
            graph=program.graph,
            visits=self._visits.all,
            weights=weights,
            constants=constants,
            writes=writes,
            env=env,
            assumptions=symbols.assumptions_of(env, squeezed),
        )
