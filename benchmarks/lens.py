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


def cache(model: Any, clean: list[list[int]], _: object) -> None:
    import torch

    with torch.inference_mode():
        wanted = "hook_resid_pre", "hook_pattern"
        model.run_with_cache(
            torch.tensor(clean), names_filter=lambda x: x.endswith(wanted)
        )


def save_sites(model: Any, ids: list[list[int]], path: str) -> None:
    import numpy as np
    import torch

    model.set_use_attn_result(True)
    with torch.inference_mode():
        logits, saved = model.run_with_cache(torch.tensor(ids))
    stream = "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out"
    names = {x: f"hook_{x}" for x in stream}
    names |= {
        x: f"attn.hook_{x}" for x in (*"qkvz", "attn_scores", "pattern", "result")
    }
    names |= {"mlp_pre": "mlp.hook_pre", "mlp_post": "mlp.hook_post"}
    found = {
        site: np.stack([saved[f"blocks.{i}.{x}"] for i in range(model.cfg.n_layers)])
        for site, x in names.items()
    }
    for site in "attn_scores", "pattern":
        found[site] = found[site].swapaxes(2, 3)
    ends = {"embed": saved["hook_embed"], "final_norm": saved["ln_final.hook_out"]}
    np.savez(path, **found, **ends, logits=logits)


def _source_hooks(model: Any, found: list[Any]) -> list[tuple[str, Any]]:
    """They add each source to a list, with the heads along a first axis."""

    def keep(x: Any, hook: Any) -> None:
        found.append(x.detach().movedim(2, 0) if x.ndim == 4 else x.detach()[None])

    kinds, blocks = ("attn.hook_result", "hook_mlp_out"), range(model.cfg.n_layers)
    names = ["blocks.0.hook_in", *(f"blocks.{i}.{x}" for i in blocks for x in kinds)]
    return [(name, keep) for name in names]


def edge_attribution(model: Any, *prompts: list[list[int]]) -> list[list[float]]:
    """It computes no gradient by a weight, and no score for a pair without an edge."""
    import torch

    for option in "split_qkv_input", "attn_result", "hook_mlp_in":
        getattr(model, f"set_use_{option}")(True)
    clean, corrupt = map(torch.tensor, prompts)
    own, other, inputs = [], [], []

    def keep(x: Any, hook: Any) -> Any:
        inputs.append((x.view_as(x), sum(map(len, own))))
        return inputs[-1][0]

    with torch.no_grad():
        model.run_with_hooks(corrupt, fwd_hooks=_source_hooks(model, other))
    kinds = *(f"attn.hook_{x}_input" for x in "qkv"), "hook_mlp_in"
    names = [f"blocks.{i}.{x}" for i in range(model.cfg.n_layers) for x in kinds]
    hooks = [(name, keep) for name in (*names, "ln_final.hook_in")]
    logits = model.run_with_hooks(clean, fwd_hooks=_source_hooks(model, own) + hooks)
    slopes = torch.autograd.grad(_measure(logits), [x for x, _ in inputs])
    changes, columns = (torch.cat(other) - torch.cat(own)).flatten(1), []
    for slope, (_, count) in zip(slopes, inputs, strict=True):
        rows = (slope.movedim(2, 0) if slope.ndim == 4 else slope[None]).flatten(1)
        scores = changes[:count] @ rows.T
        columns.append(torch.nn.functional.pad(scores, (0, 0, 0, len(changes) - count)))
    return torch.cat(columns, 1).tolist()


def path_patching(model: Any, *prompts: list[list[int]]) -> list[float]:
    """One run for each head. Split inputs are not needed, and would be slower."""
    import torch

    clean, corrupt = map(torch.tensor, prompts)
    own, other = [], []

    def one_run(change: Any) -> float:
        hooks = [("ln_final.hook_in", lambda x, hook: x + change)]
        return float(_measure(model.run_with_hooks(clean, fwd_hooks=hooks)))

    with torch.inference_mode():
        model.set_use_attn_result(True)
        for tokens, found in (clean, own), (corrupt, other):
            model.run_with_hooks(tokens, fwd_hooks=_source_hooks(model, found))
        model.set_use_attn_result(False)
        return list(map(one_run, torch.cat(other[1::2]) - torch.cat(own[1::2])))


def collect(model: Any, texts: list[str]) -> list[float]:
    """One entry of the stream after block 6, at each text's last token."""
    import torch

    name, found = "blocks.6.hook_out", []
    model.tokenizer.padding_side = "right"
    with torch.inference_mode():
        for start in range(0, len(texts), 32):
            batch = model.tokenizer(
                texts[start : start + 32],
                padding=True,
                add_special_tokens=False,
                return_tensors="pt",
            )
            options = {"names_filter": [name], "stop_at_layer": 7}
            stream = model.run_with_cache(batch["input_ids"], **options)[1][name]
            last = batch["attention_mask"].sum(1) - 1
            found += stream[torch.arange(len(last)), last, 0].tolist()
    return found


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
