"""`pj.at_modules`."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from penzai import pz

from .._base.errors import expect
from .._base.exports import public
from .._edits.after import AfterLayer
from .._wrappers.wrapper import Wrapper
from .layer import TorchLayer
from .program import Names

_KeyPath = tuple[Any, ...]


class _Submodule(NamedTuple):
    names: Names
    keypath: _KeyPath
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
    roots = [list(_submodules(x, keypath, ())) for keypath, x in _roots(model, ())]
    if not roots:
        raise TypeError(
            f"pj.at_modules found no translated layer in this {type(model).__name__}.\n"
            "Pass the result of `pj.translate_torch`."
        )
    named = set(named_like(pattern, [x.names for modules in roots for x in modules]))
    keypaths = [x.keypath for modules in roots for x in _chosen(modules, named)]
    return pz.select(model).at_keypaths(keypaths)


def named_like(pattern: str, paths: Sequence[Names]) -> list[Names]:
    """The paths that match. If there are none, the error lists the nearest."""
    parts = pattern.split(".") if pattern else []
    found = [
        path
        for path in paths
        if len(path) == len(parts)
        and all(part in ("*", name) for part, name in zip(parts, path, strict=True))
    ]
    if not found:
        names = {
            ".".join("*" if "*" in parts and x.isdigit() else x for x in path)
            for path in paths
        }
        near = difflib.get_close_matches(pattern, sorted(names), 5, cutoff=0)
        raise ValueError(
            f"No module is named {pattern!r}.\nThe nearest names are {near}. A `*` "
            "stands for one whole part."
        )
    return found


def _chosen(modules: list[_Submodule], named: set[Names]) -> list[_Submodule]:
    wanted = {x.layer.name for x in modules if x.layer and x.names in named}
    running = {x.layer.name for x in modules if x.layer and x.layer.forwards.variants}

    def is_chosen(x: _Submodule) -> bool:
        if x.layer and x.layer.name in wanted and x.layer.name in running:
            return bool(x.layer.forwards.variants)
        return x.names in named

    return list(filter(is_chosen, modules))


def _children(node: object, keypath: _KeyPath) -> list[tuple[_KeyPath, Any]]:
    if not jax.tree_util.is_tree_node(type(node)):
        return []
    keyed, _ = jax.tree_util.flatten_one_level_with_keys(node)
    return [((*keypath, key), child) for key, child in keyed]


def _roots(node: object, keypath: _KeyPath) -> Iterator[tuple[_KeyPath, Any]]:
    if issubclass(type(node), TorchLayer):
        yield keypath, node
    else:
        for own, child in _children(node, keypath):
            yield from _roots(child, own)


def _submodules(node: Any, keypath: _KeyPath, names: Names) -> Iterator[_Submodule]:
    """A place is selected with its wrappers and edits, so that more can be added."""
    inner = keypath
    while issubclass(type(node), (AfterLayer, Wrapper)):
        inner, node = _children(node, inner)[0]
    layer = node if isinstance(node, TorchLayer) else None
    yield _Submodule(names, keypath, layer)
    for own, found in _children(layer, inner):
        if layer and found is layer.children:
            for name, (path, child) in zip(found, _children(found, own), strict=True):
                yield from _submodules(child, path, (*names, name))
