"""A Penzai selection that copies only the paths to its nodes.

Penzai's own rebuilds every node of a model, once to select and again to edit. Ours
leaves the rest the very same objects, so an edit costs what it touches, and a call of
the edited model finds the blocks that it has seen.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
from penzai import pz
from penzai.core.selectors import SelectionHole
from penzai.core.tree_util import tree_flatten_exactly_one_level

from .._base.exports import pickled
from .places import Place

KeyPath = tuple[Any, ...]
"""The steps that `jax.tree_util` gives for a node."""

_NOT_IN_A_SEQUENCE = """\
{} is not in a list or a tuple, so nothing can be inserted beside it.
Use `pj.after(selection, layer)` or `pj.before(selection, layer)`, which work on any \
layer."""


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class PathSelection(pz.Selection[Any]):
    """A selection whose edits share all that is off their paths with the original.

    The methods that search below the selected nodes are Penzai's, and copy everything.
    """

    @classmethod
    def at_paths(cls, tree: object, keypaths: Iterable[KeyPath], **fields: Any) -> Self:
        """Selects these nodes, in this order. None may be inside another.

        `fields` are those of a subclass.
        """
        selected = collections.OrderedDict.fromkeys(keypaths)

        def take(keypath: KeyPath, node: object) -> list[object]:
            selected[keypath] = node
            return [SelectionHole(keypath)]

        return cls(selected, _replaced(tree, list(selected), take), **fields)

    @classmethod
    def aligned(
        cls, selections: Sequence[pz.Selection[Any]]
    ) -> list[pz.Selection[Any]]:
        """The same selections, in equal copies if they are of one model.

        A subclass that adds layers to its copy of the model overrides this.
        """
        return list(selections)

    def deselect(self) -> Any:
        nodes = self.selected_by_path
        return _replaced(self.remainder, list(nodes), lambda path, _: [nodes[path]])

    def apply(
        self,
        fn: Callable[..., object],
        *,
        with_keypath: bool = False,
        keep_selected: bool = False,
    ) -> Any:
        nodes = {
            keypath: fn(keypath, node) if with_keypath else fn(node)
            for keypath, node in self.selected_by_path.items()
        }
        changed = self._with_nodes(nodes)
        return changed if keep_selected else changed.deselect()

    def apply_with_selected_index(
        self, fn: Callable[[int, Any], object], keep_selected: bool = False
    ) -> Any:
        indices = {keypath: i for i, keypath in enumerate(self.selected_by_path)}
        return self.apply(
            lambda keypath, node: fn(indices[keypath], node),
            with_keypath=True,
            keep_selected=keep_selected,
        )

    def apply_and_inline(
        self, fn: Callable[..., Iterable[object]], *, with_keypath: bool = False
    ) -> Any:
        nodes = self.selected_by_path
        for keypath in nodes:
            if not _is_in_a_sequence(keypath):
                path = jax.tree_util.keystr(keypath)
                place = f"The layer at {path}" if path else "The whole model"
                raise ValueError(_NOT_IN_A_SEQUENCE.format(place))

        def inlined(keypath: KeyPath, _: object) -> Iterable[object]:
            return fn(keypath, nodes[keypath]) if with_keypath else fn(nodes[keypath])

        return _replaced(self.remainder, list(nodes), inlined)

    def where(
        self, filter_fn: Callable[..., bool], *, with_keypath: bool = False
    ) -> Self:
        kept = [
            keypath
            for keypath, node in self.selected_by_path.items()
            if (filter_fn(keypath, node) if with_keypath else filter_fn(node))
        ]
        return self._narrowed_to(kept)

    def pick_nth_selected(self, n: int | Sequence[int]) -> Self:
        """As Penzai's, and a negative index counts from the end."""
        keypaths = list(self.selected_by_path)
        count = len(keypaths)
        indices = [n] if isinstance(n, int) else n
        chosen = {index + count if index < 0 else index for index in indices}
        kept = [keypath for index, keypath in enumerate(keypaths) if index in chosen]
        return self._narrowed_to(kept)

    def _narrowed_to(self, keypaths: Iterable[KeyPath]) -> Self:
        plain = PathSelection.at_paths(self.deselect(), keypaths)
        return dataclasses.replace(
            self, selected_by_path=plain.selected_by_path, remainder=plain.remainder
        )

    def _with_nodes(self, nodes: Mapping[KeyPath, object]) -> Self:
        selected = collections.OrderedDict(nodes)
        return dataclasses.replace(self, selected_by_path=selected)


def _is_in_a_sequence(keypath: KeyPath) -> bool:
    return bool(keypath) and type(keypath[-1]) is jax.tree_util.SequenceKey


def _replaced(
    tree: object,
    keypaths: Sequence[KeyPath],
    replace: Callable[[KeyPath, object], Iterable[object]],
    depth: int = 0,
) -> Any:
    """A tree with `replace(keypath, node)` in place of the node at each key path.

    That gives one node, or in a list or tuple any number. The tree is `depth` steps
    below the root of the key paths.
    """
    if not keypaths:
        return tree
    if len(keypaths[0]) == depth:
        (node,) = replace(keypaths[0], tree)
        return node
    below = collections.defaultdict(list)
    for keypath in keypaths:
        below[keypath[depth]].append(keypath)
    keyed, treedef = tree_flatten_exactly_one_level(tree)
    children: list[object] = []
    for key, child in keyed:
        paths = below.get(key, ())
        if paths and len(paths[0]) == depth + 1:
            children += replace(paths[0], child)
        else:
            children.append(_replaced(child, paths, replace, depth + 1))
    if type(tree) is list:
        return children
    return tuple(children) if type(tree) is tuple else treedef.unflatten(children)


def keypaths_of(places: Iterable[Place]) -> list[KeyPath]:
    """The key path of each of some places of one tree."""
    keys_by_node: dict[int, dict[str, object]] = {}

    def key_of(place: Place) -> object:
        assert place.parent is not None
        parent = place.parent.node
        if id(parent) not in keys_by_node:
            keyed, _ = tree_flatten_exactly_one_level(parent)
            keys_by_node[id(parent)] = {step_of(key): key for key, _ in keyed}
        return keys_by_node[id(parent)][place.step]

    return [tuple(map(key_of, place.lineage()[1:])) for place in places]


def step_of(key: Any) -> str:
    """A key as a step of a `Place`'s path, even one that `after` hides."""
    return str(key) or f".{key.name}"
