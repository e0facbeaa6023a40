"""Keeps a trace apart from the state that Linen, Haiku and Keras hold outside a call.

A trace that read such state would be stale when it is used again, and one that wrote
would leave tracers in the user's model.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax

from .._signature import frameworks
from .._signature.frameworks import Framework
from . import keras_masks
from .restoring import on_exit, restoring, set_until_exit

_INSIDE_A_MODEL = """\
This wrapper was called inside a {} model. Its body cannot create or call that model's \
layers, as their weights would be no inputs of the compiled program.
Wrap the whole model instead: {}."""
_KERAS_WRITES = """\
The layer at {} makes a Keras layer {}, which a wrapper cannot carry out of the \
compiled program. Nothing has been changed.
Wrap `model.stateless_call`, which takes the variables' values and returns new ones."""
_BOUND_WITH_STATE = """\
A Linen {} was bound with mutable collections or random keys. Each call changes those, \
and a wrapper cannot write to a bound module.
Wrap `module.apply` and pass it `mutable=` or `rngs=`, or use `pj.from_linen`."""


def running_models() -> list[Framework]:
    """The libraries in one of whose models this thread is running."""
    callers = ((x, x.caller()) for x in frameworks.loaded())
    return [framework for framework, caller in callers if caller and caller.is_running]


def isolated(function: Callable[[], object], path: str) -> object:
    """Runs a wrapper's body as if no model were running, and lets it write nothing."""
    around = running_models()

    def run() -> object:
        for caller in filter(None, (framework.caller() for framework in around)):
            set_until_exit(caller.owner, caller.attribute, caller.empty)
        if frameworks.KERAS in frameworks.loaded():
            return _without_keras_writes(function, path)
        return function()

    try:
        return restoring(run)
    except Exception as error:
        for framework in around:
            error.add_note(
                _INSIDE_A_MODEL.format(framework.title, framework.wrap_instead)
            )
        raise


def _without_keras_writes(function: Callable[[], object], path: str) -> object:
    outer = frameworks.keras_mode("stateless_scope")
    values = dict(outer.state_mapping) if outer else {}
    scope = sys.modules["keras"].StatelessScope(collect_losses=True)
    scope.state_mapping = values.copy()
    stack = contextlib.ExitStack()

    def leave() -> None:
        with jax.core.eval_context():  # Keras now gives new variables their values.
            stack.close()

    on_exit(leave)
    stack.enter_context(scope)
    result = function()
    if any(values.get(key) is not new for key, new in scope.state_mapping.items()):
        what = "write to a variable, as dropout and batch norm do in training"
        raise TypeError(_KERAS_WRITES.format(path, what))
    if scope.losses:
        raise TypeError(_KERAS_WRITES.format(path, "add a loss"))
    return keras_masks.with_masks(result)


def with_private_modules(statics: Iterable[object]) -> list[object]:
    """Static values, with a copy of each bound Linen module, which a call changes."""
    if frameworks.LINEN not in frameworks.loaded():
        return list(statics)
    return [_rebound(x) if frameworks.is_linen_module(x) else x for x in statics]


def _rebound(module: Any) -> object:
    scope = module.scope
    if scope is None:
        return module
    if scope.mutable or scope.rngs:
        raise TypeError(_BOUND_WITH_STATE.format(type(module).__name__))
    if scope.parent is not None:  # It may use modules that its parent has bound.
        return module
    return module.clone(parent=scope.rewound(rewind_rngs=True), _deep_clone=True)
