"""`lm.score`."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer.model_parts import TransformerMetadata
from penzai.toolshed.save_intermediates import SaveIntermediate

from ..._base.context import is_transformed
from ..._base.errors import expect
from ..._base.progress import progress
from ..._base.tracebacks import hiding_frames, warn_once
from ..._padding.known_layers import arrays_along, innermost_layers
from ..._trace.history import bucketing
from .._generation.feeder import Feeder, padded_length
from .._generation.saved import SavedActivations
from .._model.layers import public
from .._model.meshes import check_explicit_splits
from .._model.tokens import check_ids
from .._model.wrappers import opened
from .._text.chats import Chat, TemplateOptions, check_options_have_a_chat, is_prompt
from .._text.continuations import PairEncoder
from .._text.tokenizer import Tokenizer, check_tokenizer
from .._user_layers.cache_checks import RowKind, UncacheableError
from . import batches, runs
from .batches import Pair
from .runs import BATCH, Scored

_CONTINUATION = "continuation"

_UNCACHED = """\
{}, so a cache would give other scores than plain calls do. score calls the model on \
each whole text instead, which is right but slow.
For speed, have the layer work on one position at a time, and choose positions by the \
side input `token_positions`, as `pj.Patch` does. Give torch or NumPy code `axes` \
without "seq"."""

_EMPTY_PROMPT = """\
Prompt {index} has no tokens, so nothing predicts its continuations' first token.
Begin it with a start token, such as `tokenizer.inner.eos_token`."""

_EMPTY_CONTINUATION = """\
Continuation {place[1]} of prompt {place[0]}, {text!r}, has no tokens, so its score of \
0 would beat every other.
Leave it out. To score the end of a text, pass `tokenizer.inner.eos_token`."""

_TOO_LONG = """\
Prompt {place[0]} and its continuation {place[1]} have {length} tokens, but the model \
has only {limit} positions.
Shorten one of them."""


@public
@hiding_frames
def score(
    model: pz.nn.Layer,
    tokenizer: Tokenizer,
    prompt: str | Chat | Sequence[str | Chat],
    continuations: Sequence[str] | Sequence[Sequence[str]],
    **options: object,
) -> NamedArray:
    """Each continuation's summed log-probability after a prompt, along "continuation".

    The scores are those of plain calls on each whole text, with the model's edits. A
    prompt runs once for all its continuations, unless an edit needs the whole text or
    the call is differentiated.

    Args:
        model: A transformer, which may be wrapped and edited. An edit's array along
            "batch" has one entry for each prompt.
        tokenizer: The model's.
        prompt: A text, a chat as for `complete`, or a list of those. A list gives the
            result the axis "batch".
        continuations: A list of texts, each with any space that it needs in front. For
            a list of prompts, one such list for each. A shorter list gets -inf for the
            continuations that it lacks.
        **options: For the chats' template, such as `enable_thinking=False`.

    Examples:
        >>> scores = pj.lm.score(gpt2, tokenizer, "One, two,", [" cat", " three, four"])
        >>> int(pj.to_numpy(scores, "continuation").argmax())
        1
    """
    check_tokenizer(tokenizer)
    _, transformer = opened(model)
    is_one = is_prompt(prompt)
    prompts: Sequence[Any] = [prompt] if is_one else prompt
    lists: Sequence[Any] = [continuations] if is_one else continuations
    _check_forms(prompts, lists, is_one=is_one)
    check_options_have_a_chat(prompts, options)
    pairs = list(_pairs(tokenizer, prompts, lists, options))
    _check_tokens(pairs, transformer.metadata)
    with bucketing.holding(True):
        scored = _Scorer(model, pairs).run()
    shape = {BATCH: len(prompts), _CONTINUATION: max(map(len, lists))}
    table = _table(scored, *shape.values())
    if is_one:
        del shape[BATCH]
    data = jax.device_put(table.reshape([*shape.values()]))
    return NamedArray(collections.OrderedDict(shape), data)


def _is_list(x: object) -> bool:
    return isinstance(x, (list, tuple)) and bool(x)


def _check_forms(
    prompts: Sequence[object], lists: Sequence[Any], *, is_one: bool
) -> None:
    ok = _is_list(prompts) and all(map(is_prompt, prompts))
    forms = "a text, a list of messages, or a list of one or more of those"
    expect(ok, "prompt", forms, prompts)
    if not is_one:
        ok = _is_list(lists) and not any(isinstance(x, str) for x in lists)
        fix = "To give all prompts the same, pass `[continuations] * len(prompts)`."
        expect(ok, "continuations", "a list of texts for each prompt", lists, fix)
    if len(lists) != len(prompts):
        raise ValueError(
            f"There are {len(prompts)} prompts, but {len(lists)} lists of "
            "continuations.\nPass one list for each prompt."
        )
    for index, texts in enumerate(lists):
        ok = _is_list(texts) and all(isinstance(text, str) for text in texts)
        name = "continuations" if is_one else f"continuations[{index}]"
        fix = "Pass `[text]` for one." if isinstance(texts, str) else ""
        expect(ok, name, "a list of one or more texts", texts, fix)


def _pairs(
    tokenizer: Tokenizer,
    prompts: Sequence[str | Chat],
    lists: Sequence[Sequence[str]],
    options: TemplateOptions,
) -> Iterator[Pair]:
    encoder = PairEncoder(tokenizer, options)
    for index, (prompt, texts) in enumerate(zip(prompts, lists, strict=True)):
        ids = encoder.prompt(prompt)
        if not ids:
            raise ValueError(_EMPTY_PROMPT.format(index=index))
        for column, continuation in enumerate(encoder.continuations(ids, texts)):
            place = index, column
            if not continuation:
                text = texts[column]
                raise ValueError(_EMPTY_CONTINUATION.format(place=place, text=text))
            yield Pair(place, ids, continuation)


def _check_tokens(pairs: Sequence[Pair], metadata: TransformerMetadata) -> None:
    limit = getattr(metadata, "max_positions", math.inf)
    for pair in pairs:
        if pair.length > limit:
            message = _TOO_LONG.format(
                place=pair.place, length=pair.length, limit=limit
            )
            raise ValueError(message)
        index, column = pair.place
        if column == 0:
            check_ids(np.array(pair.prompt), metadata.vocab_size, f"Prompt {index}")
        name = f"Continuation {column} of prompt {index}"
        check_ids(np.array(pair.continuation), metadata.vocab_size, name)


class _Scorer:
    """Runs some pairs with a cache if that gives the right scores, and else without."""

    def __init__(self, model: pz.nn.Layer, pairs: Sequence[Pair]) -> None:
        self._model = model
        self._pairs = pairs
        self._wrapper, self._transformer = opened(model)
        self._limit = getattr(self._transformer.metadata, "max_positions", math.inf)
        check_explicit_splits(self._transformer.body)
        layers = (place.node for place in innermost_layers(self._transformer.body))
        readers = [x for x in layers if type(x) is not SaveIntermediate]
        # An array with an entry for each prompt needs all the prompts, in order.
        self._may_regroup = not arrays_along(readers, [BATCH])

    def run(self) -> list[Scored]:
        if is_transformed():  # The checks of a cache need values.
            return self._gathered(self._on_whole_texts())
        state = SavedActivations(self._transformer, [BATCH])
        try:
            with state.protected():
                return self._gathered(self._with_cache())
        except UncacheableError as error:
            warn_once(_UNCACHED.format(error))
        with state.protected():
            return self._gathered(self._on_whole_texts())

    def _gathered(self, calls: Iterator[Scored]) -> list[Scored]:
        results = []
        with progress("Scoring", len(self._pairs), "continuation") as bar:
            for scored in calls:
                results.append(scored)
                bar.done += sum(pair is not None for pair in scored.pairs)
        return results

    def _with_cache(self) -> Iterator[Scored]:
        feeder = Feeder(self._wrapper, self._transformer, [BATCH])
        stages = feeder.stages(np.array([pair.length for pair in self._pairs]))
        pairs = [
            pair._replace(stage=stage)
            for pair, stage in zip(self._pairs, stages, strict=True)
        ]
        if self._may_regroup:
            plan = batches.regrouped(
                pairs, self._limit, state_bytes=feeder.state_bytes()
            )
            rows = RowKind.REGROUPED
        else:
            plan = batches.in_order(pairs, self._limit)
            rows = RowKind.RAGGED
        yield from runs.with_cache(feeder, plan, rows)
        feeder.close()

    def _on_whole_texts(self) -> Iterator[Scored]:
        lengths = [pair.length for pair in self._pairs]
        if self._may_regroup:
            for rows in batches.by_length(lengths, self._limit):
                pairs = [self._pairs[index] for index in rows.indices]
                filled = batches.filled(pairs, rows.row_count)
                yield runs.on_whole_texts(self._model, filled, rows.width)
        else:
            width = int(min(padded_length(max(lengths)), self._limit))
            for column in batches.columns(self._pairs):
                yield runs.on_whole_texts(self._model, column, width)


def _table(
    calls: Sequence[Scored], prompt_count: int, column_count: int
) -> np.ndarray | jax.Array:
    """Puts each score in its place. An empty place gets -inf, which wins no argmax."""
    is_traced = any(isinstance(call.scores, jax.core.Tracer) for call in calls)
    library = jnp if is_traced else np
    missing = np.full(1, -np.inf, np.float32)
    scores = library.concatenate([*(call.scores for call in calls), missing])
    sources = np.full((prompt_count, column_count), len(scores) - 1)
    for index, pair in enumerate(pair for call in calls for pair in call.pairs):
        if pair:
            sources[pair.place] = index
    return scores[sources]
