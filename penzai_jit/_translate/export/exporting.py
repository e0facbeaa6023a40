"""Runs `torch.export` on a private copy of a module."""

import collections
import contextlib
import dataclasses
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import Module

from ..._base import internals
from ..._foreign.torch_loan import Loan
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
    env: Any
    assumptions: list[Assumption]


class _FlatModule(Module):
    """Takes the weights and the example's tensors, and returns the replaced buffers.

    The model is hidden from torch, which would put proxies in place of shared modules.
    """

    def __init__(self, run: Any) -> None:
        super().__init__()
        self.run = run

    def forward(self, weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        return self.run(weights, inputs)


class _Lessons(NamedTuple):
    """What an export has learnt from those that failed before it."""

    fixed_axes: int = 1
    """Sizes of 1 count as fixed from this axis on. Before it they are a batch's."""
    stubbed: frozenset[Names] = frozenset()
    changed: frozenset[python_state.Attribute] = frozenset()


def export(tree: ModuleTree, example: Example) -> Export:
    lessons = _Lessons()
    while True:
        try:
            found = _Exporter(tree, example, lessons).export()
        except UntranslatableError as error:
            if error.path in tree.kept - lessons.stubbed:
                found = lessons._replace(stubbed=lessons.stubbed | {error.path})
            elif error.__cause__ and lessons.fixed_axes and example.has_one_row():
                found = lessons._replace(fixed_axes=0)
            else:
                raise
        if isinstance(found, Export):
            return found
        lessons = found


@contextlib.contextmanager
def _without_torchs_complaints() -> Iterator[None]:
    """torch logs a traceback before it raises. We report the error, or try again."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING or record.thread != thread

    names = list(logging.root.manager.loggerDict)
    loggers = [logging.getLogger(x) for x in names if x.startswith("torch.")]
    for logger in loggers:
        logger.addFilter(is_shown)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_shown)


class _CopiedTensor(NamedTuple):
    """A tensor in a plain attribute of the module at `holder`, and its private copy."""

    holder: Names
    original: Tensor
    copy: Tensor


def _copied_tensors(
    tree: ModuleTree, copies: Mapping[Names, Module]
) -> dict[int, _CopiedTensor]:
    """The tensors in the attributes of the translated modules, by their copies' ids."""
    copied = {}
    for path, module in copies.items():
        if tree.is_in_torch(path):
            continue
        for name, value in vars(tree.places[path]).items():
            # Only one level is searched, as an attribute may hold itself.
            originals = _entries(value)
            duplicates = _entries(vars(module).get(name))
            for original, copy in zip(originals, duplicates, strict=False):
                if isinstance(original, Tensor):
                    copied[id(copy)] = _CopiedTensor(path, original, copy)
    return copied


def _entries(attribute: object) -> list[object]:
    if isinstance(attribute, dict):
        return list(attribute.values())
    return list(attribute) if isinstance(attribute, (list, tuple)) else [attribute]


class _Exporter:
    def __init__(self, tree: ModuleTree, example: Example, lessons: _Lessons) -> None:
        self._tree, self._example, self._lessons = tree, example, lessons
        self._module = tree.private_copy({id(x): x for x in tree.weights.values()})
        self._modules = modules_of(self._module)
        stubs.install(tree, self._modules, example, lessons.stubbed)
        causal_hints.install(self._modules.values())
        self._visits = Visits(self._modules, tree.kept)
        self._replaced: list[Names] = []
        self._changed: set[python_state.Attribute] = set()
        self._copied_tensors = _copied_tensors(tree, self._modules)

    def export(self) -> Export | _Lessons:
        """The export, or else how to try again."""
        lessons, weights = self._lessons, [*self._tree.weights.values()]
        inputs = self._example.tensors()
        shapes = [None] * len(weights), [self._dynamic_axes(x) for x in inputs]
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
                dynamic_shapes=shapes,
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

    def _dynamic_axes(self, x: Tensor) -> dict[int, Any]:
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
        tree, given = self._tree, dict(zip(self._tree.weights, weights, strict=True))
        # A shared module gets its weights once, or it would keep the first set.
        names = {n: x for n, x in tree.weight_names.items() if n[:-1] in self._modules}
        state = {".".join(name): given[first] for name, first in names.items()}
        # The caller's arrays are immutable, so writes go to copies.
        args, kwargs = self._example.filled([x.clone() for x in inputs])
        own = {p: x for p, x in self._modules.items() if not tree.is_in_torch(p)}
        before = python_state.attributes_of(own)
        watched = collections.defaultdict(set)
        for path, name in self._lessons.changed:
            watched[path].add(name)
        for path, attributes in watched.items():
            python_state.refuse_reads(path, own[path], attributes)
        # If the export saw torch's own error, it would print the whole graph.
        backward = exporting_backward(self._visits.paused)
        # A closure may hold one of the user's weights, which torch would really write.
        substituting = Loan(tree.root).substituting(dict(state))
        with self._naming_the_module(), self._visits, backward, substituting:
            torch.func.functional_call(
                self._module, state, args, kwargs, tie_weights=False
            )
        self._changed = {
            x for x, _ in python_state.attributes_of(own).items() - before.items()
        }
        new = {
            first: state[".".join(name)]
            for name, first in names.items()
            if state[".".join(name)] is not given[first] and not tree.is_in_torch(name)
        }
        for first, x in new.items():
            if not isinstance(x, Tensor) or x.ndim != given[first].ndim:
                reason = f"changes the shape of `{first[-1]}`"
                raise UntranslatableError(reason).at(first[:-1])
        self._replaced = list(new)
        return list(new.values())

    def _read(self, program: Any, squeezed: list[Any]) -> Export:
        nodes = {node.name: node for node in program.graph.nodes}
        signature = program.graph_signature
        inputs = [nodes[name] for name in signature.user_inputs]
        weights = dict(zip(inputs, self._tree.weights, strict=False))
        constants = {
            nodes[name]: program.constants[key]
            for name, key in signature.inputs_to_lifted_tensor_constants.items()
        }
        # Code that the user has attached can reach the original's weights.
        names = {id(x): name for name, x in self._tree.weights.items()}
        weights |= {n: names[id(x)] for n, x in constants.items() if id(x) in names}
        for node, constant in constants.items():
            if node not in weights and node.users:
                copied = self._copied_tensors.get(id(constant))
                original = copied.original if copied else constant
                holder = copied.holder if copied else ()
                overlaps.check_constant(original, self._tree.weights, holder)
        writes = {
            nodes[target]: nodes[name]
            for name, target in signature.user_inputs_to_mutate.items()
        }
        by_name = dict(zip(self._tree.weights, inputs, strict=False))
        for name, output in zip(self._replaced, signature.user_outputs, strict=True):
            writes[by_name[name]] = nodes[output]
        if signature.buffers_to_mutate:
            raise UntranslatableError("writes to a tensor that is no buffer").at(())
        values = [x.meta.get("val") for x in nodes.values()]
        env = next(x.fake_mode.shape_env for x in values if isinstance(x, Tensor))
        assumptions = symbols.assumptions_of(env, squeezed)
        visits = self._visits.all
        return Export(
            program.graph, visits, weights, constants, writes, env, assumptions
        )
