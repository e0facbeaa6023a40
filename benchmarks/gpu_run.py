"""Runs the GPU tests and then the parts of the GPU benchmark, within a time limit.

Each step has a process of its own, and its output is added to a file as it comes. The
exit status is 1 if a step fails, a ceiling is broken, or the tests do not finish.
"""

import argparse
import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import threading
import time
from typing import TextIO

from .gpu import PARTS

_TESTS = "tests"
_MARKS = "gpu or any_device"
_PYTEST = ["-m", "pytest", "-q", "-m", _MARKS, "-n", "auto", "--maxprocesses", "8"]
_FIND_GPU = ["-c", "import jax; print(jax.__version__, jax.devices('gpu'))"]
_SHARE_FOR_TESTS = 0.5
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HYPOTHESIS_PROFILE": "brief",
    "PLAIN_JAX": "1",
    "PYTHONUNBUFFERED": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share the GPU.
}


def _say(text: str, results: TextIO) -> None:
    for file in (sys.stdout, results):
        print(text, end="", file=file, flush=True)


def _run(arguments: list[str], limit: float, results: TextIO) -> int | None:
    """Python's exit status, or None if it was stopped after `limit` seconds."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=_SETTINGS | os.environ,
        start_new_session=True,
    ) as process:

        def copy() -> None:
            for line in process.stdout or ():
                _say(line, results)

        copier = threading.Thread(target=copy)
        copier.start()
        try:
            return process.wait(limit)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With those that it started.
            copier.join()


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make gpu ARGS=", description=__doc__)
    steps = [_TESTS, *PARTS]
    parser.add_argument("steps", nargs="*", help=f"any of: {', '.join(steps)}")
    parser.add_argument("--seconds", type=float, default=560, help="the time limit")
    parser.add_argument("--results", type=pathlib.Path, default="gpu-results.md")
    parser.add_argument("--rehearse", action="store_true", help="small, on any device")
    options = parser.parse_args()
    if unknown := set(options.steps).difference(steps):
        parser.error(f"unknown steps {sorted(unknown)}; choose from {steps}")
    options.steps = options.steps or steps
    return options


def _arguments_for(step: str, model_name: str) -> list[str]:
    if step == _TESTS:
        return _PYTEST
    return ["-c", f"from benchmarks import gpu; gpu.run({step!r}, {model_name!r})"]


def main() -> None:
    options = _parse_options()
    model_name = "small" if options.rehearse else "gpu"
    deadline = time.monotonic() + options.seconds
    failed = []
    unfinished = []
    with options.results.open("a") as results:
        if not options.rehearse and _run(_FIND_GPU, options.seconds, results) != 0:
            sys.exit("JAX finds no GPU. `--rehearse` runs a small model without one.")
        for step in options.steps:
            limit = deadline - time.monotonic()
            if step == _TESTS and options.steps != [_TESTS]:
                limit *= _SHARE_FOR_TESTS
            status = None
            if limit > 0:
                status = _run(_arguments_for(step, model_name), limit, results)
            if status is None:
                unfinished.append(step)
            elif status != 0:
                failed.append(step)
        if unfinished:
            command = f'make gpu ARGS="{" ".join(unfinished)}"'
            _say(f"\nOut of time. For the rest: {command}\n", results)
        if failed:
            _say(f"\nFailed, or broke a ceiling: {', '.join(failed)}\n", results)
    sys.exit(bool(failed) or _TESTS in unfinished)


if __name__ == "__main__":
    main()
