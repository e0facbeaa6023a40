"""Runs the user's own module, for a layer, where a copy would not do.

A hook or a replaced `forward` can reach the module by a closure, a global or its
identity, and keeps its results in the user's objects. So the module is borrowed: for
one call, each of its parts has the attributes that it had when the layer was made.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._base.aliases import Args, Kwargs
from .._base.exports import pickled
from .._base.internals import HOOK_TABLES
from .._signature import code

State = dict[str, Any]
"""The attributes of one module."""

STOCK = frozenset({"torch", "transformers"})
GRADIENT_WATCHERS = Tensor.register_hook, Tensor.retain_grad

_TABLES = {name for name, x in vars(Module()).items() if isinstance(x, (dict, set))}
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


def hooks_in(state: State) -> list[Callable[..., object]]:
    return [hook for name in HOOK_TABLES for hook in state[name].values()]


def is_customised(module: Module) -> bool:
    states = [vars(part) for part in module.modules()]
    return any(
        is_custom(x) for state in states for x in [*state.values(), *hooks_in(state)]
    )


def _copied(state: State, kinds: tuple[type, ...] = ()) -> State:
    """With its own tables of weights, parts and hooks, and containers of `kinds`."""
    # A scripted module has views in place of some tables.
    tables = {name for name in _TABLES if isinstance(state.get(name), (dict, set))}
    return {
        name: x.copy() if type(x) in kinds or name in tables else x
        for name, x in state.items()
    }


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


class _Substituting(torch.overrides.TorchFunctionMode):
    """Replaces tensors that code holds itself, which `functional_call` cannot reach."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def _replaced(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._replaced, x))
        return self._tensors.get(id(x), x)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        options = {name: self._replaced(x) for name, x in (kwargs or {}).items()}
        given = list(map(self._replaced, args))
        if function in GRADIENT_WATCHERS and not given[0].requires_grad:
            # No gradient comes this way. One that does is seen in the backward pass.
            given[0] = given[0].detach().requires_grad_()
        return function(*given, **options)


@pickled
class Loan:
    """A module's parts and weights, and the parts' attributes as of now."""

    def __init__(self, module: Module) -> None:
        self.parts = list(module.modules())
        self._states = [_copied(vars(part)) for part in self.parts]
        self._weights = dict(module.named_parameters()) | dict(module.named_buffers())

    def __deepcopy__(self, memo: object) -> "Loan":
        return self  # A copied closure still refers to these parts.

    @contextlib.contextmanager
    def lent(
        self, prepare: Callable[[Module], object], is_real: bool
    ) -> Iterator[Module]:
        """The module as it was, and then as `prepare` leaves it.

        If that call `is_real`, the attributes that it sets stay, as in torch, and the
        hooks that it removes are gone.
        """
        with _lock:
            kinds = () if is_real else (list, dict, set)
            states = [_copied(state, kinds) for state in self._states]
            # A hook's handle refers to the module's own table.
            tables = [
                (state[name], own := vars(part)[name], set(own))
                for part, state in zip(self.parts, self._states, strict=True)
                for name in HOOK_TABLES
                if is_real and state[name]
            ]
            with _wearing(self.parts, states):
                prepare(self.parts[0])
                befores = [state.copy() for state in states]
                yield self.parts[0]
            for kept, own, keys in tables:
                for key in keys.difference(own):
                    kept.pop(key, None)
            for i, state in enumerate(states if is_real else ()):
                old = befores[i]
                new = {
                    name: x for name, x in state.items() if old.get(name, old) is not x
                }
                vars(self.parts[i]).update(new)
                self._states[i].update(new)

    def substituting(self, weights: Mapping[str, Tensor]) -> _Substituting:
        """Makes the module's own weights act as these, wherever code keeps them."""
        return _Substituting(
            {id(x): weights[name] for name, x in self._weights.items()}
        )

    def hand_over(self, copies: Sequence[Module]) -> None:
        """Makes the functions that a deep copy shares with the module work on it."""
        for copy in copies:
            for name, value in vars(copy).items():
                if is_custom(value):
                    vars(copy)[name] = Redirected(value, self, copies)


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
