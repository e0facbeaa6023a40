"""Pairs a model's weights with those of the plain model that its config describes.

A checkpoint holds only a config and weights. So any other difference between the two
models is an edit that saving would lose.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from ..._edits.after import AfterLayer
from ..._tree.flatten import is_array
from ..._tree.places import Place
from ..._wrappers.access import is_plain_wrapper
from .._sites.layers import ResultSite, Site

_REFUSAL = """\
The model cannot be saved, because {} {}.
A checkpoint holds only a config and weights. Fold the edit into the weights or take \
it out, or store the whole model with `pickle`."""
_CHAINS = AfterLayer, Site, pz.nn.Affine, pz.nn.Identity, pz.nn.Sequential, list, tuple

Pair = tuple[NamedArrayBase, NamedArrayBase]
"""A weight's value, and that of the plain model's parameter in its place."""


def refuse(place: Place, why: str) -> NoReturn:
    raise ValueError(_REFUSAL.format(place.path or "it", why))


def _steps(place: Place) -> Iterator[Place]:
    """The layers that run in turn, without those that only hold others."""
    cls, children = type(place.node), place.children()
    if cls is ResultSite:  # Its projection runs before its sublayers.
        children.reverse()
    elif not (cls in _CHAINS or is_plain_wrapper(place.node)):
        yield place
        return
    for child in children:
        yield from _steps(child)


def pairs_in_layer(own: Place, plain: Place) -> Iterator[Pair]:
    for a, b in itertools.zip_longest(_steps(own), _steps(plain)):
        if a is None:
            refuse(own, f"lacks a {type(b.node).__name__}")
        if b is None or type(a.node) is not type(b.node):
            other = "nothing" if b is None else f"a {type(b.node).__name__}"
            refuse(a, f"is a {type(a.node).__name__}, where its config has {other}")
        yield from _pairs_in_parts(a, b)


def _pairs_in_parts(own: Place, plain: Place) -> Iterator[Pair]:
    a, b = own.parts, plain.parts
    if not (a and b and len(a.children) == len(b.children)):
        refuse(own, "has other parts than its config calls for")
    for step, x, y in zip(a.kind.static_steps, a.statics, b.statics, strict=False):
        if not _is_same_static(x, y):
            refuse(own, f"has {step[1:]}={x!r}, where its config has {y!r}")
    for x, y in zip(own.children(), plain.children(), strict=True):
        if isinstance(y.node, pz.ParameterValue):
            yield _weight(x, dict(y.node.value.named_shape)), y.node.value
        elif y.step == ".sublayers" or isinstance(y.node, pz.nn.Layer):
            yield from pairs_in_layer(x, y)
        elif y.parts:
            if type(x.node) is not type(y.node):
                refuse(x, f"is a {type(x.node).__name__}")
            yield from _pairs_in_parts(x, y)
        elif not _is_same_number(x.node, y.node):
            refuse(x, f"is {x.node!r}, where its config has {y.node!r}")


def _is_same_static(a: object, b: object) -> bool:
    """A pickle's RoPE frequencies from another processor can differ in the last bit."""
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same_static, a, b))
    if type(a) is float and type(b) is float:
        return math.isclose(a, b, rel_tol=1e-14)
    return a == b


def _is_same_number(a: Any, b: Any) -> bool:
    is_number = is_array(a) or isinstance(a, (int, float))
    return is_number and np.array_equal(a, b)


def _weight(place: Place, axes: dict[str, int]) -> NamedArrayBase:
    if not isinstance(place.node, (pz.Parameter, pz.ParameterValue)):
        refuse(place, f"is a {type(place.node).__name__}, and not a parameter")
    value = place.node.value
    shape = dict(getattr(value, "named_shape", {}))
    if shape != axes or value.positional_shape:
        refuse(place, f"has the shape {shape}, where its config has {axes}")
    if not jnp.issubdtype(value.dtype, np.floating) or value.dtype.itemsize < 2:
        refuse(place, f"has the dtype {value.dtype}")
    return value
