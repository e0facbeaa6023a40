"""The table from ATen operations to JAX. Importing a file here adds its rules."""

from . import (  # noqa: F401
    elementwise,
    indexing,
    linalg,
    norms,
    ordering,
    products,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)
from .bounds import KnownBounds
from .integers import apply
from .table import OPERATIONS

__all__ = ["OPERATIONS", "KnownBounds", "apply"]
