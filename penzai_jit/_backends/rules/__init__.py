"""The built-in rules. Importing a module enters its rules in the table."""

from ..table import RULES, TOPICS
from . import (  # noqa: F401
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
    samplers,
    shapes,
    sorting,
    special,
    windows,
)

RUN_EVERY_TIME = frozenset([*host.PRIMITIVES, "cond", "scan", "while"])
"""What must not be computed ahead of a call, even from constants."""

__all__ = ["RULES", "RUN_EVERY_TIME", "TOPICS"]
