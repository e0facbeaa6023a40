"""Lists a tree's Linen layers by Linen's names, for `pj.at_modules`."""

from collections.abc import Iterable, Iterator

import jax

from .._tools.module_names import keyed_children, named_like, parts_of
from .._tree.selection import KeyPath
from . import tree
from .scopes import Names
from .tree import LinenNode

_CALLS = jax.tree_util.GetAttrKey("submodule_calls")
_NO_LAYER = (
    "A module has a layer only if the example called it, outside any transformation "
    "such as `nn.scan` or `nn.remat`."
)


def keypaths_named(
    roots: Iterable[tuple[KeyPath, LinenNode]], pattern: str
) -> list[KeyPath]:
    """The place of each call of the modules that match, with its wrappers and edits."""
    places: list[tuple[Names, KeyPath]] = []
    for keypath, root in roots:
        places += [((), keypath), *_calls_in(root, keypath, path=())]
    named = set(named_like(pattern, [names for names, _ in places], hint=_NO_LAYER))
    chosen = {keypath: names for names, keypath in places if names in named}
    for keypath, names in chosen.items():
        for end in range(len(keypath)):
            if outer := chosen.get(keypath[:end]):
                raise ValueError(
                    f"{pattern!r} names both {'.'.join(outer)!r} and "
                    f"{'.'.join(names)!r}, which runs inside it.\nSelect them one at "
                    "a time."
                )
    return list(chosen)


def _layers_in(node: object, keypath: KeyPath) -> Iterator[tuple[KeyPath, LinenNode]]:
    if issubclass(type(node), LinenNode):
        yield keypath, next(tree.layers_in(node))
    elif any(tree.layers_in(node)):  # This is much quicker than making key paths.
        for child_path, child in keyed_children(node, keypath):
            yield from _layers_in(child, child_path)


def _calls_in(
    layer: LinenNode, keypath: KeyPath, *, path: Names
) -> Iterator[tuple[Names, KeyPath]]:
    """A method other than `__call__` adds its name to the module's."""
    for placed in tree.calls_of(layer, path):
        site = placed.site
        names = tuple(parts_of(".".join(placed.path)))
        place = (*keypath, _CALLS, jax.tree_util.DictKey(site.key))
        yield (names if site.method == "__call__" else (*names, site.method)), place
        inner = placed.layer()
        for inner_path, candidate in _layers_in(placed.node, place):
            if candidate is inner:
                yield from _calls_in(candidate, inner_path, path=placed.path)
