"""TransformerLens as a peer. It pins its own libraries, so it runs in its own process.

Set `LENS_PYTHON` to a Python that has it. This file imports nothing of ours.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def started(name: str) -> Iterator[Callable[..., float] | None]:
    """A function that has the peer, if any, do some work, and gives its seconds."""
    if not (python := os.environ.get("LENS_PYTHON")):
        print("\nLENS_PYTHON is not set, so TransformerLens was not run.")
        yield None
        return
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-P", __file__, name], **pipes) as worker:

        def ask(*request: object) -> float:
            print(json.dumps(request), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        ask("gradient", [[1, 2]], 0)  # Waits until it has loaded, and warms it up.
        yield ask


def gradient(model: Any, ids: list[list[int]], block: int) -> None:
    import torch

    mask = torch.ones(model.cfg.n_heads, 1)
    mask[0] = 0
    model.zero_grad()
    hooks = [(f"blocks.{block}.attn.hook_z", lambda z, hook: z * mask)]
    model.run_with_hooks(torch.tensor(ids), fwd_hooks=hooks).square().mean().backward()


def serve(name: str, *flags: str) -> None:
    answers, start = sys.stdout, time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        from transformer_lens.model_bridge import TransformerBridge

        imported = time.perf_counter()
        model = TransformerBridge.boot_transformers(name, device="cpu")
        if "--load" in flags:
            print(imported - start, time.perf_counter() - imported, file=answers)
            return
        for line in sys.stdin:
            work, *args = json.loads(line)
            start = time.perf_counter()
            globals()[work](model, *args)
            print(time.perf_counter() - start, file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
