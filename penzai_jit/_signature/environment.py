"""Keys a trace by the environment variables that its code has read."""

import functools
import hashlib
import os
from collections.abc import Iterable

from .guard import Guard
from .stamps import Origin, Secret


def origin_of(name: str | None) -> str:
    return "the environment" if name is None else f"environment variable {name}"


def _value_of(name: str | None) -> object:
    return sorted(os.environ.items()) if name is None else os.environ.get(name)


def _still_has(name: str | None, value: object) -> bool:
    return _value_of(name) == value


def _stamp(value: object) -> Secret:
    return Secret(hashlib.sha256(repr(value).encode()).digest())


def stamp_of(name: str | None) -> Secret:
    """The stamp of one variable as it is now, or for None, that of all of them."""
    return _stamp(_value_of(name))


def stamps_of(names: Iterable[str | None], guard: Guard) -> dict[Origin, Secret]:
    """The stamps of some variables, which the guard will then check."""
    stamps: dict[Origin, Secret] = {}
    for name in sorted(names, key=origin_of):
        value = _value_of(name)
        guard.probe(os.environ, functools.partial(_still_has, name, value))
        stamps[origin_of(name)] = _stamp(value)
    return stamps
