"""`pj.at_modules`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from penzai import pz

from .._base.errors import expect
from .._base.exports import public
from .._edits.after import AfterLayer
from .._linen import names as linen_names
from .._linen.tree import LinenNode
from .._tools.module_names import keyed_children, layers_named, named_like
from .._tree import nodes
from .._tree.selection import KeyPath, PathSelection, keypaths_of
from .._wrappers.wrapper import Wrapper
from .layer import TorchLayer
from .program import Names

_CONVERTED = (TorchLayer, LinenNode)
_CHILDREN = jax.tree_util.GetAttrKey("children")


class _Submodule(NamedTuple):
    """A place in a translated model, by torch's names and by JAX's keys."""

    names: Names
    keypath: KeyPath
    layer: TorchLayer | None  # None if an edit has put something else there.


@public
def at_modules(model: object, pattern: str, /) -> pz.Selection[Any]:
    """Selects layers by dotted names. An edit then copies only the paths to them.

    A translated model has torch's names. A module that it holds under several names is
    selected wherever it runs, as a torch hook would fire. A model from `from_linen` has
    Linen's names, and each call of a module is selected. In any other model, such as
    one of Equinox or NNX, a name's parts are attributes, indices and keys.

    Args:
        model: A model, wrapped or not. In a tree that holds what `translate_torch` or
            `from_linen` returned, the names start there.
        pattern: A name such as "blocks.3.mlp", in which `*` stands for any one part,
            or for some of it, as in "Block_*".

    Raises:
        ValueError: If nothing matches. It lists the nearest names.

    Examples:
        >>> net = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.ReLU())
        >>> model = pj.Jitted(pj.translate_torch(net, args=(torch.ones(2, 8),)))
        >>> [layer.kind for layer in pj.at_modules(model, "*").get_sequence()]
        ['Linear', 'ReLU']
    """
    expect(isinstance(pattern, str), "pattern", "a dotted name", pattern)
    roots = list(_roots(model, ()))
    trees = [
        list(_submodules(root, keypath, ()))
        for keypath, root in roots
        if issubclass(type(root), TorchLayer)
    ]
    if roots and not trees:
        return PathSelection.at_paths(model, linen_names.keypaths_named(roots, pattern))
    if not trees:
        if nodes.split(model) is None:
            raise TypeError(
                f"pj.at_modules cannot look into a {type(model).__name__}.\nPass a "
                "Penzai, Equinox or NNX model, or the result of `pj.translate_torch` "
                "or `pj.from_linen`."
            )
        return PathSelection.at_paths(model, keypaths_of(layers_named(model, pattern)))
    paths = [module.names for tree in trees for module in tree]
    named = set(named_like(pattern, paths))
    keypaths = [module.keypath for tree in trees for module in _chosen(tree, named)]
    return PathSelection.at_paths(model, keypaths)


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


def _holds_converted(node: object) -> bool:
    if issubclass(type(node), _CONVERTED):
        return True
    parts = nodes.split(node)
    return parts is not None and any(map(_holds_converted, parts.children))


def _roots(node: object, keypath: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """The outermost layers from `translate_torch` or `from_linen`."""
    if issubclass(type(node), _CONVERTED):
        yield keypath, node
    elif _holds_converted(node):  # This is much quicker than making key paths.
        for child_path, child in keyed_children(node, keypath):
            yield from _roots(child, child_path)


def _submodules(node: object, keypath: KeyPath, names: Names) -> Iterator[_Submodule]:
    """A place is selected with its wrappers and edits, so that more can be added."""
    inner_path = keypath
    while issubclass(type(node), (AfterLayer, Wrapper)):
        inner_path, node = keyed_children(node, inner_path)[0]
    if not isinstance(node, TorchLayer):
        yield _Submodule(names, keypath, None)
        return
    yield _Submodule(names, keypath, node)
    for name, child in node.children.items():
        path = (*inner_path, _CHILDREN, jax.tree_util.DictKey(name))
        yield from _submodules(child, path, (*names, name))
