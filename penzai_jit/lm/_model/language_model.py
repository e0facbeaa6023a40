"""The class of a loaded model, which takes padded batches and checks its input."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.models.transformer import model_parts

from ..._base.aliases import Args, Kwargs
from ..._base.features import Feature, FeatureRole
from ..._base.internals import RAW_VALUE, raw_value
from ..._edits.positions import POSITIONS, SEQ, SideInputs
from ..._graph.region_calls import inlined_jit
from ..._padding.known_layers import innermost_layers
from ..._tree.flatten import is_array
from ..._tree.named import root_of
from ..._tree.places import Place
from .._user_layers.finding import unknown_layers
from .._user_layers.row_guard import for_padded_rows
from .layers import public
from .meshes import check_explicit_splits, is_on_an_explicit_mesh
from .tokens import Padded, check_ids, checked_rows

_MASKING = "attention_mask", "token_positions"
_RECORD = "Record activations with `pj.record`."
_GENERATE = "`pj.lm.generate` adds a cache. Leave this keyword out."
_REFUSED_KEYWORDS = {
    "input_ids": "Pass the tokens as the first argument.",
    "position_ids": "Pass `attention_mask`, or a named array as `token_positions`.",
    "inputs_embeds": "Insert a `pj.Patch` after the model's embedding.",
    "labels": "Compute the loss from the logits that the model returns.",
    "head_mask": "Insert Penzai's `KnockOutAttentionHeads`, or a `pj.Patch`.",
    "return_dict": "The model returns the logits. Leave this keyword out.",
    **dict.fromkeys(["output_attentions", "output_hidden_states"], _RECORD),
    **dict.fromkeys(["past_key_values", "use_cache", "cache_position"], _GENERATE),
    **dict.fromkeys(
        ["logits_to_keep", "num_logits_to_keep"], 'Index the result\'s "seq".'
    ),
    **dict.fromkeys(
        ["token_type_ids", "encoder_hidden_states", "encoder_attention_mask"],
        "The model has no such input. Leave this keyword out.",
    ),
}

_TAKES_NO_SIDE_INPUTS = """\
The function at {} is called with the model's side inputs, such as `token_positions`.
Add it with `pj.after(selection, function)`, or give it `**side_inputs`."""


def _call_body(body: pz.nn.Layer, ids: NamedArray, side_inputs: SideInputs) -> Any:
    """Calls the layers. If a user's function refuses their keywords, names the fix."""
    try:
        return body(ids, **side_inputs)
    except TypeError as error:
        for place in innermost_layers(body, ".body"):
            if inspect.isfunction(place.node):
                if inspect.getfullargspec(place.node).varkw is None:
                    error.add_note(_TAKES_NO_SIDE_INPUTS.format(place.path))
                    break
        raise


class PreparedInput(NamedTuple):
    """What a call of a `LanguageModel` comes to, once its arguments are checked."""

    body: pz.nn.Layer  # With guards around the user's layers, if there is padding.
    ids: NamedArrayBase
    side_inputs: SideInputs
    is_bad: NamedArray | None  # Where a traced token is invalid.


@public
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class LanguageModel(model_parts.TransformerLM, Feature):
    """Penzai's `TransformerLM`, for padded batches too. `load` makes one.

    Each text in a batch gets the logits that it gets alone, with the model's edits.

    Examples:
        >>> batch = tokenizer.encode(["Hello", "Hello, world"])
        >>> gpt2(batch)[{"seq": batch.last}].named_shape
        {'batch': 2, 'vocabulary': 50257}
    """

    _feature_roles = FeatureRole.CALLS_BODY

    def __call__(
        self,
        tokens: NamedArrayBase | Padded | None = None,
        *,
        attention_mask: NamedArrayBase | None = None,
        token_positions: NamedArrayBase | None = None,
        **side_inputs: object,
    ) -> Any:
        """Returns the logits, along "vocabulary" and the axes of the tokens.

        An id outside the vocabulary is an error. A compiled call cannot raise one, and
        gives NaN from that token on, in the logits and in what the model saves.

        Args:
            tokens: Ids along "seq" and any other named axes, or a `Padded`.
            attention_mask: True or 1 at each text's own tokens. The others, on either
                side, are neither attended to nor counted as positions.
            token_positions: Each token's position, with -1 for padding. By default the
                tokens of each text are counted from 0.
            **side_inputs: For layers that you have inserted.
        """
        body, ids, body_inputs, is_bad = self._prepared(
            tokens, attention_mask, token_positions, **side_inputs
        )
        if is_bad is None:
            return _call_body(body, ids, body_inputs)
        variables = self._variables_to_mark(body, side_inputs)
        values_before = list(map(raw_value, variables))
        result = _call_body(body, ids, body_inputs)
        for variable, before in zip(variables, values_before, strict=True):
            if raw_value(variable) is not before:
                saved = root_of(raw_value(variable))
                marked = saved.rebuild(lambda _, x: with_nans(x, is_bad))
                setattr(variable, RAW_VALUE, marked)
        return with_nans(result, is_bad)

    def _variables_to_mark(self, *trees: object) -> list[pz.StateVariable[object]]:
        """The state variables that could get the activations of an invalid token."""
        leaves = jax.tree.leaves(trees)
        return list({id(x): x for x in leaves if type(x) is pz.StateVariable}.values())

    def _looks_into(self, block: object) -> bool:
        """A call looks for unknown layers, splits, the embedding and state."""
        layers = (place.node for place in innermost_layers(block))
        return (
            any(isinstance(x, pz.nn.EmbeddingLookup) for x in layers)
            or any(unknown_layers(Place(block)))
            or is_on_an_explicit_mesh(block)
            or bool(self._variables_to_mark(block))
        )

    def _with_checked_arguments(self, args: Args, kwargs: Kwargs) -> "LanguageModel":
        has_plain_tokens = len(args) == 1 and kwargs.keys().isdisjoint(_MASKING)
        if type(self) is not LanguageModel or not has_plain_tokens:
            return self
        ids, _ = _unpacked(args[0], None)
        size = self._vocabulary_size(ids)
        if size is None or checked_rows(args[0], "tokens", size) is None:
            return self
        return _WithValidTokens(self.body, self.metadata)

    def _prepared(
        self,
        tokens: object,
        attention_mask: NamedArrayBase = None,
        token_positions: NamedArrayBase = None,
        **side_inputs: object,
    ) -> PreparedInput:
        for name in _REFUSED_KEYWORDS.keys() & side_inputs.keys():
            raise TypeError(
                f"{name} is a keyword of transformers that this model does not honour."
                f"\n{_REFUSED_KEYWORDS[name]}"
            )
        ids, mask = _unpacked(tokens, attention_mask)
        body = self.body
        positions = token_positions
        check_explicit_splits(body, ids)
        if mask is not None:
            positions = _positions_in_texts(mask, positions)
        if positions is None:
            positions = pz.nx.arange(SEQ, ids.named_shape[SEQ])
        elif SEQ in getattr(positions, "named_shape", ()):
            is_last = isinstance(tokens, Padded) and token_positions is None
            body = for_padded_rows(body, is_padding_last=is_last)
        is_bad = self._bad_tokens(ids, positions, mask)
        return PreparedInput(body, ids, {**side_inputs, POSITIONS: positions}, is_bad)

    def _bad_tokens(
        self,
        ids: NamedArrayBase,
        positions: NamedArrayBase,
        mask: NamedArrayBase | None,
    ) -> NamedArray | None:
        """Where a traced input is invalid. One with values raises an error."""
        size = self._vocabulary_size(ids)
        if size is None:
            return None
        last = min(size - 1, int(jnp.iinfo(ids.dtype).max))
        is_bad = _is_outside(ids, positions, last=last)
        is_odd = None if mask is None else _is_neither_0_nor_1(mask)
        if isinstance(is_bad.data_array, jax.core.Tracer):
            return is_bad if is_odd is None else is_bad | is_odd
        if is_odd is not None and np.any(is_odd.data_array):
            raise ValueError(
                "attention_mask must hold only 0 and 1.\nGive 1 for a text's own "
                "tokens and 0 for padding, not numbers to add to the scores."
            )
        bad_ids = pz.nx.nmap(jnp.where)(is_bad, ids, 0)
        check_ids(np.asarray(bad_ids.data_array), size, "tokens")
        return None

    def _vocabulary_size(self, ids: NamedArrayBase) -> int | None:
        """The size of the embedding's table, or None if the user has replaced it."""
        layers = (place.node for place in innermost_layers(self.body))
        lookup = next((x for x in layers if isinstance(x, pz.nn.EmbeddingLookup)), None)
        if lookup is None or not jnp.issubdtype(ids.dtype, np.integer):
            return None
        return lookup.table.embeddings.value.named_shape[lookup.table.vocabulary_axis]


@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class _WithValidTokens(LanguageModel):
    """The model for one call with checked tokens, which need not copy what it saves."""

    def _variables_to_mark(self, *trees: object) -> list[pz.StateVariable[object]]:
        return []


@inlined_jit
def _positions_in_texts(mask: NamedArray, positions: NamedArray | None) -> NamedArray:
    """The given positions, or else a count of each text's tokens, and -1 at padding."""
    is_real = mask != 0
    if positions is None:
        count = pz.nx.nmap(jnp.cumsum)(is_real.untag(SEQ), dtype=np.int32)
        positions = count.tag(SEQ) - 1
    return pz.nx.nmap(jnp.where)(is_real, positions, -1)


@inlined_jit
def _is_neither_0_nor_1(mask: NamedArray) -> NamedArray:
    return (mask != 0) & (mask != 1)


@functools.partial(inlined_jit, static_argnames="last")
def _is_outside(ids: NamedArray, positions: NamedArray, *, last: int) -> NamedArray:
    """Where a text's own token is not among the ids from 0 to `last`."""
    return ((ids < 0) | (ids > last)) & (positions >= 0)


def _unpacked(
    tokens: NamedArrayBase, mask: NamedArrayBase | None
) -> tuple[NamedArrayBase, NamedArrayBase | None]:
    """The checked ids and mask, which a `Padded` gives together."""
    if isinstance(tokens, Padded):
        if mask is not None:
            raise TypeError(
                "A Padded has its own mask, so attention_mask cannot be given too.\n"
                "Pass `batch` alone, or `batch.tokens` with your mask."
            )
        _check_named(tokens.tokens, "The tokens of a Padded")
        mask = tokens.mask
        tokens = tokens.tokens
    _check_named(tokens, "tokens")
    if mask is not None:
        _check_named(mask, "attention_mask")
        if not mask.named_shape.items() <= tokens.named_shape.items():
            raise ValueError(
                f"attention_mask has the shape {dict(mask.named_shape)}, but the "
                f"tokens have {dict(tokens.named_shape)}.\n"
                "Give it one entry for each token."
            )
    return tokens, mask


def _check_named(x: object, name: str) -> None:
    if (
        isinstance(x, NamedArrayBase)
        and SEQ in x.named_shape
        and not x.positional_shape
    ):
        return
    shown = f"a {type(x).__name__}"
    fix = "Make tokens with `tokenizer.encode(text)`."
    if isinstance(x, NamedArrayBase):
        shown = f"{x.positional_shape}{dict(x.named_shape)}"
        fix = "Name all its axes."
    elif is_array(x) or isinstance(x, (list, tuple)):
        fix += ' Name an array with `pz.nx.wrap(np.asarray(x), "batch", "seq")`.'
    raise TypeError(f'{name} must be a named array along "seq", not {shown}.\n{fix}')


def with_nans(result: object, is_bad: NamedArray) -> object:
    """The logits of an invalid token, and of those that attend to it, mean nothing.

    A NaN in its embedding would also reach the earlier tokens, as zero times NaN.
    """
    if not (
        isinstance(result, NamedArrayBase)
        and jnp.issubdtype(result.dtype, np.floating)
        and is_bad.named_shape.items() <= result.named_shape.items()
    ):
        return result
    return _with_nans_from(result, is_bad)


@inlined_jit
def _with_nans_from(result: NamedArray, is_bad: NamedArray) -> NamedArray:
    count = pz.nx.nmap(jnp.cumsum)(is_bad.untag(SEQ), dtype=np.int32).tag(SEQ)
    return pz.nx.nmap(jnp.where)(count > 0, np.nan, result).order_like(result)
