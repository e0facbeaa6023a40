"""`lm.weights` and `lm.unembed`."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.aliases import Types
from ..._base.errors import expect
from ..._base.tracebacks import hiding_frames
from ..._tree.places import Place
from ..._wrappers.access import wrapped_like
from ..._wrappers.jitted import Jitted
from .._model.buckets import Bucket
from .._model.experts import MixtureOfExperts
from .._model.layers import public
from .._model.wrappers import opened
from .activations import joined
from .heads import BlockHeads
from .layers import Site, without_scale_sites
from .layout import Blocks, Layout, check_no_block, indices, is_index, request_for
from .norms import NORMS
from .roles import HEAD, MLP_INPUT, MLP_OUTPUT, Roles, is_linear

_MATRICES = {
    "q": ("attention/query",),
    "k": ("attention/key",),
    "v": ("attention/value",),
    "o": ("attention/output",),
    "mlp_in": MLP_INPUT,
    "mlp_gate": ("mlp/gating_linear",),
    "mlp_out": MLP_OUTPUT,
}
_ENDS = request_for(["embed", "resid_post"], block=-1)
_OF_EXPERTS = {"mlp_in": "up", "mlp_gate": "gate", "mlp_out": "down"}


@public
@hiding_frames
def weights(model: object, name: str, block: Blocks = None) -> NamedArray:
    """One of a model's matrices, without its bias, and with the axes of the sites.

    Nothing is folded in, apart from a low-rank adapter that stands beside the matrix.

    Args:
        model: A transformer, which may be wrapped and edited.
        name: "embed", "unembed", "q", "k", "v", "o", "mlp_in", "mlp_out", or in a
            gated MLP also "mlp_gate", whose result goes into the activation. In a
            mixture of experts, the last three also have the axis "experts".
        block: As for `activations`.

    Examples:
        >>> sorted(pj.lm.weights(gpt2, "k", block=0).named_shape.items())
        [('embedding', 768), ('kv_heads', 12), ('projection', 64)]
    """
    layout = Layout(model, _ENDS)
    expect(isinstance(name, str), "name", 'a name such as "q"', name)
    if name in ("embed", "unembed"):
        check_no_block(name, block)
        if name == "unembed":
            return matrix_of(head_of(layout))
        around_embedding = layout.site("embed").parent
        assert around_embedding is not None
        lookups = _outermost(around_embedding, pz.nn.EmbeddingLookup)
        return _first(lookups, "embedding table").node.table.embeddings.value
    roles = Roles()
    matrices = [
        _with_one_head_axis(
            _matrix_in_block(layout, index, name, roles), name, layout, index
        )
        for index in indices(block, len(layout.blocks))
    ]
    return joined(name, matrices, stacks=not is_index(block))


def _with_one_head_axis(
    matrix: NamedArray, name: str, layout: Layout, index: int
) -> NamedArray:
    if name not in ("q", "k", "v", "o"):
        return matrix
    heads = BlockHeads.of(layout.blocks[index].node, layout.transformer.metadata)
    by_name = dict(zip("qkvo", [*heads.reading, heads.written], strict=True))
    return by_name[name].merged(matrix)


def _matrix_in_block(layout: Layout, index: int, name: str, roles: Roles) -> NamedArray:
    block = layout.blocks[index]
    if name in _OF_EXPERTS:
        if mixtures := _outermost(block, MixtureOfExperts):
            return getattr(mixtures[0].node, _OF_EXPERTS[name]).value
    names = [x for x, labels in _MATRICES.items() if roles.has(block.node, *labels)]
    if name not in names:
        raise ValueError(
            f"Block {index} has no weights {name!r}.\nThe model's are: "
            f"{', '.join(['embed', 'unembed', *names])}."
        )
    linears = _outermost(block, pz.nn.Linear)
    place = next(x for x in linears if roles.has(x.node, *_MATRICES[name]))
    return matrix_of(_with_adapters(place))


def _outermost(place: Place, cls: Types) -> list[Place]:
    """The instances of a class below a place, apart from the edits at its sites."""
    if issubclass(type(place.node), cls):
        return [place]
    children = place.children()
    if issubclass(type(place.node), Site):
        children = children[1:]  # The first holds the edits.
    return [instance for child in children for instance in _outermost(child, cls)]


def _first(places: Sequence[Place], what: str) -> Place:
    if not places:
        raise ValueError(f"The model's {what} has been replaced, so it cannot be read.")
    return places[0]


def _with_adapters(linear: Place) -> object:
    """The outermost sum of linear branches that holds a matrix, or else just that."""
    around = (x.node for x in linear.lineage())
    sums = (x for x in around if type(x) is pz.nn.BranchAndAddTogether)
    return next(filter(is_linear, sums), linear.node)


def matrix_of(layer: pz.nn.Layer) -> NamedArray:
    if isinstance(layer, pz.nn.EmbeddingDecode):
        return layer.table.embeddings.value
    first = _outermost(Place(layer), pz.nn.Linear)[0].node
    if first is layer:
        return first.weights.value
    # The matrix is what the layer makes of the identity.
    sizes = first.input_axes
    dtype = first.weights.value.dtype
    rows = [f"row of {name}" for name in sizes]
    eye = jnp.eye(math.prod(sizes.values()), dtype=dtype).reshape([*sizes.values()] * 2)
    return Jitted(layer)(pz.nx.wrap(eye, *rows, *sizes)).untag(*rows).tag(*sizes)


def _ending(layout: Layout, cls: Types, *labels: str) -> list[Place]:
    """The instances of a class after the last block, if they have one of the labels."""
    roles = Roles()
    last = layout.site("resid_post", len(layout.blocks) - 1)
    steps = last.parent.children()[last.route[-1] + 1 :] if last.parent else []
    instances = [place for step in steps for place in _outermost(step, cls)]
    return [x for x in instances if not labels or roles.has(x.node, *labels)]


def head_of(layout: Layout) -> object:
    heads = _ending(layout, (pz.nn.Linear, pz.nn.EmbeddingDecode), *HEAD)
    return _with_adapters(_first(heads, "output head"))


def final_norm_of(layout: Layout) -> Place:
    return _first(_ending(layout, NORMS, "final_norm"), "final norm")


def soft_caps_of(layout: Layout) -> list[Place]:
    return _ending(layout, pz.nn.TanhSoftCap)


@public
@hiding_frames
def unembed(model: object, stream: NamedArrayBase) -> NamedArray:
    """Applies a model's final norm, output head and soft cap, and none of its edits.

    On the values of "resid_post" this is the logit lens.

    Args:
        model: A transformer, which may be wrapped and edited.
        stream: Any named array with the axis "embedding".

    Examples:
        >>> found = pj.lm.activations(gpt2, tokenizer.encode("Hi"), "resid_post")
        >>> pj.lm.unembed(gpt2, found["resid_post"]).named_shape
        {'block': 6, 'seq': 1, 'vocabulary': 50257}
    """
    layout = Layout(model, _ENDS)
    shape = dict(getattr(stream, "named_shape", {}))
    width = layout.transformer.metadata.embedding_dim
    ok = shape.get("embedding") == width and not stream.positional_shape
    expected = f'a named array with an "embedding" of {width}'
    shown = shape or type(stream)
    expect(ok, "stream", expected, shown, fix="Name all its axes.", error=ValueError)
    caps = (place.node for place in soft_caps_of(layout))
    norm = without_scale_sites(final_norm_of(layout).node)
    layers = pz.nn.Sequential([norm, head_of(layout), *caps])
    wrapper, _ = opened(model)
    return Bucket.of(model, stream).around(wrapped_like(wrapper, layers))(stream)
