"""Text to named token arrays, and back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, overload

import numpy as np
from penzai.core.named_axes import NamedArray, NamedArrayBase

from .._base.errors import expect
from .._base.tables import Table, Tabular
from .._tools.purity import Unchanging
from .._tree.named import to_numpy
from ._layers import public
from ._pictures.attention import Labels, draw_attention
from ._pictures.svg import Picture
from ._sampling import is_integer
from ._spelling import Inner, Spelling
from ._tokens import Padded, named, padded, token_rows

Chat: TypeAlias = Sequence[Mapping[str, Any]]

# `apply_chat_template` ignores these when it only writes the text.
_OF_ENCODING = {"max_length", "padding", "return_tensors", "tokenize", "truncation"}
_NO_TEMPLATE = """\
This tokenizer has no chat template, as is usual for a base model.
Load a chat model's, or write the prompt yourself and `encode` it."""


class TokenTable(Tabular):
    """Tokens and their predictions, as text."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def _table(self) -> Table:
        return self.table

    def __repr__(self) -> str:
        return self.table.text()


@public
class Tokenizer(Unchanging):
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
        self, text: str, *, special: bool = True, max_length: int | None = None
    ) -> NamedArray: ...
    @overload
    def encode(
        self, text: list[str], *, special: bool = True, max_length: int | None = None
    ) -> Padded: ...
    def encode(
        self,
        text: str | Sequence[str],
        *,
        special: bool = True,
        max_length: int | None = None,
    ) -> object:
        """One text's tokens along "seq", or a list of texts as a `Padded` batch.

        Args:
            text: A text, or a list of them.
            special: Whether to add the tokens that the model expects, such as a start.
                A text that has them already, as chat text may, does not get them twice.
            max_length: Cuts each text so that it has at most this many tokens, with
                those that were added.
        """
        texts = [text] if isinstance(text, str) else text
        ok = isinstance(texts, (list, tuple)) and all(isinstance(x, str) for x in texts)
        expect(ok and texts, "text", "a string or a list of one or more strings", text)
        rows = self._ids(texts)
        spelling = Spelling(self.inner) if special else None
        if spelling:
            rows = list(map(spelling.with_ends, rows))
        if max_length is not None:
            ends = (len(spelling.start), len(spelling.end)) if spelling else (0, 0)
            ok = is_integer(max_length) and max_length > sum(ends)
            least = f"None, or an integer over {sum(ends)}"
            expect(ok, "max_length", least, max_length, "", ValueError)
            rows = [self._cut(row, int(max_length), *ends) for row in rows]
        return self._named(rows, isinstance(text, str))

    __call__ = encode

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self.inner([*texts], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]

    def _cut(self, row: list[int], length: int, before: int, after: int) -> list[int]:
        """Keeps the tokens that were added `before` and `after` the text."""
        excess = max(len(row) - length, 0)
        start = before if self.inner.truncation_side == "left" else length - after
        return row[:start] + row[start + excess :]

    def _named(self, rows: list[list[int]], is_one: bool) -> NamedArray | Padded:
        return named(np.array(rows[0]), "seq") if is_one else padded(rows, self.pad_id)

    def chat(self, messages: Chat | Sequence[Chat], **options: object) -> Any:
        """A chat's tokens, ready for the reply, or a list of chats as a `Padded` batch.

        Args:
            messages: Such as `[{"role": "user", "content": "Hello"}]`.
            **options: For transformers' `apply_chat_template` and the template, such as
                `continue_final_message=True` or `enable_thinking=False`.
        """
        chats: Any = [messages] if is_chat(messages) else messages
        ok = isinstance(chats, (list, tuple)) and chats and all(map(is_chat, chats))
        forms = 'a list such as [{"role": "user", "content": "Hello"}], or several'
        expect(ok, "messages", forms, messages)
        for message in (x for chat in chats for x in chat):
            ok = "role" in message and message.keys() & {"content", "tool_calls"}
            expect(ok, "A message", 'a dict with "role" and "content"', message)
        if lost := sorted(options.keys() & _OF_ENCODING):
            raise TypeError(
                f"chat takes no {lost[0]}.\nGet the text from `tokenizer.inner."
                "apply_chat_template(messages, tokenize=False)`, and `encode` that."
            )
        if not (self.inner.chat_template or options.get("chat_template")):
            raise ValueError(_NO_TEMPLATE)
        is_new_turn = not options.get("continue_final_message")
        options = {"add_generation_prompt": is_new_turn, **options, "tokenize": False}
        texts = [self.inner.apply_chat_template([*x], **options) for x in chats]
        return self._named(self._ids(texts), is_chat(messages))

    def token_id(self, text: str) -> int:
        """The token with exactly this text, as `token_texts` gives it.

        Spaces and case count: " Paris" is a word, and "Paris" continues another token.
        """
        expect(isinstance(text, str), "text", "a string", text)
        spelling = Spelling(self.inner)
        if (token := spelling.token(text)) is None:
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
        return _nested([text(row.tolist(), special) for row in rows], axes)

    def token_texts(self, tokens: NamedArrayBase | Padded) -> Any:
        """Each token's text with its spaces, in lists as `decode` has texts."""
        rows, axes = token_rows(tokens, "tokens")
        text = Spelling(self.inner).text
        return _nested([[text([x]) for x in row.tolist()] for row in rows], axes)

    def show(
        self,
        tokens: NamedArrayBase,
        logits: NamedArrayBase | None = None,
        *,
        top: int = 5,
    ) -> TokenTable:
        """A table of one text's tokens for a notebook, each with what may follow it.

        Args:
            tokens: Along "seq" alone.
            logits: The model's output for them.
            top: How many predictions to list, with their probabilities.
        """
        expect(isinstance(top, int) and top > 0, "top", "a positive integer", top)
        ids, header = _one_text(tokens), ["position", "id", "token"]
        text = Spelling(self.inner).text
        lines = [[str(i), str(x), repr(text([x]))] for i, x in enumerate(ids)]
        if logits is not None:
            shape = dict(getattr(logits, "named_shape", {}))
            ok = shape.keys() == {"seq", "vocabulary"} and shape["seq"] == len(ids)
            expected = f'along "vocabulary" and a "seq" of {len(ids)}'
            expect(ok, "logits", expected, shape, "", ValueError)
            header += [
                f"next {rank + 1}" for rank in range(min(top, shape["vocabulary"]))
            ]
            for line, row in zip(
                lines, to_numpy(logits, "seq", "vocabulary"), strict=True
            ):
                weights = np.exp(row.astype(np.float64) - float(row.max()))
                shares, best = weights / weights.sum(), np.argsort(-weights)[:top]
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


def is_chat(given: object) -> bool:
    is_list = isinstance(given, (list, tuple)) and len(given) > 0
    return is_list and all(isinstance(x, Mapping) for x in given)  # type: ignore[attr-defined]


def check_tokenizer(given: object) -> None:
    fix = "For one of transformers', pass `pj.lm.Tokenizer(tokenizer)`."
    expect(isinstance(given, Tokenizer), "tokenizer", "a Tokenizer", type(given), fix)


def _one_text(tokens: object) -> list[int]:
    rows, axes = token_rows(tokens, "tokens")
    expect(
        not axes, "tokens", 'along "seq" alone', axes, "Index the others.", ValueError
    )
    return rows[0].tolist()


def _nested(items: Sequence[object], axes: dict[str, int]) -> Any:
    grid = np.fromiter(items, object, len(items))
    return grid.reshape([*axes.values()]).tolist()
