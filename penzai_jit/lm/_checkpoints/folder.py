"""Replaces the checkpoint in a folder, wholly or not at all."""

import contextlib
import functools
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Callable

from ..._trace.restoring import on_exit, restoring
from .files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, INDEX, read_json

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def _is_of_checkpoint(name: str) -> bool:
    return name in (CONFIG, GENERATION_CONFIG, INDEX) or bool(_WEIGHTS.fullmatch(name))


def check_folder(folder: pathlib.Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Pass a folder to save in.")
    if (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"{folder} holds an adapter, which would be applied on top of the saved "
            "weights.\nChoose another folder."
        )
    old_config = read_json(folder / CONFIG)
    if old_config is not None and "model_type" not in old_config:
        raise FileExistsError(
            f"{folder} has a {CONFIG} that is not a model's, and would be overwritten."
            "\nChoose another folder."
        )


def replace_checkpoint(
    folder: pathlib.Path, write: Callable[[pathlib.Path], None]
) -> None:
    """Has `write` fill an empty folder, and then moves its files in for the old ones.

    Other files, such as a tokenizer's, stay.
    """

    def replace() -> None:
        if not folder.exists():
            on_exit(_remove_if_empty, folder)
        folder.mkdir(parents=True, exist_ok=True)
        work = _work_folder(folder)
        new = work / "new"
        old = work / "old"
        new.mkdir()
        old.mkdir()
        write(new)
        done: list[bool] = []  # Gets an entry once no move is to be undone.
        # The config leaves first and comes last. So if the process is killed between
        # two moves, no mix of old and new files can be loaded.
        for name in sorted(_names(folder), key=lambda name: name != CONFIG):
            _move(folder / name, old / name, done)
        for name in sorted(_names(new), key=lambda name: name == CONFIG):
            _move(new / name, folder / name, done)
        done.append(True)

    restoring(replace)


def _names(folder: pathlib.Path) -> list[str]:
    return [x.name for x in folder.iterdir() if _is_of_checkpoint(x.name)]


def _remove_if_empty(folder: pathlib.Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _work_folder(folder: pathlib.Path) -> pathlib.Path:
    """A place from which files can be renamed into the folder.

    It is beside the folder, so that a killed process leaves nothing in there, unless
    the folder is a mount point or its parent is read-only.
    """
    work = pathlib.Path(tempfile.mkdtemp(prefix=".unfinished-save-", dir=folder))
    beside = folder.parent / work.name
    for path in work, beside:
        on_exit(functools.partial(shutil.rmtree, path, ignore_errors=True))
    with contextlib.suppress(OSError):
        work = work.rename(beside)
    return work


def _move(source: pathlib.Path, target: pathlib.Path, done: list[bool]) -> None:
    def undo() -> None:
        if not done and not os.path.lexists(source):
            target.rename(source)

    on_exit(undo)
    source.rename(target)
