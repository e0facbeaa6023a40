"""The interface by which a feature's own classes plug into the core.

The core knows nothing of edits, language models or translated modules. Where it must
treat one of their classes in a special way, that class inherits `Feature`. It then
declares its roles, and overrides the methods that concern it:

    class Tap(Feature, pz.nn.Layer):
        _feature_roles = FeatureRole.WHOLE_RESULT | FeatureRole.PER_POSITION

All the names are private, because wrappers forward public ones to the model.
"""

import enum
from collections.abc import Callable
from typing import ClassVar, TypeGuard

from .aliases import Args, Kwargs


class FeatureRole(enum.Flag):
    """A fact about a class that the core could not work out for itself."""

    NONE = 0

    BLOCK = enum.auto()
    """The layer is a repeated block, so `regions="auto"` makes it a region."""

    PLACEHOLDER = enum.auto()
    """The layer marks a place for edits. While `_is_idle` is true it is no region.

    While `_is_region` is true it is one, inside a block too.
    """

    TRANSPARENT = enum.auto()
    """A model puts the layer around another one while it runs.

    A block that was rebuilt to hold it still counts as the region that it was.
    """

    TRANSLATED = enum.auto()
    """The layer was translated from torch.

    Its field `name` is a label, so that equal blocks share a trace. Like a user's code,
    it can tell whether two of its arguments are one array.
    """

    RUNS_MODULE = enum.auto()
    """The layer runs a Linen module of any class, and hands it values but no nodes."""

    SEES_BATCH = enum.auto()
    """The layer needs to know of a `jax.vmap` around its region."""

    PER_POSITION = enum.auto()
    """The layer works on each token position alone, and alike at any length."""

    RECURRENT = enum.auto()
    """The layer carries a state from token to token, alike at any length.

    It skips padding, which it finds in the token positions.
    """

    GROUP = enum.auto()
    """The layer calls those that it holds, and combines their results by position."""

    WHOLE_RESULT = enum.auto()
    """In `pj.after` the layer gets all of a result, and a parent must not notice it."""

    FIRST_ENTRY = enum.auto()
    """The object is a result like a tuple, which `pj.after` edits by `_with_first`."""

    CALLS_BODY = enum.auto()
    """The layer does nothing with the blocks in its `body` but call them.

    It may make exceptions, in `_looks_into`.
    """

    STAND_IN = enum.auto()
    """The layer stands for a block that none of its parents needs to look into."""

    PURE_METHODS = enum.auto()
    """The object's methods have no side effects, so a compiled measure may use it."""


class Feature:
    """The base class of objects that the core treats in a special way."""

    __slots__ = ()
    _feature_roles: ClassVar[FeatureRole] = FeatureRole.NONE

    def _is_idle(self) -> bool:
        """Whether a `PLACEHOLDER` holds no edit."""
        return False

    def _is_region(self) -> bool:
        """Whether a `PLACEHOLDER` holds an edit that is to be compiled on its own."""
        return False

    def _joins_parent(self, args: Args) -> bool:
        """Whether a region is better left in its parent's program for these inputs."""
        return False

    def _with_first(self, edit: Callable[[object], object]) -> object:
        """A copy of a `FIRST_ENTRY` result, in which `edit` has replaced that entry."""
        raise NotImplementedError

    def _node_class(self) -> type:
        """The class that the layer counts as, when regions are chosen."""
        return type(self)

    def _stands_for(self) -> object:
        """The layer that this one passes for, when a parent tests `isinstance`."""
        return self

    def _looks_into(self, block: object) -> bool:
        """Whether a `CALLS_BODY` layer must see this block, and any equal one."""
        return False

    def _steps_to_chain(self) -> list[str] | None:
        """The path to a chain of blocks in it, where its code expects stand-ins."""
        return None

    def _check_edit(self) -> None:
        """Raises an error if an edit after this layer would never run."""

    def _with_checked_arguments(self, args: Args, kwargs: Kwargs) -> object:
        """The model for a tool to call with these arguments, or an error for them.

        A tool has the real values, which the compiled call cannot look at.
        """
        return self


def is_feature(node: object) -> TypeGuard[Feature]:
    """Like `isinstance`, but it does not read `__class__`, which some layers fake."""
    return issubclass(type(node), Feature)


def has_role(cls: type, role: FeatureRole) -> bool:
    return issubclass(cls, Feature) and role in cls._feature_roles
