"""Refuses an Equinox or NNX model's gradient if it leaves out Penzai parameters.

Those libraries take a `pz.Parameter` for a constant, so the layer would never train,
and nothing would say so. A layer cannot see the model that it is in, but that model's
`__call__` is on the stack.
"""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from .._base.aliases import Arrays
from .._graph.graph import is_inexact
from .._trace.attempt import Attempt

_LIBRARIES = {"equinox": "equinox", "nnx": "flax.nnx"}
_GRADIENT_MODULES = ("equinox._ad", "flax.nnx.transforms.autodiff")
_MESSAGE = """\
{} is in a model that is being differentiated by its weights, but that model's library \
does not see Penzai's parameters, so the layer would not train.
Make it with `from_module(..., framework={!r})`. To keep it fixed, call \
`.requires_grad_(False)` on the module first."""


def checked(results: Arrays, own: Arrays, title: str) -> Arrays:
    """The results. Their derivative raises if it is by the model's weights alone."""
    bases = {
        name: sys.modules[path].Module
        for name, path in _LIBRARIES.items()
        if path in sys.modules
    }
    framework, model, is_under_grad = "", None, False
    for frame, _ in traceback.walk_stack(None) if bases and own else ():
        module = frame.f_globals.get("__name__")
        if module == Attempt.__module__:  # What is above belongs to another trace.
            break
        is_under_grad |= model is not None and module in _GRADIENT_MODULES
        if frame.f_code.co_varnames[:1] == ("self",) and not is_under_grad:
            node = frame.f_locals.get("self")
            for name, base in bases.items():
                if isinstance(node, base) and not str(module).startswith("equinox._"):
                    framework, model = name, node
    arrays = [x for x in jax.tree.leaves(model) if isinstance(x, jax.Array)]
    theirs = [x for x in arrays if is_inexact(jax.typeof(x))]
    message = _MESSAGE.format(title, framework)
    if is_under_grad and not theirs:
        raise TypeError(message)
    if not (theirs := [x for x in theirs if isinstance(x, jax.core.Tracer)]):
        return results

    def derivative(primals: Sequence[Arrays], tangents: Sequence[Any]) -> Any:
        _, by_own, by_theirs = (
            any(type(x) is not SymbolicZero for x in own) for own in tangents
        )
        if by_theirs and not by_own:
            raise TypeError(message)
        return primals[0], tangents[0]

    identity = jax.custom_jvp(lambda results, own, theirs: results)
    identity.defjvp(derivative, symbolic_zeros=True)
    return identity(list(results), list(own), theirs)
