"""`lm.log_probs` and `lm.loss`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.errors import expect
from ..._base.fields import static_field
from ..._base.tracebacks import hiding_frames
from ..._edits.positions import POSITIONS, SEQ
from ..._tree.named import data_of, to_numpy
from ..._wrappers.access import with_model_inside, wrapped_like
from ..._wrappers.bucketed import default_size
from ..._wrappers.jitted import Jitted
from .._model.buckets import Bucket
from .._model.language_model import LanguageModel, with_nans
from .._model.layers import public
from .._model.output_head import OutputHead, log_probs_of, split_at_head
from .._model.tokens import Padded, checked_rows, ids_of
from .._model.wrappers import opened, taking_padded, transformer_in

_NOTHING_TO_PREDICT = """\
No text has two tokens, so there is nothing to predict.
Pass a longer one, or begin it with a start token."""

_NOTHING_CHOSEN = """\
where chooses no predicted token, so there is no mean to take.
A text's first token and the padding are not predicted. Choose a later token."""


@public
@hiding_frames
def log_probs(model: object, tokens: NamedArrayBase | Padded) -> NamedArray:
    """Each token's log-probability after the tokens before it, along the tokens' axes.

    A text's first token and the padding get 0. The result is in float32, and has a
    gradient. A large batch's logits are computed in parts, unless a `Project`, a hook
    or a layer of your own comes after the output head, and so needs them whole.

    Args:
        model: A transformer, which may be wrapped and edited.
        tokens: Ids along "seq", or a `Padded`.

    Examples:
        >>> each = pj.lm.log_probs(gpt2, tokenizer.encode("One, two, three"))
        >>> first, *_, last = pj.to_numpy(each, "seq").tolist()
        >>> first, last > -3
        (0.0, True)
    """
    _checked_rows(model, tokens)
    run = _Run.of(model, tokens)
    return Bucket.of(model, tokens).cropped(_compiled(_each_token, model, run)(run))


@public
@hiding_frames
def loss(
    model: object, tokens: NamedArrayBase | Padded, where: NamedArrayBase | None = None
) -> jax.Array:
    """The mean next-token loss in nats, over all the texts' own tokens but their first.

    It is computed as `log_probs` is: in float32, and with a gradient.

    Args:
        model: A transformer, which may be wrapped and edited.
        tokens: Ids along "seq", or a `Padded`.
        where: A mask along any of the tokens' axes, which chooses the tokens whose
            prediction counts. Floats of 0 or more give a weighted mean. To choose no
            predicted token is an error. If the mask is traced, that gives NaN.

    Examples:
        >>> tokens = tokenizer.encode("One, two, three")
        >>> round(float(pj.lm.loss(gpt2, tokens)), 1)
        4.6
        >>> float(pj.lm.loss(gpt2, tokens, where=pz.nx.arange("seq", 5) == 4)) < 3
        True
    """
    rows = _checked_rows(model, tokens)
    if rows is not None and max(map(len, rows), default=0) < 2:
        raise ValueError(_NOTHING_TO_PREDICT)
    if where is not None:
        _check_where(where, ids_of(tokens), rows)
    run = _Run.of(model, tokens)
    return _compiled(_mean, model, run)(run, Bucket.of(model, tokens).padded(where))


def _checked_rows(
    model: object, tokens: NamedArrayBase | Padded
) -> list[np.ndarray] | None:
    vocabulary = transformer_in(model).node.metadata.vocab_size
    return checked_rows(tokens, "tokens", vocabulary)


def _check_where(
    where: NamedArrayBase, ids: NamedArrayBase, rows: list[np.ndarray] | None
) -> None:
    shape = dict(ids.named_shape)
    is_named = isinstance(where, NamedArrayBase) and not where.positional_shape
    fix = 'Name its axes, as in `pz.nx.wrap(mask, "batch", "seq")`.'
    expect(is_named, "where", "a mask with only named axes", where, fix)
    own_shape = dict(where.named_shape)
    expect(
        own_shape.items() <= shape.items(),
        "where",
        f"along some of the tokens' axes {shape}",
        own_shape,
        fix="Give it one entry for each token, the first and the padding included.",
        error=ValueError,
    )
    is_complex = jnp.issubdtype(where.dtype, np.complexfloating)
    expect(not is_complex, "where", "booleans or real numbers", where.dtype)
    if isinstance(data_of(where), jax.core.Tracer):
        return
    axes = [*(name for name in shape if name != SEQ), SEQ]
    weights = to_numpy(where, *(name for name in axes if name in own_shape))
    if jnp.issubdtype(where.dtype, np.integer):
        bad = weights[(weights < 0) | (weights > 1)]
    else:
        bad = weights[~np.isfinite(weights) | (weights < 0)]
    if bad.size:
        raise ValueError(
            f"where has the entry {bad[0]}.\nGive it booleans, or floats of 0 or more. "
            'To choose by position, write a test such as `pz.nx.arange("seq", n) >= 3`.'
        )
    weights = weights.reshape([own_shape.get(name, 1) for name in axes])
    weights = np.broadcast_to(weights, [shape[name] for name in axes])
    matrix = weights.reshape(-1, shape[SEQ])
    lengths = [shape[SEQ]] * len(matrix) if rows is None else map(len, rows)
    if not any(row[1:n].any() for row, n in zip(matrix, lengths, strict=True)):
        raise ValueError(_NOTHING_CHOSEN)


@pz.pytree_dataclass
class _Run(pz.Struct):
    """A call of a model as far as its logits or its head, at its bucket's size.

    Attributes:
        result: The input of `head`, or without one the logits.
        size: The size of the vocabulary.
    """

    result: NamedArray
    head: OutputHead | None
    ids: NamedArrayBase
    lengths: NamedArray | np.int32
    size: int = static_field()

    @staticmethod
    def of(model: object, tokens: NamedArrayBase | Padded) -> "_Run":
        bucket = Bucket.of(model, tokens)
        ids = ids_of(tokens)
        size = transformer_in(model).node.metadata.vocab_size
        row_count = math.prod(n for x, n in ids.named_shape.items() if x != SEQ)
        # All the lengths of a bucket get the same tiles, and so the same programs.
        token_count = row_count * (bucket.size or default_size(bucket.length))
        trunk, head = _without_head(taking_padded(model), token_count, size)
        # As an array, the length is no constant of a program that `Bucketed` pads.
        is_padded = isinstance(tokens, Padded)
        return _Run(
            result=bucket.padded(trunk(tokens)),
            head=head,
            ids=bucket.padded(ids),
            lengths=tokens.lengths if is_padded else np.int32(bucket.length),
            size=size,
        )

    def index(self) -> NamedArray:
        return pz.nx.arange(SEQ, self.ids.named_shape[SEQ])

    def is_predicted(self) -> NamedArray:
        return (self.index() > 0) & (self.index() < self.lengths)


def _without_head(
    model: pz.nn.Layer, token_count: int, size: int
) -> tuple[pz.nn.Layer, OutputHead | None]:
    """As `split_at_head`, for a model in its wrappers."""
    head = None

    def split_body(body: pz.nn.Layer) -> pz.nn.Layer:
        nonlocal head
        trunk, head = split_at_head(body, token_count=token_count, size=size)
        return trunk

    def split(transformer: object) -> object:
        if type(transformer) is not LanguageModel:  # It may go on to use the logits.
            return transformer
        trunk = with_model_inside(transformer.body, split_body)
        return dataclasses.replace(transformer, body=trunk) if head else transformer

    trunk = with_model_inside(model, split)
    return trunk, head


def _compiled(function: Jitted, model: object, run: _Run) -> Callable[..., Any]:
    """The function, on the model's own backend if it has to run the model's head."""
    if run.head is None:
        return function
    wrapper, _ = opened(model)
    return wrapped_like(wrapper, function.body)


def _one_later(row: jax.Array) -> jax.Array:
    """A roll would make the length a constant, which costs `Bucketed` a compile."""
    return jnp.concatenate([jnp.zeros(1, row.dtype), row[:-1]])


def _token_log_probs(run: _Run) -> NamedArray:
    index = run.index()
    positions = pz.nx.nmap(jnp.where)(index < run.lengths, index, -1)
    of_next = log_probs_of(
        pz.nx.nmap(jnp.roll)(run.ids.untag(SEQ), -1).tag(SEQ),
        is_scored=index + 1 < run.lengths,
        head=run.head,
        x=run.result,
        side_inputs={POSITIONS: positions},
    )
    each = pz.nx.nmap(_one_later)(of_next.untag(SEQ)).tag(SEQ)
    # Traced ids have not been checked.
    is_bad = (run.ids.astype(np.int32) < 0) | (run.ids.astype(np.int32) >= run.size)
    return pz.nx.nmap(jnp.where)(run.is_predicted(), with_nans(each, is_bad), 0)


@Jitted
def _each_token(run: _Run) -> NamedArray:
    each = _token_log_probs(run)
    others = [name for name in each.named_shape if name not in run.ids.named_shape]
    return each.order_as(*others, *run.ids.named_shape)


@Jitted
def _mean(run: _Run, where: NamedArrayBase | None) -> jax.Array:
    each = _token_log_probs(run)
    chosen = 1 if where is None else where
    weights = pz.nx.nmap(jnp.where)(run.is_predicted(), chosen, 0).astype(each.dtype)
    weights = weights.broadcast_like(each).order_like(each).data_array
    losses = -each.data_array
    # A token that is left out may have been ruled out, and 0 times inf is NaN.
    losses = jnp.where((weights == 0) & ~jnp.isfinite(losses), 0, losses)
    mean = (weights * losses).sum() / weights.sum()
    return jnp.where((weights < 0).any(), np.nan, mean)
