"""The working tree against an earlier commit, in two processes that take turns."""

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
from typing import Any

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.models.transformer import sampling_mode

import penzai_jit as pj
from penzai_jit.demo._models import knock_out_head

from . import equinox_model, models, scale
from .harness import at_most, duration, seconds, table

ROOT = pathlib.Path(__file__).parent.parent
_PAIRS = 7
_TURNS = 15
_NOISE = 1.05
# That release traced one block of the user's class on the first call, and we trace two.
_ALLOWED = {("967b737", "The equinox model", "first call"): 1.25}

Sample = tuple[str, float, int]
"""What was measured, its seconds, and the compiles that JAX reported."""


def _samples(name: str) -> Iterator[Sample]:
    compiles = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append("backend_compile" in event)
    )

    def timed(what: str, layer: Any, x: Any, count: int = 1) -> Sample:
        compiles.clear()
        times = [seconds(functools.partial(layer, x)) for _ in range(count)]
        return what, statistics.median(times), sum(compiles)

    def warm(what: str, layer: Any, x: Any, count: int) -> Iterator[Sample]:
        timed(what, layer, x, 5)
        return (timed(what, layer, x, count) for _ in range(_TURNS))

    edit: Callable[[Any, int], Any] = functools.partial(knock_out_head, head=0)
    if name == "equinox":
        (model, x), edit = equinox_model.load(), equinox_model.knock_out_head
    else:
        model, x = models.load(name)
    jax.block_until_ready(pz.freeze_variables(model))
    jitted = pj.Jitted(model)
    new, *moved = (edit(jitted, block) for block in range(4, 5 + _TURNS))
    gc.collect()  # Or the imports' full collection falls in one side's first call.
    yield timed("first call", jitted, x)
    yield timed("new kind of edit", new, x)
    yield from (timed("moved edit", edited, x) for edited in moved)
    yield from warm("warm call", jitted, x, 3 if name == "real" else 20)
    if name == "small":
        cached = sampling_mode.KVCachingTransformerLM.from_uncached(model, 64, {})
        step = pj.Jitted(cached, donate_state=True)
        yield from warm("decode step", step, models.tokens(1), 20)
        linear = pz.nn.Linear.from_config("l", jax.random.key(0), {"x": 8}, {"x": 8})
        x = pz.nx.wrap(jnp.ones(8), "x")
        yield from warm("one Linear", pj.Jitted(linear), x, 300)


def serve(name: str) -> None:
    """Takes one sample for each line that it reads."""
    print(flush=True)
    for _, sample in zip(sys.stdin, _samples(name), strict=False):
        print(json.dumps(sample), flush=True)


def _in_turns(
    name: str, folders: list[pathlib.Path], order: int
) -> Iterator[list[Sample]]:
    """With an `order` of -1 the second process goes first, so neither gains by that."""
    command = [sys.executable, "-c", f"import {__name__} as m; m.serve({name!r})"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        start = functools.partial(subprocess.Popen, command, **pipes)
        workers: Any = [stack.enter_context(start(cwd=x)) for x in folders]

        def ask(worker: Any) -> str:
            with contextlib.suppress(BrokenPipeError):
                print(file=worker.stdin, flush=True)
            return worker.stdout.readline()

        for worker in workers:
            worker.stdout.readline()
        while all(lines := list(map(ask, workers[::order]))):
            yield list(map(json.loads, lines[::order]))
    if any(worker.returncode for worker in workers):
        raise RuntimeError(f"The {name} model's benchmark failed.")


def _import(folder: pathlib.Path) -> Sample:
    command = [sys.executable, "-c", scale.TIMED_IMPORTS]
    penzai, both = map(float, subprocess.check_output(command, cwd=folder).split())
    return "import", both - penzai, 0


def _report(title: str, revision: str, pairs: list[list[Sample]]) -> None:
    rows, ratios = [], {}
    for what in dict.fromkeys(old[0] for old, _ in pairs):
        own = [pair for pair in pairs if pair[0][0] == what]
        ratios[what] = statistics.median(new[1] / old[1] for old, new in own)
        times = [duration(statistics.median(x[i][1] for x in own)) for i in (0, 1)]
        counts = " -> ".join(str(max(x[i][2] for x in own)) for i in (0, 1))
        rows.append((what, *times, f"{ratios[what]:.2f}x", counts))
    table(title, ("", revision, "now", "ratio", "compiles"), rows)
    for what, ratio in ratios.items():
        limit = _ALLOWED.get((revision[:7], title, what), _NOISE)
        at_most(f"{title}, times the earlier time, {what}", ratio, limit)


def compare(revision: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        folders = [pathlib.Path(folder), ROOT]
        command = ["git", "archive", revision, "penzai_jit"]
        archive = subprocess.check_output(command, cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        shutil.copytree(ROOT / "benchmarks", folders[0] / "benchmarks")
        for root in folders:
            compileall.compile_dir(root / "penzai_jit", quiet=1)
        imports = [list(map(_import, folders)) for _ in range(_PAIRS)]
        _report("The package", revision, imports)
        for name in ("small", "equinox", "real"):
            runs = [_in_turns(name, folders, (-1) ** i) for i in range(_PAIRS)]
            _report(f"The {name} model", revision, [x for run in runs for x in run])
