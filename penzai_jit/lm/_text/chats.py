"""A chat's tokens, as transformers' template for it gives them."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from ..._base.errors import expect, require
from .spelling import Inner

Message: TypeAlias = Mapping[str, Any]
Chat: TypeAlias = Sequence[Message]
TemplateOptions: TypeAlias = Mapping[str, object]

_REPLY_ROLES = "assistant", "model"  # Gemma's own word is "model".

_ENCODING_OPTIONS = {
    "max_length",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "tokenize",
    "tokenizer_kwargs",
    "truncation",
}
"""The options of `apply_chat_template` that do not reach the template."""

_NO_TEMPLATE = """\
This tokenizer has no chat template, as is usual for a base model.
Load a chat model's, or write the prompt yourself and `encode` it."""

_NOT_FOR_THE_TEMPLATE = """\
A chat takes no {name} here, as that is no option of its template.
`tokenizer.encode(chats, max_length=...)` cuts chats and pads them."""

_NO_CHAT = """\
Got an unexpected keyword argument {name!r}.
Other keywords go to the chat template, so they need a chat and not only texts."""

_NOT_ONLY_TEXT = """\
The content of message {index} is a list with a part that is not text, {part}. This \
chat template takes only strings.
Give the message a string, or parts of the form {{"type": "text", "text": "Hello"}}."""


def is_chat(prompt: object) -> TypeGuard[Chat]:
    if not isinstance(prompt, (list, tuple)) or not prompt:
        return False
    return all(isinstance(message, Mapping) for message in prompt)


def is_prompt(prompt: object) -> bool:
    return isinstance(prompt, str) or is_chat(prompt)


def check_options_have_a_chat(
    prompts: Sequence[object], options: TemplateOptions
) -> None:
    if options and not any(map(is_chat, prompts)):
        raise TypeError(_NO_CHAT.format(name=next(iter(options))))


def options_to_reply(chat: Chat, options: TemplateOptions) -> dict[str, object]:
    """The options with which a chat ends just where the model is to go on."""
    has_begun = _ends_in_reply(chat) and not options.get("add_generation_prompt")
    is_continued = options.get("continue_final_message", has_begun)
    return {
        "continue_final_message": is_continued,
        "add_generation_prompt": not is_continued,
        **options,
    }


def chat_ids(inner: Inner, chat: Chat, options: TemplateOptions) -> list[int]:
    """The template's tokens, with a reply's header unless the chat ends in a reply."""
    for message in chat:
        ok = "role" in message and message.keys() & {"content", "tool_calls"}
        expect(ok, "A message", 'a dict with "role" and "content"', message)
    if refused := options.keys() & _ENCODING_OPTIONS:
        raise TypeError(_NOT_FOR_THE_TEMPLATE.format(name=min(refused)))
    if not (inner.chat_template or options.get("chat_template")):
        raise ValueError(_NO_TEMPLATE)
    is_new_turn = not (_ends_in_reply(chat) or options.get("continue_final_message"))
    return inner.apply_chat_template(
        _as_the_template_reads_it(inner, chat, options),
        **{"add_generation_prompt": is_new_turn, **options},
        return_dict=False,
        tokenizer_kwargs={"verbose": False},
    )


def _ends_in_reply(chat: Chat) -> bool:
    return chat[-1].get("role") in _REPLY_ROLES


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), (list, tuple))


def _as_the_template_reads_it(
    inner: Inner, chat: Chat, options: TemplateOptions
) -> list[Message]:
    """Joins a content that is a list of parts, where the template expects a string.

    Given a list, such a template fails, writes its repr, or leaves it out.
    """
    if not any(map(_has_parts, chat)):
        return list(chat)
    readable = _messages_read_as_parts(inner, chat, options)
    messages = list(chat)
    for index, message in enumerate(chat):
        if _has_parts(message) and index not in readable:
            messages[index] = {**message, "content": _joined(message["content"], index)}
    return messages


def _messages_read_as_parts(
    inner: Inner, chat: Chat, options: TemplateOptions
) -> set[int]:
    """The indices of the messages in which the template finds the text of a part."""
    marks = {}
    marked = list(chat)
    for index, message in enumerate(chat):
        if _has_parts(message):
            marks[index] = f"<part\n{index}>"  # A repr or JSON escapes the line break.
            part = {"type": "text", "text": marks[index]}
            marked[index] = {**message, "content": [part]}
    to_render = {
        **options,
        "continue_final_message": False,
        "sanitize_control_tokens": False,
    }
    try:
        text = inner.apply_chat_template(marked, **to_render, tokenize=False)
    except (TypeError, require("jinja2", "lm").TemplateError):
        return set()
    return {index for index, mark in marks.items() if mark in text}


def _joined(parts: Sequence[object], index: int) -> str:
    texts = []
    for part in parts:
        text = part.get("text") if isinstance(part, Mapping) else None
        if not isinstance(text, str):
            shown = reprlib.repr(part)
            raise TypeError(_NOT_ONLY_TEXT.format(index=index, part=shown))
        texts.append(text)
    return "".join(texts)
