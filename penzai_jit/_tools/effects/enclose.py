"""Moves wrappers outward, past the handlers of their effects."""

from typing import Any, NamedTuple

from ..._base.exports import public
from ..._base.sequences import are_identical
from ..._trace.regions import with_body
from ..._tree.places import Place, naming_cycles
from ..._wrappers.access import backend_name
from ..._wrappers.wrapper import BackendWrapper
from .survey import is_handler, is_reference


class _Moved(NamedTuple):
    """A subtree whose wrappers have been moved outward, as far as its root."""

    tree: object
    open_ids: frozenset[str] = frozenset()
    """The handlers above `tree` that something in it refers to."""
    travelling: tuple[BackendWrapper, ...] = ()
    """The wrappers that were taken out of `tree` and have yet to be put back."""


@public
@naming_cycles
def enclose_handlers(tree: object) -> Any:
    """Moves each `Jitted` outward until no effect crosses it, keeping the answers.

    Wrappers that arrive at one handler merge, and keep the options of the first. `tree`
    is not changed.

    Examples:
        >>> assert isinstance(pj.enclose_handlers(handled), pj.v1.Jitted)
    """
    return _enclose(Place(tree), frozenset()).tree


def _enclose(place: Place, outer_ids: frozenset[str]) -> _Moved:
    node = place.node
    parts = place.parts
    if is_reference(node):
        return _Moved(node, outer_ids & {node.handler_id})
    if parts is None:
        return _Moved(node)
    moved = []
    open_ids = frozenset[str]()
    for child in place.children():
        is_handled = is_handler(node) and child.step == ".body"
        handled = {place.node.handler_id} if is_handled else set()
        moved.append(_enclose(child, outer_ids | handled))
        open_ids |= moved[-1].open_ids - handled
    travelling = tuple(wrapper for part in moved for wrapper in part.travelling)
    children = [part.tree for part in moved]

    if isinstance(node, BackendWrapper):
        if open_ids:
            return _Moved(children[0], open_ids, (node, *travelling))
        if isinstance(children[0], BackendWrapper) and not isinstance(
            node.body, BackendWrapper
        ):
            children = [
                children[0].body
            ]  # One arrived at the handler that this one holds.
    if not are_identical(children, parts.children):
        node = parts.join(children)
    if travelling and not open_ids:
        from ..._wrappers.v1_jitted import Jitted

        first = travelling[0]
        if backend_name(first) != "jax":
            return _Moved(with_body(first, node))
        # A handler is a V1 layer, and so needs V1's wrapper.
        return _Moved(Jitted(**vars(first) | {"body": node}))
    return _Moved(node, open_ids, travelling)
