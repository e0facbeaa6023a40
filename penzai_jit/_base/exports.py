"""Gives objects the names by which pickles find them."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def named_in(module: str) -> Callable[[T], T]:
    """Makes pickles name a public `module`, so that the definition is free to move."""

    def rename(definition: T) -> T:
        definition.__module__ = module
        return definition

    return rename


public = named_in("penzai_jit")
pickled = named_in("penzai_jit.pickled")
