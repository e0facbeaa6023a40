"""Names a checkpoint's files, and reads those in JSON."""

import json
import os
import pathlib
from typing import Any

from ..._base.errors import expect

Name = str | os.PathLike[str]
Fields = dict[str, Any]

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_json(path: pathlib.Path) -> Fields | None:
    """The object in a file, or None if there is no such file."""
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not valid JSON ({error}). Copy it again."
        ) from None
    is_object = isinstance(content, dict)
    expect(is_object, str(path), "a JSON object", type(content), error=ValueError)
    return content


def is_inside(name: object, *endings: str) -> bool:
    """Whether a name that a file gives is that of a file in the same checkpoint."""
    if not (isinstance(name, str) and name.endswith(endings)):
        return False
    path = pathlib.PurePath(name)
    return not path.anchor and ".." not in path.parts


def end_tokens(generation: Fields | None, config: Fields | None) -> tuple[int, ...]:
    """The tokens at which transformers stops, given the two files that may say so."""
    file = GENERATION_CONFIG if generation else CONFIG
    fields = generation or config or {}
    value = fields.get("eos_token_id")
    if value is None:
        return ()
    ids = value if isinstance(value, list) else [value]
    ok = all(type(x) is int for x in ids)
    expect(ok, f"eos_token_id in {file}", "an id or a list", value, error=ValueError)
    return tuple(ids)
