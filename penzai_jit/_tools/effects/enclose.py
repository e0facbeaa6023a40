"""Moves wrappers outward, past the handlers of their effects."""

from typing import Any, NamedTuple

from ..._base.exports import public
from ..._layers.wrapper import Wrapper
from ..._tree import nodes
from .survey import V1, v1


class _Moved(NamedTuple):
    tree: Any
    open_ids: frozenset[str] = frozenset()
    """The handlers above `tree` that something in it refers to."""
    travelling: tuple[Any, ...] = ()
    """The wrappers that were taken out of `tree` and have yet to be put back."""


@public
def enclose_handlers(tree: Any) -> Any:
    """Moves each `Jitted` outward until no effect crosses it, keeping the answers.

    Wrappers that arrive at one handler merge, and keep the options of the first. `tree`
    is not changed.
    """
    return _enclose(tree, frozenset(), v1()).tree


def _enclose(node: Any, outer_ids: frozenset[str], classes: V1) -> _Moved:
    if isinstance(node, classes.reference):
        return _Moved(node, outer_ids & {node.handler_id})
    parts = nodes.split(node)
    if parts is None:
        return _Moved(node)
    kind, meta, children = parts
    own = {node.handler_id} if isinstance(node, classes.handler) else set()
    steps = nodes.child_steps(kind, meta, len(children))
    moved, open_ids = [], frozenset[str]()
    for step, child in zip(steps, children, strict=True):
        handled = own if step == ".body" else set()
        moved.append(_enclose(child, outer_ids | handled, classes))
        open_ids |= moved[-1].open_ids - handled
    travelling = tuple(wrapper for part in moved for wrapper in part.travelling)
    new = [part.tree for part in moved]

    if isinstance(node, Wrapper):
        if open_ids:
            return _Moved(new[0], open_ids, (node, *travelling))
        if isinstance(new[0], Wrapper) and not isinstance(node.body, Wrapper):
            new = [new[0].body]  # One arrived at the handler that this one holds.
    if any(a is not b for a, b in zip(new, children, strict=True)):
        node = kind.join(meta, new)
    if travelling and not open_ids:
        from ..._layers.v1_jitted import Jitted

        cls: Any = Jitted if travelling[0]._backend == "jax" else type(travelling[0])
        return _Moved(cls(**vars(travelling[0]) | {"body": node}))
    return _Moved(node, open_ids, travelling)
