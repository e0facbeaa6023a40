"""What foreign code is expected to return, and the check that it did."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._base.aliases import Aval, Avals
from .._base.errors import TURN_ON_X64
from .._interop.libraries.base import Library, Stored
from .._tree import nodes
from .._tree.nodes import Parts
from .._tree.places import Place, Split
from .._tree.templates import Slot, take_leaves

_SCALARS = (bool, int, float, complex, np.generic)


def split_result(node: object) -> Parts | None:
    """As `nodes.split`, also for Hugging Face's outputs and torch's named results."""
    if parts := nodes.split(node):
        return parts
    if isinstance(node, Mapping):
        return nodes.split(dict(node))
    return nodes.split(tuple(node)) if isinstance(node, tuple) else None


def take_results(tree: object, split: Split = split_result) -> tuple[Any, list[Place]]:
    """A template of what foreign code returned or will return, and its leaves."""
    return take_leaves(Place(tree, "result", split), lambda leaf: leaf is not None)


def refuse_cache(x: object, what: str) -> None:
    """A cache of Hugging Face's is changed in place, and grows."""
    if isinstance(x, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())):
        raise TypeError(
            f"{what} is a {type(x).__name__}, which a JAX program cannot hold.\nCall "
            "the layer with `use_cache=False` and no `past_key_values`, or set "
            "`module.config.use_cache = False` before converting it."
        )


def as_array(lib: Library, x: Any, path: str) -> Stored:
    if isinstance(x, _SCALARS) or (lib.name == "numpy" and isinstance(x, jax.Array)):
        x = np.asarray(x)
        x = lib.exposed(lib.from_numpy(x), x.dtype)
    dtype = lib.dtype_of(x)
    refuse_cache(x, f"The {path}")
    if dtype is None or dtype.kind in "OSUmM":
        raise TypeError(
            f"The {path} is a {type(x).__name__}, but must be a {lib.name} array of "
            "numbers.\nReturn arrays, alone or in tuples, lists and dicts."
        )
    return x


def type_of(lib: Library, x: Stored) -> Aval:
    """The JAX type of an exposed array."""
    dtype = lib.dtype_of(x)
    assert dtype is not None
    canonical = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
    return Aval(tuple(x.shape), canonical)


def to_stored(
    lib: Library, leaf: Place, aval: Aval, advice: str, exact: np.dtype | None = None
) -> Stored:
    """Checks one array against `aval`, and narrows it to that dtype.

    Without an `exact` dtype, a 64-bit one may stand for the 32-bit one, as in JAX.
    """
    x, path = as_array(lib, leaf.node, leaf.path), leaf.path
    actual: Any = lib.dtype_of(x)
    wanted = aval.dtype if exact is None else exact
    # torch's integers are int64 even where they went in as int32.
    is_lenient = exact is None or (lib.name == "torch" and wanted == np.int32)
    is_wide = actual.kind == wanted.kind and actual.itemsize == 2 * wanted.itemsize >= 8
    fits = actual.newbyteorder("=") == wanted or (is_lenient and is_wide)
    if tuple(x.shape) != aval.shape or not fits:
        error = TypeError if tuple(x.shape) == aval.shape else ValueError
        raise error(
            f"The {path} has the shape {tuple(x.shape)} and dtype {actual}, but the "
            f"shape {aval.shape} and dtype {wanted} were expected.\n{advice}"
        )
    x = lib.stored(x, aval.dtype)
    narrow = lib.cast(x, lib.dtype(aval.dtype))
    if actual.kind in "iu" and actual != aval.dtype and (narrow != x).any():
        raise OverflowError(
            f"The {path} holds an integer that does not fit in {aval.dtype}.\nTurn on "
            f"{TURN_ON_X64}, or bring it into range."
        )
    return narrow


@dataclasses.dataclass(frozen=True)
class Promise:
    """The structure and types of a result."""

    template: object  # The result with a `Slot` for each array.
    avals: Avals  # Their types in one call of the foreign code.
    advice: str  # What to do if a result is different.
    declared: Sequence[np.dtype] | None = None  # Exact dtypes, if the user gave them.

    @classmethod
    def like(cls, lib: Library, result: object) -> "Promise":
        template, leaves = take_results(result)
        avals = [type_of(lib, as_array(lib, x.node, x.path)) for x in leaves]
        advice = (
            "That was learned from an earlier or trial run. The types of the result "
            "may depend only on those of the arguments; `out_like` can declare them."
        )
        return cls(template, avals, advice)

    def leaves(self, result: object) -> list[Place]:
        """The result's leaves, in the order of the slots."""
        return matched(self.template, result, "result", self.advice)

    def check(self, lib: Library, result: object, avals: Avals) -> list[Stored]:
        exact: Sequence[np.dtype | None] = self.declared or (None,) * len(avals)
        return [
            to_stored(lib, leaf, aval, self.advice, dtype)
            for leaf, aval, dtype in zip(self.leaves(result), avals, exact, strict=True)
        ]


def matched(template: object, tree: object, path: str, advice: str) -> list[Place]:
    """What `tree` has at each slot. Lists pass for tuples, and dicts in any order."""

    def split(node: object) -> Parts | None:
        return split_result(tuple(node) if isinstance(node, tuple) else node)

    def visit(expected: Place, actual: Place) -> Iterator[Place]:
        if type(expected.node) is Slot:
            yield actual
        elif expected.parts:
            steps = list(expected.parts.steps())
            given = {child.step: child for child in actual.children()}
            if actual.parts is None or given.keys() != set(steps):
                found = [*given] if actual.parts else f"a {type(actual.node).__name__}"
                raise ValueError(
                    f"The {actual.path} should have the parts {steps}, but is "
                    f"{found}.\n{advice}"
                )
            for child in expected.children():
                yield from visit(child, given[child.step])

    return list(visit(Place(template, split=split), Place(tree, path, split)))
