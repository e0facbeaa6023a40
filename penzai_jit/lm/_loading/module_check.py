"""Checks that a torch model computes what `load` makes of its config and weights.

The two are compared in stages: the embedding, each block, and on to the logits.
Each of our stages gets the module's own input to it, so rounding does not pile up with
depth. Both sides run in float32 and widen one stage's weights at a time, so the types
of the module and of the loaded model do not matter.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer.model_parts import TransformerBlock

from ..._edits.positions import POSITIONS, SEQ
from .._checkpoints.config import Config
from .._checkpoints.modules import Module
from .._checkpoints.tensors import HEAD_KEYS
from .._checkpoints.weights import Checkpoint
from .._families import FAMILIES
from .._families.experts import chosen_count
from .._families.kit import Kit
from .._sharing import SHARED, new_shared_values
from .blanks import Blanks
from .module_copies import as_its_config_says
from .module_runs import Run, run_copy

_FLOAT32 = np.dtype(np.float32)
_TOKEN_COUNT = 8
_TOLERANCE = 1e-4  # As a share of the length of a token's vector.
# Some blocks magnify rounding, as Pythia's do with scores over 100,000. So a stage also
# runs on inputs that are nudged by a few roundings, and the tolerance grows by a
# multiple of their effect.
_NUDGE = 1e-6
_NUDGE_COUNT = 2
_NUDGE_MARGIN = 10
_exact_products = functools.partial(jax.default_matmul_precision, "highest")

_DIFFERS = """\
The model does not compute what its config and weights describe, which are all that \
`load` reads. The first submodule to differ is {}.
If you changed it, undo that and make the edit with `pj.lm.at`, or change the config \
to match. To keep the module as it is, use `pj.translate_torch` or `pj.FromTorch`."""

_Shared = dict[str, NamedArray | None]
"""The values that pass between blocks beside the stream, or None until they exist."""


class _Stage(NamedTuple):
    """Some of our layers, with the module's input and output for that stretch."""

    path: str
    layers: list[pz.nn.Layer]
    start: np.ndarray
    expected: np.ndarray


def check_module(
    module: Module, plain: Module, config: Config, checkpoint: Checkpoint
) -> None:
    """Raises an error if the two differ on a few tokens.

    Args:
        module: The user's model, which stays as it is.
        plain: The same, with any adapters merged in.
        config: The config that we build from.
        checkpoint: The weights that we build from.
    """
    blanks = Blanks()
    model = FAMILIES[config.model_type].build(Kit(config, blanks, _FLOAT32))
    for pieces, _ in blanks.wanted.values():
        for piece in pieces:
            if piece.key not in HEAD_KEYS:  # A base model has no head.
                checkpoint.tensor(piece)  # A missing weight has a plainer error.
    # Dynamic RoPE forgets an earlier long text only on one that is below its limit.
    count = min(_TOKEN_COUNT, max(config.max_position_embeddings - 1, 1))
    ids = np.random.default_rng(0).integers(config.vocab_size, size=count)
    layers = model.body.sublayers
    shared: _Shared = dict.fromkeys(getattr(model.body, "names", ()))
    with ThreadPoolExecutor(1) as pool:
        # XLA compiles a block while torch runs, and JAX keeps the program for later.
        compiled = None
        if not shared:  # Otherwise a block cannot run before the layers ahead of it.
            lowered = _lowered_block(layers, count, config.hidden_size)
            compiled = pool.submit(lowered.compile)
        fresh = as_its_config_says(plain)
        run = run_copy(module, fresh, ids)
        if compiled:
            compiled.result()

    def read(blank: NamedArray) -> NamedArray:
        pieces, axes = blanks.wanted[id(blank)]
        put = functools.partial(jax.device_put, may_alias=True)
        return checkpoint.parameter("", pieces, axes, _FLOAT32, put).value

    for stage in _stages(layers, run, ids):
        layer = _with_values(stage.layers, read)
        is_settled = np.ones(count, bool)
        if stage.path in run.router_logits:
            logits = run.router_logits[stage.path]
            is_settled = _is_routing_clear(logits, chosen_count(config))
        with _exact_products(), jax.debug_nans(False):
            outputs, shared = _outputs(layer, _nudged_inputs(stage), shared)
        if not _agrees(np.asarray(outputs)[:, is_settled], stage.expected[is_settled]):
            culprit = _first_changed(module, plain, fresh, ids)
            raise ValueError(_DIFFERS.format(culprit or stage.path))


def _stages(layers: list[pz.nn.Layer], run: Run, ids: np.ndarray) -> Iterator[_Stage]:
    indices = [i for i, x in enumerate(layers) if isinstance(x, TransformerBlock)]
    yield _Stage("the embedding", layers[: indices[0]], ids, run.streams[0])
    for number, (index, path) in enumerate(zip(indices, run.blocks, strict=False)):
        start, expected = run.streams[number : number + 2]
        yield _Stage(path, [layers[index]], start, expected)
    ending = layers[indices[-1] + 1 :]
    if not run.has_head:
        ending = ending[:1]
    last_stream = run.streams[min(len(indices), len(run.blocks))]
    yield _Stage("the final norm or the head", ending, last_stream, run.result)


def _with_values(
    layers: list[pz.nn.Layer], value_for: Callable[[NamedArray], NamedArray]
) -> pz.nn.Layer:
    """Fills in the layers' blanks. They get no labels, so equal blocks compile once."""

    def is_blank(node: object) -> bool:
        return isinstance(node, pz.ParameterValue)

    def filled(node: pz.ParameterValue[NamedArray]) -> object:
        if not is_blank(node):
            return node
        return pz.ParameterValue(value=value_for(node.value), label="")

    return jax.tree.map(filled, pz.nn.Sequential(layers), is_leaf=is_blank)


def _lowered_block(
    layers: list[pz.nn.Layer], token_count: int, width: int
) -> jax.stages.Lowered:
    block = next(x for x in layers if isinstance(x, TransformerBlock))
    inputs = np.empty((1 + _NUDGE_COUNT, token_count, width), np.float32)
    with _exact_products():
        return _outputs.lower(_with_values([block], lambda blank: blank), inputs, {})


@jax.jit
def _outputs(
    layer: pz.nn.Layer, inputs: jax.Array, shared: _Shared
) -> tuple[jax.Array, _Shared]:
    """Runs a stage on several inputs, which are tokens or streams.

    It also returns what later stages share, as made from the first input.
    """
    variables = new_shared_values(tuple(shared))
    for name, value in shared.items():
        if value is not None:
            variables[name].value = value.broadcast_to((), {"batch": len(inputs)})
    axes = ("batch", SEQ) if inputs.ndim == 2 else ("batch", SEQ, "embedding")
    x = pz.nx.wrap(inputs, *axes)
    y = layer(x, **{POSITIONS: pz.nx.arange(SEQ, inputs.shape[1]), SHARED: variables})
    stored = {
        name: variable.value[{"batch": 0}]
        for name, variable in variables.items()
        if shared[name] is None and variable.value is not None
    }
    (last,) = y.named_shape.keys() - {"batch", SEQ}
    return y.unwrap("batch", SEQ, last), shared | stored


def _nudged_inputs(stage: _Stage) -> np.ndarray:
    """A stage's input and, unless that is the tokens, some nudged copies."""
    inputs = stage.start[None]
    if stage.start.ndim > 1:
        shape = _NUDGE_COUNT, *stage.start.shape
        nudges = np.random.default_rng(0).normal(1, _NUDGE, shape).astype(np.float32)
        inputs = np.concatenate([inputs, inputs * nudges])
    return inputs


def _agrees(outputs: np.ndarray, expected: np.ndarray) -> bool:
    """Whether rounding can explain the difference, as the nudged outputs show it."""
    ours, *nudged = outputs
    if not np.isfinite(expected).all():
        return not np.isfinite(ours).all()
    noise = max((_difference(x, ours) for x in nudged), default=0)
    return _difference(ours, expected) <= _TOLERANCE + _NUDGE_MARGIN * noise


def _difference(a: np.ndarray, b: np.ndarray) -> float:
    """Gives the largest distance between two rows, as a share of their length."""
    if a.shape != b.shape:
        return np.inf
    with np.errstate(invalid="ignore"):
        lengths = np.maximum(_row_lengths(a), _row_lengths(b)).clip(min=1e-30)
        return float(np.max(_row_lengths(a - b) / lengths, initial=0))


def _row_lengths(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...i,...i", matrix, matrix, dtype=np.float64))


def _is_routing_clear(logits: np.ndarray, chosen_count: int) -> np.ndarray:
    """Marks the tokens whose experts were not chosen by a tie, or nearly one."""
    if chosen_count == logits.shape[-1]:
        return np.ones(len(logits), bool)
    ranked = -np.sort(-logits)
    gap = ranked[:, chosen_count - 1] - ranked[:, chosen_count]
    return gap > 1e-3 * np.abs(logits).max(-1) + 1e-6


def _first_changed(
    module: Module, plain: Module, fresh: Module, ids: np.ndarray
) -> str | None:
    """Finds the first submodule that differs from one built anew from the config.

    There is none if the difference lies in transformers' own code, or in a patch to it.
    """
    fresh.load_state_dict(plain.state_dict(), strict=False, assign=True)
    if any(weight.is_meta for weight in fresh.parameters()):
        return None
    actual = run_copy(module, fresh, ids, keep_outputs=True).outputs
    described = run_copy(fresh, fresh, ids, keep_outputs=True).outputs
    for path, outputs in actual.items():
        for a, b in zip(outputs, described.get(path, ()), strict=False):
            if not _difference(a, b) <= _TOLERANCE / 10:
                return path
    return None
