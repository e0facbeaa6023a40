"""Text to named token arrays, and back."""

import os
import pathlib
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from penzai.core.named_axes import NamedArray, NamedArrayBase

from .._base.errors import expect, require
from .._base.tables import Table, Tabular
from .._tools.purity import Unchanging
from .._tree.named import to_numpy
from . import _files
from ._layers import public
from ._pictures.attention import Labels, draw_attention
from ._pictures.svg import Picture
from ._spelling import Inner, Spelling
from ._tokens import Padded, named, token_rows

_FILES = [
    "config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*tokens*.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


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

    Examples:
        >>> tokens = tokenizer.encode("Hello, world")
        >>> tokenizer.token_texts(tokens), tokenizer.decode(tokens)
        (['Hello', ',', ' world'], 'Hello, world')
    """

    def __init__(self, inner: Inner) -> None:
        self.inner = inner
        self.eos_id: int | None = inner.eos_token_id
        pad = inner.pad_token_id
        self.pad_id: int = (self.eos_id or 0) if pad is None else pad

    @overload
    def encode(self, text: str, *, special: bool = True) -> NamedArray: ...
    @overload
    def encode(self, text: list[str], *, special: bool = True) -> Padded: ...
    def encode(self, text: str | Sequence[str], *, special: bool = True) -> object:
        """One text's tokens along "seq", or a list of texts as a `Padded` batch.

        Args:
            text: A text, or a list of them.
            special: Whether to add the tokens that the model expects, such as a start.
                A text that has them already, as chat text may, does not get them twice.
        """
        texts = [text] if isinstance(text, str) else text
        ok = isinstance(texts, (list, tuple)) and all(isinstance(x, str) for x in texts)
        expect(ok and texts, "text", "a string or a list of one or more strings", text)
        rows = self.inner([*texts], add_special_tokens=False)["input_ids"]
        if special:
            rows = list(map(Spelling(self.inner).with_ends, rows))
        if isinstance(text, str):
            return named(np.array(rows[0]), "seq")
        lengths = list(map(len, rows))
        padded = [row + [self.pad_id] * (max(lengths) - len(row)) for row in rows]
        return Padded(
            named(np.array(padded), "batch", "seq"), named(np.array(lengths), "batch")
        )

    __call__ = encode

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


def _one_text(tokens: object) -> list[int]:
    rows, axes = token_rows(tokens, "tokens")
    expect(
        not axes, "tokens", 'along "seq" alone', axes, "Index the others.", ValueError
    )
    return rows[0].tolist()


def _nested(items: Sequence[object], axes: dict[str, int]) -> Any:
    grid = np.fromiter(items, object, len(items))
    return grid.reshape([*axes.values()]).tolist()


def _named_config(folder: pathlib.Path, name: _files.Name) -> object | None:
    """The model's config, with the name by which transformers corrects some tokenizers.

    Given only the cache's folder, DeepSeek's would lose every space. Given the name in
    place of the folder, a cached tokenizer would wait for a network that is down.
    """
    auto = require("transformers", "lm").AutoConfig
    try:
        config = auto.from_pretrained(folder, trust_remote_code=False)
    except (
        OSError,
        ValueError,
    ):  # A tokenizer needs no config that transformers knows.
        return None
    config.name_or_path = os.fspath(name)
    return config


@public
def load_tokenizer(name: _files.Name) -> Tokenizer:
    """Loads the tokenizer of a model on the hub, or in a folder.

    Examples:
        >>> pj.lm.load_tokenizer("distilbert/distilgpt2").token_id(" Paris")
        6342
    """
    _files.check_name(name)
    auto = require("transformers", "lm").AutoTokenizer
    folder = _files.fetch(name, _FILES)
    fix = "Save it there with `tokenizer.save_pretrained`."
    try:
        config = _named_config(folder, name)
        inner = auto.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare `Exception`.
        raise ValueError(
            f"The tokenizer of {name} cannot be read: {error}\n{fix}"
        ) from error
    if len(inner) <= len(inner.added_tokens_decoder):  # It was made from defaults.
        raise FileNotFoundError(f"{name} has no tokenizer.json or vocabulary.\n{fix}")
    return Tokenizer(inner)
