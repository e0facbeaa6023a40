"""`pj.before`."""

from typing import Any

from penzai import pz

from .._base.exports import public
from .._edits.after import Before, Layer
from .._tree.places import naming_cycles
from .after import as_layer, with_edit
from .selections import check_selection


@public
@naming_cycles
def before(selection: pz.Selection[Any], layer: Layer, /) -> Any:
    """Returns a copy of a model in which `layer` edits each selected node's input.

    The input is the node's first positional argument, or its first keyword argument if
    it gets none by position. If that is a tuple, `layer` gets its first entry. Only the
    node sees the change, as with a forward pre-hook in torch. Several layers before one
    node run in the order in which they were added.

    In all else this is like `after`. The node keeps its signature, its attributes and
    its weights' paths, and becomes an instance of `After`.

    Args:
        selection: A `pz.select` of layers in a model, wrapped or not.
        layer: A layer or function of one argument. A Penzai layer also gets the node's
            other keyword arguments, and anything else gets those that it names.

    Examples:
        >>> hidden = pz.select(mlp).at_instances_of(pz.nn.Elementwise)
        >>> pj.before(hidden, pj.Patch(-1.0))(x).unwrap("features").tolist()
        [0.0, 0.0]
    """
    check_selection("before", selection)
    return with_edit("before", selection, Before(as_layer(layer)))
