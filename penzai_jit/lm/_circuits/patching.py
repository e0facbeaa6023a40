"""`lm.patch_edges`.

Each block's differences from the other run are one array, which is never copied. A
destination adds them up in one small program for each earlier block. So all blocks
share their programs, and a backward pass keeps each difference once.
"""

import itertools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.errors import expect
from ..._base.tracebacks import hiding_frames
from ..._edits.positions import SideInputs
from ..._tree.named import data_axes, data_of
from ..._wrappers.access import wrapped_like
from ..._wrappers.jitted import Jitted
from .._model.language_model import with_nans
from .._model.layers import public
from .._model.tokens import Padded, checked_rows
from .._model.wrappers import opened
from .._sites.heads import BlockHeads, for_each_head
from .._sites.layers import through
from .._sites.roles import blocks_in
from .blocks import BlockParts, RunContext, weighted
from .edges import DESTINATION, SOURCE
from .runs import Opening, bucket_for, check_pair, misaligned, other_sources


@public
@pz.pytree_dataclass
class PatchedEdges(pz.nn.Layer):
    """A model with some of its edges patched. `patch_edges` makes one.

    `at`, `activations` and `loss` take it. Its "resid" sites are the plain sum of the
    sources, as each destination reads a stream of its own.

    Attributes:
        model: The model, with its wrappers and edits.
        other_tokens: The tokens of the other run.
        masks: The mask's rows for each block's destinations, and then for the logits.

    Examples:
        >>> patched = pj.lm.patch_edges(gpt2, tokenizer.encode("Hello"), 0.5)
        >>> len(patched.masks)
        7
    """

    model: pz.nn.Layer
    other_tokens: NamedArrayBase | Padded
    masks: tuple[np.ndarray | jax.Array, ...]

    @hiding_frames
    def __call__(
        self, tokens: NamedArrayBase | Padded, /, **side_inputs: object
    ) -> NamedArray:
        wrapper, transformer = opened(self.model)
        check_pair(tokens, self.other_tokens, transformer.metadata.vocab_size)
        run = wrapped_like(wrapper, _patched_logits)
        if side_inputs:  # They may go with the tokens' own length.
            return run(transformer, tokens, self.other_tokens, self.masks, side_inputs)
        bucket = bucket_for(self.model, tokens)
        wide = bucket.padded_tokens(tokens)
        other_wide = bucket.padded_tokens(self.other_tokens)
        return bucket.cropped(run(transformer, wide, other_wide, self.masks, {}))


@public
@hiding_frames
def patch_edges(
    model: object, other_tokens: NamedArrayBase | Padded, mask: NamedArrayBase | float
) -> PatchedEdges:
    """A model in which each destination reads some sources from another run.

    It reads each source blended, by the mask, toward what that source gave on
    `other_tokens`. So a mask of zeros gives the model's own logits, and one of ones
    gives those of `other_tokens`. Another mask costs no compile, and the logits are
    differentiable by the mask.

    Each call makes both runs, compiled, with the model's edits in both. To try many
    masks, use `pj.sweep` or `reuse=True`, which skip what a mask leaves alone.

    Args:
        model: A transformer, which may be wrapped and edited.
        other_tokens: Texts as long as those that the result will be called on.
        mask: Booleans or floats along "source" and "destination", in the order of
            `edges`. It may lack an axis, or be a number. Entries without an edge have
            no effect.

    Examples:
        >>> mask = pj.lm.edges(gpt2).between("a5.h*", "logits")
        >>> patched = pj.lm.patch_edges(gpt2, tokenizer.encode("A, B,"), mask)
        >>> patched(tokenizer.encode("One, two,")).named_shape
        {'seq': 4, 'vocabulary': 50257}
    """
    _, transformer = opened(model)
    checked_rows(other_tokens, "other_tokens", transformer.metadata.vocab_size)
    blocks = [BlockHeads.of(x, transformer.metadata) for x in blocks_in(transformer)]
    # Each block has an MLP besides its heads. The logits and the embedding add one.
    destinations = [sum(map(len, heads.reading)) + 1 for heads in blocks] + [1]
    sources = [len(heads.written) + 1 for heads in blocks] + [1]
    matrix = _matrix(mask, {DESTINATION: sum(destinations), SOURCE: sum(sources)})
    # As separate NumPy arrays, the rows that two masks have in common count as equal.
    bounds = itertools.pairwise(itertools.accumulate(destinations, initial=0))
    masks = tuple(matrix[start:end] for start, end in bounds)
    return PatchedEdges(model, other_tokens, masks=masks)


def _matrix(mask: NamedArrayBase, shape: dict[str, int]) -> np.ndarray | jax.Array:
    """Checks a mask, which may also be a number, and gives it all the axes in order."""
    data = data_of(mask)
    is_named = isinstance(mask, NamedArrayBase)
    axes = data_axes(mask) if is_named else {}
    is_array = isinstance(data, (numbers.Real, np.generic, np.ndarray, jax.Array))
    fits = is_array and np.ndim(data) == len(axes) and not np.iscomplexobj(data)
    fits = fits and all(shape.get(str(x)) == data.shape[i] for x, i in axes.items())
    shown = dict(mask.named_shape) if is_named else type(mask)
    fix = "Make it from `pj.lm.edges(model)`. For several masks, use `pj.sweep`."
    expected = f"a named array along {shape}"
    expect(fits, "mask", expected, shown, fix=fix, error=ValueError)
    library = jnp if isinstance(data, jax.core.Tracer) else np
    data = library.asarray(data, np.float32)
    data = data.transpose([axes[x] for x in shape if x in axes])
    data = data.reshape([size if x in axes else 1 for x, size in shape.items()])
    return library.broadcast_to(data, [*shape.values()])


@Jitted
def _read(
    total: jax.Array | None, mask: jax.Array, differences: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds some sources' differences, and moves the mask on to the next sources."""
    count = len(differences)
    more = weighted(mask[:, :count], differences)
    total = more if total is None else total + more
    return total, jnp.roll(mask, -count, axis=1)


def _offsets(
    mask: jax.Array, differences: list[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """What to add to each destination's input, and the mask moved past its sources."""
    total, mask = _read(None, mask, differences[0])
    for block_differences in differences[1:]:
        total, mask = _read(total, mask, block_differences)
    return total, mask


def _patched_logits(
    transformer: object,
    tokens: object,
    other_tokens: object,
    masks: tuple[jax.Array, ...],
    side_inputs: SideInputs,
) -> NamedArray:
    others = other_sources(transformer, other_tokens, tokens, side_inputs)
    parts, stream, context, is_bad = Opening.of(transformer, tokens, side_inputs)
    differences = [others[0] - context.plain(stream)]
    steps = zip(parts.blocks, parts.after_blocks, masks[:-1], others[1:], strict=True)
    for block, after, mask, other in steps:
        offsets, later_mask = _offsets(mask, differences)
        stream, block_differences = _patched_block(
            block, stream, context, offsets=offsets, mask=later_mask, other=other
        )
        stream = through(after, stream, context.side_inputs)
        differences.append(block_differences)
    logit_offsets, _ = _offsets(masks[-1], differences)
    stream = context.shifted(stream, logit_offsets[0])
    logits = through(parts.ending, stream, context.side_inputs)
    is_wrong = misaligned(tokens, other_tokens)  # Only a traced call gets this far.
    return with_nans(logits, is_wrong if is_bad is None else is_wrong | is_bad)


@Jitted
def _patched_block(
    block: BlockParts,
    stream: NamedArray,
    context: RunContext,
    *,
    offsets: jax.Array,
    mask: jax.Array,
    other: jax.Array,
) -> tuple[NamedArray, jax.Array]:
    """The new stream, and how the other run's sources differ from this block's."""
    side_inputs = context.side_inputs
    projected = []
    start = 0
    for layers, heads in zip(block.projections(), block.heads.reading, strict=True):
        x = context.shifted(stream, offsets[start : start + len(heads)], heads.axis)
        x = through(block.reading, heads.split(x), side_inputs)
        by_head = [for_each_head(layer, heads.names) for layer in layers]
        projected.append([layer(x, **side_inputs) for layer in by_head])
        start += len(heads)

    def mlp_offset(heads: jax.Array, _: jax.Array) -> jax.Array:
        if block.is_parallel:
            return offsets[-1]
        return offsets[-1] + weighted(mask[-1, : len(heads)], other[:-1] - heads)

    written = block.finished(stream, projected, context, mlp_offset)
    return written.stream, other - written.sources()
