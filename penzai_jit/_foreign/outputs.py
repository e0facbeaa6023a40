"""What foreign code is expected to return, and the check that it did."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base.aliases import Aval, Avals
from .._base.errors import TURN_ON_X64
from .._interop.libraries.base import Library, Stored
from .._tree import nodes
from .._tree.flatten import Flattener
from .._tree.nodes import Parts
from .._tree.places import Place, Split
from .._tree.templates import Slot, filled, take_leaves

_SCALARS = (bool, int, float, complex, np.generic)
_DECLARED = "Make the result agree with `out_like`, or correct `out_like`."
_GUESSED = """\
The result is {}, but {} was expected.
Its types may depend only on the arguments' types. Where a call has no real values, as \
under `jax.jit`, they are assumed or come from a trial. Declare them with `out_like`."""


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
    cache_class = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    if isinstance(x, cache_class):
        raise TypeError(
            f"{what} is a {type(x).__name__}, which a JAX program cannot hold.\nCall "
            "the layer with `use_cache=False` and no `past_key_values`, or set "
            "`module.config.use_cache = False` before converting it."
        )


def is_sparse(x: object) -> bool:
    return "sparse" in str(getattr(x, "layout", ""))


def as_array(lib: Library, x: Any, path: str) -> Stored:
    """What foreign code returned at `path`, as one of its library's arrays."""
    if isinstance(x, _SCALARS) or (lib.name == "numpy" and isinstance(x, jax.Array)):
        x = np.asarray(x)
        x = lib.exposed(lib.from_numpy(x), x.dtype)
    dtype = lib.dtype_of(x)
    refuse_cache(x, f"The {path}")
    if dtype is None or dtype.kind in "OSUmM" or is_sparse(x):
        raise TypeError(
            f"The {path} is a {type(x).__name__}, but must be a dense {lib.name} array "
            "of numbers.\nReturn arrays, alone or in tuples, lists and dicts."
        )
    return x


def to_stored(
    lib: Library, leaf: Place, aval: Aval, *, advice: str, exact: np.dtype | None = None
) -> Stored:
    """Checks one array against `aval`, and narrows it to that dtype.

    Without an `exact` dtype, a 64-bit one may stand for the 32-bit one, as in JAX.
    """
    x = as_array(lib, leaf.node, leaf.path)
    path = leaf.path
    actual = lib.dtype_of(x)
    assert actual is not None
    wanted = aval.dtype if exact is None else exact
    # torch's integers are int64 even where they went in as int32.
    is_lenient = exact is None or (lib.name == "torch" and wanted == np.int32)
    is_doubled = actual.itemsize == 2 * wanted.itemsize and actual.itemsize >= 8
    is_wide = actual.kind == wanted.kind and is_doubled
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


class Result(NamedTuple):
    """What foreign code returned, with copies of its arrays, which it may reuse."""

    template: object
    arrays: list[Stored]

    @classmethod
    def of(cls, lib: Library, result: object) -> "Result":
        template, leaves = take_results(result)
        arrays: list[Any] = [as_array(lib, leaf.node, leaf.path) for leaf in leaves]
        if lib.name == "torch":
            arrays = [x.detach() for x in arrays]
        return cls(template, list(map(lib.copy, arrays)))


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """The structure and types of the result for one element of a batch."""

    template: object = dataclasses.field(compare=False)  # With a `Slot` for each array.
    avals: tuple[Aval, ...]
    declared: tuple[np.dtype, ...] | None = None  # Exact dtypes, if the user gave them.
    structure: object = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        vars(self)["structure"] = Flattener().tree(self.template)

    def __str__(self) -> str:
        return str(filled(self.template, [x.str_short() for x in self.avals]))

    @classmethod
    def like(cls, lib: Library, result: Result, size: int | None) -> "OutputSpec":
        """The spec of a result, whose first axis is a batch if that has a `size`."""
        avals = []
        for x in result.arrays:
            shape = tuple(x.shape)
            dtype = lib.dtype_of(x)
            if size is not None and shape[:1] != (size,):
                raise ValueError(
                    f"The code was given a batch of {size}, but returns the shape "
                    f"{shape}.\nKeep the first axis, or pass batched=False."
                )
            assert dtype is not None
            canonical = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
            avals.append(Aval(shape if size is None else shape[1:], canonical))
        return cls(result.template, tuple(avals))

    def correction(
        self, lib: Library, result: Result, size: int | None
    ) -> "OutputSpec | None":
        """The right spec, if this one is a wrong guess."""
        if self.declared is not None:
            return None
        actual = self.like(lib, result, size)
        return None if actual == self else actual

    def mismatch(self, actual: "OutputSpec") -> str:
        return _GUESSED.format(actual, self)

    def leaves(self, result: object) -> list[Place]:
        """A result's leaves, in the order of the slots."""
        return matched(self.template, result, path="result", advice=_DECLARED)

    def stored(self, lib: Library, result: Result, avals: Avals) -> list[Stored]:
        exact: Sequence[np.dtype | None] = self.declared or (None,) * len(avals)
        leaves = self.leaves(filled(result.template, result.arrays))
        return [
            to_stored(lib, leaf, aval, advice=_DECLARED, exact=dtype)
            for leaf, aval, dtype in zip(leaves, avals, exact, strict=True)
        ]


def matched(template: object, tree: object, *, path: str, advice: str) -> list[Place]:
    """What `tree` has at each slot. Lists pass for tuples, and dicts in any order."""

    def split(node: object) -> Parts | None:
        return split_result(tuple(node) if isinstance(node, tuple) else node)

    def visit(expected: Place, actual: Place) -> Iterator[Place]:
        if type(expected.node) is Slot:
            yield actual
        elif expected.parts:
            steps = list(expected.parts.steps())
            children = {child.step: child for child in actual.children()}
            if actual.parts is None or children.keys() != set(steps):
                shown = (
                    [*children] if actual.parts else f"a {type(actual.node).__name__}"
                )
                raise ValueError(
                    f"The {actual.path} should have the parts {steps}, but is "
                    f"{shown}.\n{advice}"
                )
            for child in expected.children():
                yield from visit(child, children[child.step])

    return list(visit(Place(template, split=split), Place(tree, path, split)))
