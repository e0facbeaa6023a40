"""Finds a checkpoint's files, in a folder or on the hub, and reads its config."""

import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from .._base.errors import expect, require

Name = str | os.PathLike[str]

_CONFIG, _SINGLE = "config.json", "model.safetensors"
_INDEX = _SINGLE + ".index.json"


def check_name(name: object) -> None:
    is_name = isinstance(name, (str, os.PathLike))
    expect(is_name, "name", "a model's name on the hub, or a folder", name)


def fetch(name: Name, patterns: Sequence[str]) -> pathlib.Path:
    """A folder with those of the checkpoint's files that match."""
    path = pathlib.Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{name} is a file. Pass the folder that holds it.")
    hub = require("huggingface_hub", "lm")
    errors = require("huggingface_hub.errors", "lm")
    try:
        return pathlib.Path(
            hub.snapshot_download(str(name), allow_patterns=[*patterns])
        )
    except errors.HFValidationError as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a name like 'openai-community/gpt2'."
        ) from error
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated. Accept its licence on the hub, and run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"There is no folder {name}, and the hub has no such model for you.\n"
            "Check the name. For a private model, run `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise ConnectionError(
            f"{name} is not in the local cache, and the hub cannot be reached.\n"
            "Check the network and HF_HUB_OFFLINE, or pass a folder."
        ) from error


def _read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{path} is not valid JSON ({error}). Copy it again."
        ) from None
    expect(
        isinstance(content, dict), str(path), "a JSON object", content, "", ValueError
    )
    return content


def read_config(name: Name) -> dict[str, Any]:
    path = fetch(name, [_CONFIG, _INDEX]) / _CONFIG
    if not path.is_file():
        raise FileNotFoundError(
            f"{name} has no {_CONFIG}. Pass a folder that `save_pretrained` wrote."
        )
    return _read_json(path)


def weight_files(name: Name) -> list[pathlib.Path]:
    folder = fetch(name, [_SINGLE, _INDEX])
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(
            f"{name} has no {_SINGLE}. Other formats, such as pytorch_model.bin, are "
            "pickles, which can run code, and are not read.\nIf you trust it, install "
            'torch, convert it once, and load the folder "converted":\n'
            "    from transformers import AutoModelForCausalLM\n"
            f"    model = AutoModelForCausalLM.from_pretrained({os.fspath(name)!r})\n"
            '    model.save_pretrained("converted")'
        )
    listed = _read_json(folder / _INDEX).get("weight_map", {}).values()
    shards = sorted({pathlib.PurePath(shard).name for shard in listed})
    folder = fetch(name, shards)
    for shard in shards:
        if not (folder / shard).is_file():
            raise FileNotFoundError(
                f"{name} lacks the shard {shard}, which its index lists. Copy it again."
            )
    return [folder / shard for shard in shards]
