"""Runs the user's own module, for a layer, where a copy would not do.

A hook or a replaced `forward` can reach the module by a closure, a global or its
identity, and keeps its results in the user's objects. So the module is borrowed: for
one call, each of its parts has the attributes that it had when the layer was made.
"""

import contextlib
import copy
import functools
import gc
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._base.aliases import Args, Kwargs
from .._base.exports import pickled
from .._base.internals import HOOK_TABLES
from .._signature import code
from .._signature.bytecode import nested_in

State = dict[str, Any]
"""The attributes of one module."""

STOCK = frozenset({"torch", "transformers"})

_TABLES = {name for name, x in vars(Module()).items() if isinstance(x, (dict, set))}
_MAX_SEARCHED = 1_000_000
_lock = threading.RLock()  # Two layers' modules may share a part.


def is_custom(value: object) -> bool:
    """Whether it is code that the user has attached to a module."""
    if not callable(value) or isinstance(value, (Module, type, torch.ScriptMethod)):
        return False
    if isinstance(value, (functools.partial, types.MethodType)):
        return True
    return code.is_bound_builtin(value) or not (
        isinstance(value, types.BuiltinFunctionType)
        or (
            code.package_of(getattr(value, "__module__", None)) in STOCK
            and not hasattr(value, "__wrapped__")
        )
    )


def custom_code(module: Module) -> list[Any]:
    """The hooks and other functions that the user has attached to any of its parts."""
    states = [vars(part) for part in module.modules()]
    hooks = [
        x for state in states for name in HOOK_TABLES for x in state[name].values()
    ]
    attributes = [x for state in states for x in state.values()]
    return list(filter(is_custom, hooks + attributes))


def names_in(function: types.FunctionType) -> set[str]:
    return {name for own in nested_in(function.__code__) for name in own.co_names}


def named_by(function: types.FunctionType) -> list[object]:
    """The globals, closure cells and defaults that a function uses."""
    named = map(function.__globals__.get, names_in(function))
    own = function.__defaults__, function.__kwdefaults__, vars(function)
    return [*named, *code.cell_contents(function), *own]


def copy_memo(parts: Iterable[Module], shared: Iterable[object]) -> dict[int, object]:
    """For a `deepcopy`, which by itself refuses a tensor that was computed."""
    values = [x for part in parts for x in vars(part).values()]
    values += [x for own in values if type(own) in (list, tuple) for x in own]
    values += [x for own in values if type(own) is dict for x in own.values()]
    computed = (x for x in values if isinstance(x, Tensor) and not x.is_leaf)
    return {id(x): x for x in shared} | {id(x): x.detach().clone() for x in computed}


def _copied(state: State) -> State:
    """With its own tables of weights, parts and hooks."""
    # A scripted module has views in place of some tables.
    tables = {name for name in _TABLES if isinstance(state.get(name), (dict, set))}
    return {name: x.copy() if name in tables else x for name, x in state.items()}


@contextlib.contextmanager
def _wearing(parts: Sequence[Module], states: Sequence[State]) -> Iterator[None]:
    with _lock:
        own = [vars(part) for part in parts]
        try:
            for part, state in zip(parts, states, strict=True):
                object.__setattr__(part, "__dict__", state)
            yield
        finally:
            for part, state in zip(parts, own, strict=True):
                object.__setattr__(part, "__dict__", state)


class Intercepting(torch.overrides.TorchFunctionMode):
    """Calls `handler(function, args, kwargs)` in place of each torch function."""

    def __init__(self, handler: Callable[[Any, Args, Kwargs], object]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(
        self, function: object, _: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self._handler(function, args, kwargs or {})


@pickled
class Loan:
    """A module's parts and weights, and the parts' attributes as of now."""

    _is_original = True  # Whether the attributes that a call sets go to the module too.

    def __init__(self, module: Module) -> None:
        self.parts = list(module.modules())
        self._states = [_copied(vars(part)) for part in self.parts]
        self._weights = dict(module.named_parameters()) | dict(module.named_buffers())

    def __deepcopy__(self, memo: object) -> "Loan":
        return self  # A copied closure still refers to these parts.

    def fork(self) -> "Loan":
        """A loan of the same parts, with attributes of its own."""
        other = copy.copy(self)
        with _wearing(self.parts, self._states):
            shared = *self.parts, *self._weights.values(), *custom_code(self.parts[0])
            memo = copy_memo(self.parts, shared)
        other._states, other._is_original = copy.deepcopy(self._states, memo), False
        return other

    @contextlib.contextmanager
    def lent(self) -> Iterator[Module]:
        """The module as it was, and as the layer's calls have left it."""
        with _lock:
            # A hook's handle refers to the module's own table.
            tables = [
                (state[name], own := vars(part)[name], set(own))
                for part, state in zip(self.parts, self._states, strict=True)
                for name in HOOK_TABLES
                if state[name]
            ]
            olds = [state.copy() for state in self._states]
            with _wearing(self.parts, self._states):
                yield self.parts[0]
            for kept, own, keys in tables:
                for key in keys.difference(own):
                    kept.pop(key, None)
            for i, old in enumerate(olds if self._is_original else ()):
                news = self._states[i].items()
                vars(self.parts[i]).update(
                    {name: x for name, x in news if old.get(name, old) is not x}
                )

    def substituting(self, weights: Mapping[str, Tensor]) -> Intercepting:
        """Makes the module's own weights act as these, wherever code keeps them."""
        tensors = {id(x): weights[name] for name, x in self._weights.items()}

        def new(x: Any) -> Any:
            is_sequence = type(x) in (tuple, list)
            return type(x)(map(new, x)) if is_sequence else tensors.get(id(x), x)

        def call(function: Any, args: Args, kwargs: Kwargs) -> object:
            return function(*new(args), **{name: new(x) for name, x in kwargs.items()})

        return Intercepting(call)

    def is_reached_from(self, root: object) -> bool:
        """Whether an object may lead to the module or its weights, by any reference."""
        wanted = set(map(id, [*self.parts, *self._weights.values()]))
        seen, pending = dict[int, object](), list[Any]([root])
        while pending and len(seen) < _MAX_SEARCHED:
            if id(x := pending.pop()) in wanted:
                return True
            if id(x) not in seen and not isinstance(x, (type, types.ModuleType)):
                seen[id(x)] = x
                is_function = isinstance(x, types.FunctionType)
                pending += named_by(x) if is_function else gc.get_referents(x)
        return bool(pending)

    def hand_over(self, copies: Sequence[Module]) -> None:
        """Makes the functions that a deep copy shares with the module work on it."""
        for part in copies:
            for name, value in vars(part).items():
                if is_custom(value):
                    vars(part)[name] = Redirected(value, self, copies)


@pickled
class Redirected:
    """A function that may reach a loan's module, and finds a copy's state there."""

    def __init__(
        self, function: Callable[..., object], loan: Loan, copies: Sequence[Module]
    ) -> None:
        self.__wrapped__, self._loan, self._copies = function, loan, copies

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        root, loan = self._copies[0], self._loan
        weights = dict(root.named_parameters()) | dict(root.named_buffers())
        with (
            _wearing(loan.parts, [vars(x) for x in self._copies]),
            loan.substituting(weights),
        ):
            return self.__wrapped__(*args, **kwargs)
