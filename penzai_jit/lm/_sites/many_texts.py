"""Runs any number of texts to some sites, for `collect` and `top_activations`.

Padding a batch to its longest text wastes most of the work on texts of mixed length. So
texts run in groups of similar length, each padded to one of a few shapes. On a CPU
those groups are smaller than a batch.
"""

import itertools
import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from ..._base.errors import expect
from ..._base.progress import counter
from ..._padding.known_layers import ignores_length
from ..._trace.history import bucketing
from ..._wrappers.bucketed import default_size
from .._model.tokens import is_integer, padded
from .._text.chats import Chat, TemplateOptions, check_options_have_a_chat, is_prompt
from .._text.tokenizer import Tokenizer, check_tokenizer
from .activations import Activations, SiteRecorder
from .layout import Blocks

BATCH = "batch"
_GROUP_TOKENS = 256  # With fewer, a CPU's matrix products slow down.

_NOT_A_TEXT = """\
Text {index} must be a string or a list of messages, not {text}.
For a dataset, pass a column: `dataset["text"]`. For one chat, pass `[chat]`."""

Rows = dict[int, list[int]]
"""The tokens of some texts, by the index of each among all the texts."""


class Group(NamedTuple):
    """Texts that have run together.

    Attributes:
        rows: Their tokens, in the order that they have along "batch".
        values: The sites' values. Rows and positions after the texts' own are padding.
    """

    rows: Rows
    values: Activations


class TextRunner:
    """Checks the arguments that `collect` describes, and then reads and runs texts."""

    def __init__(
        self,
        model: object,
        tokenizer: Tokenizer,
        texts: Iterable[str | Chat],
        sites: str | Iterable[str],
        *,
        block: Blocks,
        batch_size: int,
        max_length: int | None,
        options: TemplateOptions,
    ) -> None:
        check_tokenizer(tokenizer)
        _check_many(texts)
        ok = is_integer(batch_size) and batch_size > 0
        expect(ok, "batch_size", "a positive integer", batch_size, error=ValueError)
        tokenizer.encode("", max_length=max_length)  # That checks `max_length` now.
        self._tokenizer = tokenizer
        self._texts = texts
        self._batch_size = int(batch_size)
        self._max_length = max_length
        self._options = options
        self._recorder = SiteRecorder(model, sites, block)
        self._limit = getattr(self._recorder.metadata, "max_positions", math.inf)
        # A layer of the user's must see each batch as it is, and no made-up rows.
        self._may_regroup = ignores_length(self._recorder.model, [BATCH])

    def batches(
        self, title: str, *, batches_at_once: int = 1
    ) -> Iterator[tuple[Rows, Iterator[Group]]]:
        """Yields each batch's tokens, and its groups, which run as they are asked for.

        Args:
            title: What the progress bar is called.
            batches_at_once: How many batches to join, if the model's rows may be
                regrouped. Among more texts, those of a group are closer in length.
        """
        count = self._batch_size * (batches_at_once if self._may_regroup else 1)
        total = operator.length_hint(self._texts) or None
        numbered = enumerate(self._texts)
        with counter(title, total, "text") as bar:
            while prompts := dict(itertools.islice(numbered, count)):
                rows = self._encoded(prompts)
                yield rows, self._groups(rows, report_done=bar.update)

    def _groups(
        self, rows: Rows, *, report_done: Callable[[int], object]
    ) -> Iterator[Group]:
        waiting = list(rows)
        if self._may_regroup:
            waiting.sort(key=lambda index: len(rows[index]), reverse=True)
        while waiting:
            row_count, token_count = self._next_shape([len(rows[i]) for i in waiting])
            members = {index: rows[index] for index in waiting[:row_count]}
            del waiting[:row_count]
            blanks: list[list[int]] = [[]] * (row_count - len(members))
            batch = padded([*members.values(), *blanks], pad_id=0, size=token_count)
            with bucketing.holding(True):
                values = self._recorder.run(batch)
            yield Group(members, values)
            report_done(len(members))

    def _next_shape(self, lengths: Sequence[int]) -> tuple[int, int]:
        """The next group's rows and tokens, given the lengths of the waiting texts."""
        token_count = int(min(default_size(max(lengths)), self._limit))
        if not self._may_regroup:
            return len(lengths), token_count
        row_count = self._batch_size
        if jax.default_backend() == "cpu":
            row_count = min(row_count, max(_GROUP_TOKENS // token_count, 1))
        return row_count, token_count

    def _encoded(self, prompts: dict[int, str | Chat]) -> Rows:
        for index, text in prompts.items():
            if not is_prompt(text):
                shown = reprlib.repr(text)
                raise TypeError(_NOT_A_TEXT.format(index=index, text=shown))
        texts = list(prompts.values())
        if 0 in prompts:  # A later batch may happen to have only texts.
            check_options_have_a_chat(texts, self._options)
        ids = self._tokenizer._rows(
            texts, self._options, special=True, max_length=self._max_length
        )
        rows = dict(zip(prompts, ids, strict=True))
        for index, row in rows.items():
            if len(row) > self._limit:
                raise ValueError(
                    f"Text {index} has {len(row)} tokens, but the model has only "
                    f"{self._limit} positions.\nPass `max_length`, or split the text."
                )
        return rows


def _check_many(texts: object) -> None:
    is_many = isinstance(texts, Iterable) or hasattr(texts, "__getitem__")
    if not is_many or isinstance(texts, (str, bytes, Mapping)):
        raise TypeError(
            f"texts must be an iterable of strings or chats, not a "
            f"{type(texts).__name__}.\n"
            'Pass `[text]` for one text, and `dataset["text"]` for a dataset.'
        )
