"""Takes a transformer apart at its sources and destinations.

Edges rest on the stream being the sum of the sources and of terms that are the same in
every run. So a model is refused if an edit changes the stream in any other way.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock
from penzai.toolshed.save_intermediates import SaveIntermediate

from ..._edits.after import AfterLayer
from ..._edits.layers import Steer
from ..._tools.record.taps import Tap
from .._sites.heads import HeadAxes
from .._sites.layers import ResultSite, Site
from .._sites.norms import is_plain_norm
from .._sites.placing import with_sites
from .._sites.roles import ATTENTION, MLP, Roles
from .._user_layers.row_guard import RowGuard
from .blocks import BlockParts, Steps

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


class ModelParts(NamedTuple):
    """A transformer's layers, each list in turn."""

    embedding: Steps
    blocks: list[BlockParts]
    after_blocks: list[Steps]  # On the stream, after each block.
    ending: Steps  # From the stream to the logits.


def parts_of(transformer: Any) -> ModelParts:
    steps, roles = _flat([with_sites(transformer).body], opens_blocks=True), Roles()
    heads = HeadAxes.of(transformer.metadata)
    ends = [
        i for i, x in enumerate(steps) if type(x) is Site and x.name == "resid_post"
    ]
    if not ends:
        _refuse(0)
    position = roles.find(steps, *ATTENTION, *MLP) or 0
    parts = ModelParts(steps[:position], [], [], steps[ends[-1] + 1 :])
    steps = steps[: ends[-1] + 1]
    while position < len(steps):
        index, last = len(parts.blocks), roles.find(steps, *MLP, start=position)
        if last is None:
            _refuse(index)
        parts.blocks.append(_block(steps[position : last + 1], index, roles, heads))
        position = roles.find(steps, *ATTENTION, *MLP, start=last + 1) or len(steps)
        parts.after_blocks.append(_checked(steps[last + 1 : position], index))
    return parts


def _flat(layers: Iterable[Any], opens_blocks: bool = False) -> Steps:
    groups = (pz.nn.Sequential, TransformerBlock)[: 1 + opens_blocks]
    steps = []
    for layer in layers:
        if type(layer) is AfterLayer:
            steps += _flat([layer.after_node, *layer.after_layers], opens_blocks)
        elif type(layer) in groups:
            steps += _flat(layer.sublayers, opens_blocks)
        else:
            steps.append(layer)
    return steps


def _refuse(index: int) -> NoReturn:
    raise ValueError(_NOT_STANDARD.format(index))


def _checked(steps: Steps, index: int) -> Steps:
    for step in _flat(steps):
        if type(step) is Site:
            _checked(step.sublayers, index)
        elif type(step) not in _ADDITIVE:
            layer = step.layer if type(step) is RowGuard else step
            raise ValueError(_NOT_A_SUM.format(f"A {type(layer).__name__}", index))
    return steps


def _block(
    steps: Steps, index: int, roles: Roles, heads: tuple[HeadAxes, HeadAxes]
) -> BlockParts:
    kinds = type(steps[0]), type(steps[-1])
    if is_parallel := len(steps) == 1 and kinds[0] is pz.nn.BranchAndAddTogether:
        skip, *branches = steps[0].branches
        if len(branches) != 2 or type(skip) is not pz.nn.Identity:
            _refuse(index)
    elif len(steps) > 1 and set(kinds) == {pz.nn.Residual}:
        branches = [steps[0].delta, steps[-1].delta]
    else:
        _refuse(index)
    first, mlp = (_flat([branch]) for branch in branches)
    middle = roles.find(first, "attention")
    if middle is None or type(attention := first[middle]) is not pz.nn.Attention:
        _refuse(index)
    output = _flat([attention.attn_value_to_output])
    if not (results := [i for i, x in enumerate(output) if type(x) is ResultSite]):
        _refuse(index)
    writing = [*output[results[0] + 1 :], *first[middle + 1 :]]
    for step in writing:
        if not (is_plain_norm(step) and roles.has(step, "post_attention_norm")):
            _checked([step], index)
    return BlockParts(
        reading=first[:middle],
        attention=attention,
        mixing=output[: results[0]],
        result=output[results[0]],
        writing=writing,
        between=_checked(steps[1:-1], index),
        mlp=mlp,
        is_parallel=is_parallel,
        heads=heads,
    )
