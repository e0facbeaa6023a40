"""Decides whether a translation differs from its module, and finds where."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...._interop.convert import convert, library_of
from ...layer import TorchLayer
from ..errors import UntranslatableError
from ..modules import Example, ModuleTree
from .in_jax import run_in_jax, run_without_xla
from .in_torch import run_in_torch
from .rounding import Rounding, absolute_error_of, is_inexact, precision_of
from .transcript import Key, Transcript

_DISTURBED_RUNS = 12
_MARGIN = 4
"""How many times further than the disturbed runs the translation may be from torch."""
_MASK_VALUE = 1e30
"""Entries of at least this size stand for infinity, and say nothing of the scale."""
_SECOND_CALL = (
    "If its first call sets it up, call the module once before you translate it. Keep "
    "any other state in a buffer."
)

_Pairs = dict[Key, tuple[Tensor | None, Tensor | None]]
"""The translation's value and the module's. None stands for a missing one."""


def compare(
    tree: ModuleTree, example: Example, model: TorchLayer, expected: Transcript
) -> None:
    """Raises if the translation differs from `expected` by more than rounding."""
    # The quick run can only pass a translation. Any doubt goes to JAX itself.
    quick = run_without_xla(tree, example, model, expected)
    if quick and not _suspects(tree, quick, expected):
        return
    faults = _faults(tree, example, model, expected, has_submodules=False)
    if not faults:
        return
    # Only now is it worth the memory to keep every submodule's values.
    expected = run_in_torch(tree, example, has_submodules=True)
    faults = _faults(tree, example, model, expected, has_submodules=True) or faults
    key = next(iter(faults))
    ours, theirs = faults[key]
    raise _refusal(key, ours, theirs)


def _faults(
    tree: ModuleTree,
    example: Example,
    model: TorchLayer,
    expected: Transcript,
    *,
    has_submodules: bool,
) -> _Pairs:
    """The values that rounding does not explain, in the order that torch made them."""
    actual = run_in_jax(tree, example, model, expected, has_submodules=has_submodules)
    suspects = _suspects(tree, actual, expected)
    if not suspects:
        return {}

    # With state outside the module, later runs differ from this one for that reason.
    again = run_in_torch(tree, example, has_submodules=has_submodules)
    drifting = {
        key
        for key, (_, theirs) in suspects.items()
        if key in expected.values and _excess(_value(again.values, key), theirs) > 0
    }
    for run in range(_DISTURBED_RUNS):
        if suspects.keys() <= drifting:
            break
        try:
            disturbed = run_in_torch(
                tree, example, has_submodules=has_submodules, rounding=Rounding(run)
            )
        except UntranslatableError:  # Such as a probability that is now above 1.
            continue
        suspects = {
            key: (ours, theirs)
            for key, (ours, theirs) in suspects.items()
            if key in drifting
            or not _is_explained(ours, theirs, _value(disturbed.values, key))
        }
    return suspects


def _suspects(tree: ModuleTree, actual: Transcript, expected: Transcript) -> _Pairs:
    """The values that differ by more than a well-conditioned computation would."""
    pairs: _Pairs = {}
    for key in expected.values | actual.values:
        ours = _value(actual.values, key)
        theirs = _value(expected.values, key)
        if key.part == "weight" and theirs is None:
            theirs = tree.weights[(*key.path, key.entry)].detach()
        # A submodule that is reached through a closure is part of its caller's layer.
        is_comparable = not key.path or (ours is not None and theirs is not None)
        if is_comparable and _excess(ours, theirs) > 0:
            pairs[key] = ours, theirs
    return pairs


def _value(values: Mapping[Key, object], key: Key) -> Tensor | None:
    if key not in values:
        return None
    x = values[key]
    return convert(x, "torch") if library_of(x) else torch.tensor(x)


def _sizes(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)).abs().nan_to_num(nan=0.0)


def _distances(x: Tensor, theirs: Tensor) -> Tensor:
    """How far each entry is off. Where torch has no finite value, anything will do."""
    x = x.to(theirs.device)
    if not is_inexact(theirs):
        return torch.where(x == theirs, 0.0, math.inf)
    wide = torch.promote_types(theirs.dtype, torch.float32)
    distances = (x.to(wide) - theirs.to(wide)).abs()
    distances = distances.nan_to_num(nan=math.inf, posinf=math.inf)
    return distances.where(theirs.to(wide).isfinite(), 0.0)


def _excesses(ours: Tensor, theirs: Tensor) -> Tensor:
    """By how much each entry is off, beyond half the digits of the largest one."""
    distances = _distances(ours, theirs)
    if not is_inexact(theirs):
        return distances
    sizes = _sizes(theirs)
    scale = sizes.where(sizes < _MASK_VALUE, 0.0).max()
    tolerances = sizes.maximum(scale) * precision_of(theirs) ** 0.5
    return distances - tolerances - absolute_error_of(theirs)


def _excess(ours: Tensor | None, theirs: Tensor | None) -> float:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return math.inf
    return float(_excesses(ours, theirs).max()) if theirs.numel() else 0.0


def _is_explained(
    ours: Tensor | None, theirs: Tensor | None, disturbed: Tensor | None
) -> bool:
    """Whether other rounding has moved any entry of a value about as far as ours is."""
    if ours is None or theirs is None or disturbed is None:
        return False
    if not ours.shape == theirs.shape == disturbed.shape:
        return False
    # The last bits of a mask's large entries excuse nothing in the others.
    distances = _distances(disturbed, theirs).where(_sizes(theirs) < _MASK_VALUE, 0.0)
    return _excess(ours, theirs) <= _MARGIN * float(distances.max())


def _refusal(
    key: Key, ours: Tensor | None, theirs: Tensor | None
) -> UntranslatableError:
    subject = {
        "argument": f"the argument {key.entry} that it gives {'.'.join(key.path)!r}",
        "result": f"its result{key.entry}",
        "weight": f"afterwards, `{key.entry}`",
    }[key.part]
    if ours is None or theirs is None:
        difference = f"is missing in {'JAX' if ours is None else 'torch'}"
    elif ours.shape != theirs.shape:
        difference = f"has the shape {[*ours.shape]}, and {[*theirs.shape]} in torch"
    else:
        worst = int(_excesses(ours, theirs).argmax())
        in_jax = ours.flatten()[worst].item()
        in_torch = theirs.flatten()[worst].item()
        difference = f"has {in_jax:.7g} in JAX where torch has {in_torch:.7g}"
    is_drift = key.call > 0 and key.part != "weight"
    when = "on a second call with the example" if is_drift else "on the example"
    reason = f"is the first to differ from torch {when}: {subject} {difference}"
    return UntranslatableError(reason, _SECOND_CALL if is_drift else "").at(key.author)
