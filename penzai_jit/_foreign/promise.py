"""What foreign code is expected to return, and the check that it did."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._backends.pytorch.weights import Slot
from .._base.errors import TURN_ON_X64
from .._interop.libraries.base import Array, Library
from .._tree import nodes

_SCALARS = (bool, int, float, complex, np.generic)


def _parts(node: Any) -> nodes.Parts | None:
    """As `nodes.split`, also for Hugging Face's outputs and torch's named results."""
    if parts := nodes.split(node):
        return parts
    if isinstance(node, Mapping):
        return nodes.split(dict(node))
    return nodes.split(tuple(node)) if isinstance(node, tuple) else None


def take_leaves(
    tree: Any, is_leaf: Callable[[Any], bool], path: str = ""
) -> tuple[Any, list[tuple[str, Any]]]:
    """`tree` with a `Slot` for each chosen leaf, and those leaves with their paths."""
    found: list[tuple[str, Any]] = []

    def visit(node: Any, path: str) -> Any:
        if is_leaf(node):
            found.append((path, node))
            return Slot(len(found) - 1)
        if (parts := _parts(node)) is None:
            return node
        kind, meta, children = parts
        steps = nodes.child_steps(kind, meta, len(children))
        pairs = zip(children, steps, strict=True)
        return kind.join(meta, [visit(child, path + step) for child, step in pairs])

    return visit(tree, path), found


def is_result_leaf(node: Any) -> bool:
    return node is not None and _parts(node) is None


def as_array(lib: Library, x: Any, path: str) -> Array:
    if isinstance(x, _SCALARS) or (lib.name == "numpy" and isinstance(x, jax.Array)):
        x = np.asarray(x)
        x = lib.exposed(lib.from_numpy(x), x.dtype)
    dtype = lib.dtype_of(x)
    if dtype is None or dtype.kind in "OSUmM":
        raise TypeError(
            f"The {path} is a {type(x).__name__}, but must be a {lib.name} array of "
            "numbers.\nReturn arrays, alone or in tuples, lists and dicts."
        )
    return x


def type_of(lib: Library, x: Array) -> Any:
    """The JAX type of an exposed array."""
    dtype = lib.dtype_of(x)
    assert dtype is not None
    canonical = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
    return jax.core.ShapedArray(tuple(x.shape), canonical)


def to_stored(
    lib: Library, x: Array, aval: Any, path: str, advice: str, exact: Any = None
) -> Array:
    """Checks one array against `aval`, and narrows it to that dtype.

    Args:
        exact: The dtype that it must have. By default a 64-bit one may stand for the
            32-bit one, as it does when it is passed to JAX.
    """
    x = as_array(lib, x, path)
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
    """The structure and types of a result.

    Attributes:
        template: The result with a `Slot` for each array.
        avals: Their types in one call of the foreign code.
        advice: What to do if a result is different.
        declared: Their exact dtypes, if the user gave them.
    """

    template: Any
    avals: Sequence[Any]
    advice: str
    declared: Sequence[Any] | None = None

    @classmethod
    def like(cls, lib: Library, result: Any) -> "Promise":
        template, leaves = take_leaves(result, is_result_leaf, "result")
        avals = [type_of(lib, as_array(lib, x, path)) for path, x in leaves]
        advice = (
            "That was learned from an earlier or trial run. The types of the result "
            "may depend only on those of the arguments; `out_like` can declare them."
        )
        return cls(template, avals, advice)

    def leaves(self, result: Any) -> list[tuple[str, Any]]:
        """The result's leaves with their paths, in the order of the slots."""
        return list(matched(self.template, result, "result", self.advice))

    def check(self, lib: Library, result: Any, avals: Sequence[Any]) -> list[Array]:
        exact = self.declared or [None] * len(avals)
        triples = zip(self.leaves(result), avals, exact, strict=True)
        return [
            to_stored(lib, x, aval, path, self.advice, dtype)
            for (path, x), aval, dtype in triples
        ]


def matched(
    template: Any, tree: Any, path: str, advice: str
) -> Iterator[tuple[str, Any]]:
    """What `tree` has at each slot. Lists pass for tuples, and dicts in any order."""
    if type(template) is Slot:
        yield path, tree
        return
    expected, actual = _children(template), _children(tree)
    if expected is None:
        return
    if actual is None or expected.keys() != actual.keys():
        found = f"a {type(tree).__name__}" if actual is None else f"{list(actual)}"
        raise ValueError(
            f"The {path} should have the parts {list(expected)}, but is "
            f"{found}.\n{advice}"
        )
    for step, child in expected.items():
        yield from matched(child, actual[step], path + step, advice)


def _children(node: Any) -> dict[str, Any] | None:
    parts = nodes.split(tuple(node)) if isinstance(node, tuple) else _parts(node)
    if parts is None:
        return None
    steps = nodes.child_steps(parts[0], parts[1], len(parts[2]))
    return dict(zip(steps, parts[2], strict=True))
