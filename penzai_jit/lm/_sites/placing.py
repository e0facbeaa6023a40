"""Makes the copy of a transformer that has a `Site` at each activation.

A site goes right before the next of the model's own parts, and not right after the
last. So its value includes the layers that a user has inserted between the two. A site
whose part has been replaced, or that the family lacks, is left out.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

from ..._trace.regions import with_body
from ..._tree import nodes
from ..._wrappers.wrapper import Wrapper
from .._model.wrappers import taking_padded
from .heads import HeadAxes
from .layers import ResultSite, Site
from .roles import ATTENTION, HEAD, MLP, MLP_OUTPUT, Roles, is_linear, steps_of

Steps = list[Any]

_STACKED = """\
The model's blocks are in a LayerStack or another group, so they cannot be numbered.
Take them out of it, or select a layer in them with `pz.select`."""


def with_sites(transformer: Any) -> Any:
    body = _Placer(transformer.metadata).body(transformer.body)
    return dataclasses.replace(taking_padded(transformer), body=body)


def _changed(node: Any, cls: Any, change: Callable[[Any], object]) -> Any:
    """A copy with `change(x)` in place of each outermost instance of a class."""
    if issubclass(type(node), cls):
        return change(node)
    is_leaf = issubclass(type(node), (Site, pz.nn.Linear, pz.nn.AddBias))
    if is_leaf or not (parts := nodes.split(node)):
        return node
    return parts.join([_changed(child, cls, change) for child in parts.children])


class _Placer:
    def __init__(self, metadata: object) -> None:
        self._roles = Roles()
        queries, keys = HeadAxes.of(metadata)
        self._heads = dict.fromkeys(["k", "rot_k", "v"], keys)
        self._heads |= dict.fromkeys(
            ["q", "rot_q", "attn_scores", "pattern", "z", "result"], queries
        )

    def _placed(self, steps: Steps, anchors: list[tuple[str, int | None]]) -> Steps:
        """The steps with sites among them, apart from sites that are there already."""
        steps = list(steps)
        present = [(name, index) for name, index in anchors if index is not None]
        groups = itertools.groupby(present, lambda anchor: anchor[1])
        for index, names in reversed([(i, [x for x, _ in own]) for i, own in groups]):
            before = steps[max(index - len(names), 0) : index]
            if [x.name for x in before if type(x) is Site] != names:
                new = (Site([pz.nn.Identity()], x, self._heads.get(x)) for x in names)
                steps[index:index] = new
        return steps

    def _chain(self, steps: Steps, **anchors: int | None) -> pz.nn.Sequential:
        return pz.nn.Sequential(self._placed(steps, [*anchors.items()]))

    def _change(
        self, steps: Steps, roles: tuple[str, ...], cls: Any, change: Callable[..., Any]
    ) -> Steps:
        has = self._roles.has
        return [_changed(x, cls, change) if has(x, *roles) else x for x in steps]

    def body(self, body: Any) -> object:
        if isinstance(body, Wrapper):
            return with_body(body, self.body(body.body))
        steps, find = steps_of(body), self._roles.find
        blocks = [i for i, x in enumerate(steps) if self._roles.has(x, "block")]
        if not blocks:
            raise ValueError("The model has no TransformerBlock, and so no sites.")
        norm = find(steps, "final_norm", start=blocks[-1] + 1)
        head = find(steps, *HEAD, start=(norm or blocks[-1]) + 1)
        anchors: list[tuple[str, int | None]] = [
            ("embed", find(steps[: blocks[0] + 1], "positions", "block"))
        ]
        for start, end in itertools.pairwise([*blocks, norm or head or len(steps)]):
            anchors += ("resid_pre", start), ("resid_post", end)
            steps[start] = self._one_block(steps[start])
        anchors += ("final_norm", norm and head), ("logits", len(steps))
        return pz.nn.Sequential(self._placed(steps, anchors))

    def _one_block(self, step: object) -> object:
        found = []

        def block(node: Any) -> object:
            found.append(node)
            steps = steps_of(*node.sublayers)
            first, second = (self._roles.find(steps, *x) for x in (ATTENTION, MLP))
            forks = pz.nn.Residual, pz.nn.BranchAndAddTogether
            steps = self._change(steps, ATTENTION + MLP, forks, self._fork)
            anchor = "resid_mid", None if first == second else second
            return dataclasses.replace(node, sublayers=self._placed(steps, [anchor]))

        new = _changed(step, TransformerBlock, block)
        if len(found) != 1 or self._roles.has(step, "stack"):
            raise ValueError(_STACKED)
        return new

    def _fork(self, node: Any) -> object:
        if isinstance(node, pz.nn.Residual):
            return dataclasses.replace(node, delta=self._branch(node.delta))
        return dataclasses.replace(node, branches=[*map(self._branch, node.branches)])

    def _branch(self, layer: object) -> object:
        steps = steps_of(layer)
        if self._roles.has(layer, *ATTENTION):
            steps = self._change(
                steps, ("attention",), pz.nn.Attention, self._attention
            )
            return self._chain(steps, attn_out=len(steps))
        if self._roles.has(layer, *MLP):
            steps = self._change(steps, ("mlp",), pz.nn.Sequential, self._mlp)
            return self._chain(steps, mlp_out=len(steps))
        return layer

    def _attention(self, node: pz.nn.Attention) -> object:
        values, scores = map(steps_of, (node.input_to_value, node.query_key_to_attn))
        softmax = self._roles.find(scores, "softmax")
        return dataclasses.replace(
            node,
            input_to_query=self._rotated(node.input_to_query, "query"),
            input_to_key=self._rotated(node.input_to_key, "key"),
            input_to_value=self._chain(values, v=len(values)),
            query_key_to_attn=self._chain(
                scores, attn_scores=softmax, pattern=len(scores)
            ),
            attn_value_to_output=self._output(node.attn_value_to_output),
        )

    def _rotated(self, layer: object, kind: str) -> object:
        steps, find = steps_of(layer), self._roles.find
        start = (find(steps, f"attention/{kind}") or 0) + 1
        rope = find(steps, "rope", start=start)
        # Only queries are scaled, and no site includes that.
        end = kind == "query" and find(steps, "rescale", start=rope or start)
        end = end or len(steps)
        plain = find(steps, f"attention/{kind}_norm", start=start) or rope or end
        return self._chain(steps, **{kind[0]: plain, f"rot_{kind[0]}": rope and end})

    def _output(self, layer: object) -> object:
        given = steps_of(layer)
        steps = steps_of(*(_opened_affine(x) for x in given))
        index = self._roles.find(steps, "attention/output")
        if index and not isinstance(steps[index], Site) and is_linear(steps[index]):
            own = [pz.nn.Identity()], "result", self._heads["result"]
            steps[index] = ResultSite(*own, pz.nn.Sequential([steps[index]]))
        return self._chain(steps, z=index)

    def _mlp(self, node: pz.nn.Sequential) -> object:
        steps = steps_of(*node.sublayers)
        if end := self._roles.find(steps, *MLP_OUTPUT):
            steps = self._placed(steps, [("mlp_post", end)])
            steps[:end] = self._activated(steps[:end])
        return dataclasses.replace(node, sublayers=steps)

    def _activated(self, steps: Steps) -> Steps:
        """With "mlp_pre" before the activation, which a gated MLP has in a branch."""

        def gate(node: pz.nn.NamedGroup) -> object:
            inner = self._activated(steps_of(*node.sublayers))
            return dataclasses.replace(node, sublayers=inner)

        start = self._roles.find(steps, "mlp") or 0
        if self._roles.has(steps[start], "activation"):
            return self._change(steps, ("mlp/gating_linear",), pz.nn.NamedGroup, gate)
        index = self._roles.find(steps, "activation", start=start)
        return self._placed(steps, [("mlp_pre", index)])


def _opened_affine(layer: Any) -> object:
    return pz.nn.Sequential(layer.sublayers) if type(layer) is pz.nn.Affine else layer
