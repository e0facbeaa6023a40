"""Names a place in a model as its user would: by block and site, or by module.

    .body.body.sublayers[11].sublayers[1]                block 9, resid_post
    .body.children['h'].children['3'].children['mlp']    h.3.mlp

Names are read from a spec, so they keep no weights alive, and only when asked for.
"""

import re
from collections.abc import Iterator

from penzai import pz

from . import nodes, paths
from .layer_roles import (
    Landmark,
    class_of,
    held_by,
    innermost_class,
    is_block,
    is_group,
    is_landmark,
    is_layer,
    is_named_by_module,
    is_unnamed_step,
)
from .places import Place
from .specs import NodeSpec, Spec

_STEP_ENDS = ("", ".", "[", "<")
_PLAIN_KEY = re.compile(r"\['?([\w-]+)'?\]")


def _has_telling_class(spec: Spec) -> bool:
    """Whether it is a layer that does more than group, hold or mark others."""
    if not is_layer(spec) or is_group(spec):
        return False
    return not (held_by(spec) or is_block(spec) or is_landmark(spec))


def _landmark_name(spec: NodeSpec, *, block: int | None, blocks_before: int) -> str:
    statics = {
        step.removeprefix("."): paths.key_value(static)
        for step, static in paths.statics_of(spec)
    }
    cls: type[Landmark] = spec.kind.cls
    return cls._place_name(statics, block=block, blocks_before=blocks_before)


class PlaceNames:
    """The names of the places in the tree with this spec, which is at `path`."""

    def __init__(self, spec: Spec, path: str) -> None:
        self._spec = spec
        self._path = path
        self._children: dict[str, list[Place]] = {}
        self._block_counts: dict[int, int] = {}

    def name_of(self, path: str) -> str:
        """The name of a place, or "" if it has none that is better than its path."""
        if not path.startswith(self._path):
            return ""
        place = self._nearest(path)
        rest = path.removeprefix(place.path)
        if self._is_by_module():
            return _dotted_name(place, rest)
        name, landmark = self._block_or_landmark(place)
        if not name:
            return ""
        return ", ".join([name, *_layers_below(landmark, place, rest)])

    def describe_layer(self, path: str) -> str:
        """A layer's class and name, as in "the Softmax in block 2", or else ""."""
        name = self.name_of(path)
        if not name:
            return ""
        if self._is_by_module():
            return f"the module {name!r}"
        place = self._nearest(path)
        if place.path != path or is_block(place.node) or is_landmark(place.node):
            return name
        return f"the {class_of(place.node).__name__} in {name}"

    def landmarks(self) -> dict[str, Place]:
        """Each landmark below the root, by its name."""
        known: dict[int, bool] = {}  # Equal blocks share a spec.

        def has_any(spec: Spec) -> bool:
            if type(spec) is not NodeSpec:
                return False
            if id(spec) not in known:
                known[id(spec)] = is_landmark(spec) or any(map(has_any, spec.children))
            return known[id(spec)]

        def below(place: Place) -> Iterator[Place]:
            for child in self._children_of(place):
                if is_landmark(child.node):
                    yield child
                elif has_any(child.node):
                    yield from below(child)

        return {self._block_or_landmark(x)[0]: x for x in below(self._root())}

    def _root(self) -> Place:
        return Place(self._spec, self._path, paths.split_spec)

    def _is_by_module(self) -> bool:
        return is_named_by_module(innermost_class(self._spec))

    def _children_of(self, place: Place) -> list[Place]:
        if place.path not in self._children:
            self._children[place.path] = place.children()
        return self._children[place.path]

    def _nearest(self, path: str) -> Place:
        """The last node on a path, which may go on to a static value."""
        place = self._root()
        while True:
            for child in self._children_of(place):
                if is_within(path, child.path):
                    place = child
                    break
            else:
                return place

    def _block_or_landmark(self, place: Place) -> tuple[str, Place]:
        """The name and the place of the innermost one that is or holds a place."""
        name = ""
        named_place = place
        block = None
        blocks_before = 0
        for above in place.lineage()[1:]:
            spec = above.node
            if class_of(spec) is pz.nn.LayerStack and block is None:
                break  # Its one block stands for many.
            if block is None:
                blocks_before += self._blocks_before(above)
            if is_landmark(spec):
                if name and is_landmark(named_place.node):  # It is among the edits.
                    name += ", " + _landmark_name(spec, block=None, blocks_before=0)
                else:
                    name = _landmark_name(
                        spec, block=block, blocks_before=blocks_before
                    )
                named_place = above
            elif block is None and is_block(spec) and not is_block(self._spec):
                block = blocks_before
                name = f"block {block}"
                named_place = above
            elif block is None and self._is_whole_model(spec):
                blocks_before = 0
        return name, named_place

    def _is_whole_model(self, spec: Spec) -> bool:
        """Whether it numbers its own blocks, as each of two models in one tree does."""
        return is_layer(spec) and not is_group(spec) and self._count_blocks(spec) > 1

    def _blocks_before(self, place: Place) -> int:
        """The number of blocks in the siblings before a place."""
        assert place.parent is not None
        siblings = place.parent.node.children[: place.route[-1]]
        return sum(map(self._count_blocks, siblings))

    def _count_blocks(self, spec: Spec) -> int:
        if type(spec) is not NodeSpec:
            return 0
        if id(spec) not in self._block_counts:
            inside = map(self._count_blocks, spec.children)
            self._block_counts[id(spec)] = 1 if is_block(spec) else sum(inside)
        return self._block_counts[id(spec)]


def is_within(path: str, outer: str) -> bool:
    """Whether a path leads to the place `outer`, or on into it."""
    return path.startswith(outer) and path[len(outer) : len(outer) + 1] in _STEP_ENDS


def _dotted_name(place: Place, rest: str) -> str:
    steps = []
    for below in place.lineage()[1:]:
        assert below.parent is not None
        parent = below.parent.node
        is_unnamed = is_unnamed_step(class_of(parent), below.step)
        if not (is_unnamed or parent.kind is nodes.METHOD):
            steps.append(below.step)
    return _PLAIN_KEY.sub(r".\1", "".join([*steps, rest])).removeprefix(".")


def _layers_below(top: Place, place: Place, rest: str) -> list[str]:
    """Words for the way from a block or a landmark down to a place.

    Those are the part that holds it, such as "Attention", and for anything but a layer
    its field, such as "Softmax.axes".
    """
    way = place.lineage()[len(top.lineage()) :]
    layers = [x for x in way if is_layer(x.node)]
    field_path = place.path + rest
    holders = [x for x in layers if _has_telling_class(x.node) and x.path != field_path]
    if not holders:
        return []
    part = class_of(holders[0].node).__name__
    owner = layers[-1]
    if owner is not holders[-1]:
        return [part]
    field = class_of(owner.node).__name__ + field_path.removeprefix(owner.path)
    return [field] if owner is holders[0] else [part, field]
