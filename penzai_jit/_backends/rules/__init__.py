"""The built-in rules. Importing a module enters its rules in the table."""

from ..table import RULES
from . import (
    casts,
    contractions,
    control,
    elementwise,
    host,
    indexing,
    integers,
    linalg,
    random,
    reductions,
    shapes,
    sorting,
    special,
    windows,
)

TOPICS = (
    elementwise,
    integers,
    special,
    casts,
    shapes,
    indexing,
    reductions,
    sorting,
    contractions,
    windows,
    linalg,
    random,
    control,
    host,
)

RUN_EVERY_TIME = frozenset([*host.PRIMITIVES, "cond", "scan", "while"])
"""What must not be computed ahead of a call, even from constants."""

__all__ = ["RULES", "RUN_EVERY_TIME", "TOPICS"]
