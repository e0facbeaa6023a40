"""Keeps torch's transformer stacks from looking at the values of their masks.

Unless `is_causal` is given, a stack compares its mask with the causal one, in order to
pick a faster kernel. With `is_causal=False` torch's layers apply the mask as it is,
which gives the same answer.
"""

import functools
import inspect
from collections.abc import Iterable

import torch
from torch.nn import Module

from ..._base.aliases import Args, Kwargs
from ..._signature import code

_HINTS = {
    torch.nn.TransformerEncoder: "is_causal",
    torch.nn.TransformerDecoder: "tgt_is_causal",
}


def install(modules: Iterable[Module]) -> None:
    """Adds hooks to a private copy. A user's own layer might go by the hint alone."""
    for module in modules:
        if type(module) in _HINTS and all(map(_is_torchs, module.modules())):
            hook = functools.partial(_with_hint, _HINTS[type(module)])
            module.register_forward_pre_hook(hook, with_kwargs=True)


def fix_for(module: Module) -> str:
    """Advice for a module whose own code has looked at a tensor's values."""
    for stack, name in _HINTS.items():
        if isinstance(module, stack):
            return f"If that is its mask, call it with `{name}=True` or `{name}=False`."
    return ""


def _is_torchs(module: Module) -> bool:
    return code.package_of(type(module).__module__) == "torch"


def _with_hint(
    name: str, module: Module, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    call = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
    if call.arguments.get(name) is None:
        call.arguments[name] = False
    return call.args[1:], call.kwargs
