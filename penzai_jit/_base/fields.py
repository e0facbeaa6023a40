"""Declares the static fields of our Penzai dataclasses."""

import dataclasses
from typing import Any


def static_field(
    *, default: object = dataclasses.MISSING, kw_only: bool = False
) -> Any:
    """Declares a field that is part of a node's structure, and no child of it."""
    return dataclasses.field(
        default=default,
        kw_only=kw_only,
        metadata={"pytree_node": False},
    )


def option(default: object) -> Any:
    """Declares a layer's option: a static field that is passed by keyword."""
    return static_field(default=default, kw_only=True)
