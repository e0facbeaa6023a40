from .hub import publish

__all__ = ["publish"]
