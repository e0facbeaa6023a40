"""`lm.collect`.

Padding a batch to its longest text wastes most of the work on texts of mixed length. So
on a CPU a batch runs in groups of similar length, each padded to one of a few shapes.
"""

import collections
import itertools
import math
import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from penzai.core.named_axes import NamedArray

from ..._base.errors import expect
from ..._base.progress import counter
from ..._base.tracebacks import hiding_frames
from ..._edits.positions import POSITION_AXES
from ..._padding.known_layers import ignores_length
from ..._trace.history import bucketing
from ..._tree.named import to_numpy
from ..._wrappers.bucketed import default_size
from .._model.layers import public
from .._model.tokens import Padded, PadTo, is_integer, padded, width_for
from .._text.chats import Chat, TemplateOptions, check_options_have_a_chat, is_prompt
from .._text.tokenizer import Tokenizer, check_tokenizer
from .activations import Activations, SiteRecorder
from .layout import Blocks

_BATCH = "batch"
_GROUP_TOKENS = 256  # With fewer, a CPU's matrix products slow down.

_NOT_A_TEXT = """\
Text {index} must be a string or a list of messages, not {text}.
For a dataset, pass a column: `dataset["text"]`. For one chat, pass `[chat]`."""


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
    check_tokenizer(tokenizer)
    is_many = isinstance(texts, Iterable) or hasattr(texts, "__getitem__")
    if not is_many or isinstance(texts, (str, bytes, Mapping)):
        raise TypeError(
            f"texts must be an iterable of strings or chats, not a "
            f"{type(texts).__name__}.\n"
            'Pass `[text]` for one text, and `dataset["text"]` for a dataset.'
        )
    ok = is_integer(batch_size) and batch_size > 0
    expect(ok, "batch_size", "a positive integer", batch_size, error=ValueError)
    tokenizer.encode("", max_length=max_length)  # That checks `max_length` now.
    width_for([], pad_to)  # And that checks `pad_to`.
    collector = _Collector(SiteRecorder(model, sites, block), int(batch_size), pad_to)
    return collector.batches(tokenizer, texts, max_length, options)


class _RowGroup(NamedTuple):
    """Rows of a batch that run together, and the shape to which they are padded."""

    indices: list[int]
    row_count: int
    token_count: int


class _Collector:
    """Runs one batch of texts after another, each in groups of similar length."""

    def __init__(self, recorder: SiteRecorder, batch_size: int, pad_to: PadTo) -> None:
        self._pad_to = pad_to
        self._recorder = recorder
        self._batch_size = batch_size
        self._limit = getattr(recorder.metadata, "max_positions", math.inf)
        # A layer of the user's must see each batch as it is, and no made-up rows.
        self._may_regroup = ignores_length(recorder.model, [_BATCH])

    def batches(
        self,
        tokenizer: Tokenizer,
        texts: Iterable[str | Chat],
        max_length: int | None,
        options: TemplateOptions,
    ) -> Iterator[tuple[Padded, Activations]]:
        total = operator.length_hint(texts) or None
        numbered = enumerate(texts)
        with counter("Collecting", total, "text") as bar:
            while chunk := dict(itertools.islice(numbered, self._batch_size)):
                for index, text in chunk.items():
                    if not is_prompt(text):
                        shown = reprlib.repr(text)
                        raise TypeError(_NOT_A_TEXT.format(index=index, text=shown))
                prompts = list(chunk.values())
                if 0 in chunk:  # A later batch may happen to have only texts.
                    check_options_have_a_chat(prompts, options)
                ids = tokenizer._rows(
                    prompts, options, special=True, max_length=max_length
                )
                for index, row in zip(chunk, ids, strict=True):
                    self._check_length(index, len(row))
                width = width_for(ids, self._pad_to) or max(*map(len, ids), 1)
                yield (
                    padded(ids, tokenizer.pad_id, width),
                    self._activations(ids, width),
                )
                bar.update(len(ids))

    def _check_length(self, index: int, length: int) -> None:
        if length > self._limit:
            raise ValueError(
                f"Text {index} has {length} tokens, but the model has only "
                f"{self._limit} positions.\nPass `max_length`, or split the text."
            )

    def _groups(self, lengths: Sequence[int]) -> Iterator[_RowGroup]:
        order = list(range(len(lengths)))
        if self._may_regroup:
            order.sort(key=lengths.__getitem__, reverse=True)
        while order:
            size = int(min(default_size(max(lengths[i] for i in order)), self._limit))
            count = self._batch_size if self._may_regroup else len(order)
            if self._may_regroup and jax.default_backend() == "cpu":
                count = min(count, max(_GROUP_TOKENS // size, 1))
            yield _RowGroup(order[:count], row_count=count, token_count=size)
            del order[:count]

    @hiding_frames
    def _activations(self, rows: list[list[int]], width: int) -> Activations:
        lengths = list(map(len, rows))
        sites: dict[str, tuple[dict[str, int], np.ndarray]] = {}
        for group in self._groups(lengths):
            group_rows = [rows[i] for i in group.indices]
            group_rows += [[]] * (group.row_count - len(group_rows))
            batch = padded(group_rows, pad_id=0, size=group.token_count)
            with bucketing.holding(True):
                values = self._recorder.run(batch)
            for name, value in values.items():
                if name not in sites:
                    axes = {**value.named_shape, _BATCH: len(rows)}
                    axes |= {x: width for x in POSITION_AXES if x in axes}
                    sites[name] = axes, np.zeros([*axes.values()], value.dtype)
                axes, whole = sites[name]
                data = to_numpy(value, *axes)
                for source, target in enumerate(group.indices):
                    entries = _of_row(axes, source, lengths[target])
                    whole[_of_row(axes, target, lengths[target])] = data[entries]
        return Activations(
            (name, NamedArray(collections.OrderedDict(axes), jax.device_put(whole)))
            for name, (axes, whole) in sites.items()
        )


def _of_row(axes: Iterable[str], row: int, length: int) -> tuple[int | slice, ...]:
    """The index of one row's own tokens, in an array along these axes."""
    indices: dict[str, int | slice] = {axis: slice(length) for axis in POSITION_AXES}
    indices[_BATCH] = row
    return tuple(indices.get(x, slice(None)) for x in axes)
