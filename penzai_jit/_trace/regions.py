"""Chooses the regions: the layers that are traced and compiled on their own.

A region costs a dispatch on every call, and saves a compile whenever an equal one has
been compiled. So "auto" takes a model's repeated blocks, and nothing smaller.
"""

import collections
import copy
import types
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from penzai import pz

from .._base.aliases import EffectMode, OwnRegions, Regions
from .._base.features import FeatureRole, has_role, is_feature
from .._signature import code
from .._tree import nodes
from .._tree.places import Place, Route
from .._tree.specs import keyed_by_equality
from .._tree.variables import split_with_values

NESTED = OwnRegions.NESTED
GLUE = OwnRegions.GLUE
FINDING_NANS = OwnRegions.FINDING_NANS
keyed_by_equality(OwnRegions)

_LIBRARIES = ("equinox", "flax", "penzai")
# Library classes that only group other layers, so their type says nothing about them.
_GROUPING = frozenset(
    {
        "BranchAndAddTogether",
        "BranchAndMultiplyTogether",
        "CheckedSequential",
        "Checkpointed",
        "DropoutMLP",
        "MLP",
        "NamedGroup",
        "Residual",
        "Sequential",
    }
)
AnyWrapper = TypeVar("AnyWrapper")
_MIN_SIMILARITY = 0.75
_MAX_BASIC_LAYERS = 5
_Inventory = collections.Counter[Hashable]


class Boundary:
    """Base of our wrappers. Each is a region already and chooses the regions inside."""

    __slots__ = ()
    body: Callable[..., Any]
    regions: Regions
    effects: EffectMode


def with_body(wrapper: AnyWrapper, body: object) -> AnyWrapper:
    """A wrapper of the same class and options, around another body.

    It calls no constructor, because a user's subclass may have one of its own.
    """
    new = copy.copy(wrapper)
    vars(new)["body"] = body
    return new


def _class_of(layer: object) -> type:
    return layer._node_class() if is_feature(layer) else type(layer)


class RegionPlace(NamedTuple):
    """Where a region is in a body."""

    route: Route
    path: str
    is_glue: bool = False


def check(regions: object) -> None:
    """Refuses a bad `regions` option."""
    is_text = isinstance(regions, str)
    # A layer or a generic like `list[int]` is callable, but not meant as a predicate.
    is_mistake = _is_layer(regions) or typing.get_origin(regions) is not None
    is_predicate = callable(regions) and not is_mistake
    ok = regions == "auto" if is_text else (_is_types(regions) or is_predicate)
    if not (ok or regions is None):
        shown = f"a {type(regions).__name__}" if _is_layer(regions) else repr(regions)
        raise (ValueError if is_text else TypeError)(
            'regions must be "auto", None, a type, a tuple of types or a function from '
            f"a layer to a bool, not {shown}."
        )


def _is_types(regions: object) -> bool:
    if isinstance(regions, tuple):
        return all(map(_is_types, regions))
    if typing.get_origin(regions) in (typing.Union, types.UnionType):
        return _is_types(typing.get_args(regions))
    return isinstance(regions, type)


def _is_layer(node: object) -> bool:
    cls = type(node)
    return callable(node) and (
        nodes.is_module_type(cls) or nodes.is_nnx_module_type(cls)
    )


def choose(
    body: object, regions: Any, wrappers: bool = False, glue: bool = False
) -> list[RegionPlace]:
    """The outermost regions below `body`. `wrappers` and `glue` list those too."""
    if regions is None or isinstance(regions, OwnRegions):
        return []
    check(regions)
    is_auto = isinstance(regions, str)
    predicate = regions if not (is_auto or _is_types(regions)) else None
    region_places = []

    def matches(node: object, block_types: frozenset[type]) -> bool:
        if is_auto:
            cls = _class_of(node)
            is_block = cls in block_types or has_role(cls, FeatureRole.BLOCK)
            return is_block or _is_edit(node)
        if predicate:
            return bool(predicate(node))
        return isinstance(node, regions)

    def visit(place: Place, owner: object, block_types: frozenset[type]) -> None:
        """Lists the regions below a place.

        `owner` is the nearest node above it that is no container. `block_types` are the
        classes that were found to be repeated blocks on the way down.
        """
        if place.parts is None or isinstance(place.node, Boundary):
            return
        kind = place.parts.kind
        is_sequence = False
        if kind.cls in (list, tuple, dict) or _is_nnx_container(place.node):
            is_sequence = is_auto and _runs_in_sequence(owner, place.path)
        else:
            owner = place.node
        types_here = _block_types(place.parts.children) if is_sequence else frozenset()
        block_types |= types_here
        follows_block = False
        for child in place.children():
            node = child.node
            if is_feature(node) and node._is_idle():
                continue
            is_wrapper = isinstance(node, Boundary)
            is_region = (not is_wrapper and _is_layer(node)) and (
                matches(node, block_types) or (follows_block and _is_hook(node))
            )
            follows_block = is_region and is_sequence
            if is_region or (is_wrapper and wrappers):
                region_places.append(RegionPlace(child.route, child.path))
                continue
            count_before = len(region_places)
            visit(child, owner, block_types)
            if not (glue and all(x.is_glue for x in region_places[count_before:])):
                continue
            is_translated = has_role(type(node), FeatureRole.TRANSLATED)
            if is_translated or (types_here and _is_basic(node)):
                outermost = RegionPlace(child.route, child.path, is_glue=True)
                region_places[count_before:] = [outermost]

    visit(Place(body), owner=None, block_types=frozenset())
    has_regions = not all(place.is_glue for place in region_places)
    return region_places if has_regions else []


def _is_edit(node: object) -> bool:
    return is_feature(node) and node._is_region()


def places_in(region: object) -> list[RegionPlace]:
    """The edits and outermost basic layers in a region, that stock layers call.

    An edit cuts its block in two, and those halves serve every later edit there. So
    does a site that is only recorded, if it is the block's only one: an edit there
    tends to follow. To cut at each of many would cost more compiles than it saves.
    """
    edits: list[RegionPlace] = []
    recorded: list[RegionPlace] = []
    basic: list[RegionPlace] = []

    def visit(place: Place, *, is_in_ours: bool) -> None:
        is_ours = _is_our_group(place.node)
        if type(place.node) in (list, tuple) or is_ours or _is_penzais(place.node):
            is_in_ours = is_in_ours or is_ours
            for child in place.children():
                node = child.node
                if _is_edit(node):
                    edits.append(RegionPlace(child.route, child.path))
                elif (
                    has_role(type(node), FeatureRole.PLACEHOLDER)
                    and not node._is_idle()
                ):
                    recorded.append(RegionPlace(child.route, child.path))
                elif not is_in_ours and _is_penzais(node) and _is_basic(node):
                    basic.append(RegionPlace(child.route, child.path, is_glue=True))
                else:
                    visit(child, is_in_ours=is_in_ours)

    visit(Place(region), is_in_ours=False)
    cuts = recorded if len(recorded) == 1 and not edits else edits
    return cuts + basic


def _is_our_group(node: object) -> bool:
    """Whether it is a Penzai layer of ours that only calls the layers in it."""
    cls = type(node)
    is_group = has_role(cls, FeatureRole.GROUP) and not issubclass(cls, Boundary)
    return is_group and _library_of(cls) == "penzai_jit" and issubclass(cls, pz.Struct)


def _library_of(cls: type) -> str:
    """The package of a class. Our subclass of a Penzai layer counts as Penzai's.

    Otherwise a loaded model's projections would be traced again at each new edit, and
    two of them in one list would be taken for repeated blocks.
    """
    package = code.package_of(cls.__module__)
    if package == "penzai_jit":
        base = cls.__mro__[1]
        if pz.is_pytree_dataclass_type(base):
            return _library_of(base)
    return package


def _is_penzais(node: object) -> bool:
    return _library_of(type(node)) == "penzai" and isinstance(node, pz.nn.Layer)


def _is_nnx_container(node: object) -> bool:
    is_nnx = nodes.is_nnx_module_type(type(node))
    return is_nnx and isinstance(node, (Sequence, Mapping))


def _runs_in_sequence(owner: object, path: str) -> bool:
    """Whether the container at `path` holds layers that `owner` runs in turn."""
    if _library_of(type(owner)) == "penzai":
        return path.endswith(".sublayers")
    return True


def _block_types(layers: Sequence[object]) -> frozenset[type]:
    """The classes of the repeated blocks among the layers of one container."""
    by_type = collections.defaultdict(list)
    for layer in filter(_is_layer, layers):
        by_type[_class_of(layer)].append(layer)
    return frozenset(cls for cls, group in by_type.items() if _are_blocks(cls, group))


def _are_blocks(cls: type, layers: Sequence[object]) -> bool:
    """Whether layers of one type and one container are a model's repeated blocks."""
    if has_role(cls, FeatureRole.TRANSLATED) or has_role(cls, FeatureRole.RUNS_MODULE):
        return False  # One class serves all torch modules, and one all of Linen's.
    if _library_of(cls) not in _LIBRARIES:
        return len(layers) > 1
    if cls.__name__.endswith("TransformerBlock"):
        return True
    if cls.__name__ not in _GROUPING:  # A single operation is not worth a dispatch.
        return False
    seen: list[_Inventory] = []
    for layer in layers:
        parts = _inventory(layer)
        if any(_are_similar(parts, other) for other in seen):
            return True
        seen.append(parts)
    return False


def _contents(tree: object) -> list[object]:
    """Every node and leaf of a tree, those in its variables' values included."""
    return [place.node for place in Place(tree, split=split_with_values).walk()]


def _inventory(layer: object) -> _Inventory:
    """The shapes of a layer's arrays, or the types of its parts if it has none."""
    contents = _contents(layer)
    shapes = [x.shape for x in contents if not callable(x) and hasattr(x, "shape")]
    return collections.Counter(shapes or map(type, contents))


def _are_similar(a: _Inventory, b: _Inventory) -> bool:
    # Measured against the smaller one, so that adding to a block keeps it a block.
    return (a & b).total() >= _MIN_SIMILARITY * min(a.total(), b.total())


def _is_basic(node: object) -> bool:
    """Whether a node is a few of Penzai's or Equinox's layers, as a norm or head is."""
    if not _is_layer(node):
        return False
    classes = [type(part) for part in _contents(node) if _is_layer(part)]
    return len(classes) <= _MAX_BASIC_LAYERS and all(
        _library_of(cls) in ("penzai", "equinox") for cls in classes
    )


def _is_hook(layer: object) -> bool:
    """Whether a layer that follows a block looks like an edit: it has no parameters.

    As a region it is the same program after the last block as after any other.
    """
    if has_role(_class_of(layer), FeatureRole.RUNS_MODULE):
        return False
    return isinstance(layer, pz.Struct) and not any(
        "Parameter" in type(part).__name__ for part in _contents(layer)
    )
