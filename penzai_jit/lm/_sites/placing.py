"""Makes a copy of a transformer that has a `Site` at some activations, or at all.

The copy shares with the original each block in which no site is asked for.

A site goes right before the next of the model's own parts, and not right after the
last. So its value includes the layers that a user has inserted between the two. A site
whose part has been replaced, or that the family lacks, is left out.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection

from penzai import pz
from penzai.models.transformer.model_parts import (
    TransformerBlock,
    TransformerLM,
    TransformerMetadata,
)

from ..._base.aliases import Types
from ..._trace.regions import with_body
from ..._tree import nodes
from ..._tree.places import Place, until
from ..._wrappers.wrapper import Wrapper
from .._model.experts import MixtureOfExperts
from .._model.standardizers import STANDARDIZERS
from .._model.wrappers import taking_padded
from .._sharing import SharingSequential
from .heads import BlockHeads, HeadAxes
from .layers import ResultSite, ScaleSite, Site
from .names import (
    BEFORE_ATTENTION,
    BEFORE_MLP,
    BETWEEN_BLOCKS,
    IN_ATTENTION,
    IN_BLOCKS,
    IN_MLP,
    OF_KEY_HEADS,
    OF_QUERY_HEADS,
    SiteKey,
)
from .roles import (
    ATTENTION,
    HEAD,
    MLP,
    MLP_OUTPUT,
    Roles,
    blocks_in,
    is_linear,
    steps_of,
)

Steps = list[pz.nn.Layer]
Change = Callable[[pz.nn.Layer], pz.nn.Layer]
Anchor = tuple[str, int | None]
"""A site's name, and the index of the step that it goes before, or None for no site."""

_STACKED = """\
The model's blocks are in a LayerStack or another group, so they cannot be numbered.
Take them out of it, or select a layer in them with `pz.select`."""

Request = Callable[[int], Collection[SiteKey]]
"""Gives the sites that are needed, from the number of blocks."""


def with_sites(
    transformer: TransformerLM, request: Request | None = None
) -> TransformerLM:
    """A copy with the sites of a request and some beside them, or else with all."""
    body = _Placer(transformer.metadata).body(transformer.body, request)
    return dataclasses.replace(taking_padded(transformer), body=body)


def all_but_norms(count: int) -> list[SiteKey]:
    """The request of a tool that takes a model apart, and handles its norms whole."""
    names = *BETWEEN_BLOCKS, *IN_ATTENTION, "resid_mid", *IN_MLP
    outside = [(name, None) for name in ("embed", "final_norm", "logits")]
    return [*outside, *itertools.product(names, range(count))]


def _with_scale_site(norm: pz.nn.Layer, name: str) -> pz.nn.Layer:
    """A copy with a site for its divisor, if it has exactly one and no such site."""
    places = list(Place(norm, split=until(lambda x: issubclass(type(x), Site))).walk())
    dividing = [x for x in places if type(x.node) in (*STANDARDIZERS, ScaleSite)]
    if len(dividing) != 1 or type(dividing[0].node) is ScaleSite:
        return norm
    site = ScaleSite(
        [pz.nn.Identity()], name=name, heads=None, standardizer=dividing[0].node
    )
    return dividing[0].root_with(site)


def _with_each_changed(node: pz.nn.Layer, cls: Types, change: Change) -> pz.nn.Layer:
    """A copy with `change(x)` in place of each outermost instance of a class."""
    if issubclass(type(node), cls):
        return change(node)
    if issubclass(type(node), (Site, pz.nn.Linear, pz.nn.AddBias)):
        return node
    parts = nodes.split(node)
    if not parts:
        return node
    return parts.join([_with_each_changed(x, cls, change) for x in parts.children])


class _Placer:
    """Puts the sites into one transformer, with a method for each kind of part."""

    def __init__(self, metadata: TransformerMetadata) -> None:
        self._roles = Roles()
        self._names: set[str] | None = None  # Those of the request, if there is one.
        self._metadata = metadata
        self._heads: dict[str, HeadAxes] = {}  # By site, in the current block.

    def _wants(self, *names: str) -> bool:
        """Whether to place some sites that stand in one list."""
        return self._names is None or not self._names.isdisjoint(names)

    def _site(self, name: str) -> Site:
        return Site([pz.nn.Identity()], name=name, heads=self._heads.get(name))

    def _placed(self, steps: Steps, anchors: list[Anchor]) -> Steps:
        """The steps with sites among them, apart from sites that are there already."""
        steps = list(steps)
        present = [(name, index) for name, index in anchors if index is not None]
        groups = [
            (index, [name for name, _ in group])
            for index, group in itertools.groupby(present, lambda anchor: anchor[1])
        ]
        # From the end, so that an insertion moves none of the indices still to come.
        for index, names in reversed(groups):
            before = steps[max(index - len(names), 0) : index]
            if [x.name for x in before if type(x) is Site] != names:
                steps[index:index] = map(self._site, names)
        return steps

    def _chain(self, steps: Steps, **anchors: int | None) -> pz.nn.Sequential:
        return pz.nn.Sequential(self._placed(steps, list(anchors.items())))

    def _change(
        self, steps: Steps, roles: tuple[str, ...], cls: Types, change: Change
    ) -> Steps:
        """Changes the instances of a class in the steps that have one of the roles."""
        return [
            _with_each_changed(x, cls, change) if self._roles.has(x, *roles) else x
            for x in steps
        ]

    def body(self, body: pz.nn.Layer, request: Request | None) -> pz.nn.Layer:
        if isinstance(body, Wrapper):
            return with_body(body, self.body(body.body, request))
        roles = self._roles
        shares_values = type(body) is SharingSequential
        steps = steps_of(*body.sublayers) if shares_values else steps_of(body)
        blocks = [i for i, step in enumerate(steps) if roles.has(step, "block")]
        if not blocks:
            raise ValueError("The model has no TransformerBlock, and so no sites.")
        after_embedding = roles.find(
            steps[: blocks[0] + 1], "positions", "per_layer_inputs", "block"
        )
        norm = roles.find(steps, "final_norm", start=blocks[-1] + 1)
        head = roles.find(steps, *HEAD, start=(norm or blocks[-1]) + 1)
        after_blocks = norm or head or len(steps)

        indices: dict[SiteKey, int | None] = {("embed", None): after_embedding}
        spans = itertools.pairwise([*blocks, after_blocks])
        for block, (start, end) in enumerate(spans):
            self._check_is_one_block(steps[start])
            indices["resid_pre", block] = start
            indices["resid_post", block] = end
        if norm is not None:
            indices["final_norm", None] = head
        indices["logits", None] = len(steps)

        keys = indices if request is None else request(len(blocks))
        self._names = None if request is None else {name for name, _ in keys}
        opened = {block for name, block in keys if name in IN_BLOCKS}
        for block, start in enumerate(blocks):
            if request is None or block in opened:
                steps[start] = _with_each_changed(
                    steps[start], TransformerBlock, self._block
                )
        if norm is not None and self._wants("final_scale"):
            steps[norm] = _with_scale_site(steps[norm], "final_scale")
        # Sites at one index come together, so that later ones need not be sorted in.
        needed = {indices.get(key) for key in keys}
        anchors = [(name, i) for (name, _), i in indices.items() if i in needed]
        steps = self._placed(steps, anchors)
        if shares_values:
            return dataclasses.replace(body, sublayers=steps)
        return pz.nn.Sequential(steps)

    def _check_is_one_block(self, step: pz.nn.Layer) -> None:
        """Refuses a step that is neither a block nor a wrapper of one."""
        if type(step) is not TransformerBlock:
            if len(blocks_in(step)) != 1 or self._roles.has(step, "stack"):
                raise ValueError(_STACKED)

    def _block(self, block: TransformerBlock) -> TransformerBlock:
        steps = steps_of(*block.sublayers)
        if self._wants(*IN_ATTENTION):
            heads = BlockHeads.of(block, self._metadata)
            self._heads = dict.fromkeys(OF_KEY_HEADS, heads.keys)
            self._heads |= dict.fromkeys(OF_QUERY_HEADS, heads.written)
        anchors: list[Anchor] = []
        if self._wants("resid_mid"):
            attention = self._roles.find(steps, *ATTENTION)
            mlp = self._roles.find(steps, *MLP)
            if attention != mlp:  # Side by side, they have no stream between them.
                anchors.append(("resid_mid", mlp))
        forks = pz.nn.Residual, pz.nn.BranchAndAddTogether
        steps = self._change(steps, ATTENTION + MLP, forks, self._fork)
        steps = self._placed(steps, anchors)
        return dataclasses.replace(block, sublayers=steps)

    def _fork(self, fork: pz.nn.Residual | pz.nn.BranchAndAddTogether) -> pz.nn.Layer:
        if isinstance(fork, pz.nn.Residual):
            return dataclasses.replace(fork, delta=self._branch(fork.delta))
        branches = [self._branch(branch) for branch in fork.branches]
        return dataclasses.replace(fork, branches=branches)

    def _branch(self, layer: pz.nn.Layer) -> pz.nn.Layer:
        steps = steps_of(layer)
        if self._roles.has(layer, "mlp_stand_in"):  # It was made with all its sites.
            return layer
        if self._roles.has(layer, *ATTENTION):
            if not self._wants(*BEFORE_ATTENTION, *IN_ATTENTION):
                return layer
            steps = self._reading(
                steps, part="attention", norm="pre_attention_norm", prefix="attn"
            )
            steps = self._change(
                steps, ("attention",), pz.nn.Attention, self._attention
            )
            if self._wants("z", "result") and self._has_own_output_step(steps):
                steps = self._output(steps).sublayers
            return self._chain(steps, attn_out=len(steps))
        if self._roles.has(layer, *MLP) and self._wants(*BEFORE_MLP, *IN_MLP):
            steps = self._reading(steps, part="mlp", norm="pre_ffw_norm", prefix="mlp")
            if self._roles.has(layer, "experts"):
                steps = self._change(steps, ("mlp",), MixtureOfExperts, self._experts)
            else:
                steps = self._change(steps, ("mlp",), pz.nn.Sequential, self._mlp)
            return self._chain(steps, mlp_out=len(steps))
        return layer

    def _has_own_output_step(self, steps: Steps) -> bool:
        """Whether the output projection follows the attention, and is not inside it."""
        output = self._roles.find(steps, "attention/output")
        return output is not None and output != self._roles.find(steps, "attention")

    def _reading(self, steps: Steps, *, part: str, norm: str, prefix: str) -> Steps:
        """Places the sites of the norm through which a branch's part reads."""
        at_norm = self._roles.find(steps, norm)
        at_part = self._roles.find(steps, part)
        if at_norm is not None and at_norm == at_part:  # One layer has taken in both.
            return steps
        steps = list(steps)
        if at_norm is not None and self._wants(f"{prefix}_scale"):
            steps[at_norm] = _with_scale_site(steps[at_norm], f"{prefix}_scale")
        if self._wants(f"{prefix}_norm"):
            steps = self._placed(steps, [(f"{prefix}_norm", at_part)])
        return steps

    def _attention(self, node: pz.nn.Attention) -> pz.nn.Attention:
        fields = {}
        if self._wants("q", "rot_q"):
            fields["input_to_query"] = self._rotated(
                node.input_to_query, "query", site="q"
            )
        has_own_keys = not self._roles.has(node.input_to_key, "recall")
        if has_own_keys and self._wants("k", "rot_k"):
            fields["input_to_key"] = self._rotated(node.input_to_key, "key", site="k")
        if has_own_keys and self._wants("v"):
            values = steps_of(node.input_to_value)
            end = self._roles.find(values, "store") or len(values)
            fields["input_to_value"] = self._chain(values, v=end)
        if self._wants("attn_scores", "pattern"):
            scores = steps_of(node.query_key_to_attn)
            softmax = self._roles.find(scores, "softmax")
            fields["query_key_to_attn"] = self._chain(
                scores, attn_scores=softmax, pattern=len(scores)
            )
        if self._wants("z", "result"):
            fields["attn_value_to_output"] = self._output([node.attn_value_to_output])
        return dataclasses.replace(node, **fields)

    def _rotated(self, layer: pz.nn.Layer, kind: str, *, site: str) -> pz.nn.Layer:
        """Places the sites of the queries or the keys, before RoPE and after it."""
        roles = self._roles
        steps = steps_of(layer)
        start = (roles.find(steps, f"attention/{kind}") or 0) + 1
        norm = roles.find(steps, f"attention/{kind}_norm", start=start)
        rope = roles.find(steps, "rope", start=start)
        end = roles.find(steps, "store") or len(steps)
        if kind == "query":  # Only queries are scaled, and no site includes that.
            end = roles.find(steps, "rescale", start=rope or start) or end
        anchors: list[Anchor] = [(site, norm or rope or end)]
        if rope is not None:
            anchors.append((f"rot_{site}", end))
        return pz.nn.Sequential(self._placed(steps, anchors))

    def _output(self, layers: Steps) -> pz.nn.Sequential:
        """Places "z" before the output projection, and "result" around it."""
        steps = steps_of(*map(_opened_affine, steps_of(*layers)))
        index = self._roles.find(steps, "attention/output")
        if index and not isinstance(steps[index], Site) and is_linear(steps[index]):
            steps[index] = ResultSite(
                [pz.nn.Identity()],
                name="result",
                heads=self._heads["result"],
                projection=pz.nn.Sequential([steps[index]]),
            )
        return self._chain(steps, z=index)

    def _experts(self, node: MixtureOfExperts) -> MixtureOfExperts:
        steps = steps_of(node.router)
        return dataclasses.replace(node, router=self._chain(steps, router=len(steps)))

    def _mlp(self, node: pz.nn.Sequential) -> pz.nn.Sequential:
        steps = steps_of(*node.sublayers)
        if end := self._roles.find(steps, *MLP_OUTPUT):
            steps = self._placed(steps, [("mlp_post", end)])
            steps[:end] = self._activated(steps[:end])
        return dataclasses.replace(node, sublayers=steps)

    def _activated(self, steps: Steps) -> Steps:
        """Places "mlp_pre" before the activation, which a gated MLP has in a branch."""

        def gate(node: pz.nn.NamedGroup) -> pz.nn.NamedGroup:
            inner = self._activated(steps_of(*node.sublayers))
            return dataclasses.replace(node, sublayers=inner)

        start = self._roles.find(steps, "mlp") or 0
        if self._roles.has(steps[start], "activation"):
            return self._change(steps, ("mlp/gating_linear",), pz.nn.NamedGroup, gate)
        index = self._roles.find(steps, "activation", start=start)
        return self._placed(steps, [("mlp_pre", index)])


def _opened_affine(layer: pz.nn.Layer) -> pz.nn.Layer:
    return pz.nn.Sequential(layer.sublayers) if type(layer) is pz.nn.Affine else layer
