"""`lm.load_tokenizer`."""

import pathlib

from .._base.errors import require
from ._checkpoints import adapters
from ._checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    Name,
    Source,
    end_tokens,
    read_json,
)
from ._layers import public
from ._tokenizer import Tokenizer

_VOCABULARIES = "tokenizer*", "vocab.*"
_FILES = (
    *(CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, *_VOCABULARIES, "merges.txt"),
    *("*tokens*.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


@public
def load_tokenizer(name: Name, *, revision: str | None = None) -> Tokenizer:
    """Loads the tokenizer of a model on the hub, or in a folder.

    An adapter without a tokenizer of its own has its base model's.

    Examples:
        >>> pj.lm.load_tokenizer("distilbert/distilgpt2").token_id(" Paris")
        6342
    """
    source = base = Source.checked(name, revision)
    auto = require("transformers", "lm").AutoTokenizer
    folder = settings = source.fetch(patterns=_FILES)
    if (options := read_json(folder / ADAPTER_CONFIG)) is not None:
        if not adapters.is_beside_base(source):
            base = adapters.base_of(source, options)
            settings = base.fetch(patterns=_FILES)
        if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
            folder = settings
    fix = "Save it there with `tokenizer.save_pretrained`."
    try:
        config = _named_config(settings, base.name)
        inner = auto.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare `Exception`.
        raise ValueError(
            f"The tokenizer of {source} cannot be read: {error}\n{fix}"
        ) from error
    if len(inner) <= len(inner.added_tokens_decoder):  # It was made from defaults.
        raise FileNotFoundError(f"{source} has no tokenizer.json or vocabulary.\n{fix}")
    generation = read_json(settings / GENERATION_CONFIG)
    return Tokenizer(inner, end_tokens(generation, read_json(settings / CONFIG)))


def _named_config(folder: pathlib.Path, name: str) -> object | None:
    """The model's config, with the name by which transformers corrects some tokenizers.

    Given only the cache's folder, DeepSeek's would lose every space. Given the name in
    place of the folder, a cached tokenizer would wait for a network that is down.
    """
    auto = require("transformers", "lm").AutoConfig
    try:
        config = auto.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):  # It needs no config that transformers knows.
        return None
    config.name_or_path = name
    return config
