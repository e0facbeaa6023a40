"""The layers whose code we know, so that we can tell what they do along an axis.

Of any other layer, only a trace shows that. A user's subclass is never known, since it
may override anything.
"""

from collections.abc import Collection, Iterator

from penzai import pz
from penzai.core.named_axes import NamedArrayBase
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads
from penzai.toolshed.save_intermediates import SaveIntermediate

from .._base.features import FeatureRole, has_role
from .._edits.positions import POSITION_AXES
from .._signature import code, libraries
from .._tree.places import Place, until
from .._tree.variables import is_variable, split_with_values

MASKS = (pz.nn.ApplyCausalAttentionMask, pz.nn.ApplyCausalSlidingWindowAttentionMask)

_nn = pz.nn
_GROUPS = (
    _nn.BranchAndAddTogether,
    _nn.BranchAndMultiplyTogether,
    _nn.LayerStack,
    _nn.NamedGroup,
    _nn.Residual,
    _nn.Sequential,
)
_GROUP_NAMES = frozenset({"Checkpointed", "TransformerLM"})  # Slow to import.
_BASIC = (
    _nn.AddBias,
    _nn.ApplyRoPE,
    _nn.ApplyRoPEToSubset,
    _nn.CastToDType,
    _nn.ConstantRescale,
    _nn.DisabledDropout,
    _nn.EmbeddingDecode,
    _nn.EmbeddingLookup,
    _nn.Identity,
    _nn.Linear,
    _nn.TanhSoftCap,
    SaveIntermediate,
)


def _is_ours_or_penzais(layer: object) -> bool:
    return code.package_of(type(layer).__module__) in ("penzai", "penzai_jit")


def is_group(layer: object) -> bool:
    """Whether it calls the layers in it, and combines their results entry by entry."""
    bases = type(layer).__mro__
    is_listed = issubclass(type(layer), _GROUPS)
    is_listed = is_listed or has_role(type(layer), FeatureRole.GROUP)
    is_listed = is_listed or any(x.__name__ in _GROUP_NAMES for x in bases)
    return is_listed and _is_ours_or_penzais(layer)


def _names(axes: str | Collection[str]) -> set[str]:
    return {axes} if isinstance(axes, str) else set(axes)


def arrays_along(tree: object, axes: Collection[str]) -> list[NamedArrayBase]:
    """The named arrays in a tree, or in its variables, that have one of the axes."""
    split = until(lambda node: isinstance(node, NamedArrayBase), split_with_values)
    parts = (place.node for place in Place(tree, split=split).walk())
    named = (x for x in parts if isinstance(x, NamedArrayBase))
    return [x for x in named if not x.named_shape.keys().isdisjoint(axes)]


def is_per_position(layer: object, axes: Collection[str]) -> bool:
    """Whether an entry's result depends on neither its index nor the other entries.

    It may depend on the entry's token position, which is a side input.
    """
    if not _is_ours_or_penzais(layer) or getattr(layer, "embedding_axis", 0) in axes:
        return False
    if has_role(type(layer), FeatureRole.PER_POSITION):
        return not arrays_along(layer, set(axes).difference(POSITION_AXES))
    if isinstance(layer, _nn.Elementwise):
        return libraries.is_stock(getattr(layer.fn, "func", layer.fn))
    if isinstance(layer, (_nn.Standardize, _nn.RMSStandardize)):
        return _names(layer.across).isdisjoint(axes)
    if isinstance(layer, _nn.Softmax):
        return _names(layer.axes).isdisjoint(axes)
    if isinstance(layer, _nn.RenameAxes):
        return (_names(layer.old) | _names(layer.new)).isdisjoint(axes)
    is_basic = isinstance(layer, _BASIC)
    return is_basic and (
        type(layer) is SaveIntermediate or not arrays_along(layer, axes)
    )


def is_attention_part(layer: object, axes: Collection[str]) -> bool:
    """Whether it is attention's own layer, which keeps the names of these axes."""
    if not _is_ours_or_penzais(layer):
        return False
    if isinstance(layer, MASKS):
        return (layer.seq_axis in axes) == (layer.kv_seq_axis in axes)
    if not isinstance(layer, _nn.NamedEinsum):
        return isinstance(layer, (_nn.Attention, _nn.Softmax))
    specs = *layer.input_axes, layer.output_axes
    pairs = [
        (name, spec[name] if isinstance(spec, dict) else name)
        for spec in specs
        for name in spec
    ]
    letters = {letter for name, letter in pairs if name in axes}
    return all(name in axes for name, letter in pairs if letter in letters)


def is_recurrent(layer: object, axes: Collection[str]) -> bool:
    """Whether it is one of ours that carries a state along "seq" and skips padding."""
    if not (
        _is_ours_or_penzais(layer) and has_role(type(layer), FeatureRole.RECURRENT)
    ):
        return False
    # It reads its other axes by name, and may divide by their sizes.
    return set(axes) <= set(POSITION_AXES) and not arrays_along(layer, axes)


def has_layers(node: object) -> bool:
    """Whether the layers in it are called as they are, so that a walk can go on."""
    is_attention = issubclass(type(node), _nn.Attention) and _is_ours_or_penzais(node)
    return type(node) in (list, tuple) or is_attention or is_group(node)


def innermost_layers(tree: object, path: str = "") -> Iterator[Place]:
    """The layers that are not groups, without looking inside those."""
    split = until(lambda node: not has_layers(node))
    for place in Place(tree, path, split).walk():
        if not (place.parts or is_variable(place.node)) and callable(place.node):
            yield place


def ignores_length(tree: object, axes: Collection[str]) -> bool:
    """Whether the code in a tree does the same, whatever the length of these axes.

    Its traces for two lengths then differ in their shapes alone. A mean would not pass,
    because it divides by the length.
    """
    return all(
        is_per_position(layer, axes)
        or is_attention_part(layer, axes)
        or is_recurrent(layer, axes)
        or (type(layer) is KnockOutAttentionHeads and not arrays_along(layer, axes))
        for layer in (place.node for place in innermost_layers(tree))
    )
