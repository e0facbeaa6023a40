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
def started(name: str) -> Iterator[Callable[..., tuple[Any, float]] | None]:
    """A function that has the peer, if any, do some work: its result and seconds."""
    if not (python := os.environ.get("LENS_PYTHON")):
        print("\nLENS_PYTHON is not set, so TransformerLens was not run.")
        yield None
        return
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-P", __file__, name], **pipes) as worker:

        def ask(*request: object) -> tuple[Any, float]:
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


def _measure(logits: Any) -> Any:
    return (logits[:, -1, 100] - logits[:, -1, 200]).mean()


def patching(model: Any, *prompts: list[list[int]]) -> list[list[float]]:
    import torch

    clean, corrupt = map(torch.tensor, prompts)
    names = [f"blocks.{block}.hook_out" for block in range(model.cfg.n_layers)]

    def one_run(name: str, position: int) -> float:
        def restore(stream: Any, hook: Any) -> Any:
            stream[:, position] = saved[name][:, position]
            return stream

        return float(
            _measure(model.run_with_hooks(corrupt, fwd_hooks=[(name, restore)]))
        )

    with torch.inference_mode():
        _, saved = model.run_with_cache(clean, names_filter=names)
        return [[one_run(name, i) for i in range(clean.shape[1])] for name in names]


def attribution(model: Any, *prompts: list[list[int]]) -> list[list[float]]:
    """No gradient by a weight is computed."""
    import torch

    clean, corrupt = map(torch.tensor, prompts)
    names = [f"blocks.{block}.attn.hook_z" for block in range(model.cfg.n_layers)]
    new, old = [], []
    with torch.no_grad():
        model.run_with_hooks(
            clean, fwd_hooks=[(x, lambda z, hook: new.append(z)) for x in names]
        )
    hooks = [(name, lambda z, hook: old.append(z) or z) for name in names]
    slopes = torch.autograd.grad(
        _measure(model.run_with_hooks(corrupt, fwd_hooks=hooks)), old
    )
    triples = zip(new, old, slopes, strict=True)
    return [((a - b) * slope).sum((0, 1, 3)).tolist() for a, b, slope in triples]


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
            answer = globals()[work](model, *args), time.perf_counter() - start
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
