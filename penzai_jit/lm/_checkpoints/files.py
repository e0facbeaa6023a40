"""Finds a checkpoint's files, in a folder or on the hub, and reads those in JSON."""

import glob
import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._base.errors import expect, require

Name = str | os.PathLike[str]
Fields = dict[str, Any]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Source(NamedTuple):
    """A folder, or a repository on the hub at some revision."""

    name: str
    revision: str | None = None

    @staticmethod
    def checked(name: Any, revision: object) -> "Source":
        is_name = isinstance(name, (str, os.PathLike))
        expect(is_name, "name", "a model's name on the hub, or a folder", name)
        if not (revision is None or (isinstance(revision, str) and revision)):
            forms = 'a branch, tag or commit, such as "step1000"'
            raise TypeError(f"revision must be {forms}, not {revision!r}.")
        source = Source(os.fspath(name), revision)
        if revision and source.is_folder():
            raise ValueError(
                f"{name} is a folder, which has no revision {revision!r}.\nLeave "
                "`revision` out, or move the folder that hides the model on the hub."
            )
        return source

    def __str__(self) -> str:
        return f"{self.name} at {self.revision!r}" if self.revision else self.name

    def is_folder(self) -> bool:
        return pathlib.Path(self.name).expanduser().is_dir()

    def as_arguments(self) -> str:
        """How a program names it to `from_pretrained`."""
        return f"{self.name!r}" + f", revision={self.revision!r}" * bool(self.revision)

    def fetch(self, *names: str, patterns: Sequence[str] = ()) -> pathlib.Path:
        """A folder with those of these files that exist."""
        path = pathlib.Path(self.name).expanduser()
        if path.is_dir():
            return path
        if path.exists():
            raise NotADirectoryError(
                f"{self} is a file. Pass the folder that holds it."
            )
        return self._download([*map(glob.escape, names), *patterns])

    def _download(self, patterns: list[str]) -> pathlib.Path:
        hub = require("huggingface_hub", "lm")
        errors = require("huggingface_hub.errors", "lm")
        try:
            return pathlib.Path(
                hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=patterns
                )
            )
        except errors.HFValidationError as error:
            raise FileNotFoundError(
                f"{self} is neither a folder nor a name like 'openai-community/gpt2'."
            ) from error
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self} is gated. Accept its licence on the hub, and run "
                "`hf auth login`."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"There is no folder {self.name}, and the hub has no such model for "
                "you.\nCheck the name. For a private model, run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} has no revision {self.revision!r}.\nList them with "
                f"`huggingface_hub.list_repo_refs({self.name!r})`."
            ) from error
        except errors.LocalEntryNotFoundError as error:
            raise ConnectionError(
                f"{self} is not in the local cache, and the hub cannot be reached.\n"
                "Check the network and HF_HUB_OFFLINE, or pass a folder."
            ) from error

    def settings(self) -> pathlib.Path:
        """A folder with the small files that say what the checkpoint is."""
        return self.fetch(CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, INDEX)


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
    expect(is_object, str(path), "a JSON object", type(content), "", ValueError)
    return content


def is_inside(name: object, *endings: str) -> bool:
    """Whether a name that a file gives is that of a file in the same checkpoint."""
    if not (isinstance(name, str) and name.endswith(endings)):
        return False
    path = pathlib.PurePath(name)
    return not path.anchor and ".." not in path.parts


def end_tokens(generation: Fields | None, config: Fields | None) -> tuple[int, ...]:
    """The tokens at which transformers stops, given the two files that may say so."""
    file, fields = (GENERATION_CONFIG, generation) if generation else (CONFIG, config)
    given: Any = (fields or {}).get("eos_token_id")
    ids = given if isinstance(given, list) else [given] * (given is not None)
    ok = all(type(x) is int for x in ids)
    expect(ok, f"eos_token_id in {file}", "an id or a list", given, "", ValueError)
    return tuple(ids)
