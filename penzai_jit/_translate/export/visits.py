"""Marks in an export where each module's call starts and ends, and with what values."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._base.aliases import Args, Kwargs
from ..._tree.templates import Slot
from ..program import Names
from ..structure import Container, Template, split, template_of
from . import marks
from .errors import EVAL, UntranslatableError
from .python_state import generator_states

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclasses.dataclass
class Visit:
    """One call of a module. Its templates' slots count the tensors of its marks.

    Attributes:
        path: The first of the module's names.
        has_ended: False if it raised, and its caller went on.
    """

    path: Names
    args: Container
    kwargs: Container
    result: Template = None
    has_ended: bool = False


def with_slots(tree: object, tensors: list[Tensor]) -> Template:
    """The template of a tree, with symbolic numbers as they are. Adds to `tensors`."""

    def leaf(x: object) -> object:
        if isinstance(x, Tensor):
            tensors.append(x)
            return Slot(len(tensors) - 1)
        return x if isinstance(x, SYMBOLS) else NotImplemented

    return template_of(tree, leaf)


def with_tensors(tree: object, function: Callable[[Tensor], object]) -> Any:
    """A tree with `function` applied to each tensor.

    What is mutable is changed in place, as other code may hold it too.
    """
    if isinstance(tree, Tensor):
        return function(tree)
    parts = split(tree)
    if parts is None:
        return tree
    items = [with_tensors(item, function) for item in parts.items]
    changed = {
        key: new
        for key, old, new in zip(parts.keys, parts.items, items, strict=True)
        if new is not old
    }
    if isinstance(tree, tuple) and changed:
        return getattr(tree, "_make", type(tree))(items)
    for key, new in changed.items():
        if isinstance(tree, (list, MutableMapping)):
            tree[key] = new
        else:
            object.__setattr__(tree, key, new)
    return tree


class Visits(torch.overrides.TorchFunctionMode):
    """The module calls of one export. As a mode, it also sees torch's functions."""

    def __init__(self, modules: Mapping[Names, Module], kept: frozenset[Names]) -> None:
        """Adds hooks to `modules`, which are a private copy's."""
        super().__init__()
        self.all: list[Visit] = []
        self._open: list[int] = []  # The numbers of the visits that have not ended.
        self._kept = kept
        self._is_paused = False
        self._generators = generator_states()
        self._paths = {id(module): path for path, module in modules.items()}
        # The running modules. One has no number if its call is not marked.
        self._entered: list[tuple[Module, int | None]] = []
        for module in modules.values():
            # A scripted module's own methods refuse, though its calls run hooks.
            Module.register_forward_pre_hook(
                module, self._start, prepend=True, with_kwargs=True
            )
            Module.register_forward_hook(module, self._end)

    @property
    def path(self) -> Names:
        """The path of the module that is running, or was when an error came."""
        return self.all[self._open[-1]].path if self._open else ()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the calls inside unmarked."""
        was_paused = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _check_generators(self) -> None:
        old = self._generators
        self._generators = generator_states()
        if old != self._generators and self.path not in self._kept:
            raise UntranslatableError("draws from Python's or NumPy's generator", EVAL)

    def _start(self, module: Module, args: Args, kwargs: Kwargs) -> None:
        path = self._paths[id(module)]
        number = None
        is_recursive = any(self.all[i].path == path for i in self._open)
        if not (self._is_paused or is_recursive or self.path in self._kept):
            self._check_generators()
            tensors: list[Tensor] = []
            number = len(self.all)
            positional = with_slots(args, tensors)
            keywords = with_slots(kwargs, tensors)
            assert isinstance(positional, Container) and isinstance(keywords, Container)
            self.all.append(Visit(path, positional, keywords))
            self._open.append(number)
            marks.boundary(number, is_end=False, tensors=tensors)
        self._entered.append((module, number))

    def _end(self, module: Module, args: Args, result: object) -> object:
        innermost, number = self._entered.pop()
        while innermost is not module:  # That one raised, and its caller went on.
            innermost, number = self._entered.pop()
        if number is None:
            return result
        self._check_generators()
        del self._open[self._open.index(number) :]
        # An edit of the result must not reach the other uses of a tensor that the
        # module only passes on. So each gets an identity of its own.
        result = with_tensors(result, torch.ops.aten.alias.default)
        tensors: list[Tensor] = []
        visit = self.all[number]
        visit.result = with_slots(result, tensors)
        visit.has_ended = True
        marks.boundary(number, is_end=True, tensors=tensors)
        return result

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if self.path not in self._kept:
            if function in _RECURRENT:
                return _recurrent(function.__name__, *args)
            if function is Tensor.register_hook:
                raise UntranslatableError("registers a hook on a tensor's gradient")
            # An example without padded labels would not show this.
            if function is torch.nn.functional.multilabel_margin_loss:
                raise UntranslatableError(
                    "uses `multilabel_margin_loss`, which torch exports wrongly"
                )
        # The export would not record that these hide a value from autograd.
        if function == Tensor.data.__get__:
            return args[0].detach()
        if function == Tensor.data.__set__:
            raise UntranslatableError("assigns to `.data`", "Use `.data.copy_(...)`.")
        result = function(*args, **kwargs or {})
        is_hidden = torch.is_inference_mode_enabled()
        return with_tensors(result, Tensor.detach) if is_hidden else result


_RECURRENT = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})


def _recurrent(
    kind: str,
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    *options: float,
) -> tuple[Tensor, ...]:
    """Marks a call of one of `_RECURRENT`, which torch would unroll to one length."""
    if len(options) != 6 or not isinstance(options[0], bool):
        raise UntranslatableError("takes a PackedSequence, whose values decide shapes")
    _, layers, dropout, is_training, is_bidirectional, is_batch_first = options
    if dropout and is_training and layers > 1:
        raise UntranslatableError("draws random numbers", EVAL)
    states = list(state) if kind == "lstm" else [state]
    results = marks.recurrent(
        kind,
        x,
        states,
        weights,
        directions=2 if is_bidirectional else 1,
        is_batch_first=is_batch_first,
    )
    return tuple(results)
