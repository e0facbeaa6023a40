"""`lm.load_tokenizer`."""

from ..._base.errors import require
from .._checkpoints import adapters
from .._checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    Name,
    end_tokens,
)
from .._checkpoints.sources import SETTINGS, Snapshot, Source
from .._model.layers import public
from .spelling import Inner
from .tokenizer import Tokenizer

_TOKENIZER_CONFIG = "tokenizer_config.json"
_FIX = "Save it there with `tokenizer.save_pretrained`."


@public
def load_tokenizer(name: Name, *, revision: str | None = None) -> Tokenizer:
    """Loads the tokenizer of a model on the hub, or in a folder.

    An adapter without a tokenizer of its own has its base model's.

    Examples:
        >>> pj.lm.load_tokenizer("distilbert/distilgpt2").token_id(" Paris")
        6342
    """
    source = Source.checked(name, revision)
    require("transformers", "lm")  # Before any download.
    # The tokenizer's files and the model's are in two places for some adapters.
    home = source.open([*SETTINGS, _TOKENIZER_CONFIG], allow_uncached=True)
    model = home
    options = home.read_json(ADAPTER_CONFIG)
    if options is not None:
        has_tokenizer = any(x.startswith("tokenizer") for x in home.file_names())
        if not (has_tokenizer and adapters.holds_a_model(home)):
            model = adapters.base_of(home, options, allow_uncached=True)
        if not has_tokenizer:
            home = model
    inner = _read(home, config=_named_config(model))
    ends = end_tokens(model.read_json(GENERATION_CONFIG), model.read_json(CONFIG))
    return Tokenizer(inner, ends)


def _read(home: Snapshot, config: object) -> Inner:
    """Has transformers choose the tokenizer's files, and fetch them.

    Without the hub it gets the cache's folder. Given the name, it would wait for the
    network, and then miss the files that it finds by listing, such as tekken.json.
    """
    auto = require("transformers", "lm").AutoTokenizer
    try:
        inner = auto.from_pretrained(
            home.source.name if home.is_online() else home.folder,
            revision=home.commit,
            config=config,
            trust_remote_code=False,
        )
    except Exception as error:  # The tokenizers library raises a bare `Exception`.
        failure = ValueError(f"The tokenizer of {home} cannot be read: {error}\n{_FIX}")
        if home.hub_error is not None:
            failure.add_note("The hub cannot be reached, so the cache may lack a file.")
        raise failure from error
    if len(inner) <= len(inner.added_tokens_decoder):  # It was made from defaults.
        home.check_online()
        raise FileNotFoundError(f"{home} has no tokenizer.json or vocabulary.\n{_FIX}")
    return inner


def _named_config(model: Snapshot) -> object | None:
    """Reads the model's config, with the name by which some tokenizers are corrected.

    Given only the cache's folder, transformers would let DeepSeek's lose every space.
    """
    transformers = require("transformers", "lm")
    try:
        config = transformers.AutoConfig.from_pretrained(
            model.folder, trust_remote_code=False
        )
    except (OSError, ValueError):  # It needs no config that transformers knows.
        return None
    config.name_or_path = model.source.name
    return config
