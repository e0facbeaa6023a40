"""`lm.collect`."""

import collections
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from penzai.core.named_axes import NamedArray

from ..._base.tracebacks import hiding_frames
from ..._edits.positions import POSITION_AXES
from ..._tree.named import to_numpy
from .._model.layers import public
from .._model.tokens import Padded, PadTo, padded, width_for
from .._text.chats import Chat
from .._text.tokenizer import Tokenizer
from .activations import Activations
from .layout import Blocks
from .many_texts import BATCH, Group, Rows, TextRunner


@public
@hiding_frames
def collect(
    model: object,
    tokenizer: Tokenizer,
    texts: Iterable[str | Chat],
    sites: str | Iterable[str],
    *,
    block: Blocks = None,
    batch_size: int = 32,
    max_length: int | None = None,
    pad_to: PadTo = None,
    **options: object,
) -> Iterator[tuple[Padded, Activations]]:
    """Yields each batch of some texts, in order, with its values at some sites.

    It reads one batch of texts at a time, keeps nothing, and shows a progress bar. The
    model stops after its last site. The values at padding are zero.

    Args:
        model: A transformer, which may be wrapped and edited.
        tokenizer: The model's.
        texts: Any iterable of strings or chats, such as a file or `dataset["text"]`.
        sites: As for `activations`.
        block: As for `activations`.
        batch_size: How many texts each batch has, apart from the last.
        max_length: Cuts each text to this many tokens. Without it, a text that is
            longer than the model's `max_positions` is an error.
        pad_to: The width of each batch and its values, as for `Tokenizer.encode`.
        **options: For the chats' template, as for `Tokenizer.chat`.

    Examples:
        >>> texts = ["One", "One, two", "One, two, three"]
        >>> for batch, found in pj.lm.collect(gpt2, tokenizer, texts, "z", block=0):
        ...     print(found["z"][{"seq": batch.last}].named_shape["batch"])
        3
    """
    runner = TextRunner(
        model,
        tokenizer,
        texts,
        sites,
        block=block,
        batch_size=batch_size,
        max_length=max_length,
        options=options,
    )
    width_for([], pad_to)  # That checks `pad_to` now.
    return _batches(runner, tokenizer.pad_id, pad_to)


def _batches(
    runner: TextRunner, pad_id: int, pad_to: PadTo
) -> Iterator[tuple[Padded, Activations]]:
    for rows, groups in runner.batches("Collecting"):
        ids = list(rows.values())
        width = width_for(ids, pad_to) or max(*map(len, ids), 1)
        yield padded(ids, pad_id, width), _activations(rows, groups, width)


@hiding_frames
def _activations(rows: Rows, groups: Iterable[Group], width: int) -> Activations:
    """The values of a batch's groups, put back in the order of its texts."""
    first_index = min(rows)
    sites: dict[str, tuple[dict[str, int], np.ndarray]] = {}
    for group in groups:
        for name, value in group.values.items():
            if name not in sites:
                axes = {**value.named_shape, BATCH: len(rows)}
                axes |= {x: width for x in POSITION_AXES if x in axes}
                sites[name] = axes, np.zeros([*axes.values()], value.dtype)
            axes, whole = sites[name]
            data = to_numpy(value, *axes)
            for row_in_group, (index, ids) in enumerate(group.rows.items()):
                source = _of_row(axes, row_in_group, len(ids))
                target = _of_row(axes, index - first_index, len(ids))
                whole[target] = data[source]
    return Activations(
        (name, NamedArray(collections.OrderedDict(axes), jax.device_put(whole)))
        for name, (axes, whole) in sites.items()
    )


def _of_row(axes: Iterable[str], row: int, length: int) -> tuple[int | slice, ...]:
    """The index of one row's own tokens, in an array along these axes."""
    indices: dict[str, int | slice] = {axis: slice(length) for axis in POSITION_AXES}
    indices[BATCH] = row
    return tuple(indices.get(x, slice(None)) for x in axes)
