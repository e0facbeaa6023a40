"""Traces a body so that each equation says which layer made it, to find a NaN."""

import collections
import functools

import jax

from .._base.aliases import Args, Kwargs
from .._graph.nans import LAYER_SCOPE_PREFIX
from .._signature.call import ROOT, Call
from .._tree import nodes
from .._tree.places import Place
from .scope import Scope, plain


class LayerPathScope(Scope):
    """A scope without regions, which puts a `jax.named_scope` around every layer.

    The name is the layer's path from the layer that calls it. That holds even if the
    model is rebuilt while it runs, as it is under `grad`.
    """

    def __init__(self, path: str, call: Call, *, is_tool: bool) -> None:
        super().__init__(path, places=(), handler=self._call_named, is_tool=is_tool)
        self._layer_classes = {
            cls
            for cls in call.classes()
            if nodes.is_module_type(cls) or nodes.is_nnx_module_type(cls)
            if any("__call__" in vars(base) for base in cls.__mro__)
        }
        # For the body and each layer that is running, the paths of the layers in it.
        self._callers: list[dict[int, collections.deque[str]]] = []

    def _intercepted(self) -> set[type]:
        self._callers = [_paths_in(self._body, ROOT)]
        return self._layer_classes

    def is_region(self, layer: object) -> bool:
        return type(layer) in self._classes

    def _call_named(self, layer: object, args: Args, kwargs: Kwargs) -> object:
        if paths := self._callers[-1].get(id(layer)):
            paths.rotate(-1)  # A layer that is in several places takes them in turn.
            step = paths[-1]
        else:  # It was passed as an argument, or made on the spot.
            step = type(layer).__name__
            if len(self._callers) > 1:
                step = f" > {step}"
        run = functools.partial(plain(layer), *args, **kwargs)
        self._callers.append(_paths_in(layer, ""))
        try:
            with jax.named_scope(LAYER_SCOPE_PREFIX + step):
                return run()
        finally:
            self._callers.pop()


def _paths_in(tree: object, path: str) -> dict[int, collections.deque[str]]:
    """The paths of everything callable in a tree, by its id."""
    paths = collections.defaultdict[int, collections.deque[str]](collections.deque)
    for place in Place(tree, path).walk():
        if callable(place.node):
            paths[id(place.node)].append(place.path)
    return paths
