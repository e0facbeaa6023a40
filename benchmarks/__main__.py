"""Runs the benchmarks and prints them as Markdown. Exits 1 if a ceiling is broken."""

import argparse
import functools
import importlib.metadata
import os
import platform
import sys

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

from . import (
    accuracy,
    activations,
    backends,
    checkpoints,
    circuits,
    cold,
    collecting,
    delta_net,
    effects,
    experts,
    features,
    foreign,
    gradients,
    harness,
    language,
    linen,
    long_prompts,
    memory,
    nnx_edits,
    notebook,
    reuse,
    revisions,
    scale,
    scoring,
    sweeps,
    tools,
    top_activations,
    translating,
    user_layers,
    warm,
)

SECTIONS: dict[str, harness.Call] = {
    "notebook": notebook.notebook,
    "first-answers": notebook.edits,
    "lens": notebook.lens,
    "tools": tools.on_new_prompts,
    "features": features.ablations,
    "warm": warm.small,
    "decode": warm.decode,
    "linear": warm.linear,
    "real": warm.real,
    "effects": effects.gemma,
    "numpy": backends.on_numpy,
    "linalg": backends.linalg,
    "torch": backends.on_torch,
    "foreign": backends.foreign,
    "foreign-gradient": foreign.gradient,
    "foreign-memory": foreign.memory,
    "translate": translating.first_answers,
    "translate-check": translating.check,
    "translate-memory": translating.memory,
    "translate-warm": translating.warm,
    "translate-patching": translating.patching,
    "cold": cold.small,
    "real-cold": cold.real,
    "nnx": nnx_edits.edits,
    "linen": linen.edits,
    "linen-warm": linen.warm,
    "gradient": gradients.small,
    "real-gradient": gradients.real,
    "gradient-memory": gradients.memory,
    "training": gradients.training,
    "load": language.loading,
    "load-check": checkpoints.module_check,
    "load-depth": checkpoints.depth,
    "save": checkpoints.saving,
    "prompts": language.prompts,
    "generate": language.generation,
    "generate-long": language.longer_generations,
    "generate-16": language.sixteen_bits,
    "generate-edits": user_layers.generation,
    "padded-edits": user_layers.padded_batches,
    "long-prompts": long_prompts.speed,
    "attention-memory": long_prompts.memory,
    "delta-net": delta_net.speed,
    "delta-net-memory": delta_net.memory,
    "experts": experts.tiny,
    "experts-wide": experts.wide,
    "accuracy": accuracy.sixteen_bits,
    "record": activations.recording,
    "patching": activations.patching,
    "attribution": activations.attribution,
    "tool-memory": activations.memory,
    "sites": circuits.agreement,
    "cache": circuits.cache,
    "edge-attribution": circuits.attribution,
    "path-patching": circuits.path_patching,
    "circuit-memory": circuits.memory,
    "collect": collecting.speed,
    "collect-memory": collecting.memory,
    "top-activations": top_activations.speed,
    "top-activations-memory": top_activations.memory,
    "score": scoring.speed,
    "log-probs-memory": scoring.memory,
    "sweep": sweeps.heads,
    "long-sweep": reuse.many_values,
    "reuse": reuse.real,
    "depth": scale.depth,
    "weights": memory.weights,
    "activations": memory.activations,
    "edits": memory.edits,
    "import": scale.imports,
}


def _describe_machine() -> str:
    parts = [f"{os.cpu_count()} cores", f"Python {platform.python_version()}"]
    for package in ("jax", "penzai", "equinox"):
        parts.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--against", metavar="COMMIT", help="compare with a commit")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(
            f"unknown sections {sorted(unknown)}; choose from {list(SECTIONS)}"
        )
    chosen = {name: SECTIONS[name] for name in options.sections}
    if options.against:
        comparison = functools.partial(revisions.compare, options.against)
        chosen[f"against {options.against}"] = comparison
    print(_describe_machine())
    sys.exit(harness.run_sections(chosen or SECTIONS))


if __name__ == "__main__":
    main()
