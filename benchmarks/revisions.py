"""The working tree against an earlier commit, in two processes that take turns.

Both run the working tree's benchmarks, each with its own `penzai_jit`. So this module,
and those that it imports, may use only what both versions of the package have.
"""

import compileall
import contextlib
import functools
import gc
import json
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.models.transformer import sampling_mode

import penzai_jit as pj
from penzai_jit.demo._models import knock_out_head

from . import equinox_model, models, scale
from .harness import Call, at_most, duration, seconds, table

ROOT = pathlib.Path(__file__).parent.parent
_PROCESS_PAIRS = 7
_TURNS = 15
_NOISE = 1.05


class Sample(NamedTuple):
    """One timing, with the number of compiles that JAX reported during it."""

    what: str
    seconds: float
    compiles: int


class Pair(NamedTuple):
    """The same sample from the earlier commit and from the working tree."""

    old: Sample
    new: Sample


def _samples(name: str) -> Iterator[Sample]:
    """Measures one model. Each sample is taken only when it is asked for."""
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )

    def timed(what: str, call: Call, *, count: int = 1) -> Sample:
        events.clear()
        times = [seconds(call) for _ in range(count)]
        compiles = sum("backend_compile" in event for event in events)
        return Sample(what, statistics.median(times), compiles)

    def warm(what: str, call: Call, *, count: int) -> Iterator[Sample]:
        timed(what, call, count=5)
        for _ in range(_TURNS):
            yield timed(what, call, count=count)

    edit: Callable[[pj.Jitted, int], pj.Jitted]
    if name == "equinox":
        model, x = equinox_model.load()
        edit = equinox_model.knock_out_head
    else:
        model, x = models.load(name)
        edit = functools.partial(knock_out_head, head=0)
    jax.block_until_ready(pz.freeze_variables(model))
    jitted = pj.Jitted(model)
    plain_call = functools.partial(jitted, x)
    new_edit, *moved_edits = (edit(jitted, block) for block in range(4, 5 + _TURNS))
    gc.collect()  # Or the imports' full collection falls in one side's first call.
    yield timed("first call", plain_call)
    yield timed("new kind of edit", functools.partial(new_edit, x))
    for edited in moved_edits:
        yield timed("moved edit", functools.partial(edited, x))
    yield from warm("warm call", plain_call, count=3 if name == "real" else 20)
    if name == "small":
        yield from warm("decode step", _decode_step(model), count=20)
        yield from warm("one Linear", _linear_call(), count=300)


def _decode_step(model: pz.nn.Layer) -> Call:
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(
        model, cache_len=64, batch_axes={}
    )
    return functools.partial(pj.Jitted(cached, donate_state=True), models.tokens(1))


def _linear_call() -> Call:
    linear = pz.nn.Linear.from_config("l", jax.random.key(0), {"x": 8}, {"x": 8})
    return functools.partial(pj.Jitted(linear), pz.nx.wrap(jnp.ones(8), "x"))


def serve(name: str) -> None:
    """Says that it is ready, and then takes one sample for each line that it reads."""
    print(flush=True)
    for _, sample in zip(sys.stdin, _samples(name), strict=False):
        print(json.dumps(sample), flush=True)


def _start_worker(name: str, folder: pathlib.Path) -> subprocess.Popen[str]:
    """Starts `serve`. Python imports from `folder` before what is installed."""
    return subprocess.Popen(
        [sys.executable, "-c", f"import {__name__} as m; m.serve({name!r})"],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _read_line(worker: subprocess.Popen[str]) -> str:
    assert worker.stdout is not None
    return worker.stdout.readline()


def _next_sample(worker: subprocess.Popen[str]) -> Sample | None:
    """Has a worker take a sample. The result is None once the worker has ended."""
    with contextlib.suppress(BrokenPipeError):
        print(file=worker.stdin, flush=True)
    line = _read_line(worker)
    return Sample(*json.loads(line)) if line else None


def _in_turns(
    name: str, old_root: pathlib.Path, *, old_goes_first: bool
) -> Iterator[Pair]:
    with (
        _start_worker(name, old_root) as old_worker,
        _start_worker(name, ROOT) as new_worker,
    ):
        _read_line(old_worker)
        _read_line(new_worker)
        while True:
            if old_goes_first:
                old = _next_sample(old_worker)
                new = _next_sample(new_worker)
            else:
                new = _next_sample(new_worker)
                old = _next_sample(old_worker)
            if old is None or new is None:
                break
            yield Pair(old, new)
    if old_worker.returncode or new_worker.returncode:
        raise RuntimeError(f"The {name} model's benchmark failed.")


def _import_sample(folder: pathlib.Path) -> Sample:
    times = scale.import_times(folder)
    return Sample("import", times[scale.BOTH_IMPORTS] - times[scale.PENZAI_IMPORT], 0)


def _report(title: str, revision: str, pairs: list[Pair]) -> None:
    groups: dict[str, list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(pair.old.what, []).append(pair)
    rows = []
    ratios = {}
    for what, group in groups.items():
        ratio = statistics.median(new.seconds / old.seconds for old, new in group)
        old_time = duration(statistics.median(pair.old.seconds for pair in group))
        new_time = duration(statistics.median(pair.new.seconds for pair in group))
        old_compiles = max(pair.old.compiles for pair in group)
        new_compiles = max(pair.new.compiles for pair in group)
        compiles = f"{old_compiles} -> {new_compiles}"
        rows.append((what, old_time, new_time, f"{ratio:.2f}x", compiles))
        ratios[what] = ratio
    table(title, ("", revision, "now", "ratio", "compiles"), rows)
    for what, ratio in ratios.items():
        at_most(f"{title}, times the earlier time, {what}", ratio, ceiling=_NOISE)


def _check_out(revision: str, folder: pathlib.Path) -> None:
    """Puts a commit's package in a folder, beside the working tree's benchmarks."""
    command = ["git", "archive", revision, "penzai_jit"]
    archive = subprocess.check_output(command, cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")


def compare(revision: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        old_root = pathlib.Path(folder)
        _check_out(revision, old_root)
        for root in (old_root, ROOT):
            compileall.compile_dir(root / "penzai_jit", quiet=1)
        imports = [
            Pair(_import_sample(old_root), _import_sample(ROOT))
            for _ in range(_PROCESS_PAIRS)
        ]
        _report("The package", revision, imports)
        for name in ("small", "equinox", "real"):
            pairs: list[Pair] = []
            for index in range(_PROCESS_PAIRS):
                # The order alternates, so that neither side gains by going first.
                pairs += _in_turns(name, old_root, old_goes_first=index % 2 == 0)
            _report(f"The {name} model", revision, pairs)
