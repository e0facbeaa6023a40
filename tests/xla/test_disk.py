"""A second process finds the first one's programs."""

import json
import os
import stat
import sys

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


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_disk_cache_that_others_can_write(tmp_path):
    tmp_path.chmod(0o777)
    try:
        with pytest.warns(UserWarning, match="chmod 700"):
            pj.use_disk_cache(tmp_path)
        tmp_path.chmod(0o700)
        pj.use_disk_cache(tmp_path)
    finally:
        pj.use_disk_cache(None)
    assert jax.config.jax_compilation_cache_dir is None
