"""Moves between Linen's nested dicts of variables and flat ones of Penzai's."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from penzai import pz

from .scopes import Names

PARAMS = "params"

ScopeData = Any
"""Penzai's `unflaxify.InterceptedFlaxScopeData`: the variables that one layer holds."""


class Address(NamedTuple):
    """Where Linen keeps a variable: its collection, then modules' names and its own."""

    collection: str
    names: Names

    def is_under(self, path: Names) -> bool:
        return len(self.names) > len(path) and self.names[: len(path)] == path

    def relative_to(self, path: Names) -> "Address":
        return Address(self.collection, self.names[len(path) :])

    def __str__(self) -> str:
        return f"{'.'.join(self.names)!r} in {self.collection!r}"


Flat = dict[Address, Any]


def flattened(collections: Mapping[str, Any], path: Names = ()) -> Flat:
    """The entries of nested dicts, which belong to the module at `path`."""
    return {
        Address(collection, names): value
        for collection, entries in collections.items()
        for names, value in _entries(entries, path)
    }


def _entries(nest: Mapping[str, Any], path: Names) -> Iterator[tuple[Names, object]]:
    for name, value in nest.items():
        if isinstance(value, Mapping):
            yield from _entries(value, (*path, name))
        else:
            yield (*path, name), value


def nested(flat: Flat) -> dict[str, Any]:
    collections: dict[str, Any] = {}
    for address, value in flat.items():
        *parents, name = address.names
        nest = collections.setdefault(address.collection, {})
        for parent in parents:
            nest = nest.setdefault(parent, {})
        nest[name] = value
    return collections


def as_penzais(address: Address, value: object, *, is_written: bool) -> object:
    """What a tree holds for a Linen variable."""
    name = ".".join(address.names)  # Blocks share a trace only if labels are text.
    if address.collection == PARAMS:
        return pz.Parameter(value=value, label=name)
    if is_written:
        return pz.StateVariable(value=value, label=f"{address.collection}:{name}")
    return value


_HOLDERS = (pz.Parameter, pz.ParameterValue, pz.StateVariable, pz.StateVariableValue)
_SLOTS = (pz.ParameterSlot, pz.StateVariableSlot)
_NO_RNGS = frozenset[str]()


def value_of(held: Any) -> Any:
    """Penzai's own slots raise an error here, which says how to bind them."""
    return held.value if isinstance(held, (*_HOLDERS, *_SLOTS)) else held


def values_of(variables: Flat) -> Flat:
    """The current values. A state variable holds None until Linen has created it."""
    values = {address: value_of(held) for address, held in variables.items()}
    return {
        address: value
        for address, value in values.items()
        if value is not None or variables[address] is None
    }


def as_scope_data(variables: Flat, mutable: Names) -> ScopeData | None:
    from penzai.toolshed import unflaxify

    if not variables:
        return None
    collections = nested(variables)
    parameters = collections.pop(PARAMS, {})
    return unflaxify.InterceptedFlaxScopeData(
        parameters=parameters,
        variables={name: x for name, x in collections.items() if name in mutable},
        immutable_variables={
            name: x for name, x in collections.items() if name not in mutable
        },
        rng_names=_NO_RNGS,  # Linen derives the keys, so that they are `apply`'s.
    )


def held_in(data: ScopeData | None, path: Names) -> Flat:
    """The variables of a layer that runs the module at `path`."""
    if data is None:
        return {}
    collections = {PARAMS: data.parameters} | data.variables | data.immutable_variables
    return flattened(collections, path)
