"""Turns on JAX's persistent compilation cache in a way that suits small regions."""

import contextlib
import os
import pathlib
import stat
import tempfile
from collections.abc import Callable

import jax
from jax.experimental.compilation_cache import compilation_cache

from .._base.errors import expect
from .._base.exports import public
from .._base.internals import entry_decompressor
from .._base.tracebacks import warn

_CHECKED_BYTES = 32 << 20


@public
def use_disk_cache(path: str | os.PathLike[str] | None) -> None:
    """Keeps compiled programs in a folder, so that a new process need not compile them.

    This sets JAX's own cache, so it applies to all of the process's compiles, however
    short. A new process still traces. A folder that cannot be written gets a warning.
    So does a damaged entry among the latest 32 MiB, which is removed.

    **Whoever can write to the folder can run code in this process.** A new folder is
    created for you alone, and one that others can write to gets a warning.

    Args:
        path: The folder, or None to stop using one.

    Examples:
        >>> pj.use_disk_cache("compiled")
    """
    is_path = path is None or isinstance(path, (str, os.PathLike))
    expect(is_path, "path", "the name of a folder or None", path)
    folder = None if path is None else _prepare(pathlib.Path(path))
    jax.config.update("jax_compilation_cache_dir", folder)
    if folder is not None:
        jax.config.update("jax_enable_compilation_cache", True)
        # By default JAX skips compiles of under a second, which is most regions.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    # JAX decides at its first compile whether there is a cache, and does not ask again.
    compilation_cache.reset_cache()


def _prepare(folder: pathlib.Path) -> str | None:
    folder = folder.expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(
            f"Cannot write to the disk cache {folder} ({error}), so new programs will "
            "be compiled in each process. Pass a folder that you can write to."
        )
    if not os.path.isdir(folder):
        return None
    if os.name == "posix" and folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        warn(
            f"Other users can write to the disk cache {folder}, which lets them run "
            "code in this process. Make it private with `chmod 700`."
        )
    _remove_damaged(folder)
    return str(folder)


def _remove_damaged(folder: pathlib.Path) -> None:
    """JAX never replaces an entry, so it would warn and compile in every process.

    A write that was cut short is among the latest, so older entries are not read.
    """
    if (decompress := entry_decompressor()) is None:
        return  # JAX still warns of a damaged entry when it reads one.
    entries, budget = [], _CHECKED_BYTES
    for entry in folder.glob("*-cache"):
        with contextlib.suppress(OSError):
            entries.append((entry.stat().st_ctime, entry.stat().st_size, entry))
    damaged = 0
    for _, size, entry in sorted(entries, reverse=True):
        with contextlib.suppress(OSError):  # Another process may have removed it.
            if not _is_whole(entry.read_bytes(), decompress):
                entry.unlink()
                damaged += 1
        if (budget := budget - size) < 0:
            break
    if damaged:
        warn(
            f"The disk cache {folder} had damaged entries ({damaged}). They have been "
            "removed, so those programs are compiled once more."
        )


def _is_whole(content: bytes, decompress: Callable[[bytes], bytes]) -> bool:
    try:
        return bool(decompress(content))
    except Exception:  # Each codec has its own error.
        return False
