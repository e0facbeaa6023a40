"""Wraps a transformer, knocks out a head, and checks each answer against eager."""

import argparse
import sys
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer import model_parts
from penzai.nn.layer import Layer

import penzai_jit as pj

from ._models import build_transformer, knock_out_head


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m penzai_jit.demo", description=__doc__)
    parser.add_argument(
        "--model",
        help="a pretrained model, by hub name or folder (default: a built-in "
        "transformer with random weights)",
    )
    parser.add_argument(
        "--prompt",
        default="The capital of France is",
        help="the text that --model continues (default: %(default)r)",
    )
    return parser.parse_args(argv)


def _line(title: str, start: float) -> str:
    return f"  {title:<28}{(time.perf_counter() - start) * 1e3:9.1f} ms"


def _timed(title: str, layer: Layer, tokens: NamedArray) -> NamedArray:
    with pj.watch() as log:
        start = time.perf_counter()
        logits = jax.block_until_ready(layer(tokens))
        print(f"{_line(title, start)}   compiles: {log.compiles}")
    return logits


def _checked(layer: Layer, tokens: NamedArray) -> None:
    outcome = pj.verify(layer, (tokens,))
    print(f"  {outcome}")
    if not outcome.ok:
        sys.exit(1)


def _show_edits(model: Layer, tokens: NamedArray) -> None:
    jitted = pj.Jitted(model)
    print("Wrap it: pj.Jitted(model)")
    _timed("first call", jitted, tokens)
    before = _timed("second call", jitted, tokens)
    _checked(jitted, tokens)
    start = time.perf_counter()
    jax.block_until_ready(model(tokens))
    print(_line("the unwrapped model, warm", start))

    blocks = pz.select(model).at_instances_of(model_parts.TransformerBlock).count()
    for block in dict.fromkeys([blocks // 2, blocks - 1]):
        print(f"Knock out head 0 of block {block}")
        edited = knock_out_head(jitted, block, head=0)
        after = _timed("first call", edited, tokens)
        _checked(edited, tokens)
        moved = np.abs((after - before).data_array).max()
        print(f"  The edit moved the logits by up to {moved:.3g}.")


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    if options.model is None:
        print("A 24-block transformer with random weights, on 16 tokens")
        _show_edits(build_transformer(), pz.nx.wrap(jnp.arange(16), "seq"))
        return

    try:
        model = pj.lm.load(options.model)
        tokenizer = pj.lm.load_tokenizer(options.model)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")
    tokens = tokenizer.encode(options.prompt)
    length = tokens.named_shape["seq"]
    if not length:
        sys.exit("--prompt has no tokens. Give it some text to continue.")
    print(f"{options.model}, on {length} tokens")
    _show_edits(model, tokens)
    print("Generate with a KV cache")
    stop = () if tokenizer.eos_id is None else tokenizer.eos_id
    new = pj.lm.generate(model, tokens, max_new_tokens=20, stop=stop)
    print(f"  {options.prompt}{tokenizer.decode(new, special=False)}")


if __name__ == "__main__":
    main()
