"""TransformerLens as a peer. It pins its own libraries, so it runs in its own process.

Set `LENS_PYTHON` to a Python that has it. This file imports nothing of ours. `started`
and `loading_times` run in our process, and the rest in the peer's.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from transformer_lens.model_bridge import TransformerBridge

LENS = "TransformerLens"

Ids = list[list[int]]
"""The tokens of a batch of prompts."""

Hook = tuple[str, Callable[..., object]]
"""The name of a hook point, and the function to call there."""


@contextlib.contextmanager
def started(name: str) -> Iterator[Callable[..., tuple[Any, float]] | None]:
    """Starts the peer on a model, and gives a function that has it do some work.

    That takes the name of a function of this module and its arguments after the model,
    and returns its result and seconds. It is None if there is no peer.
    """
    python = os.environ.get("LENS_PYTHON")
    if not python:
        print("\nLENS_PYTHON is not set, so TransformerLens was not run.")
        yield None
        return
    with subprocess.Popen(
        [python, "-P", __file__, name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:

        def ask(*request: object) -> tuple[Any, float]:
            assert worker.stdout is not None
            print(json.dumps(request), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        ask("gradient", [[1, 2]], 0)  # Waits until it has loaded, and warms it up.
        yield ask


def loading_times(name: str) -> dict[str, float] | None:
    """The seconds that a fresh peer takes to import and to load, if there is one."""
    python = os.environ.get("LENS_PYTHON")
    if not python:
        return None
    output = subprocess.check_output([python, "-P", __file__, name, "--load"])
    import_time, load_time = map(float, output.split())
    return {"imports": import_time, "load": load_time}


def _in_every_block(model: TransformerBridge, *points: str) -> list[str]:
    """The full names of some hook points, block by block."""
    return [
        f"blocks.{block}.{point}"
        for block in range(model.cfg.n_layers)
        for point in points
    ]


def _logit_difference(logits: Tensor) -> Tensor:
    return (logits[:, -1, 100] - logits[:, -1, 200]).mean()


def gradient(model: TransformerBridge, ids: Ids, block: int) -> None:
    import torch

    mask = torch.ones(model.cfg.n_heads, 1)
    mask[0] = 0
    model.zero_grad()
    hooks = [(f"blocks.{block}.attn.hook_z", lambda z, hook: z * mask)]
    logits = model.run_with_hooks(torch.tensor(ids), fwd_hooks=hooks)
    logits.square().mean().backward()


def patching(
    model: TransformerBridge, clean_ids: Ids, corrupt_ids: Ids
) -> list[list[float]]:
    import torch

    clean = torch.tensor(clean_ids)
    corrupt = torch.tensor(corrupt_ids)
    names = _in_every_block(model, "hook_out")
    positions = range(clean.shape[1])

    def one_run(name: str, position: int) -> float:
        def restore(stream: Tensor, hook: object) -> Tensor:
            stream[:, position] = saved[name][:, position]
            return stream

        logits = model.run_with_hooks(corrupt, fwd_hooks=[(name, restore)])
        return float(_logit_difference(logits))

    with torch.inference_mode():
        _, saved = model.run_with_cache(clean, names_filter=names)
        return [[one_run(name, position) for position in positions] for name in names]


def attribution(
    model: TransformerBridge, clean_ids: Ids, corrupt_ids: Ids
) -> list[list[float]]:
    """Each head's first-order effect. No gradient by a weight is computed."""
    import torch

    names = _in_every_block(model, "attn.hook_z")
    new_values: list[Tensor] = []
    old_values: list[Tensor] = []

    def keep_new(z: Tensor, hook: object) -> None:
        new_values.append(z)

    def keep_old(z: Tensor, hook: object) -> Tensor:
        old_values.append(z)
        return z

    with torch.no_grad():
        hooks: list[Hook] = [(name, keep_new) for name in names]
        model.run_with_hooks(torch.tensor(clean_ids), fwd_hooks=hooks)
    hooks = [(name, keep_old) for name in names]
    logits = model.run_with_hooks(torch.tensor(corrupt_ids), fwd_hooks=hooks)
    gradients = torch.autograd.grad(_logit_difference(logits), old_values)
    return [
        ((new - old) * gradient).sum((0, 1, 3)).tolist()
        for new, old, gradient in zip(new_values, old_values, gradients, strict=True)
    ]


def cache(model: TransformerBridge, clean_ids: Ids, corrupt_ids: Ids) -> None:
    import torch

    wanted = ("hook_resid_pre", "hook_pattern")
    with torch.inference_mode():
        model.run_with_cache(
            torch.tensor(clean_ids), names_filter=lambda name: name.endswith(wanted)
        )


def save_sites(model: TransformerBridge, ids: Ids, path: str) -> None:
    """Writes every site's values to a file, under our names for the sites."""
    import numpy as np
    import torch

    model.set_use_attn_result(True)
    with torch.inference_mode():
        logits, saved = model.run_with_cache(torch.tensor(ids))
    points = {"mlp_pre": "mlp.hook_pre", "mlp_post": "mlp.hook_post"}
    for site in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out"):
        points[site] = f"hook_{site}"
    for site in ("q", "k", "v", "z", "attn_scores", "pattern", "result"):
        points[site] = f"attn.hook_{site}"
    values = {
        site: np.stack([saved[name] for name in _in_every_block(model, point)])
        for site, point in points.items()
    }
    for site in ("attn_scores", "pattern"):
        values[site] = values[site].swapaxes(2, 3)
    np.savez(
        path,
        **values,
        embed=saved["hook_embed"],
        final_norm=saved["ln_final.hook_out"],
        logits=logits,
    )


def _heads_first(x: Tensor) -> Tensor:
    """A value with its heads along the first axis. One without heads counts as one."""
    return x.movedim(2, 0) if x.ndim == 4 else x[None]


def _source_hooks(model: TransformerBridge, sources: list[Tensor]) -> list[Hook]:
    """Hooks that add each source's output to `sources`, with the heads first."""

    def keep(x: Tensor, hook: object) -> None:
        sources.append(_heads_first(x.detach()))

    outputs = _in_every_block(model, "attn.hook_result", "hook_mlp_out")
    return [(name, keep) for name in ["blocks.0.hook_in", *outputs]]


def edge_attribution(
    model: TransformerBridge, clean_ids: Ids, corrupt_ids: Ids
) -> list[list[float]]:
    """Scores every edge. No gradient by a weight is computed, and no other pair."""
    import torch

    model.set_use_split_qkv_input(True)
    model.set_use_attn_result(True)
    model.set_use_hook_mlp_in(True)
    clean_sources: list[Tensor] = []
    corrupt_sources: list[Tensor] = []
    destinations: list[Tensor] = []
    source_counts: list[int] = []  # For each destination, the sources before it.

    def keep_destination(x: Tensor, hook: object) -> Tensor:
        view = x.view_as(x)
        destinations.append(view)
        source_counts.append(sum(map(len, clean_sources)))
        return view

    with torch.no_grad():
        hooks = _source_hooks(model, corrupt_sources)
        model.run_with_hooks(torch.tensor(corrupt_ids), fwd_hooks=hooks)
    head_inputs = [f"attn.hook_{kind}_input" for kind in "qkv"]
    names = [*_in_every_block(model, *head_inputs, "hook_mlp_in"), "ln_final.hook_in"]
    hooks = _source_hooks(model, clean_sources)
    hooks += [(name, keep_destination) for name in names]
    logits = model.run_with_hooks(torch.tensor(clean_ids), fwd_hooks=hooks)
    gradients = torch.autograd.grad(_logit_difference(logits), destinations)

    changes = (torch.cat(corrupt_sources) - torch.cat(clean_sources)).flatten(1)
    columns = []
    for gradient, count in zip(gradients, source_counts, strict=True):
        scores = changes[:count] @ _heads_first(gradient).flatten(1).T
        columns.append(torch.nn.functional.pad(scores, (0, 0, 0, len(changes) - count)))
    return torch.cat(columns, 1).tolist()


def path_patching(
    model: TransformerBridge, clean_ids: Ids, corrupt_ids: Ids
) -> list[float]:
    """Runs once for each head. Split inputs are not needed, and would be slower."""
    import torch

    clean = torch.tensor(clean_ids)
    corrupt = torch.tensor(corrupt_ids)
    clean_sources: list[Tensor] = []
    corrupt_sources: list[Tensor] = []

    def one_run(change: Tensor) -> float:
        hooks = [("ln_final.hook_in", lambda x, hook: x + change)]
        return float(_logit_difference(model.run_with_hooks(clean, fwd_hooks=hooks)))

    with torch.inference_mode():
        model.set_use_attn_result(True)
        model.run_with_hooks(clean, fwd_hooks=_source_hooks(model, clean_sources))
        model.run_with_hooks(corrupt, fwd_hooks=_source_hooks(model, corrupt_sources))
        model.set_use_attn_result(False)
        # After the embedding, a block's heads and its MLP alternate.
        changes = torch.cat(corrupt_sources[1::2]) - torch.cat(clean_sources[1::2])
        return [one_run(change) for change in changes]


def collect(model: TransformerBridge, texts: list[str]) -> list[float]:
    """One entry of the stream after block 6, at each text's last token."""
    import torch

    name = "blocks.6.hook_out"
    entries = []
    model.tokenizer.padding_side = "right"
    with torch.inference_mode():
        for start in range(0, len(texts), 32):
            batch = model.tokenizer(
                texts[start : start + 32],
                padding=True,
                add_special_tokens=False,
                return_tensors="pt",
            )
            _, saved = model.run_with_cache(
                batch["input_ids"], names_filter=[name], stop_at_layer=7
            )
            last = batch["attention_mask"].sum(1) - 1
            entries += saved[name][torch.arange(len(last)), last, 0].tolist()
    return entries


def serve(name: str, *flags: str) -> None:
    """Loads a model, and answers each line of input with a result and its seconds."""
    answers = sys.stdout
    start = time.perf_counter()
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
            result = globals()[work](model, *args)
            elapsed = time.perf_counter() - start
            print(json.dumps([result, elapsed]), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
