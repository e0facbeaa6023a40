"""`pj.after`, and the steps that `pj.before` shares with it."""

from collections.abc import Mapping
from typing import Any

from penzai import pz

from .._base.errors import expect
from .._base.exports import public
from .._base.features import is_feature
from .._edits.after import Edit, Layer, WithNamedKeywords, extended
from .._tree import nodes
from .._tree.places import Route, naming_cycles
from .selections import check_selection, layers_of, model_with_own_state


@public
@naming_cycles
def after(selection: pz.Selection[Any], layer: Layer, /) -> Any:
    """Returns a copy of a model in which `layer` gets each selected node's result.

    If that is a tuple or a `TorchOutput`, `layer` gets its first entry. The node keeps
    its signature, its attributes and its weights' paths. It stays an instance of its
    class, and becomes one of `After` too. So this works where `insert_after` cannot: on
    a block that takes several arguments, on a field of an Equinox or NNX module, and in
    a `LayerStack`.

    The copy shares Penzai's variables with the model, and has its own NNX variables.

    Args:
        selection: A `pz.select` of layers in a model, wrapped or not.
        layer: A layer or function of one argument. A Penzai layer also gets the node's
            keyword arguments, and anything else gets those that it names.

    Examples:
        >>> hidden = pz.select(mlp).at_instances_of(pz.nn.Elementwise)
        >>> pj.after(hidden, pj.Patch(0.0))(x).unwrap("features").tolist()
        [0.0, 0.0]
    """
    check_selection("after", selection)
    return with_edit("after", selection, as_layer(layer))


def as_layer(layer: Layer) -> Layer:
    """A Penzai layer, which takes any side input, for a layer or a function."""
    expect(callable(layer), "layer", "a layer or a function", layer)
    return layer if isinstance(layer, pz.nn.Layer) else WithNamedKeywords.of(layer)


def with_edit(tool: str, selection: pz.Selection[Any], edit: Edit) -> Any:
    """A copy of a selection's model, with an edit at each selected node."""
    model = model_with_own_state(selection)
    sites = layers_of(tool, model, selection.selected_by_path)
    for site in sites:
        if is_feature(site.node):
            site.node._check_edit()
    return with_layers(model, {site.route: edit for site in sites})


def with_layers(tree: object, layers: Mapping[Route, Edit]) -> Any:
    """A copy with an edit of the node at each route. One may be inside another."""
    above = {route[:end] for route in layers for end in range(len(route))}
    return _extended(tree, (), layers, above)


def _extended(
    node: object, route: Route, layers: Mapping[Route, Edit], above: set[Route]
) -> object:
    """The copy of the node at a route. `above` has the routes that lead to others."""
    parts = nodes.split(node) if route in above else None
    if parts:
        children = enumerate(parts.children)
        node = parts.join(
            [_extended(x, (*route, i), layers, above) for i, x in children]
        )
    return extended(node, layers[route]) if route in layers else node
