"""The working tree against an earlier commit, in fresh processes that take turns."""

import compileall
import functools
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.models.transformer import sampling_mode

import penzai_jit as pj
from penzai_jit.demo._models import knock_out_head

from . import models, scale
from .harness import Figures, at_most, duration, in_fresh_process, seconds, table

ROOT = pathlib.Path(__file__).parent.parent
_RUNS = 9
_NOISE = 1.05


def figures() -> Figures:
    model, x = models.load("small")
    jax.block_until_ready(pz.freeze_variables(model))
    jitted = pj.Jitted(model)
    found = {"first call": seconds(lambda: jitted(x))}
    edits = [knock_out_head(jitted, block, head=0) for block in range(4, 21)]
    new, *moved = (seconds(functools.partial(edited, x)) for edited in edits)
    found |= {"new kind of edit": new, "moved edit": statistics.median(moved)}

    cached = sampling_mode.KVCachingTransformerLM.from_uncached(model, 64, {})
    linear = pz.nn.Linear.from_config("linear", jax.random.key(0), {"x": 8}, {"x": 8})
    for name, layer, given, count in (
        ("warm call", jitted, x, 500),
        ("decode step", pj.Jitted(cached, donate_state=True), models.tokens(1), 500),
        ("one Linear", pj.Jitted(linear), pz.nx.wrap(jnp.ones(8), "x"), 20_000),
    ):
        call = functools.partial(layer, given)
        found[name] = statistics.median(seconds(call) for _ in range(count))
    return found


def _in_folder(folder: pathlib.Path) -> Figures:
    command = [sys.executable, "-c", scale.TIMED_IMPORTS]
    penzai, both = map(float, subprocess.check_output(command, cwd=folder).split())
    return in_fresh_process(figures, cwd=folder) | {"import": both - penzai}


def compare(revision: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folders = [pathlib.Path(name), ROOT]
        command = ["git", "archive", revision, "penzai_jit"]
        archive = subprocess.check_output(command, cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
        shutil.copytree(ROOT / "benchmarks", folders[0] / "benchmarks")
        for folder in folders:
            compileall.compile_dir(folder / "penzai_jit", quiet=1)
        runs = [list(map(_in_folder, folders)) for _ in range(_RUNS)]
    rows, ratios = [], {}
    for what in runs[0][0]:
        old, new = (statistics.median(run[i][what] for run in runs) for i in (0, 1))
        ratios[what] = new / old
        rows.append((what, duration(old), duration(new), f"{new / old:.2f}x"))
    table(f"Small model against {revision}", ("", revision, "now", "ratio"), rows)
    for what, ratio in ratios.items():
        at_most(f"Times the earlier time, {what}", ratio, _NOISE)
