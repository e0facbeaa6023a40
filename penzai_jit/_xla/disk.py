"""Turns on JAX's persistent compilation cache in a way that suits small regions."""

import contextlib
import os
import pathlib
import shlex
import stat
import tempfile
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax
from jax.experimental.compilation_cache import compilation_cache

from .._base.errors import expect
from .._base.exports import public
from .._base.internals import entry_decompressor
from .._base.tracebacks import warn

_CHECKED_BYTES = 32 << 20
_ENTRIES = "*-cache"


@public
def use_disk_cache(path: str | os.PathLike[str] | None) -> None:
    """Keeps compiled programs in a folder, so that a new process need not compile them.

    This sets JAX's own cache, so it applies to all of the process's compiles, however
    short. A new process still traces. A folder that cannot be written gets a warning.
    So does a damaged entry among the latest 32 MiB, which is removed.

    **Whoever can write to the folder can run code in this process**, so it must be
    private. A new folder is created for you alone, and may be inside a sticky one such
    as `/tmp`. The check reads POSIX owners and modes, and is not made on Windows.

    Args:
        path: The folder, or None to stop using one.

    Raises:
        PermissionError: If a user other than you and root owns or can write to the
            folder or an entry, or can replace a folder or link on the way to it. No
            setting has then changed, and no entry has been read.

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
    """Creates and checks a folder. Returns its path, or None if it cannot be made."""
    folder = folder.expanduser().absolute()
    _check_path(folder)
    failure = None
    try:
        # With `parents=True` the umask alone would decide who can write to new parents.
        for step in (*reversed(folder.parents), folder):
            if not step.is_dir():
                step.mkdir(mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        failure = error
    exists = os.path.isdir(folder)
    if exists:
        _check_path(folder)  # Another user may have created it since the first check.
        _check_entries(folder)
    if failure:
        warn(
            f"Cannot write to the disk cache {folder} ({failure}), so new programs "
            "will be compiled in each process. Pass a folder that you can write to."
        )
    if not exists:
        return None
    _remove_damaged(folder)
    return str(folder)


def _check_path(folder: pathlib.Path) -> None:
    """Refuses a folder that other users can add to, or can swap for one of theirs."""
    if os.name != "posix":
        return
    for step, status in _steps_to(folder):
        if _is_foreign(status):
            _refuse(folder, f"{step} belongs to another user (uid {status.st_uid})")
        if not stat.S_ISDIR(status.st_mode):
            continue
        # In a sticky folder others can add names, but cannot replace those of others.
        is_sticky = status.st_mode & stat.S_ISVTX
        can_fix = status.st_uid == os.geteuid() and not is_sticky
        quoted = shlex.quote(str(step))
        if os.path.isdir(folder) and step.samefile(folder):
            if _is_open(status):
                fix = f"Run `chmod 700 {quoted}` and delete the entries in it"
                _refuse(folder, "other users can write to it", fix if can_fix else "")
        elif _is_open(status) and not is_sticky and not _is_own_group(step, status):
            cause = f"other users can write to {step}, and so can replace what is in it"
            _refuse(folder, cause, f"Run `chmod go-w {quoted}`" if can_fix else "")


def _check_entries(folder: pathlib.Path) -> None:
    """Refuses other users' entries, which a folder made private late may hold."""
    if os.name != "posix":
        return
    can_enter = folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    for entry in folder.glob(_ENTRIES):
        try:
            status = entry.lstat()
        except OSError:  # Another process has removed it.
            continue
        if _is_foreign(status):
            cause = f"{entry.name} in it belongs to another user (uid {status.st_uid})"
            _refuse(folder, cause, "Delete the entries in it")
        if can_enter and _is_open(status):
            quoted = shlex.quote(str(folder))
            fix = f"Run `chmod 700 {quoted}` and delete the entries in it"
            _refuse(folder, f"other users can write to {entry.name} in it", fix)


def _steps_to(path: pathlib.Path) -> Iterator[tuple[pathlib.Path, os.stat_result]]:
    """Each existing folder and link that the system passes through to open `path`."""
    for step in (*reversed(path.parents), path):
        try:
            status = step.lstat()
        except OSError:
            return
        yield step, status
        # A link in a loop does not exist, so the recursion ends.
        if stat.S_ISLNK(status.st_mode) and os.path.exists(step):
            yield from _steps_to(step.parent / step.readlink())


def _is_foreign(status: os.stat_result) -> bool:
    """Whether a file belongs to someone other than this user and root."""
    return status.st_uid not in (0, os.geteuid())


def _is_open(status: os.stat_result) -> bool:
    """Whether a file's group, or anyone at all, can write to it."""
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _is_own_group(path: pathlib.Path, status: os.stat_result) -> bool:
    """Whether the only other writer is a group that has this user alone in it.

    Ubuntu and Fedora give each user such a group and a umask of 002, so there every
    project folder can be written by its group.
    """
    import grp  # Windows has neither module.
    import pwd

    if status.st_mode & stat.S_IWOTH:
        return False
    # With an access control list, the group's bits also cover the users that it lists.
    with contextlib.suppress(AttributeError, OSError):
        if "system.posix_acl_access" in os.listxattr(path):
            return False
    try:
        user = pwd.getpwuid(os.geteuid())
        group = grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    is_primary = group.gr_gid == user.pw_gid
    return is_primary and {group.gr_name, *group.gr_mem} == {user.pw_name}


def _refuse(folder: pathlib.Path, cause: str, fix: str = "") -> NoReturn:
    start = f"{fix}, or pass" if fix else "Pass"
    raise PermissionError(
        f"Cannot use the disk cache {folder}: {cause}. Whoever can change its entries "
        "can run code in this process.\n"
        f'{start} a folder that is yours alone, such as "~/.cache/penzai_jit".'
    )


def _remove_damaged(folder: pathlib.Path) -> None:
    """Removes the recent entries that cannot be decompressed.

    JAX never replaces an entry, so it would warn and compile in every process. A write
    that was cut short is among the latest, so older entries are not read.
    """
    decompress = entry_decompressor()
    if decompress is None:
        return  # JAX still warns of a damaged entry when it reads one.
    entries = []
    for entry in folder.glob(_ENTRIES):
        with contextlib.suppress(OSError):
            status = entry.stat()
            entries.append((status.st_ctime, status.st_size, entry))
    budget = _CHECKED_BYTES
    damaged = 0
    for _, size, entry in sorted(entries, reverse=True):
        with contextlib.suppress(OSError):  # Another process may have removed it.
            if not _is_whole(entry.read_bytes(), decompress):
                entry.unlink()
                damaged += 1
        budget -= size
        if budget < 0:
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
