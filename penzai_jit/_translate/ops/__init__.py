"""The table from ATen operations to JAX. Importing a file here adds its rules."""

from . import (  # noqa: F401
    elementwise,
    indexing,
    norms,
    products,
    recurrent,
    reductions,
    shapes,
    windows,
)
from .table import OPERATIONS, apply

__all__ = ["OPERATIONS", "apply"]
