"""Finds a dictionary's files, and tells their format."""

import difflib
import os
import pathlib
from collections.abc import Iterable
from typing import NamedTuple

from ..._base.errors import brief, expect
from .._checkpoints.files import CONFIG, Name, is_inside
from .._checkpoints.sources import Snapshot, Source
from .._model.layers import public
from . import gemma_scope, saelens
from .dictionary import Dictionary
from .stored import Settings, read_npz, read_safetensors

_CONFIGS = saelens.CONFIG, CONFIG
_WEIGHTS = saelens.WEIGHTS, gemma_scope.FIRST_WEIGHTS, gemma_scope.SECOND_WEIGHTS
_PATHS_SHOWN = 5


@public
def load_dictionary(
    source: Name | object, path: Name | None = None, *, revision: str | None = None
) -> Dictionary:
    """Loads a sparse autoencoder or a transcoder, with the site that it is for.

    It reads SAELens's own format, old or new, and those of Gemma Scope 1 and 2. For
    any other format that SAELens reads, pass SAELens's object. A setting that cannot
    be honoured is an error that names it.

    Args:
        source: A repository's name on the hub, a folder, or an `sae_lens.SAE`.
        path: The dictionary's folder inside the source. Only its files are fetched.
        revision: A branch, tag or commit on the hub.

    Examples:
        >>> pj.lm.load_dictionary(  # doctest: +SKIP
        ...     "jbloom/GPT2-Small-SAEs-Reformatted", "blocks.8.hook_resid_pre"
        ... ).site
        'resid_pre'
    """
    if saelens.is_in_memory(source):
        if path is not None or revision is not None:
            raise ValueError(
                "A dictionary in memory has no path or revision.\nLeave them out."
            )
        return saelens.from_memory(source)
    if not isinstance(source, (str, os.PathLike)):
        expected = "a name on the hub, a folder or an SAELens object"
        raise TypeError(f"source must be {expected}, not {brief(source)}.")
    inner = _checked_path(path)
    configs = [(inner / name).as_posix() for name in _CONFIGS]
    snapshot = Source.checked(source, revision).open(configs)
    return _read(_Folder(snapshot, inner))


class _Folder(NamedTuple):
    """One dictionary's folder in a source."""

    snapshot: Snapshot
    path: pathlib.PurePath

    def location(self) -> str:
        """Its whole path, which for Gemma Scope tells the site."""
        if self.snapshot.commit is None:
            whole = os.path.abspath(self.snapshot.folder / self.path)
            return pathlib.PurePath(whole).as_posix()
        return (self.snapshot.source.name / self.path).as_posix()

    def settings(self, name: str) -> Settings | None:
        fields = self.snapshot.read_json((self.path / name).as_posix())
        return None if fields is None else Settings(self.location(), fields)

    def fetch(self, name: str) -> pathlib.Path | None:
        self.snapshot.fetch((self.path / name).as_posix())
        file = self.snapshot.folder / self.path / name
        return file if file.is_file() else None

    def need(self, name: str) -> pathlib.Path:
        file = self.fetch(name)
        if file is None:
            self.snapshot.check_online()
            raise FileNotFoundError(
                f"{self.location()} has a config, but no {name}.\nCopy it again. For "
                "another format, load it with SAELens and pass that object."
            )
        return file


def _read(folder: _Folder) -> Dictionary:
    """A config is checked before any weights are fetched."""
    settings = folder.settings(saelens.CONFIG)
    if settings is not None:
        is_on_hub = folder.snapshot.commit is not None
        repository = folder.snapshot.source.name if is_on_hub else None
        config = saelens.Config.checked(settings, repository=repository)
        return config.build(read_safetensors(folder.need(saelens.WEIGHTS)))
    settings = folder.settings(CONFIG)
    if settings is not None and "hf_hook_point_in" in settings.fields:
        scope = gemma_scope.Config.of_second(settings)
        return scope.build(read_safetensors(folder.need(gemma_scope.SECOND_WEIGHTS)))
    file = folder.fetch(gemma_scope.FIRST_WEIGHTS)
    if file is not None:
        return gemma_scope.Config.of_first(folder.location()).build(read_npz(file))
    file = folder.fetch(gemma_scope.SECOND_WEIGHTS) if settings is None else None
    if file is not None:
        scope = gemma_scope.Config.of_second_path(folder.location())
        return scope.build(read_safetensors(file))
    folder.snapshot.check_online()
    raise _no_dictionary(folder)


def _checked_path(path: Name | None) -> pathlib.PurePath:
    if path is None:
        return pathlib.PurePath()
    expected = 'a folder inside the source, such as "blocks.8.hook_resid_pre"'
    expect(isinstance(path, (str, os.PathLike)), "path", expected, path)
    expect(is_inside(os.fspath(path), ""), "path", expected, path, error=ValueError)
    inner = pathlib.PurePath(path)
    return inner.parent if inner.name in _CONFIGS + _WEIGHTS else inner


def _no_dictionary(folder: _Folder) -> FileNotFoundError:
    """The error, with the paths in the source that are most like the one given."""
    wanted = folder.path.as_posix()
    others = sorted({x.parent.as_posix() for x in _weight_files(folder.snapshot)})
    if wanted in others:
        fix = "Its config is missing or of another format. Copy it again."
    elif others:
        closest = difflib.get_close_matches(wanted, others, _PATHS_SHOWN, cutoff=0)
        shown = ", ".join(map(repr, closest))
        fix = f"Pass the `path` of one. The source has {len(others)}, such as {shown}."
    else:
        fix = "For another format, load it with SAELens and pass that object."
    return FileNotFoundError(
        f"{folder.location()} has no dictionary: no {saelens.CONFIG} of SAELens, and "
        f"no {gemma_scope.FIRST_WEIGHTS} or {gemma_scope.SECOND_WEIGHTS} of Gemma "
        f"Scope.\n{fix}"
    )


def _weight_files(snapshot: Snapshot) -> Iterable[pathlib.PurePath]:
    if snapshot.is_online():
        files = map(pathlib.PurePath, snapshot.file_names())
        return [file for file in files if file.name in _WEIGHTS]
    # Gemma Scope's are three folders down. A whole disk would take too long to search.
    patterns = ["*/" * depth + name for depth in range(4) for name in _WEIGHTS]
    root = snapshot.folder
    return [x.relative_to(root) for pattern in patterns for x in root.glob(pattern)]
