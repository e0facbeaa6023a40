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

from ..._base.errors import brief
from ..._edits.after import AfterLayer
from ..._tree.flatten import is_array
from ..._tree.places import Place
from ..._wrappers.access import is_plain_wrapper
from .._sites.layers import Site

_REFUSAL = """\
The model cannot be saved, because {} {}.
A checkpoint holds only a config and weights. Fold the edit into the weights or take \
it out, or store the whole model with `pickle`."""
_CHAINS = AfterLayer, pz.nn.Affine, pz.nn.Identity, pz.nn.Sequential, list, tuple

Pair = tuple[NamedArrayBase, NamedArrayBase]
"""A weight's value, and that of the plain model's parameter in its place."""


def refuse(place: Place, why: str) -> NoReturn:
    raise ValueError(_REFUSAL.format(place.path or "it", why))


def _steps(place: Place) -> Iterator[Place]:
    """The layers that run in turn, without those that only hold others."""
    cls = type(place.node)
    children = place.children()
    if issubclass(cls, Site):  # A part that it has taken in runs before its edits.
        children.reverse()
    elif not (cls in _CHAINS or is_plain_wrapper(place.node)):
        yield place
        return
    for child in children:
        yield from _steps(child)


def pairs_in_layer(actual: Place, plain: Place) -> Iterator[Pair]:
    """Pairs the weights in one of the user's layers with those in the plain one."""
    for step, plain_step in itertools.zip_longest(_steps(actual), _steps(plain)):
        if step is None:
            refuse(actual, f"lacks {_a_kind_of(plain_step)}")
        if plain_step is None or type(step.node) is not type(plain_step.node):
            expected = "nothing" if plain_step is None else _a_kind_of(plain_step)
            refuse(step, f"is {_a_kind_of(step)}, where its config has {expected}")
        yield from _pairs_in_parts(step, plain_step)


def _a_kind_of(place: Place) -> str:
    return f"a {type(place.node).__name__}"


def _pairs_in_parts(actual: Place, plain: Place) -> Iterator[Pair]:
    """Pairs the weights in two nodes of one class, and compares all else in them."""
    parts = actual.parts
    plain_parts = plain.parts
    if not (parts and plain_parts and len(parts.children) == len(plain_parts.children)):
        refuse(actual, "has other parts than its config calls for")
    statics = zip(
        parts.kind.static_steps, parts.statics, plain_parts.statics, strict=False
    )
    for step, value, expected in statics:
        if not _is_same_static(value, expected):
            refuse(
                actual,
                f"has {step[1:]}={brief(value)}, where its config has {expected!r}",
            )
    for child, plain_child in zip(actual.children(), plain.children(), strict=True):
        expected = plain_child.node
        if isinstance(expected, pz.ParameterValue):
            yield _weight(child, dict(expected.value.named_shape)), expected.value
        elif plain_child.step == ".sublayers" or isinstance(expected, pz.nn.Layer):
            yield from pairs_in_layer(child, plain_child)
        elif expected is None:  # An optional part that the family does without.
            if child.node is not None:
                refuse(child, f"is {_a_kind_of(child)}, where its config has nothing")
        elif plain_child.parts:
            if type(child.node) is not type(expected):
                refuse(child, f"is {_a_kind_of(child)}")
            yield from _pairs_in_parts(child, plain_child)
        elif not _is_same_number(child.node, expected):
            refuse(child, f"is {brief(child.node)}, where its config has {expected!r}")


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
        refuse(place, f"is {_a_kind_of(place)}, and not a parameter")
    value = place.node.value
    shape = dict(getattr(value, "named_shape", {}))
    if shape != axes or value.positional_shape:
        refuse(place, f"has the shape {shape}, where its config has {axes}")
    if not jnp.issubdtype(value.dtype, np.floating) or value.dtype.itemsize < 2:
        refuse(place, f"has the dtype {value.dtype}")
    return value
