"""A torch module's call as a task: its random numbers, and the check of the guess."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator

import jax
import torch

from .._base.aliases import Args, Avals, Kwargs, Mask
from .._base.context import is_x64_enabled
from .._interop.libraries.base import Library
from .._trace import guesses
from .._tree.places import Place
from .calls import Cotangents, Task, TaskRun
from .code import Guess
from .outputs import to_stored
from .torch_borrowing import Intercepting
from .torch_call import Outcome, Tensors, TorchCall

_MAY_DRAW = re.compile(
    "attention|bernoulli|dropout|gru|gumbel|lstm|multinomial|normal_?$|rand|rnn|uniform"
)
_NO_KEY = """\
{} draws random numbers, as dropout does in training mode, and was given no key.
Call it with `key=jax.random.key(0)` or `random_stream=...`, or call `.eval()` on the \
module before converting it."""
_FROZEN = """\
The module updates its {}, which is frozen.
Let it be a variable while the layer runs: `unfreeze_as_copy()` makes one under \
`grad`, and `freeze()` gives its new value. In Equinox, pass the state; only buffers \
and parameters without `requires_grad` can change there."""
_LOOPED = """\
The module updates its {}, but is called once for each element of the axes that it \
does not see.
Add them to `axes`, pass batched=True, or set `training` to False."""
_UNFORESEEN = """\
The module updates its {}, which a trial run did not show, so this program cannot keep \
the change.
Use `pj.Jitted` in place of the outer `jax.jit`. It traces again when that happens."""

# Dropout can only draw from torch's global generators.
generators_lock = threading.RLock()


class NoKeyError(ValueError):
    """A module draws random numbers, and its layer was given no key."""


def _generators(lib: Library) -> list[torch.Generator]:
    gpu = [] if lib.gpu is None else [torch.cuda.default_generators[lib.gpu]]
    return [torch.default_generator, *gpu]


@contextlib.contextmanager
def seeded(lib: Library, seed: int) -> Iterator[None]:
    with generators_lock, torch.random.fork_rng([] if lib.gpu is None else [lib.gpu]):
        for generator in _generators(lib):
            generator.manual_seed(seed)
        yield


def refusing_draws(lib: Library, title: str) -> Intercepting:
    """Only around some functions, or another thread's draw would pass for ours."""

    def call(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        if not _MAY_DRAW.search(getattr(function, "__name__", "")):
            return function(*args, **kwargs)
        with generators_lock:
            states = [(x, x.get_state()) for x in _generators(lib)]
            result = function(*args, **kwargs)
            if not all(torch.equal(x.get_state(), old) for x, old in states):
                raise NoKeyError(_NO_KEY.format(title))
        return result

    return Intercepting(call)


class TorchTask(Task):
    """A module's call. It takes the arguments' arrays, the weights and perhaps a seed.

    Its results are the module's, followed by the weights in `written`.
    """

    def __init__(
        self,
        call: TorchCall,
        guess: Guess,
        *,
        variables: frozenset[str],
        is_looped: bool,
        title: str,
    ) -> None:
        """`variables` are the weights that can be written."""
        self.revision = guess.revision
        self.spec = guess.spec
        self._guess = guess
        self._call = call
        self._is_looped = is_looped
        self._title = title
        self._variables = frozenset() if is_looped else variables
        self.written = sorted(guess.written & self._variables)
        self._key = (guess, self.revision, self._variables)
        self._is_x64 = is_x64_enabled()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchTask) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def _run_module(self, lib: Library, arrays: Tensors, active: Mask) -> Outcome:
        guess = self._guess
        context: contextlib.AbstractContextManager[object]
        if len(arrays) > len(self._call.dtypes):
            high, low = (word % 2**32 for word in arrays[-1].tolist())
            context = seeded(lib, high << 32 | low)
        elif guess.is_confirmed or guess.is_from_trial:
            context = contextlib.nullcontext()
        else:
            context = refusing_draws(lib, self._title)
        with context:
            return self._call.run(
                guess.code(), lib, arrays, active, read_only=guess.read_only
            )

    def run(self, lib: Library, arrays: Tensors, avals: Avals, active: Mask) -> TaskRun:
        guess = self._guess
        call = self._call
        spec = self.spec
        with jax.enable_x64(self._is_x64):  # XLA's threads have their own settings.
            run = functools.partial(self._run_module, lib, arrays, active)
            outcome = guesses.once((guess.family, *active), arrays, run)
            size = None if call.batch is None else len(arrays[call.batch])
            actual = spec.correction(lib, outcome.result, size)
        for name in outcome.changed.keys() - self._variables:
            if self._is_looped:
                raise ValueError(_LOOPED.format(call.title_of(name)))
            raise TypeError(_FROZEN.format(call.title_of(name)))
        if actual is not None:
            raise guess.corrected(actual, {*outcome.changed}, spec.mismatch(actual))
        for name in outcome.changed.keys() - {*self.written}:
            why = _UNFORESEEN.format(call.title_of(name))
            raise guess.corrected(spec, {*outcome.changed}, why)
        guess.is_confirmed = True
        count = len(spec.avals)
        weights = dict(zip(call.names, arrays[call.count :], strict=False))
        results = spec.stored(lib, outcome.result, avals[:count])
        for name, aval in zip(self.written, avals[count:], strict=True):
            if name in outcome.changed:
                new = Place(outcome.changed[name], call.title_of(name))
                advice = "A weight must keep its type."
                results.append(to_stored(lib, new, aval, advice=advice))
            else:
                results.append(weights[name])
        # A declared result may list a dict's entries in another order than the module.
        slots = [leaf.node.index for leaf in spec.leaves(outcome.result.template)]

        def pullback(cotangents: Cotangents) -> Tensors:
            by_slot = dict(zip(slots, cotangents, strict=False))
            result_count = len(outcome.result.arrays)
            return outcome.pullback([by_slot.get(i) for i in range(result_count)])

        return TaskRun(results, pullback)
