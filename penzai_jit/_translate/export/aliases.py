"""Prepares a graph that still has views and writes for torch's functionalization.

That step knows nothing of gradients, and recomputes a view from its base after a write.
It would so bypass a module's result or a `detach`. So each of those becomes a copy
here, and a write to either side is repeated on the other if that is still in use.
"""

import collections
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ..._base.internals import schema_of
from . import marks

aten = torch.ops.aten

_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_CASTS = aten.to, aten.type_as
_DROPOUTS = (
    *(aten.dropout, aten.feature_dropout),
    *(aten.alpha_dropout, aten.feature_alpha_dropout),
)


def prepare(module: GraphModule, is_outermost: bool = True) -> None:
    graph = module.graph
    for (
        node
    ) in graph.nodes:  # It goes on to the nodes that are inserted after this one.
        if node.target is _GRAD_MODE:
            _inline(module, node, 1, is_detached=not node.args[0])
        elif node.target is _AUTOCAST and is_outermost and not node.args[2]:
            _inline(module, node, 4, is_detached=False)
        elif node.target is _AUTOCAST:
            prepare(module.get_submodule(node.args[4].target), is_outermost=False)
    _drop_identities(graph)
    _use_written_tensors(graph)
    _detach_operands(graph)
    if is_outermost:
        _drop_needless_aliases(graph)
    _SharedMemory(graph).separate()
    module.recompile()


def _inline(module: GraphModule, node: Node, position: int, is_detached: bool) -> None:
    graph, (getter, *operands) = module.graph, node.args[position:]
    inner = module.get_submodule(getter.target)
    copies = dict(zip(inner.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(node.next):
        results = graph.graph_copy(inner.graph, copies)
    for old, new in copies.items():
        if old.op == "get_attr":
            new.target = f"{getter.target}.{old.target}"
        if old.op != "placeholder":
            is_own = is_detached or (
                node.meta.get("detached") and node.target is _AUTOCAST
            )
            new.meta["detached"] = is_own
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(node)
    graph.erase_node(getter)


def _drop_identities(graph: Graph) -> None:
    """These return their argument in torch, but a copy of it in an export."""
    for node in list(graph.nodes):
        kind = getattr(node.target, "overloadpacket", None)
        is_idle = kind in _DROPOUTS and not (node.args[1] and node.args[2])
        if is_idle or (kind in _CASTS and _shares_memory(node, node.args[0])):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _written_by(node: Node) -> Iterator[Node]:
    for i, formal in enumerate(_formals(node)):
        if formal.alias_info and formal.alias_info.is_write:
            given = node.args[i] if i < len(node.args) else node.kwargs.get(formal.name)
            yield from (x for x in _listed(given) if isinstance(x, Node))


def _formals(node: Node) -> list[Any]:
    return schema_of(node.target).arguments if hasattr(node.target, "tags") else []


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _use_written_tensors(graph: Graph) -> None:
    """Refers to each tensor by the node that made it, not by its last write."""
    for node in graph.nodes:
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            name, _, overload = node.target.__name__.partition(".")
            node.target = getattr(getattr(aten, name.rstrip("_")), overload)
        elif len(written := list(_written_by(node))) == 1 and _is_tensor(node):
            node.replace_all_uses_with(written[0])


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _added(graph: Graph, target: Any, like: Node, *args: Node) -> Node:
    node = graph.call_function(target, args)
    node.meta = like.meta.copy()
    return node


def _detach_operands(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.meta.get("detached") and node.target is not marks.boundary:
            for x in node.all_input_nodes:
                if _is_tensor(x) and x.meta["val"].is_floating_point():
                    with graph.inserting_before(node):
                        detached = _added(graph, aten.detach.default, node, x)
                    detached.meta["val"] = x.meta["val"]
                    node.replace_input_with(x, detached)


def _drop_needless_aliases(graph: Graph) -> None:
    """After the last write, a tensor's last use needs no copy. Each would cost time."""
    needless: list[Node] = []
    for node in graph.nodes:
        if any(_written_by(node)) or node.target is _AUTOCAST:
            needless.clear()
        elif node.target is aten.alias.default and max(node.args[0].users) is node:
            needless.append(node)
    for node in needless:
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def _storages(node: Node) -> list[object]:
    tensors = (x for x in _listed(node.meta.get("val")) if isinstance(x, torch.Tensor))
    return [x.untyped_storage() for x in tensors if x.layout == torch.strided]


def _shares_memory(a: Node, b: Node) -> bool:
    return any(x is y for x in _storages(a) for y in _storages(b))


class _Twin(NamedTuple):
    """`own` and `other` were one memory. `hide` says how a gradient crosses."""

    own: Node
    other: Node
    hide: Any


class _SharedMemory:
    """Groups the nodes that are views of one another, each under its first node."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, list(graph.nodes)
        self._group: dict[Node, Node] = {}
        self._last_use: dict[Node, int] = {}
        self._twins = collections.defaultdict[Node, list[_Twin]](list)
        for index, node in enumerate(self._nodes):
            self._group[node] = self._group.get(self._base_of(node), node)
            for x in node.all_input_nodes:
                self._last_use[self._group[x]] = index
        for node in graph.find_nodes(op="placeholder"):  # A buffer outlives the call.
            self._last_use[node] = len(self._nodes)

    def _base_of(self, node: Node) -> Node | None:
        if node.target in (aten.alias.default, aten.detach.default):
            return None
        if node.target is operator.getitem:
            return node.args[0]
        return next((x for x in node.all_input_nodes if _shares_memory(node, x)), None)

    def separate(self) -> None:
        for index, node in enumerate(self._nodes):
            if node.target is aten.alias.default:
                self._split(node, aten.clone.default, None, None)
            elif node.target is aten.detach.default:
                stop = marks.stop_gradient
                self._split(node, stop, stop, marks.with_gradient)
            for written in _written_by(node):
                with self._graph.inserting_before(self._nodes[index + 1]):
                    for twin in self._due(self._group[written], index):
                        self._repeat(twin, node)

    def _split(self, node: Node, copy: Any, forth: Any, back: Any) -> None:
        source, node.target = node.args[0], copy
        self._twins[self._group[source]].append(_Twin(source, node, forth))
        self._twins[node].append(_Twin(node, source, back))

    def _due(self, start: Node, index: int) -> list[_Twin]:
        """The copies that carry a write at `index` to each group that is used later."""
        reached, seen = [*self._twins[start]], {start}
        for twin in reached:
            seen.add(group := self._group[twin.other])
            reached += [
                x for x in self._twins[group] if self._group[x.other] not in seen
            ]
        due, needed = [], set()
        for twin in reversed(reached):
            group = self._group[twin.other]
            if group in needed or self._last_use.get(group, 0) > index:
                due.append(twin)
                needed.add(self._group[twin.own])
        return due[::-1]

    def _repeat(self, twin: _Twin, write: Node) -> None:
        value, hide = twin.own, twin.hide
        if hide:
            operands = [value, twin.other] if hide is marks.with_gradient else [value]
            value = _added(self._graph, hide, write, *operands)
        _added(self._graph, aten.copy_.default, write, twin.other, value)
