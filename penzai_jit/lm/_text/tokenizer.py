"""Text to named token arrays, and back."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import numpy as np
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.errors import expect
from ..._base.features import Feature, FeatureRole
from ..._base.tables import Table, Tabular
from ..._tree.named import to_numpy
from .._model.layers import public
from .._model.tokens import (
    Padded,
    PadTo,
    is_integer,
    named,
    nested,
    padded,
    token_rows,
    width_for,
)
from .._pictures.attention import Labels, draw_attention
from .._pictures.shaded_texts import TokenValues, draw_texts
from .._pictures.svg import Picture
from .chats import (
    Chat,
    TemplateOptions,
    chat_ids,
    check_options_have_a_chat,
    is_chat,
    is_prompt,
)
from .spelling import Inner, Spelling


class TokenTable(Tabular):
    """Tokens and their predictions, as text."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def _table(self) -> Table:
        return self.table

    def __repr__(self) -> str:
        return self.table.text()


@public
class Tokenizer(Feature):
    """Turns text into the tokens that a model takes. `load_tokenizer` makes one.

    Attributes:
        inner: The tokenizer of transformers that does the work.
        eos_id: The token that ends a text, or None.
        pad_id: What `encode` pads with: the pad token, or else `eos_id`, or else 0.
        stop_ids: The tokens that end a text or a reply: `eos_id`, and those of the
            checkpoint's generation_config.json.

    Examples:
        >>> tokens = tokenizer.encode("Hello, world")
        >>> tokenizer.token_texts(tokens), tokenizer.decode(tokens)
        (['Hello', ',', ' world'], 'Hello, world')
    """

    _feature_roles = FeatureRole.PURE_METHODS

    _end_tokens: tuple[int, ...] = ()

    def __init__(self, inner: Inner, stop_ids: Iterable[int] = ()) -> None:
        self._end_tokens = tuple(stop_ids)
        self.inner = inner
        self.eos_id: int | None = inner.eos_token_id
        pad = inner.pad_token_id
        self.pad_id: int = (self.eos_id or 0) if pad is None else pad

    @property
    def stop_ids(self) -> tuple[int, ...]:
        ids = dict.fromkeys([self.eos_id, *self._end_tokens])
        return tuple(x for x in ids if x is not None)

    @overload
    def encode(
        self,
        text: str | Chat,
        *,
        special: bool = True,
        max_length: int | None = None,
        pad_to: None = None,
        **options: object,
    ) -> NamedArray: ...
    @overload
    def encode(
        self,
        text: str | Chat,
        *,
        special: bool = True,
        max_length: int | None = None,
        pad_to: int | Literal["bucket"],
        **options: object,
    ) -> Padded: ...
    @overload
    def encode(
        self,
        text: Sequence[str | Chat],
        *,
        special: bool = True,
        max_length: int | None = None,
        pad_to: PadTo = None,
        **options: object,
    ) -> Padded: ...
    def encode(
        self,
        text: Any,
        *,
        special: bool = True,
        max_length: int | None = None,
        pad_to: PadTo = None,
        **options: object,
    ) -> object:
        """The tokens of a text or a chat along "seq", or a list as a `Padded` batch.

        Args:
            text: A text, a chat as for `chat`, or a list of texts and chats.
            special: Whether to add the tokens that the model expects around a text,
                such as a start, unless it has them. A chat gets its template's tokens.
            max_length: Cuts each text so that it has at most this many tokens, with
                those that were added.
            pad_to: A width, or "bucket" for the next of `Bucketed`'s default sizes. The
                result is then a `Padded`, for one text too, which gets no "batch" axis.
                Your own JAX code meets few shapes that way, and so compiles seldom.
            **options: For the chats' template, as for `chat`.
        """
        is_one = is_prompt(text)
        prompts = [text] if is_one else text
        ok = isinstance(prompts, (list, tuple)) and all(map(is_prompt, prompts))
        forms = "a string, a list of messages, or a list of one or more of those"
        expect(ok and prompts, "text", forms, text)
        check_options_have_a_chat(prompts, options)
        rows = self._rows(prompts, options, special=special, max_length=max_length)
        width = width_for(rows, pad_to)
        if not is_one:
            return padded(rows, self.pad_id, width)
        (row,) = rows
        if width is None:
            return named(np.array(row), "seq")
        ids = np.array(row + [self.pad_id] * (width - len(row)))
        return Padded(named(ids, "seq"), named(np.array(len(row))))

    __call__ = encode

    def _rows(
        self,
        prompts: Sequence[str | Chat],
        options: TemplateOptions,
        *,
        special: bool,
        max_length: int | None,
    ) -> list[list[int]]:
        spelling = Spelling(self.inner) if special else None
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        bare_rows = iter(self._bare_ids(texts))
        rows = []
        for prompt in prompts:
            if not isinstance(prompt, str):
                row = self._cut(chat_ids(self.inner, prompt, options), max_length)
            elif spelling:
                row = self._cut(
                    spelling.with_ends(next(bare_rows)),
                    max_length,
                    before=len(spelling.start),
                    after=len(spelling.end),
                )
            else:
                row = self._cut(next(bare_rows), max_length)
            rows.append(row)
        return rows

    def _bare_ids(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        return self.inner(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _cut(
        self, row: list[int], length: int | None, *, before: int = 0, after: int = 0
    ) -> list[int]:
        """Keeps the tokens that were added `before` and `after` the text."""
        if length is None:
            return row
        ok = is_integer(length) and length > before + after
        least = f"None, or an integer over {before + after}"
        expect(ok, "max_length", least, length, error=ValueError)
        length = int(length)
        excess = max(len(row) - length, 0)
        start = before if self.inner.truncation_side == "left" else length - after
        return row[:start] + row[start + excess :]

    def chat(self, messages: Chat | Sequence[Chat], **options: Any) -> Any:
        """A chat's tokens, or a list of chats as a `Padded` batch.

        A chat that ends with the assistant's message ends with that turn, closed. Any
        other gets the header of the assistant's reply.

        Args:
            messages: Such as `[{"role": "user", "content": "Hello"}]`.
            **options: For transformers' `apply_chat_template` and the template, such as
                `continue_final_message=True` or `enable_thinking=False`.
        """
        chats = [messages] if is_chat(messages) else messages
        ok = isinstance(chats, (list, tuple)) and chats and all(map(is_chat, chats))
        forms = 'a list such as [{"role": "user", "content": "Hello"}], or several'
        expect(ok, "messages", forms, messages)
        return self.encode(messages, **options)

    def token_id(self, text: str) -> int:
        """The token with exactly this text, as `token_texts` gives it.

        Spaces and case count: " Paris" is a word, and "Paris" continues another token.
        """
        expect(isinstance(text, str), "text", "a string", text)
        spelling = Spelling(self.inner)
        token = spelling.token(text)
        if token is None:
            ids = self.inner.encode(text, add_special_tokens=False)
            raise ValueError(
                f"No token has exactly the text {text!r}. It is encoded as these "
                f"tokens: {[spelling.text([x]) for x in ids]}.\n"
                "Pass one of those, or another word. Most words' tokens start with a "
                "space."
            )
        return token

    def decode(self, tokens: NamedArrayBase | Padded, *, special: bool = True) -> Any:
        """The text, or a list of texts for a batch.

        Tokens that do not begin with the start token may continue a text, so they keep
        the space before their first word, even one that the tokenizer added.

        Args:
            tokens: Along "seq". Each other axis gives a level of lists.
            special: Whether to keep tokens like the end of a text.
        """
        rows, axes = token_rows(tokens, "tokens")
        text = Spelling(self.inner).text
        return nested([text(row.tolist(), special=special) for row in rows], axes)

    def token_texts(self, tokens: NamedArrayBase | Padded) -> Any:
        """Each token's text with its spaces, in lists as `decode` has texts."""
        rows, axes = token_rows(tokens, "tokens")
        text = Spelling(self.inner).text
        return nested([[text([x]) for x in row.tolist()] for row in rows], axes)

    @overload
    def show(
        self,
        tokens: NamedArrayBase | Padded,
        logits: NamedArrayBase | None = None,
        *,
        top: int = 5,
        values: None = None,
    ) -> TokenTable: ...
    @overload
    def show(
        self, tokens: NamedArrayBase | Padded, *, values: TokenValues
    ) -> Picture: ...
    def show(
        self,
        tokens: NamedArrayBase | Padded,
        logits: NamedArrayBase | None = None,
        *,
        top: int = 5,
        values: TokenValues | None = None,
    ) -> TokenTable | Picture:
        """Shows tokens in a notebook: as a table with what may follow each, or shaded.

        Args:
            tokens: Along "seq" alone. With `values` they may be a batch.
            logits: The model's output for them.
            top: How many predictions to list, with their probabilities.
            values: One number for each token, with the tokens' axes, or in a list for
                one text. The result is then the text, blue where they are positive and
                red where they are negative.
        """
        if values is not None:
            fix = "Show the logits in a call of their own."
            ok = logits is None
            expect(ok, "logits", "None if there are values", type(logits), fix)
            return draw_texts(Spelling(self.inner).pieces, tokens, values)
        expect(isinstance(top, int) and top > 0, "top", "a positive integer", top)
        ids = _one_text(tokens)
        header = ["position", "id", "token"]
        text = Spelling(self.inner).text
        lines = [[str(i), str(x), repr(text([x]))] for i, x in enumerate(ids)]
        if logits is not None:
            shape = dict(getattr(logits, "named_shape", {}))
            ok = shape.keys() == {"seq", "vocabulary"} and shape["seq"] == len(ids)
            expected = f'along "vocabulary" and a "seq" of {len(ids)}'
            expect(ok, "logits", expected, shape, error=ValueError)
            count = min(top, shape["vocabulary"])
            header += [f"next {rank + 1}" for rank in range(count)]
            rows = to_numpy(logits, "seq", "vocabulary")
            for line, row in zip(lines, rows, strict=True):
                weights = np.exp(row.astype(np.float64) - float(row.max()))
                shares = weights / weights.sum()
                best = np.argsort(-weights)[:top]
                line += [f"{text([x])!r} {shares[x]:.1%}" for x in best.tolist()]
        return TokenTable(Table(f"{len(ids)} tokens", header, lines))

    def show_attention(
        self,
        tokens: NamedArrayBase,
        pattern: NamedArrayBase,
        *,
        labels: Labels | None = None,
    ) -> Picture:
        """Draws each head's pattern for a notebook, labelled with one text's tokens.

        Args:
            tokens: Along "seq" alone.
            pattern: The site "pattern" for them. Each entry along its axes other than
                "seq" and "kv_seq" gets a panel, up to 20,000 rows in all.
            labels: What to call the entries of some axes, as in `{"block": [9, 10]}`.
                By default they are counted from 0.
        """
        text = Spelling(self.inner).text
        texts = [text([x]) for x in _one_text(tokens)]
        return draw_attention(texts, pattern, labels or {})

    def __repr__(self) -> str:
        return f"Tokenizer({len(self.inner)} tokens)"


def check_tokenizer(tokenizer: object) -> None:
    ok = isinstance(tokenizer, Tokenizer)
    fix = "For one of transformers', pass `pj.lm.Tokenizer(tokenizer)`."
    expect(ok, "tokenizer", "a Tokenizer", type(tokenizer), fix)


def _one_text(tokens: object) -> list[int]:
    rows, axes = token_rows(tokens, "tokens")
    fix = "Index the others."
    expect(not axes, "tokens", 'along "seq" alone', axes, fix=fix, error=ValueError)
    return rows[0].tolist()
