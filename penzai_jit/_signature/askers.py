"""Says which code is reading an object's `__class__`, as `isinstance` and `match` do.

A layer that stands for another must pass for it where a model runs. It must not where
a model is searched or rebuilt, because a tool that replaced it would lose its extras.
"""

import abc
import types

from penzai import pz

from .._base.features import is_feature
from .._tree import nodes
from . import code

# These only pass on their caller's question, as `ABCMeta.__instancecheck__` does.
_GO_BETWEENS = ("abc", "functools", "typing")


def class_behind(layer: object) -> type:
    """The class of a layer without all its wrappers and holders."""
    inner = layer._stands_for() if is_feature(layer) else layer
    return type(layer) if inner is layer else class_behind(inner)


def is_asked_by_a_model(frame: types.FrameType) -> bool:
    """Whether the code that reads `__class__` in this frame may be a parent layer.

    That is any code outside the stock libraries, apart from a predicate that searches
    a tree and a dataclass's `==`.
    """
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    if code.is_stock_namespace(frame.f_globals) or frame.f_code.co_name == "__eq__":
        return False
    # Go up through the helpers, to the layer or the library that has called them.
    while frame.f_back and not code.is_stock_namespace(frame.f_globals):
        if frame.f_code.co_name == "__call__":
            return True
        frame = frame.f_back
    return not _searches_a_tree(frame)


def is_tested_by_a_layer(frame: types.FrameType) -> bool:
    """Whether this frame is that of an `isinstance` test in a method of a layer.

    The classes of Penzai, Equinox and NNX layers are all abstract base classes.
    """
    if frame.f_code is not abc.ABCMeta.__instancecheck__.__code__:
        return False
    caller = frame.f_back
    while caller:
        module = str(caller.f_globals.get("__name__"))
        is_stock = code.is_stock_namespace(caller.f_globals)
        is_library = is_stock or module.startswith("flax.")
        if is_library and not module.startswith("equinox.nn."):
            return False
        if caller.f_code.co_varnames[:1] == ("self",):
            cls = type(caller.f_locals.get("self"))
            if nodes.is_module_type(cls) or nodes.is_nnx_module_type(cls):
                return True
        caller = caller.f_back
    return False


def _searches_a_tree(frame: types.FrameType) -> bool:
    """Whether it is a method of a selection, or a function that has an `is_leaf`."""
    if frame.f_globals.get("__name__") == pz.Selection.__module__:
        return True
    return "is_leaf" in (*frame.f_code.co_varnames, *frame.f_code.co_freevars)
