"""Prepares a graph that still has views and writes for torch's functionalization.

That step knows nothing of gradients, and recomputes a view from its base after a write.
It would so bypass a module's result or a `detach`. So each of those becomes a copy
here, and a write to either side is repeated on the other if that is still in use.
"""

import collections
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ..._base.internals import schema_of
from . import marks

aten = torch.ops.aten

_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_CASTS = (aten.to, aten.type_as)
_DROPOUTS = (
    aten.dropout,
    aten.feature_dropout,
    aten.alpha_dropout,
    aten.feature_alpha_dropout,
)

_Operation = Callable[..., object]


def prepare(module: GraphModule, *, is_outermost: bool = True) -> None:
    """Changes a graph in place, and the graphs of its `autocast` blocks."""
    graph = module.graph
    # The loop goes on to the nodes that are inserted after the current one.
    for node in graph.nodes:
        if node.target is _GRAD_MODE:
            has_gradients = node.args[0]
            _inline(module, node, body_position=1, is_detached=not has_gradients)
        elif node.target is _AUTOCAST:
            is_enabled = node.args[2]
            if is_outermost and not is_enabled:
                _inline(module, node, body_position=4, is_detached=False)
            else:
                prepare(module.get_submodule(node.args[4].target), is_outermost=False)
    _drop_identities(graph)
    _use_written_tensors(graph)
    _detach_operands(graph)
    if is_outermost:
        _drop_needless_aliases(graph)
    _SharedMemory(graph).separate()
    module.recompile()


def _inline(
    module: GraphModule, node: Node, *, body_position: int, is_detached: bool
) -> None:
    """Replaces a node by the graph that it gets as an argument, before the operands."""
    graph = module.graph
    getter, *operands = node.args[body_position:]
    if node.target is _AUTOCAST and node.meta.get("detached"):
        is_detached = True
    inner = module.get_submodule(getter.target)
    copies = dict(zip(inner.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(node.next):
        results = graph.graph_copy(inner.graph, copies)
    for old, new in copies.items():
        if old.op == "get_attr":
            new.target = f"{getter.target}.{old.target}"
        if old.op != "placeholder":
            new.meta["detached"] = is_detached
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(node)
    graph.erase_node(getter)


def _drop_identities(graph: Graph) -> None:
    """Drops the calls that return their argument in torch, and a copy in an export."""
    for node in list(graph.nodes):
        kind = getattr(node.target, "overloadpacket", None)
        is_idle = kind in _DROPOUTS and not (node.args[1] and node.args[2])
        if is_idle or (kind in _CASTS and _shares_memory(node, node.args[0])):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _written_by(node: Node) -> Iterator[Node]:
    """The arguments that a node writes to."""
    if not hasattr(node.target, "tags"):  # It is none of torch's operations.
        return
    for i, formal in enumerate(schema_of(node.target).arguments):
        if formal.alias_info and formal.alias_info.is_write:
            value = node.args[i] if i < len(node.args) else node.kwargs.get(formal.name)
            yield from (x for x in _listed(value) if isinstance(x, Node))


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _use_written_tensors(graph: Graph) -> None:
    """Refers to each tensor by the node that made it, not by its last write."""
    for node in graph.nodes:
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            name, _, overload = node.target.__name__.partition(".")
            node.target = getattr(getattr(aten, name.rstrip("_")), overload)
            continue
        written = list(_written_by(node))
        if len(written) == 1 and _is_tensor(node):
            node.replace_all_uses_with(written[0])


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _added(graph: Graph, target: _Operation, *args: Node, like: Node) -> Node:
    node = graph.call_function(target, args)
    node.meta = like.meta.copy()
    return node


def _detach_operands(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.meta.get("detached") and node.target is not marks.boundary:
            for x in node.all_input_nodes:
                if _is_tensor(x) and x.meta["val"].is_floating_point():
                    with graph.inserting_before(node):
                        detached = _added(graph, aten.detach.default, x, like=node)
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
    """Two nodes that were one memory. A write to `source` is repeated on `target`.

    `gradient_mark` says how a gradient crosses, if it does not do so freely.
    """

    source: Node
    target: Node
    gradient_mark: _Operation | None


class _SharedMemory:
    """Groups the nodes that are views of one another, each under its first node."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = list(graph.nodes)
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
        """Turns aliases and detached values into copies, and repeats writes on them."""
        for index, node in enumerate(self._nodes):
            if node.target is aten.alias.default:
                self._split(node, copy=aten.clone.default)
            elif node.target is aten.detach.default:
                self._split(
                    node,
                    copy=marks.stop_gradient,
                    mark_to_copy=marks.stop_gradient,
                    mark_from_copy=marks.with_gradient,
                )
            for written in _written_by(node):
                with self._graph.inserting_before(self._nodes[index + 1]):
                    for twin in self._due(self._group[written], index):
                        self._repeat(twin, node)

    def _split(
        self,
        node: Node,
        *,
        copy: _Operation,
        mark_to_copy: _Operation | None = None,
        mark_from_copy: _Operation | None = None,
    ) -> None:
        """Makes a node a copy of its argument, and the two each other's twins."""
        original = node.args[0]
        node.target = copy
        self._twins[self._group[original]].append(_Twin(original, node, mark_to_copy))
        self._twins[node].append(_Twin(node, original, mark_from_copy))

    def _due(self, start: Node, index: int) -> list[_Twin]:
        """The copies that carry a write at `index` to each group that is used later."""
        reached = list(self._twins[start])
        seen = {start}
        for twin in reached:
            group = self._group[twin.target]
            seen.add(group)
            reached += [
                onward
                for onward in self._twins[group]
                if self._group[onward.target] not in seen
            ]
        due = []
        needed = set()
        for twin in reversed(reached):
            group = self._group[twin.target]
            if group in needed or self._last_use.get(group, 0) > index:
                due.append(twin)
                needed.add(self._group[twin.source])
        return due[::-1]

    def _repeat(self, twin: _Twin, write: Node) -> None:
        graph = self._graph
        value = twin.source
        mark = twin.gradient_mark
        if mark:
            keeps_gradient = mark is marks.with_gradient
            operands = [value, twin.target] if keeps_gradient else [value]
            value = _added(graph, mark, *operands, like=write)
        _added(graph, aten.copy_.default, twin.target, value, like=write)
