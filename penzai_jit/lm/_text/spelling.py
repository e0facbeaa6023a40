"""The exact text of tokens, the token of a text, and the tokens around a text.

A tokenizer's decoder takes its tokens for a whole text, and drops the space at an edge:
SentencePiece decodes "▁Paris" as "Paris". So we decode tokens between two copies of an
ordinary token, the anchor, and cut those off again. This needs only transformers' own
`decode`, and so works however the vocabulary marks its spaces.
"""

from typing import TYPE_CHECKING, TypeAlias

from ..._base.caches import per_object

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Inner: TypeAlias = "PreTrainedTokenizerBase"
"""The tokenizer of transformers inside a `Tokenizer`."""

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # What a part of a character decodes as.


def _decode(inner: Inner, ids: list[int], *, special: bool = True) -> str:
    return inner.decode(
        ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
    )


@per_object
def _anchor(inner: Inner) -> list[int]:
    """A token that leaves its neighbours' text alone, or none if all are special."""
    anchor = []
    for token in range(len(inner)):
        if text := _decode(inner, [token], special=False):
            anchor = [token]
            # Such a token is stored as it reads, so it has no mark for a space, and is
            # no byte like "<0x41>", which would be decoded with the bytes next to it.
            if text.isalpha() and text == inner.convert_ids_to_tokens(token):
                break
    return anchor


class Spelling:
    """How a tokenizer writes text. Make one for each use, as its settings can change.

    Attributes:
        start: The tokens that the tokenizer adds before a text.
        end: Those that it adds after a text.
    """

    def __init__(self, inner: Inner) -> None:
        self._inner = inner
        self._anchor = _anchor(inner)
        self._before = _decode(inner, self._anchor)
        self._after = _decode(inner, self._anchor * 2).removeprefix(self._before)
        # `bos_token_id` and `eos_token_id` do not say whether those tokens are added.
        bare = inner.encode(self._before, add_special_tokens=False)
        full = inner.encode(self._before, add_special_tokens=True)
        at = next((i for i in range(len(full)) if full[i : i + len(bare)] == bare), 0)
        self.start: list[int] = full[:at]
        self.end: list[int] = full[at + len(bare) :]

    def with_ends(self, ids: list[int]) -> list[int]:
        """Adds the start and end tokens, unless the text has them, as chat text may."""
        started = ids if ids[:1] == self.start[:1] else self.start + ids
        # Some tokenizers start and end with the same token, which cannot count as both.
        rest = started[len(self.start) :]
        return started if rest[-1:] == self.end[-1:] else started + self.end

    def text(self, ids: list[int], *, special: bool = True) -> str:
        """What the tokens add to a text, with their spaces."""
        if self.start and ids[:1] == self.start[:1]:
            # These begin a text, so the decoder is right to drop the space that the
            # encoder put before the first word.
            text = _decode(self._inner, ids + self._anchor, special=special)
        else:
            anchored = self._anchor + ids + self._anchor
            text = _decode(self._inner, anchored, special=special)
            text = text.removeprefix(self._before)
        # If no text precedes the last anchor, the decoder puts no space before it.
        last = self._after if text.endswith(self._after) else self._before
        return text.removesuffix(last)

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. A character that spans tokens comes with the last one."""
        stream = TextStream(self, [])
        last = len(ids) - 1
        return [stream.gain([x], is_last=i == last) for i, x in enumerate(ids)]

    def token(self, text: str) -> int | None:
        """The token with exactly this text, if there is one."""
        # Where two tokens have one text, the model knows the one that the encoder uses.
        ids = self._inner.encode(text, add_special_tokens=False)
        if len(ids) == 1 and self.text(ids) == text:
            return ids[0]
        # The encoder may have added a space or changed the case, so it cannot tell us
        # that there is no such token.
        token = _tokens_by_text(self._inner).get(text)
        # This finds "[SEP]" by its name, although WordPiece writes a space before it.
        return self._inner.get_added_vocab().get(text) if token is None else token


class TextStream:
    """A text that gains one token after another, read in whole characters."""

    def __init__(self, spelling: Spelling, prompt: list[int]) -> None:
        self._spelling = spelling
        self._pending: list[int] = []  # Tokens whose text ends inside a character.
        self._read = 0  # How many characters of that text have been handed out.
        self.gain(prompt, is_last=False)

    def gain(self, ids: list[int], *, is_last: bool) -> str:
        """What these tokens add. An unfinished character waits, unless `is_last`."""
        self._pending += ids
        text = self._spelling.text(self._pending) if self._pending else ""
        whole = text if is_last else text.rstrip(_BROKEN)
        gained = whole[self._read :]
        if whole == text:
            self._pending = []
            self._read = 0
        else:
            self._read += len(gained)
        return gained


@per_object
def _tokens_by_text(inner: Inner) -> dict[str, int]:
    spelling = Spelling(inner)
    vocabulary = inner.get_vocab()
    tokens: dict[str, int] = {}
    # The shortest name comes first, so that "A" is the token "A" and not "<0x41>".
    for name in sorted(vocabulary, key=lambda x: (len(x), vocabulary[x])):
        text = spelling.text([vocabulary[name]])
        if text and text.count(_BROKEN) == name.count(_BROKEN):
            tokens.setdefault(text, vocabulary[name])
    return tokens
