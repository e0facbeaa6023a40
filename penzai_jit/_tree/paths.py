"""Names the places in a call and in its specs the way a user would write them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from .._base.aliases import Args, Kwargs
from .nodes import Parts
from .places import Place
from .specs import STATIC, ArraySpec, Atom, NodeSpec, Spec

Roots = Sequence[tuple[str, Spec]]
"""The path and the spec of each of a call's trees."""


def argument_names(count: int, keywords: Iterable[str]) -> list[str]:
    positional = ["argument"] if count == 1 else [f"argument {i}" for i in range(count)]
    return positional + [f"argument {name}" for name in keywords]


def roots_of_call(path: str, body: object, args: Args, kwargs: Kwargs) -> list[Place]:
    """The body, which is at `path`, and then the arguments."""
    names = [path, *argument_names(len(args), kwargs)]
    return list(map(Place, [body, *args, *kwargs.values()], names))


def places_in_call(
    path: str, body: object, args: Args, kwargs: Kwargs
) -> Iterator[Place]:
    for root in roots_of_call(path, body, args, kwargs):
        yield from root.walk()


class _Unknown:
    """Prints as `...` in a path, for a dict key that a spec does not hold."""

    def __repr__(self) -> str:
        return "..."


def key_value(key: object) -> object:
    """A dict key as far as its spec or stamp tells."""
    return key.value if isinstance(key, Atom) else _Unknown()


def split_spec(spec: Spec) -> Parts | None:
    """Takes a spec apart, so that a walk over it has the paths of its tree."""
    if not isinstance(spec, NodeSpec):
        return None
    return Parts(spec.kind, list(map(key_value, spec.statics)), spec.children)


def statics_of(spec: NodeSpec) -> list[tuple[str, Spec]]:
    """The path step and the spec of each of a node's statics."""
    steps = itertools.chain(spec.kind.static_steps, itertools.repeat(".keys()"))
    return list(zip(steps, spec.statics, strict=False))


def _places(roots: Roots) -> list[Place]:
    return [
        place for path, spec in roots for place in Place(spec, path, split_spec).walk()
    ]


def array_places(roots: Roots) -> list[Place]:
    """The place of each array, in the order of flattening."""
    return [place for place in _places(roots) if isinstance(place.node, ArraySpec)]


def static_paths(roots: Roots) -> list[str]:
    """The path of each static that is not an atom, in the order of flattening."""
    paths = []
    for place in _places(roots):
        statics = statics_of(place.node) if place.parts else [("", place.node)]
        paths += [place.path + step for step, spec in statics if spec is STATIC]
    return paths
