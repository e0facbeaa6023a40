"""Runs a private copy of the module on the example."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import Module, functional

from ...._base.aliases import Args, Kwargs
from ...._foreign.torch_borrowing import Intercepting, Loan, Redirected
from ...program import Names
from .. import overlaps, torchscript
from ..errors import TORCH_ERRORS, UntranslatableError, summary_of
from ..modules import Example, ModuleTree, modules_of, tensors_in
from ..python_state import keeping_generators
from .rounding import Rounding
from .transcript import CALLS, Transcript, weight_key

_ONLY_READ = frozenset(
    {
        functional.conv1d,
        functional.conv2d,
        functional.conv3d,
        functional.embedding,  # Unless it has a `max_norm`.
        functional.linear,
        torch.addmm,
        torch.matmul,
        Tensor.is_floating_point,
        Tensor.matmul,
        Tensor.size,
        Tensor.device.__get__,
        Tensor.dtype.__get__,
        Tensor.requires_grad.__get__,
        Tensor.shape.__get__,
    }
)
"""The usual uses of a large weight that neither write to it nor make a view of it."""


def run_in_torch(
    tree: ModuleTree,
    example: Example,
    *,
    has_submodules: bool = False,
    rounding: Rounding | None = None,
) -> Transcript:
    """What the module computes. With `rounding`, as if torch rounded differently."""
    transcript = Transcript(tree, has_submodules=has_submodules, copy=_snapshot)
    stored_views = overlaps.StoredViews(
        {name: x for name, x in tree.weights.items() if not tree.is_in_torch(name)}
    )
    with (
        warnings.catch_warnings(action="ignore"),
        keeping_generators(),
        torchscript.showing_arguments(),
        torch.inference_mode(False),
        torch.enable_grad(),  # As in the export.
    ):
        parameters = _BorrowedParameters(tree)
        module = tree.private_copy(parameters.stand_ins)
        inputs = example.tensors()
        handler = parameters.call
        if rounding:  # Then no weight stays borrowed.
            handler = rounding.call
            for x in (*module.parameters(), *module.buffers(), *inputs):
                x.data = rounding.disturbed(x.data)
        _attach(transcript, module)
        # Code that the user has attached may reach the original through a closure.
        call = Redirected(module, Loan(tree.root), list(module.modules()))
        for _ in range(CALLS):
            transcript.next_call()
            args, kwargs = example.filled([x.clone() for x in inputs])
            with (
                _naming_the_module(transcript),
                Intercepting(handler),
                Intercepting(stored_views.call_unless_viewing),
            ):
                call(*args, **kwargs)
    for name, x in _changed_weights(tree, module):
        transcript.values[weight_key(name)] = x
    return transcript


class _BorrowedParameters:
    """Stand-ins that share the parameters' memory, until a function might write to it.

    To copy them all would take most of the check's time, and twice the memory.
    """

    def __init__(self, tree: ModuleTree) -> None:
        self.stand_ins = {
            id(x): copy.copy(x)
            for name, x in tree.weights.items()
            if isinstance(x, torch.nn.Parameter)
            and not (x.is_inference() or tree.is_in_torch(name))
        }
        self._borrowed = set(map(id, self.stand_ins.values()))

    def call(
        self, function: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Calls a torch function, after copying the stand-ins that it might write."""
        if function not in _ONLY_READ or kwargs.get("max_norm") or "out" in kwargs:
            for x in tensors_in((args, kwargs)):
                if id(x) in self._borrowed:
                    self._borrowed.remove(id(x))
                    with torch.inference_mode(False):
                        x.data = x.data.clone()
        return function(*args, **kwargs)


def _snapshot(x: object) -> object:
    """A copy, as later code may write to the tensor."""
    return x.detach().clone() if isinstance(x, Tensor) else x


def _attach(transcript: Transcript, root: Module) -> None:
    def start(path: Names, module: Module, args: Args, kwargs: Kwargs) -> None:
        transcript.start(path, args, kwargs)

    def end(path: Names, module: Module, args: Args, result: object) -> None:
        transcript.end(path, result)

    for path, module in modules_of(root).items():
        # A scripted module's own methods refuse, though its calls run hooks.
        Module.register_forward_pre_hook(
            module, functools.partial(start, path), prepend=True, with_kwargs=True
        )
        Module.register_forward_hook(module, functools.partial(end, path))


@contextlib.contextmanager
def _naming_the_module(transcript: Transcript) -> Iterator[None]:
    try:
        yield
    except TORCH_ERRORS as error:
        when = "the second time that it gets" if transcript.call else "on"
        refusal = UntranslatableError(
            f"fails in torch {when} the example ({summary_of(error)})",
            "Pass an example that it runs on.",
            can_stay_in_torch=False,
        )
        raise refusal.at(transcript.path) from error


def _changed_weights(tree: ModuleTree, module: Module) -> list[tuple[Names, Tensor]]:
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= dict(module.named_buffers(remove_duplicate=False))
    changed = []
    for name, old in tree.weights.items():
        new = tensors.get(".".join(name), old)
        is_same = new.data_ptr() == old.data_ptr() or torch.equal(new, old)
        if not (is_same or tree.is_in_torch(name)):
            changed.append((name, new.detach()))
    return changed
