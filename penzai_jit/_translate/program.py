"""What one module's `forward` does, as data. Pickles hold these classes.

A forward works on numbered slots. Its steps fill them in turn, and never change one.
Nothing in it names the module or its place, so equal blocks have equal forwards.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Literal

from .._base.aliases import Args, Kwargs
from .._base.exports import pickled
from .._tree.specs import keyed_by_equality
from .sizes import Number
from .structure import Container, Template

Names = tuple[str, ...]
"""A path of torch's names."""


@pickled
@dataclasses.dataclass(frozen=True)
class ArrayType:
    """What a slot must hold. None stands for any size."""

    slot: int
    dtype: str
    shape: tuple[Number | None, ...]


@pickled
@dataclasses.dataclass(frozen=True)
class Condition:
    """Something that the export assumed of the shapes, and where the code did so."""

    test: Number
    source: str


@pickled
@dataclasses.dataclass(frozen=True)
class OperationCall:
    """A call of an operation of the table, which fills the slots `results`.

    An argument is a slot, a size, a literal, or a tuple of those for a list.
    """

    name: str
    args: Args
    kwargs: tuple[tuple[str, object], ...]
    results: tuple[int, ...]
    dtypes: tuple[str, ...]


@pickled
@dataclasses.dataclass(frozen=True)
class Access:
    """Fills a slot from the layer's tree, or with "write" sets a variable from it."""

    kind: Literal["module", "weight", "constant", "write"]
    path: Names
    slot: int
    shape: tuple[int, ...] = ()


@pickled
@dataclasses.dataclass(frozen=True)
class ModuleCall:
    """A call of the layer in the slot `layer`.

    Values can also pass between two modules outside arguments and results: through an
    attribute, a cache or a write in place. Those are `sent` and `received`.
    """

    layer: int
    path: Names
    forward: str  # The digest of the forward that the export saw.
    args: Container
    kwargs: Container
    result: Template
    types: tuple[ArrayType, ...]
    sent: tuple[Number, ...]
    received: tuple[int, ...]


@pickled
@dataclasses.dataclass(frozen=True)
class CustomGradient:
    """Gives the outputs of a `torch.autograd.Function` its own derivative.

    `steps` lead from the slots `cotangents` to `gradients`, one for each input, and may
    read the slots `saved`. They are None if `backward` could not be exported.
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    results: tuple[int, ...]
    saved: tuple[int, ...]
    cotangents: tuple[int, ...]
    steps: "tuple[ForwardStep, ...] | None"
    gradients: tuple[int | None, ...]


ForwardStep = OperationCall | Access | ModuleCall | CustomGradient


def _digest(value: object) -> str:
    """Unlike `==`, a repr tells 1 from 1.0 and 0.0 from -0.0, and NaN equals NaN."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


@pickled
@dataclasses.dataclass(frozen=True)
class Forward:
    """One way in which a module ran. `received` and `sent` are as for `ModuleCall`."""

    arguments: Container
    types: tuple[ArrayType, ...]
    conditions: tuple[Condition, ...]
    steps: tuple[ForwardStep, ...]
    result: Template
    received: tuple[int, ...]
    sent: tuple[Number, ...]

    @functools.cached_property
    def digest(self) -> str:
        return _digest(self)


@keyed_by_equality
@pickled
class Forwards:
    """All the ways in which a module ran, and how it names its arguments."""

    __slots__ = ("_digest", "defaults", "parameters", "variants")

    def __init__(
        self, parameters: Names, defaults: Kwargs, variants: Sequence[Forward]
    ) -> None:
        self.parameters = parameters
        self.defaults = defaults
        self.variants = tuple(variants)
        digests = [forward.digest for forward in variants]
        self._digest = _digest((parameters, defaults, digests))

    def __eq__(self, other: object) -> bool:
        return type(other) is Forwards and other._digest == self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[type, Args]:
        return Forwards, (self.parameters, self.defaults, self.variants)

    def __repr__(self) -> str:
        return f"<forward {self._digest[:8]}>"

    def by_name(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """The arguments that are not at their defaults, however they were passed."""
        extra = range(len(args) - len(self.parameters))
        names = [*self.parameters, *(f"args[{i}]" for i in extra)]
        named = dict(zip(names, args, strict=False))
        for name in named.keys() & kwargs.keys():
            raise TypeError(f"The argument {name!r} was given twice.")
        return {
            name: value
            for name, value in (named | kwargs).items()
            if not is_same_literal(value, self.defaults.get(name, ...))
        }


def is_same_literal(a: object, b: object) -> bool:
    return type(a) is type(b) and b is not ... and repr(a) == repr(b)
