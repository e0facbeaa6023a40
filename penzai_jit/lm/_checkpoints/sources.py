"""Finds a checkpoint's files, in a folder or at one commit on the hub."""

import glob
import os
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

from ..._base.errors import expect, require
from .files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Fields, Name, read_json

SETTINGS = CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG
"""The small files that say what a checkpoint is."""


class Source(NamedTuple):
    """A folder, or a repository on the hub at some revision."""

    name: str
    revision: str | None = None

    @staticmethod
    def checked(name: Name, revision: object) -> "Source":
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
        return self._path().is_dir()

    def as_arguments(self) -> str:
        """How a program names it to `from_pretrained`."""
        if self.revision:
            return f"{self.name!r}, revision={self.revision!r}"
        return repr(self.name)

    def is_same_as(self, other: "Source") -> bool:
        if self.is_folder() and other.is_folder():
            return self._path().samefile(other._path())
        return self == other

    def _path(self) -> pathlib.Path:
        return pathlib.Path(self.name).expanduser()

    def open(
        self, names: Sequence[str] = SETTINGS, *, allow_uncached: bool = False
    ) -> "Snapshot":
        """Settles on one commit, and fetches those of `names` that it has.

        Args:
            names: The files to fetch.
            allow_uncached: Whether to do without a file that the cache lacks, if the
                hub cannot be reached.
        """
        if self.is_folder():
            return Snapshot(self, self._path())
        if self._path().exists():
            raise NotADirectoryError(
                f"{self} is a file. Pass the folder that holds it."
            )
        hub_error = _hub_error(self)
        if hub_error is not None and allow_uncached:
            names = ()
        folder = _download(self, self.revision, names, hub_error)
        return Snapshot(self, folder, commit=folder.name, hub_error=hub_error)


class Snapshot(NamedTuple):
    """A source's files, which a push to the hub cannot change in the middle of a load.

    Attributes:
        source: What the user named.
        folder: Holds the files that have been fetched.
        commit: The commit on the hub, or None for the user's own folder.
        hub_error: Why the hub gave no answer. If there is one, only the cache is read.
    """

    source: Source
    folder: pathlib.Path
    commit: str | None = None
    hub_error: Exception | None = None

    def __str__(self) -> str:
        return str(self.source)

    def is_online(self) -> bool:
        return self.commit is not None and self.hub_error is None

    def fetch(self, *names: str) -> None:
        """Brings those of these files that exist into the folder."""
        if self.commit is not None:
            _download(self.source, self.commit, names, self.hub_error)

    def read_json(self, name: str) -> Fields | None:
        return read_json(self.folder / name)

    def file_names(self) -> list[str]:
        """Lists the files, including those on the hub that have not been fetched."""
        if not self.is_online():
            return [path.name for path in self.folder.iterdir()]
        hub = require("huggingface_hub", "lm")
        return hub.list_repo_files(self.source.name, revision=self.commit)

    def check_online(self) -> None:
        """Blames a missing file on the cache, if the hub could not be asked for it."""
        if self.hub_error is not None:
            raise _explained(self.source, self.hub_error) from self.hub_error


def _hub_error(source: Source) -> Exception | None:
    """Asks the hub once, so that a network that is down costs one wait in all."""
    hub = require("huggingface_hub", "lm")
    errors = require("huggingface_hub.errors", "lm")
    try:
        hub.model_info(source.name, revision=source.revision)
    except (errors.HFValidationError, errors.RevisionNotFoundError) as error:
        raise _explained(source, error) from error
    except (errors.HTTPError, errors.OfflineModeIsEnabled) as error:
        return error
    return None


def _download(
    source: Source,
    revision: str | None,
    names: Sequence[str],
    hub_error: Exception | None,
) -> pathlib.Path:
    """Returns the cache's folder for the revision, which is named after its commit."""
    hub = require("huggingface_hub", "lm")
    errors = require("huggingface_hub.errors", "lm")
    try:
        folder = hub.snapshot_download(
            source.name,
            revision=revision,
            allow_patterns=[glob.escape(name) for name in names],
            local_files_only=hub_error is not None,
        )
    except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError) as error:
        cause = hub_error or error
        raise _explained(source, cause) from cause
    return pathlib.Path(folder)


def _explained(source: Source, error: Exception) -> OSError:
    errors = require("huggingface_hub.errors", "lm")
    if isinstance(error, errors.HFValidationError):
        return FileNotFoundError(
            f"{source} is neither a folder nor a name like 'openai-community/gpt2'."
        )
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"{source} is gated. Accept its licence on the hub, and run "
            "`hf auth login`."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return FileNotFoundError(
            f"There is no folder {source.name}, and the hub has no such model for "
            "you.\nCheck the name. For a private model, run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(
            f"{source.name} has no revision {source.revision!r}.\nList them with "
            f"`huggingface_hub.list_repo_refs({source.name!r})`."
        )
    return ConnectionError(
        f"{source} is not in the local cache, and the hub cannot be reached.\n"
        "Check the network and HF_HUB_OFFLINE, or pass a folder."
    )
