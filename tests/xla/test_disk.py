"""A second process finds the first one's programs."""

import json
import os
import re
import shlex
import stat
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import penzai_jit as pj

from ..helpers import assert_same, blocks, ones, run_python

WITH_DISK_CACHE = """
    import json, sys, warnings
    import jax, jax.numpy as jnp
    import penzai_jit as pj
    from tests.helpers import blocks, ones

    jnp.arange(3) * 2  # JAX has now decided that there is no cache.
    model, x, events = blocks(3), ones(), []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    with warnings.catch_warnings(record=True) as caught, pj.watch() as log:
        pj.use_disk_cache(sys.argv[1])
        result = pj.Jitted(model)(x)
    print(json.dumps({
        "compiles": log.compiles,
        "hits": sum(event.endswith("cache_hits") for event in events),
        "warnings": [str(warning.message) for warning in caught],
        "result": result.tolist(),
    }))
"""


def with_disk_cache(folder):
    report = json.loads(run_python(WITH_DISK_CACHE, folder).stdout)
    assert_same(jnp.array(report["result"]), blocks(3)(ones()))
    return report["compiles"], report["hits"], report["warnings"]


@pytest.mark.slow
def test_the_disk_cache(tmp_path):
    folder = tmp_path / "new" / "cache"
    assert with_disk_cache(folder) == (1, 0, [])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert with_disk_cache(folder) == (0, 1, [])
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    compiled, _, (warning,) = with_disk_cache(folder)
    assert compiled == 1
    assert "damaged" in warning
    assert with_disk_cache(folder) == (0, 1, [])


def test_entries_stay_if_jax_moves_its_decompressor(tmp_path, monkeypatch):
    module = sys.modules["jax._src.compilation_cache"]
    entry = tmp_path / "program-cache"
    entry.write_bytes(module.compress_executable(b"program"))
    monkeypatch.delattr(module, "decompress_executable")
    try:
        pj.use_disk_cache(tmp_path)
    finally:
        pj.use_disk_cache(None)
    assert entry.exists()


def test_a_disk_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    compiled, _, (warning,) = with_disk_cache(tmp_path / "file" / "cache")
    assert compiled == 1
    assert "Cannot write" in warning


posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
STRANGER = 54321


@pytest.fixture
def folder(tmp_path):
    """A private cache with a damaged entry, which is removed if the cache is read."""
    folder = tmp_path / "a parent" / "cache"
    for step in folder.parent, folder:
        step.mkdir(mode=0o700)
    (folder / "program-cache").touch(mode=0o600)
    yield folder
    pj.use_disk_cache(None)


def refusal(path, cause):
    """The error's text. No setting has changed, and no file has come or gone."""
    before = dict(jax.config.values), sorted(path.parent.rglob("*"))
    with pytest.raises(PermissionError, match=cause) as caught:
        pj.use_disk_cache(path)
    assert (dict(jax.config.values), sorted(path.parent.rglob("*"))) == before
    return str(caught.value)


def run_the_fix(message):
    subprocess.run(shlex.split(re.search("`(.*)`", message)[1]), check=True)


def assert_accepted(path):
    with pytest.warns(UserWarning, match="damaged"):
        pj.use_disk_cache(path)
    assert jax.config.jax_compilation_cache_dir == str(path)


def give_away(path, monkeypatch, uid=STRANGER):
    """Changes the owner that is reported, because only root may change the real one."""
    inode = path.lstat().st_ino

    def lstat(path):
        fields = list(os.lstat(path))
        if fields[stat.ST_INO] == inode:
            fields[stat.ST_UID] = uid
        return os.stat_result(fields)

    monkeypatch.setattr(type(path), "lstat", lstat)


def set_group(monkeypatch, folder, name, members):
    """Makes the folder's group the primary one of this user, who is called "me"."""
    gid = folder.stat().st_gid
    user = types.SimpleNamespace(pw_name="me", pw_gid=gid)
    group = types.SimpleNamespace(gr_name=name, gr_gid=gid, gr_mem=members)
    monkeypatch.setattr("pwd.getpwuid", lambda _: user)
    monkeypatch.setattr("grp.getgrgid", lambda _: group)


@posix
@pytest.mark.parametrize("mode", [0o777, 0o770, 0o702], ids=oct)
def test_a_disk_cache_that_others_can_write(folder, mode):
    folder.chmod(mode)
    run_the_fix(refusal(folder, "other users can write to it(?s:.*)chmod 700"))
    assert_accepted(folder)
    pj.use_disk_cache(None)
    assert jax.config.jax_compilation_cache_dir is None


@posix
def test_a_refusal_keeps_the_cache_in_use(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder.chmod(0o777)
    pj.use_disk_cache(re.search('such as "(.*)"', refusal(folder, "can write"))[1])
    refusal(folder, "can write")
    assert jax.config.jax_compilation_cache_dir == str(tmp_path / ".cache/penzai_jit")


@posix
def test_a_sticky_folder_may_hold_a_cache_but_not_be_one(folder):
    folder.parent.chmod(0o1777)
    assert "chmod" not in refusal(folder.parent, "other users can write to it")
    assert_accepted(folder)


@posix
@pytest.mark.parametrize("below", [".", "new/deeper"])
def test_a_parent_in_which_others_can_swap_the_cache(folder, below):
    folder.parent.chmod(0o777)
    run_the_fix(refusal(folder / below, "other users can write to .*a parent, and"))
    assert list(folder.iterdir()) == [folder / "program-cache"]
    assert_accepted(folder)


@posix
def test_a_parent_that_its_group_can_write(folder, monkeypatch):
    folder.parent.chmod(0o775)
    for name, members in ("staff", []), ("me", ["me", "guest"]):
        set_group(monkeypatch, folder.parent, name, members)
        refusal(folder, "other users can write to .*a parent, and")
    set_group(monkeypatch, folder.parent, "me", [])
    with monkeypatch.context() as patch:
        acl = ["system.posix_acl_access"]
        patch.setattr(os, "listxattr", lambda _: acl, raising=False)
        refusal(folder, "other users can write to .*a parent, and")
    assert_accepted(folder)


@posix
@pytest.mark.parametrize("which", [".", "..", "program-cache"])
def test_what_another_user_owns(folder, which, monkeypatch):
    folder.parent.chmod(0o1777)  # The owner of a sticky folder can replace any name.
    give_away(folder / which, monkeypatch)
    refusal(folder, rf"belongs to another user \(uid {STRANGER}\)")
    give_away(folder / which, monkeypatch, uid=0)
    assert_accepted(folder)


@posix
def test_an_entry_that_others_can_write(folder):
    folder.chmod(0o755)
    (folder / "program-cache").chmod(0o666)
    run_the_fix(refusal(folder, "other users can write to program-cache"))
    assert_accepted(folder)


@posix
def test_links_are_followed(folder, tmp_path, monkeypatch):
    link = tmp_path / "link"
    hop = tmp_path / "between" / "hop"
    hop.parent.mkdir(mode=0o700)
    link.symlink_to("between/hop")
    hop.symlink_to(folder)
    for step in folder, folder.parent, hop.parent:
        step.chmod(0o777)
        run_the_fix(refusal(link, "other users can write"))
    with monkeypatch.context() as patch:
        give_away(hop, patch)
        refusal(link, "hop belongs to another user")
    assert_accepted(link)

    (tmp_path / "loop").symlink_to("loop")
    with pytest.warns(UserWarning, match="Cannot write"):
        pj.use_disk_cache(tmp_path / "loop")


@posix
def test_new_folders_are_private_under_any_umask(folder):
    previous = os.umask(0)
    try:
        pj.use_disk_cache(folder / "new" / "deeper")
    finally:
        os.umask(previous)
    assert stat.S_IMODE((folder / "new").stat().st_mode) == 0o700
