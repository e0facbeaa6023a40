"""`pj.at_modules`."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from penzai import pz

from .._base.errors import expect
from .._base.exports import public
from .._edits.after import AfterLayer
from .._tree.selection import KeyPath, PathSelection
from .._wrappers.wrapper import Wrapper
from .layer import TorchLayer
from .program import Names

_CHILDREN = jax.tree_util.GetAttrKey("children")


class _Submodule(NamedTuple):
    """A place in a translated model, by torch's names and by JAX's keys."""

    names: Names
    keypath: KeyPath
    layer: TorchLayer | None  # None if an edit has put something else there.


@public
def at_modules(model: object, pattern: str, /) -> pz.Selection[Any]:
    """Selects layers of a translated model by torch's dotted names.

    A module that the model holds under several names is selected wherever it runs, as a
    torch hook would fire.

    Args:
        model: What `translate_torch` returned, wrapped or not, or any tree around it.
        pattern: A name as in `named_modules()`, in which `*` stands for any one part.

    Raises:
        ValueError: If nothing matches. It lists the nearest names.

    Examples:
        >>> net = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.ReLU())
        >>> model = pj.Jitted(pj.translate_torch(net, args=(torch.ones(2, 8),)))
        >>> [layer.kind for layer in pj.at_modules(model, "*").get_sequence()]
        ['Linear', 'ReLU']
    """
    expect(isinstance(pattern, str), "pattern", "a dotted name", pattern)
    trees = [
        list(_submodules(root, keypath, ())) for keypath, root in _roots(model, ())
    ]
    if not trees:
        raise TypeError(
            f"pj.at_modules found no translated layer in this {type(model).__name__}.\n"
            "Pass the result of `pj.translate_torch`."
        )
    paths = [module.names for tree in trees for module in tree]
    named = set(named_like(pattern, paths))
    keypaths = [module.keypath for tree in trees for module in _chosen(tree, named)]
    return PathSelection.at_paths(model, keypaths)


def named_like(pattern: str, paths: Sequence[Names]) -> list[Names]:
    """The paths that match. If there are none, the error lists the nearest."""
    parts = pattern.split(".") if pattern else []
    matches = [
        path
        for path in paths
        if len(path) == len(parts)
        and all(part in ("*", name) for part, name in zip(parts, path, strict=True))
    ]
    if not matches:
        names = {
            ".".join("*" if "*" in parts and x.isdigit() else x for x in path)
            for path in paths
        }
        near = difflib.get_close_matches(pattern, sorted(names), n=5, cutoff=0)
        raise ValueError(
            f"No module is named {pattern!r}.\nThe nearest names are {near}. A `*` "
            "stands for one whole part."
        )
    return matches


def _chosen(modules: list[_Submodule], named: set[Names]) -> list[_Submodule]:
    """The named places. For a shared module that runs, all the places where it does."""
    wanted = {x.layer.name for x in modules if x.layer and x.names in named}
    running = {x.layer.name for x in modules if x.layer and x.layer.forwards.variants}

    def is_chosen(module: _Submodule) -> bool:
        layer = module.layer
        if layer and layer.name in wanted and layer.name in running:
            return bool(layer.forwards.variants)
        return module.names in named

    return list(filter(is_chosen, modules))


def _children(node: object, keypath: KeyPath) -> list[tuple[KeyPath, object]]:
    if not jax.tree_util.is_tree_node(type(node)):
        return []
    keyed, _ = jax.tree_util.flatten_one_level_with_keys(node)
    return [((*keypath, key), child) for key, child in keyed]


def _roots(node: object, keypath: KeyPath) -> Iterator[tuple[KeyPath, object]]:
    """The outermost translated layers."""
    if issubclass(type(node), TorchLayer):
        yield keypath, node
    else:
        for child_path, child in _children(node, keypath):
            yield from _roots(child, child_path)


def _submodules(node: object, keypath: KeyPath, names: Names) -> Iterator[_Submodule]:
    """A place is selected with its wrappers and edits, so that more can be added."""
    inner_path = keypath
    while issubclass(type(node), (AfterLayer, Wrapper)):
        inner_path, node = _children(node, inner_path)[0]
    if not isinstance(node, TorchLayer):
        yield _Submodule(names, keypath, None)
        return
    yield _Submodule(names, keypath, node)
    for name, child in node.children.items():
        path = (*inner_path, _CHILDREN, jax.tree_util.DictKey(name))
        yield from _submodules(child, path, (*names, name))
