"""Runs the user's own module, for a layer, where a copy would not do.

A hook or a replaced `forward` can reach the module by a closure, a global or its
identity, and keeps its results in the user's objects. So the module is borrowed: for
one call, each of its parts has the attributes that it had when the layer was made.
"""

import contextlib
import copy
import functools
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
from .._signature import code, reach
from .._signature.guard import MISSING

State = dict[str, Any]
"""The attributes of one module."""

STOCK = frozenset({"torch", "transformers"})

_TABLES = {
    name for name, value in vars(Module()).items() if isinstance(value, (dict, set))
}
_MAX_SEARCHED = 1_000_000
_lock = threading.RLock()  # Two layers' modules may share a part.


def is_custom(value: object) -> bool:
    """Whether it is code that the user has attached to a module."""
    if not callable(value) or isinstance(value, (Module, type, torch.ScriptMethod)):
        return False
    if isinstance(value, (functools.partial, types.MethodType)):
        return True
    if code.is_bound_builtin(value):
        return True
    if isinstance(value, types.BuiltinFunctionType):
        return False
    is_stock = code.package_of(getattr(value, "__module__", None)) in STOCK
    return not is_stock or hasattr(value, "__wrapped__")


def custom_code(module: Module) -> list[Callable[..., object]]:
    """The hooks and other functions that the user has attached to any of its parts."""
    states = [vars(part) for part in module.modules()]
    hooks = [
        hook
        for state in states
        for table in HOOK_TABLES
        for hook in state[table].values()
    ]
    attributes = [value for state in states for value in state.values()]
    return list(filter(is_custom, hooks + attributes))


def named_by(function: types.FunctionType) -> list[object]:
    """The globals, closure cells, defaults and attributes that a function uses."""
    return [*reach.named_globals(function).values(), *reach.referents(function)]


def _leads_to(value: object) -> list[object]:
    """What code can get from a value, short of all that a class or a module holds."""
    if isinstance(value, (type, types.ModuleType)):
        return []
    if isinstance(value, types.FunctionType):
        return named_by(value)
    return reach.referents(value)


def copy_memo(parts: Iterable[Module], shared: Iterable[object]) -> dict[int, object]:
    """A memo for `deepcopy`, which by itself refuses a tensor that was computed."""
    values = [value for part in parts for value in vars(part).values()]
    sequences = [value for value in values if type(value) in (list, tuple)]
    values += [item for sequence in sequences for item in sequence]
    dicts = [value for value in values if type(value) is dict]
    values += [item for table in dicts for item in table.values()]
    memo = {id(value): value for value in shared}
    for value in values:
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    return memo


def _weights_of(module: Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _copied(state: State) -> State:
    """A copy of a state, with its own tables of weights, parts and hooks."""
    # A scripted module has views in place of some tables.
    tables = {name for name in _TABLES if isinstance(state.get(name), (dict, set))}
    return {
        name: value.copy() if name in tables else value for name, value in state.items()
    }


@contextlib.contextmanager
def _using_states(parts: Sequence[Module], states: Sequence[State]) -> Iterator[None]:
    """Gives each part another `__dict__`, for the length of a `with` block."""
    with _lock:
        originals = [vars(part) for part in parts]
        try:
            for part, state in zip(parts, states, strict=True):
                object.__setattr__(part, "__dict__", state)
            yield
        finally:
            for part, state in zip(parts, originals, strict=True):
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
    """A borrowed module: its parts and weights, and the parts' attributes as of now."""

    _is_original = True  # Whether the attributes that a call sets go to the module too.

    def __init__(self, module: Module) -> None:
        self.parts = list(module.modules())
        self._states = [_copied(vars(part)) for part in self.parts]
        self._weights = _weights_of(module)

    def __deepcopy__(self, memo: object) -> "Loan":
        return self  # A copied closure still refers to these parts.

    def fork(self) -> "Loan":
        """A loan of the same parts, with attributes of its own."""
        other = copy.copy(self)
        with _using_states(self.parts, self._states):
            shared = [*self.parts, *self._weights.values(), *custom_code(self.parts[0])]
            memo = copy_memo(self.parts, shared)
        other._states = copy.deepcopy(self._states, memo)
        other._is_original = False
        return other

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Module]:
        """The module as it was, and as the layer's calls have left it."""
        with _lock:
            # A hook's handle refers to the module's own table. So a hook that the call
            # removes from there has to be removed from our table afterwards.
            hook_tables = [
                (state[name], vars(part)[name], set(vars(part)[name]))
                for part, state in zip(self.parts, self._states, strict=True)
                for name in HOOK_TABLES
                if state[name]
            ]
            old_states = [state.copy() for state in self._states]
            with _using_states(self.parts, self._states):
                yield self.parts[0]
            for our_table, modules_table, old_keys in hook_tables:
                for key in old_keys.difference(modules_table):
                    our_table.pop(key, None)
            if self._is_original:
                for part, old, new in zip(
                    self.parts, old_states, self._states, strict=True
                ):
                    for name, value in new.items():
                        if old.get(name, MISSING) is not value:
                            vars(part)[name] = value

    def substituting(self, weights: Mapping[str, Tensor]) -> Intercepting:
        """Makes the module's own weights act as these, wherever code keeps them."""
        substitutes = {id(old): weights[name] for name, old in self._weights.items()}

        def substitute(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(substitute, value))
            return substitutes.get(id(value), value)

        def call(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
            new_args = substitute(args)
            new_kwargs = {name: substitute(value) for name, value in kwargs.items()}
            return function(*new_args, **new_kwargs)

        return Intercepting(call)

    def is_reached_from(self, root: object) -> bool:
        """Whether an object may lead to the module or its weights, by any reference."""
        wanted = set(map(id, [*self.parts, *self._weights.values()]))
        for count, value in enumerate(reach.walk([root], _leads_to)):
            if id(value) in wanted or count >= _MAX_SEARCHED:
                return True
        return False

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
        self.__wrapped__ = function
        self._loan = loan
        self._copies = copies

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        weights = _weights_of(self._copies[0])
        states = [vars(part) for part in self._copies]
        with (
            _using_states(self._loan.parts, states),
            self._loan.substituting(weights),
        ):
            return self.__wrapped__(*args, **kwargs)
