"""What a spec's node is to the model's user: a block, a landmark, or a mere group."""

import inspect
from collections.abc import Mapping

from penzai import pz

from .._base.features import FeatureRole, has_role
from . import nodes
from .places import Place
from .specs import NodeSpec, Spec

_GROUPING_MODULES = (".grouping", ".combinators")
_UNNAMED_STEPS = (".body", ".after_node", ".children", ".weights", ".submodule_calls")


class Landmark:
    """The base class of layers that stand at a place which has a name of its own.

    Such a layer is one step of a `Sequential`. Its first child lists the edits that
    were made there, and any other child is a part of the model that it has taken in.
    """

    __slots__ = ()

    @classmethod
    def _place_name(
        cls, statics: Mapping[str, object], *, block: int | None, blocks_before: int
    ) -> str:
        """The name, from the static fields, and the block that holds it if one does."""
        raise NotImplementedError


def class_of(spec: Spec) -> type:
    """The class of the node that a spec describes, or `object` for a leaf."""
    return spec.kind.cls if type(spec) is NodeSpec else object


def is_landmark(spec: Spec) -> bool:
    return Landmark in class_of(spec).__mro__


def is_named_by_module(cls: type) -> bool:
    """Whether a class's instances have dotted names, such as `at_modules` takes."""
    if has_role(cls, FeatureRole.TRANSLATED) or nodes.is_nnx_module_type(cls):
        return True
    if has_role(cls, FeatureRole.RUNS_MODULE):
        return True
    return nodes.is_module_type(cls) and not issubclass(cls, pz.Struct)


def _is_defined_here(cls: type) -> bool:
    return cls.__module__.startswith("penzai_jit")


def is_unnamed_step(cls: type, step: str) -> bool:
    """Whether it is a field through which a node of ours holds a user's."""
    return step in _UNNAMED_STEPS and any(map(_is_defined_here, cls.__mro__))


def held_by(spec: Spec) -> Spec | None:
    """The layer that a wrapper, a bound method or an edit's holder stands for."""
    if type(spec) is not NodeSpec or not spec.kind.child_steps:
        return None
    cls = spec.kind.cls
    is_holder = is_unnamed_step(cls, spec.kind.child_steps[0])
    if spec.kind is nodes.METHOD or (is_holder and not is_named_by_module(cls)):
        return spec.children[0]
    return None


def innermost_class(spec: Spec) -> type:
    while held := held_by(spec):
        spec = held
    return class_of(spec)


def is_block(spec: Spec) -> bool:
    """Whether it is one of Penzai's numbered blocks, wrapped or not."""
    return any(
        base.__name__.endswith("TransformerBlock")
        and base.__module__.startswith("penzai.")
        for base in innermost_class(spec).__mro__
    )


def is_layer(spec: Spec) -> bool:
    return any("__call__" in vars(base) for base in class_of(spec).__mro__)


def is_group(spec: Spec) -> bool:
    """Whether it is a library's layer that only combines others."""
    return class_of(spec).__module__.endswith(_GROUPING_MODULES)


def steps_in(place: Place) -> list[Place]:
    """The layers that a node runs in turn, without their groups and the landmarks."""
    if not is_chain(place.node):
        return [place]
    children = place.children()[1:] if is_landmark(place.node) else place.children()
    return [step for child in children for step in steps_in(child)]


def is_chain(spec: Spec) -> bool:
    return class_of(spec) in (list, pz.nn.Sequential, pz.nn.Affine) or is_landmark(spec)


def model_class(cls: type) -> type:
    """The library's class that one of ours takes the place of, or else the class."""
    if has_role(cls, FeatureRole.CALLS_BODY) and _is_defined_here(cls):
        base = next(base for base in cls.__mro__ if not _is_defined_here(base))
        if not inspect.isabstract(base):
            return base
    return cls
