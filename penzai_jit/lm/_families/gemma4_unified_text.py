"""The text model of a unified Gemma 4, which has no experts or per-layer inputs."""

from .gemma4_text import ACCEPTS, OVERFLOWS_FLOAT16, build

__all__ = ["ACCEPTS", "OVERFLOWS_FLOAT16", "build"]
