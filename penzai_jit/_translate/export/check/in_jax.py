"""Runs a copy of the translation on the example."""

import contextlib
from collections.abc import Callable, Iterator

import jax
from penzai import pz

from ...._backends.adapter import OnTorch
from ...._base.settings import config
from ...._foreign.base import LINK
from ...._foreign.torch_layer import FromTorch
from ...._interop.convert import convert
from ...._tree.places import Place, until
from ...._tree.variables import is_variable
from ...layer import TorchLayer
from ...program import Names
from ...structure import build
from ..errors import TORCH_ERRORS, UntranslatableError
from ..modules import Example, ModuleTree, path_of
from .transcript import CALLS, Transcript, weight_key


def run_in_jax(
    tree: ModuleTree,
    example: Example,
    model: TorchLayer,
    expected: Transcript,
    *,
    has_submodules: bool = False,
) -> Transcript:
    """What the translation computes, run eagerly.

    A module that stays in torch does not run again, as it may draw random numbers or
    have the user's hooks. Its results are taken from `expected`.
    """
    transcript = Transcript(tree, has_submodules=has_submodules, copy=lambda x: x)

    def watched(_: Place, node: object) -> object:
        if isinstance(node, FromTorch):
            path = path_of(node.name)
            return _Watched(_replay(expected, transcript, path), path, transcript)
        if isinstance(node, TorchLayer):
            return _Watched(node, path_of(node.name), transcript)
        return node

    split = until(lambda node: isinstance(node, FromTorch) or is_variable(node))
    with _own_state(model, transcript, expected) as body:
        _call(Place(body, split=split).rebuild(watched), example, transcript)
    return transcript


def run_without_xla(
    tree: ModuleTree, example: Example, model: TorchLayer, expected: Transcript
) -> Transcript | None:
    """The translation's JAX graph, run by the adapter, or None if that cannot be done.

    To compile BERT instead would add a tenth to the memory of its translation.
    """
    if tree.kept:
        return None
    transcript = Transcript(tree, has_submodules=False, copy=lambda x: x)
    with (
        _own_state(model, transcript, expected) as body,
        config(on_retrace="allow", post_hook=None),
    ):
        try:
            _call(_Watched(OnTorch(body), (), transcript), example, transcript)
        except TORCH_ERRORS:  # Such as for a primitive that the adapter lacks.
            return None
    return transcript


@contextlib.contextmanager
def _own_state(
    model: TorchLayer, transcript: Transcript, expected: Transcript
) -> Iterator[TorchLayer]:
    """A copy with new variables. Those that either side has changed are then noted."""
    unbound, frozen = pz.unbind_variables(model, freeze=True)
    variables = [x.unfreeze_as_copy() for x in frozen]
    before = [x.value for x in variables]
    yield pz.bind_variables(unbound, variables)
    for variable, old in zip(variables, before, strict=True):
        key = weight_key(path_of(variable.label))
        if variable.value is not old or key in expected.values:
            transcript.values[key] = variable.value


def _call(
    model: Callable[..., object], example: Example, transcript: Transcript
) -> None:
    args, kwargs = example.filled(convert(example.tensors(), "jax"))
    for _ in range(CALLS):
        transcript.next_call()
        with jax.default_matmul_precision("highest"):
            model(*args, **kwargs)


class _Watched:
    """Takes a layer's place for eager calls, and tells a transcript of them."""

    def __init__(
        self, layer: Callable[..., object], path: Names, transcript: Transcript
    ) -> None:
        self._layer = layer
        self._path = path
        self._transcript = transcript

    def __getattr__(self, name: str) -> object:
        return getattr(self._layer, name)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        keywords = {name: x for name, x in kwargs.items() if name != LINK}
        self._transcript.start(self._path, args, keywords)
        result = self._layer(*args, **kwargs)
        self._transcript.end(self._path, result)
        return result


def _replay(
    expected: Transcript, transcript: Transcript, path: Names
) -> Callable[..., object]:
    """A function that returns, call by call, what the module at `path` did in torch."""

    def next_result(*args: object, **kwargs: object) -> object:
        key = transcript.call, path
        turn = len(transcript.results_in_torch.get(key, ()))
        results = expected.results_in_torch.get(key, ())
        if turn >= len(results):
            reason = f"does not always call {'.'.join(path)!r} equally often"
            raise UntranslatableError(reason).at(path[:-1])
        return build(results[turn], lambda x: convert(x, "jax"))

    return next_result
