"""The tokens of a prompt, and of a text that goes on from it.

A prompt's tokens never depend on what follows, so all its continuations are conditioned
on the same. A continuation cannot just be encoded alone, as SentencePiece would put a
space before it. So it is encoded after the prompt's last words. If it merges with
those, as "is" does with "Par", it is encoded after something that it stays apart from.
"""

from collections.abc import Sequence

from .chats import Chat, TemplateOptions, chat_ids, options_to_reply
from .spelling import Spelling
from .tokenizer import Tokenizer

_CONTEXT_TOKENS = 16
_SEPARATORS = "", "\n", ".", "0"

_INSEPARABLE = """\
The continuation {text!r} merges with the end of its prompt, {context!r}, and has no \
tokens that spell it alone.
Split the text between two words, with the space at the start of the continuation."""


class PairEncoder:
    """Encodes prompts and their continuations."""

    def __init__(self, tokenizer: Tokenizer, options: TemplateOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._spelling = Spelling(tokenizer.inner)

    def prompt(self, prompt: str | Chat) -> list[int]:
        """The tokens up to where the model is to go on, so without an end token."""
        if not isinstance(prompt, str):
            options = options_to_reply(prompt, self._options)
            return chat_ids(self._tokenizer.inner, prompt, options)
        (ids,) = self._tokenizer._bare_ids([prompt])
        start = self._spelling.start
        return ids if ids[:1] == start[:1] else start + ids

    def continuations(self, prompt: list[int], texts: Sequence[str]) -> list[list[int]]:
        """The tokens that each text has after a prompt's tokens."""
        start = self._spelling.start
        words = prompt[len(start) :] if prompt[: len(start)] == start else prompt
        context = self._spelling.text(words[-_CONTEXT_TOKENS:]) if words else ""
        rows = self._after(context, texts)
        return [
            self._kept_apart(text, context) if row is None else row
            for text, row in zip(texts, rows, strict=True)
        ]

    def _after(self, context: str, texts: Sequence[str]) -> list[list[int] | None]:
        """Each text's tokens after a context, or None if it changes the context's."""
        joined = [context + text for text in texts]
        before, *rows = self._tokenizer._bare_ids([context, *joined])
        count = len(before)
        return [row[count:] if row[:count] == before else None for row in rows]

    def _kept_apart(self, text: str, context: str) -> list[int]:
        for separator in _SEPARATORS:
            (row,) = self._after(separator, [text])
            if row and self._spelling.text(row) == text:
                return row
        raise ValueError(_INSEPARABLE.format(text=text, context=context))
