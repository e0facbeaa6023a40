"""Learns what a module returns and writes from a run on made-up values.

It is for torch's and transformers' own modules, and for any other where a call has no
real values. The meta device would need no values, but fails for too many modules.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from .._base.aliases import Args, Aval, Kwargs
from .._base.sequences import are_identical
from .._interop.libraries.base import Library
from .code import Guess
from .torch_borrowing import Intercepting
from .torch_call import Outcome, TorchCall
from .torch_skeleton import Skeleton
from .torch_task import NoKeyError, refusing_draws, seeded

_EXPORTS = (Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__)
_TRIAL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AssertionError)


class _ExportError(Exception):
    """The module would take made-up values out of torch, perhaps into a user's file."""


def _keeping_inside(
    function: Callable[..., object], args: Args, kwargs: Kwargs
) -> object:
    if function in _EXPORTS:
        raise _ExportError
    return function(*args, **kwargs)


@contextlib.contextmanager
def _undoing_draws(lib: Library) -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with seeded(lib, 0):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _made_up(lib: Library, aval: Aval, integer: int) -> Tensor:
    """Floats are positive, as a variance is, and differ, so that a mean moves."""
    x: Tensor = lib.zeros(aval.shape, lib.dtype(aval.dtype))
    is_inexact = x.is_floating_point() or x.is_complex()
    return x.uniform_(0.25, 1.25) if is_inexact else x.fill_(integer)


def _attributes(skeleton: Skeleton) -> list[object]:
    parts = skeleton.__wrapped__.modules()
    return [x for part in parts for x in vars(part).values()]


def try_out(
    lib: Library,
    guess: Guess,
    call: TorchCall,
    avals: Sequence[Aval],
    *,
    title: str,
    has_key: bool,
) -> Exception | None:
    """Fills in a guess, or returns the error of a trial that failed."""
    skeleton: Skeleton = guess.code()
    outcomes: list[Outcome] = []
    errors: list[Exception] = []
    has_flags = any(not np.issubdtype(x.dtype, np.inexact) for x in avals[call.count :])
    for integer in 1, 0:  # Lengths must not be 0, and a flag may be set either way.
        with contextlib.ExitStack() as stack:
            stack.enter_context(_undoing_draws(lib))
            try:
                arrays = [_made_up(lib, aval, integer) for aval in avals]
                copy = skeleton.for_trial()
                olds = _attributes(copy)
                if not skeleton.is_stock:
                    stack.enter_context(Intercepting(_keeping_inside))
                if not has_key:
                    stack.enter_context(refusing_draws(lib, title))
                with lib.running():
                    inactive = [False] * len(arrays)
                    outcomes.append(call.run(copy, lib, arrays, inactive))
            except _ExportError:
                return None
            except NoKeyError:
                raise
            except _TRIAL_ERRORS as error:
                errors.append(error)
        if outcomes and (skeleton.is_stock or not has_flags):
            break
    if not outcomes:
        return errors[0]
    size = None if call.batch is None else avals[call.batch].shape[0]
    spec = guess.spec.correction(lib, outcomes[0].result, size) or guess.spec
    written: set[str] = set()
    for outcome in outcomes:
        written.update(outcome.changed, outcome.touched)
    guess.revise(spec, written)
    # An attribute that a call sets might be a view of a weight that was only borrowed.
    if skeleton.is_stock and are_identical(olds, _attributes(copy)):
        guess.read_only = frozenset(call.names) - call.buffers - guess.written
    guess.is_from_trial = True
    return None
