"""Takes a transformer apart at its sources and destinations.

Edges rest on the stream being the sum of the sources and of terms that are the same in
every run. So a model is refused if an edit changes the stream in any other way.
"""

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from penzai import pz
from penzai.models.transformer.model_parts import (
    TransformerBlock,
    TransformerLM,
    TransformerMetadata,
)
from penzai.toolshed.save_intermediates import SaveIntermediate

from ..._edits.after import AfterLayer
from ..._edits.layers import Steer
from ..._tools.record.taps import Tap
from .._model.delta_net import GatedDeltaNet
from .._sites.heads import BlockHeads
from .._sites.layers import Mark, ResultSite, Site
from .._sites.norms import is_plain_norm
from .._sites.placing import Steps, all_but_norms, with_sites
from .._sites.roles import ATTENTION, MLP, Roles
from .._user_layers.row_guard import RowGuard
from .blocks import BlockParts

_ADDITIVE = pz.nn.AddBias, pz.nn.Identity, SaveIntermediate, Steer, Tap
_NOT_A_SUM = """\
{} changes the stream in or after block {}, so that the stream is no longer a sum of \
sources, and the model has no edges.
Only a `pj.Steer` can stand there. Make other edits at "z", "result", "mlp_out" or \
"embed"."""
_NOT_STANDARD = """\
Block {} or its attention has been wrapped or replaced, so its heads cannot be given \
inputs of their own.
Wrap the model as a whole, and edit it with `pj.lm.at`."""

_GEMMA_4 = """\
Gemma 4's blocks scale the whole stream, and can share keys and values and add \
per-layer embeddings. So its stream is no sum of heads and MLPs, and it has no edges.
Use `pj.lm.logit_attribution`, or patch its sites with `pj.sweep`."""


class ModelParts(NamedTuple):
    """A transformer's layers, each list in turn."""

    embedding: Steps
    blocks: list[BlockParts]
    after_blocks: list[Steps]  # On the stream, after each block.
    ending: Steps  # From the stream to the logits.


def parts_of(transformer: TransformerLM) -> ModelParts:
    steps = _flat([with_sites(transformer, all_but_norms).body], opens_blocks=True)
    roles = Roles()
    if roles.find(steps, "stream_scale") is not None:
        raise ValueError(_GEMMA_4)
    ends = [
        i for i, x in enumerate(steps) if type(x) is Site and x.name == "resid_post"
    ]
    if not ends:
        _refuse(0)
    position = roles.find(steps, *ATTENTION, *MLP) or 0
    parts = ModelParts(
        embedding=steps[:position],
        blocks=[],
        after_blocks=[],
        ending=steps[ends[-1] + 1 :],
    )
    steps = steps[: ends[-1] + 1]
    while position < len(steps):
        index = len(parts.blocks)
        last = roles.find(steps, *MLP, start=position)
        if last is None:
            _refuse(index)
        block_steps = steps[position : last + 1]
        parts.blocks.append(_block(block_steps, index, roles, transformer.metadata))
        position = roles.find(steps, *ATTENTION, *MLP, start=last + 1) or len(steps)
        parts.after_blocks.append(_checked(steps[last + 1 : position], index))
    return parts


def _flat(layers: Iterable[pz.nn.Layer], *, opens_blocks: bool = False) -> Steps:
    """The layers that run in turn, without those that only hold others."""
    steps = []
    for layer in layers:
        cls = type(layer)
        if cls is AfterLayer:
            steps += _flat(layer._in_turn(), opens_blocks=opens_blocks)
        elif cls is pz.nn.Sequential or (opens_blocks and cls is TransformerBlock):
            steps += _flat(layer.sublayers, opens_blocks=opens_blocks)
        else:
            steps.append(layer)
    return steps


def _refuse(index: int) -> NoReturn:
    raise ValueError(_NOT_STANDARD.format(index))


def _checked(steps: Steps, index: int) -> Steps:
    """Returns steps on the stream, if they add only fixed vectors to it."""
    for step in _flat(steps):
        if type(step) in (Site, Mark):
            _checked(step.sublayers, index)
        elif type(step) not in _ADDITIVE:
            layer = step.layer if type(step) is RowGuard else step
            raise ValueError(_NOT_A_SUM.format(f"A {type(layer).__name__}", index))
    return steps


def _block(
    steps: Steps, index: int, roles: Roles, metadata: TransformerMetadata
) -> BlockParts:
    kinds = {type(steps[0]), type(steps[-1])}
    is_parallel = len(steps) == 1 and kinds == {pz.nn.BranchAndAddTogether}
    if is_parallel:
        skip, *branches = steps[0].branches
        if len(branches) != 2 or type(skip) is not pz.nn.Identity:
            _refuse(index)
    elif len(steps) > 1 and kinds == {pz.nn.Residual}:
        branches = [steps[0].delta, steps[-1].delta]
    else:
        _refuse(index)
    attention_steps = _flat([branches[0]])
    mlp_steps = _flat([branches[1]])

    at_attention = roles.find(attention_steps, "attention")
    if at_attention is None:
        _refuse(index)
    attention = attention_steps[at_attention]
    gate = None
    if type(attention) is pz.nn.BranchAndMultiplyTogether:
        attention, gate = _gated_attention(attention, index)
    if type(attention) not in (pz.nn.Attention, GatedDeltaNet):
        _refuse(index)

    # The output projection is inside a plain attention, and after any other.
    mixing = _flat([getattr(attention, "attn_value_to_output", pz.nn.Sequential([]))])
    output = [*mixing, *attention_steps[at_attention + 1 :]]
    at_result = next((i for i, x in enumerate(output) if type(x) is ResultSite), None)
    if at_result is None:
        _refuse(index)

    writing = output[at_result + 1 :]
    for step in writing:
        if not (is_plain_norm(step) and roles.has(step, "post_attention_norm")):
            _checked([step], index)
    return BlockParts(
        reading=attention_steps[:at_attention],
        attention=attention,
        mixing=mixing[:at_result],
        gate=gate,
        gated=output[len(mixing) : at_result],
        result=output[at_result],
        writing=writing,
        between=_checked(steps[1:-1], index),
        mlp=mlp_steps,
        is_parallel=is_parallel,
        heads=BlockHeads.of(attention, metadata),
    )


def _gated_attention(
    product: pz.nn.BranchAndMultiplyTogether, index: int
) -> tuple[pz.nn.Layer, pz.nn.Layer]:
    """An attention and the gate on its heads, unless the output projection is in it."""
    if len(product.branches) != 2 or Roles().has(product, "attention/output"):
        _refuse(index)
    attention, gate = product.branches
    return attention, gate
