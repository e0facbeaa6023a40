"""Names the places in a call the way a user would write them."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._base.aliases import Args, Kwargs
from .nodes import Parts
from .places import Place
from .specs import (
    ARRAY,
    ATOM,
    FLOAT,
    NAMED,
    NODE,
    STATIC,
    VARIABLE,
    VIEW,
    Spec,
    float_value,
)

Root = tuple[str, Any]


def argument_names(count: int, keywords: Sequence[str]) -> list[str]:
    positional = ["argument"] if count == 1 else [f"argument {i}" for i in range(count)]
    return positional + [f"argument {name}" for name in keywords]


def places_in_call(
    path: str, body: object, args: Args, kwargs: Kwargs
) -> Iterator[Place]:
    """Every place in the body, which is at `path`, and then in the arguments."""
    names = [path, *argument_names(len(args), list(kwargs))]
    for name, tree in zip(names, [body, *args, *kwargs.values()], strict=True):
        yield from Place(tree, name).walk()


class _Opaque:
    def __repr__(self) -> str:
        return "..."


def key_value(token: Spec) -> Any:
    """A dict key as far as its token tells."""
    if token[0] is ATOM:
        return token[2]
    return float_value(token) if token[0] is FLOAT else _Opaque()


def spec_parts(spec: Spec) -> tuple[list[tuple[str, Spec]], list[tuple[str, Spec]]]:
    """The steps and specs of a node's static values, and those of its children."""
    _, kind, meta, children = spec
    keys = [key_value(token) for token in meta] if kind.keyed else ()
    static_steps = kind.static_steps + (".keys()",) * (
        len(meta) - len(kind.static_steps)
    )
    steps = Parts(kind, keys, children).steps()
    return (
        list(zip(static_steps, meta, strict=True)),
        list(zip(steps, children, strict=True)),
    )


def walk(spec: Spec, path: str) -> Iterator[tuple[str, Spec]]:
    """Every part of a spec with its path, in the order of flattening."""
    yield path, spec
    if spec[0] is NODE or spec[0] is VARIABLE:
        for part in spec_parts(spec):
            for step, child in part:
                yield from walk(child, path + step)


def _paths_of(roots: Sequence[Root], tags: tuple[str, ...]) -> list[str]:
    return [
        path
        for root, spec in roots
        for path, part in walk(spec, root)
        if part[0] in tags
    ]


def array_paths(roots: Sequence[Root]) -> list[str]:
    return _paths_of(roots, (ARRAY, NAMED, VIEW))


def static_paths(roots: Sequence[Root]) -> list[str]:
    return _paths_of(roots, (STATIC,))
