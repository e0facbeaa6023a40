"""What a tree of Linen layers holds, and how to find its layers and variables."""

import collections
import dataclasses
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from penzai import pz

from .._base.aliases import Args
from .._base.exports import pickled
from .._base.features import Feature, FeatureRole
from .._base.fields import static_field
from .._tree import nodes
from .scopes import Module, Names
from .variables import Flat, ScopeData, held_in

UP = ".."
"""The step of a route that leads to a module's parent."""


@pickled
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Definition:
    """A module's class and options, without its place. Equal modules share one.

    Attributes:
        kind: The name of the class.
        module: The unbound module. It is None if only its parent's code can make it.
        is_root: Whether it is the module that `from_linen` was given.
    """

    kind: str
    module: Module | None
    is_root: bool = False

    def __repr__(self) -> str:
        return f"<Linen {self.kind}>"

    def __deepcopy__(self, memo: object) -> "Definition":
        return self

    def __reduce__(self) -> tuple[type, Args]:
        """Leaves out a submodule with a local function, such as an initializer."""
        is_kept = self.is_root or _can_pickle(self.module)
        return Definition, (self.kind, self.module if is_kept else None, self.is_root)


def _can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


@pickled
class CallSite(NamedTuple):
    """One call that a module made on the example.

    Attributes:
        key: That of the call's layer in `submodule_calls`.
        route: The steps from the caller to the module that it called.
        method: The name of the method.
        definition: What the module was.
        is_attached: Whether the call needs the `apply` of its caller.
        is_revisited: Whether the module, or one inside it, also runs at another time.
        reads_name: Whether its code may depend on where it is.
    """

    key: str
    route: Names
    method: str
    definition: Definition
    is_attached: bool
    is_revisited: bool
    reads_name: bool


def route_between(start: Names, end: Names) -> Names:
    shared = 0
    while shared < min(len(start), len(end)) and start[shared] == end[shared]:
        shared += 1
    return (UP,) * (len(start) - shared) + end[shared:]


def followed(start: Names, route: Names) -> Names:
    ups = route.count(UP)
    if ups > len(start):
        return (UP,) * (ups - len(start)) + route[ups:]
    return start[: len(start) - ups] + route[ups:]


def is_within(path: Names, outer: Names) -> bool:
    return path[: len(outer)] == outer


@pz.pytree_dataclass
class LinenNode(Feature, pz.Struct):
    """The fields of a `LinenLayer`, which has their descriptions."""

    _feature_roles = FeatureRole.RUNS_MODULE

    definition: Definition = static_field()
    method_name: str = static_field()
    mutable: Names = static_field()
    sites: tuple[CallSite, ...] = static_field()
    scope_data: ScopeData | None
    # JAX would sort a plain dict, and put block 10 before block 2.
    submodule_calls: collections.OrderedDict[str, Any]


def layers_in(node: object) -> Iterator[LinenNode]:
    """The outermost Linen layers in what an edit has put at a site."""
    if issubclass(type(node), LinenNode):
        yield cast(LinenNode, node)
    elif parts := nodes.split(node):
        for child in parts.children:
            yield from layers_in(child)


class Placed(NamedTuple):
    """What a tree has for one call: a layer, perhaps edited or replaced."""

    path: Names
    site: CallSite
    node: Any

    def own_layer(self) -> LinenNode | None:
        """The layer for the site's own module, unless an edit has taken it out."""
        layers = layers_in(self.node)
        return next((x for x in layers if x.definition is self.site.definition), None)

    def layer(self) -> LinenNode | None:
        """The site's own layer, or else a Linen layer that has replaced it."""
        return self.own_layer() or next(layers_in(self.node), None)


def calls_of(layer: LinenNode, path: Names) -> list[Placed]:
    """The calls that a layer makes itself, if it runs the module at `path`."""
    return [
        Placed(followed(path, site.route), site, layer.submodule_calls[site.key])
        for site in layer.sites
    ]


def all_calls(
    layer: LinenNode, path: Names
) -> Iterator[tuple[Placed, LinenNode | None]]:
    """The calls at any depth below a layer, each with the Linen layer that it runs."""
    for placed in calls_of(layer, path):
        inner = placed.layer()
        yield placed, inner
        if inner is not None:
            yield from all_calls(inner, placed.path)


def variables_of(layer: LinenNode, path: Names) -> Flat:
    """All that a layer and those in it hold. A shared module's are its first call's."""
    variables = held_in(layer.scope_data, path)
    for placed, inner in all_calls(layer, path):
        if inner is not None:
            for address, held in held_in(inner.scope_data, placed.path).items():
                variables.setdefault(address, held)
    return variables
