"""`Jitted` for Penzai's V1 API (`penzai.deprecated.v1`)."""

from ._wrappers.v1_jitted import Jitted

__all__ = ["Jitted"]
