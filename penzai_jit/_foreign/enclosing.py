"""Refuses an Equinox or NNX model's gradient if it leaves out Penzai parameters.

Those libraries take a `pz.Parameter` for a constant, so the layer would never train,
and nothing would say so. A layer cannot see the model that it is in, but that model's
`__call__` is on the stack.
"""

import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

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


class _Enclosing(NamedTuple):
    """The Equinox or NNX model that a call is inside, if any."""

    model: object = None
    framework: str = ""
    is_under_grad: bool = False  # Whether that library's own `grad` has called it.


def _enclosing_model() -> _Enclosing:
    """The outermost model on the stack, up to a gradient or another trace."""
    bases = {
        name: sys.modules[path].Module
        for name, path in _LIBRARIES.items()
        if path in sys.modules
    }
    enclosing = _Enclosing()
    if not bases:
        return enclosing
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == Attempt.__module__:  # What is above belongs to another trace.
            break
        if enclosing.model is not None and module in _GRADIENT_MODULES:
            return enclosing._replace(is_under_grad=True)
        if frame.f_code.co_varnames[:1] == ("self",):
            node = frame.f_locals.get("self")
            for name, base in bases.items():
                if isinstance(node, base) and not str(module).startswith("equinox._"):
                    enclosing = _Enclosing(node, framework=name)
    return enclosing


def checked(results: Arrays, layer_weights: Arrays, title: str) -> Arrays:
    """The results. Their derivative raises if it is by the model's weights alone."""
    if not layer_weights:
        return results
    enclosing = _enclosing_model()
    arrays = [x for x in jax.tree.leaves(enclosing.model) if isinstance(x, jax.Array)]
    model_weights = [x for x in arrays if is_inexact(jax.typeof(x))]
    message = _MESSAGE.format(title, enclosing.framework)
    if enclosing.is_under_grad and not model_weights:
        raise TypeError(message)
    traced_weights = [x for x in model_weights if isinstance(x, jax.core.Tracer)]
    if not traced_weights:
        return results

    def derivative(
        primals: Sequence[Arrays], tangents: Sequence[Arrays]
    ) -> tuple[Arrays, Arrays]:
        result_tangents, layer_tangents, model_tangents = tangents
        if _has_nonzero(model_tangents) and not _has_nonzero(layer_tangents):
            raise TypeError(message)
        return primals[0], result_tangents

    identity = jax.custom_jvp(lambda results, layer_weights, model_weights: results)
    identity.defjvp(derivative, symbolic_zeros=True)
    return identity(list(results), list(layer_weights), traced_weights)


def _has_nonzero(tangents: Sequence[object]) -> bool:
    return any(type(x) is not SymbolicZero for x in tangents)
