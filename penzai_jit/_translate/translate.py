"""`pj.translate_torch`."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from .._base.aliases import Args
from .._base.errors import expect, require
from .._base.exports import public
from .._tools.module_names import named_like
from .layer import TorchLayer
from .program import Names

if TYPE_CHECKING:
    import torch

_OLDEST_TORCH = "2.10"  # As in pyproject.toml, which binds only the extra's users.
_lock = threading.Lock()  # An export changes torch's own classes while it runs.


@public
def translate_torch(
    module: "torch.nn.Module",
    /,
    *,
    args: Args = (),
    kwargs: Mapping[str, object] | None = None,
    in_torch: Sequence[str] = (),
) -> TorchLayer:
    """Translates a torch module into a tree of JAX layers, one for each submodule.

    The result is called as the module is, with JAX arrays for tensors, and needs no
    torch. Sizes may differ from the example's, as far as the module's code treats them
    alike. Any other difference, such as another flag, is an error that names it.

    The module is left as it is. The result has copies of its weights, labelled with
    their `state_dict` keys, and computes in the mode that the module is in. It is
    compared with a copy of the module on the example, in two calls.

    Args:
        module: Any module that `torch.export` can follow.
        args: The positional arguments of an example call, with tensors.
        kwargs: Its keyword arguments.
        in_torch: Submodules that stay in torch, each as a `FromTorch`. They are named
            as for `at_modules`.

    Raises:
        NotImplementedError: If a submodule cannot be translated, or if its translation
            differs by more than rounding. It names that, the cause and a fix.

    Examples:
        >>> net = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.ReLU())
        >>> model = pj.Jitted(pj.translate_torch(net, args=(torch.ones(2, 8),)))
        >>> model(jnp.ones((5, 8))).shape
        (5, 3)
    """
    _check_arguments(module, args, kwargs)
    kept = _paths_in_torch(module, in_torch)

    from .export.assembly import translate
    from .export.modules import Example

    with _lock:
        return translate(module, Example(args, dict(kwargs or {})), kept)


def _check_arguments(module: object, args: object, kwargs: object) -> None:
    library = require("torch", "torch")
    if library.__version__ < _OLDEST_TORCH:
        raise ImportError(
            f"pj.translate_torch needs torch {_OLDEST_TORCH} or later, not "
            f"{library.__version__}, which has not been tested.\nUpgrade with "
            '`pip install "penzai-jit[torch]"`.'
        )
    is_module = isinstance(module, library.nn.Module)
    fix = "Put a function of tensors in the `forward` of one."
    expect(is_module, "module", "a torch.nn.Module", type(module), fix)
    fix = "For one argument write `args=(x,)`."
    expect(type(args) is tuple, "args", "a tuple", type(args), fix)
    expect(isinstance(kwargs or {}, Mapping), "kwargs", "a dict", type(kwargs))


def _paths_in_torch(module: "torch.nn.Module", in_torch: Sequence[str]) -> list[Names]:
    """The paths of the submodules that `in_torch` names."""
    patterns = [in_torch] if isinstance(in_torch, str) else in_torch
    are_names = all(pattern and isinstance(pattern, str) for pattern in patterns)
    expect(are_names, "in_torch", "a list of submodules' dotted names", patterns)
    names = [name for name, _ in module.named_modules(remove_duplicate=False)]
    paths = [tuple(name.split(".")) for name in names if name]
    return [path for pattern in patterns for path in named_like(pattern, paths)]
