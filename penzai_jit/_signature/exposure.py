"""Tells which parts of a tree are *exposed*: the user's code in it may be handed them.

Penzai's own layers hand a sublayer activations, and never their other parts. So a hook
in a block can neither read the labels of the weights around it, nor change their
layers. Any other node may hand what it holds to any code.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import TypeVar

from penzai import pz

from .._base.caches import per_object
from .._base.features import FeatureRole, has_role
from .._tree import nodes
from .._tree.places import Place
from .._tree.specs import LABEL, NodeSpec, Spec, Specs
from . import code
from .stamps import Interned

AnySpecs = TypeVar("AnySpecs", bound=Specs)

_PRIVATE_MODULES = ("penzai.nn.", "penzai.models.transformer.", "penzai_jit.lm")
# A Linen module gets only the values of the variables that this class holds.
_SCOPE_DATA = ("penzai.toolshed.unflaxify", "InterceptedFlaxScopeData")
_DICTS = (dict, collections.OrderedDict)
_PARAMETERS = (pz.Parameter, pz.ParameterValue)
_PRIVATE_CLASSES = (list, tuple, *_PARAMETERS, pz.nx.NamedArray)


@per_object
def readable_labels(specs: Interned[AnySpecs]) -> tuple[bool, ...]:
    """For each label in some trees, whether the user's code may be handed its node."""
    return tuple(x for spec in specs.value for x in _readable(spec, is_exposed=False))


def _readable(spec: Spec, *, is_exposed: bool, parent: type = object) -> Iterator[bool]:
    if type(spec) is not NodeSpec:
        return
    cls = spec.kind.cls
    if not is_exposed and _is_scope_data(cls):
        yield from (False for _ in _readable(spec, is_exposed=True))
        return
    holds_submodules = cls in _DICTS and has_role(parent, FeatureRole.RUNS_MODULE)
    is_exposed = is_exposed or not (holds_submodules or _hands_on_nothing(cls))
    if LABEL in spec.statics:
        yield is_exposed
    for child in spec.children:
        yield from _readable(child, is_exposed=is_exposed, parent=cls)


def exposed_ids(tree: object) -> set[int]:
    """The ids of a tree's exposed nodes and leaves."""
    parts = nodes.split(tree)
    if parts is None:
        return set()
    if _hands_on_nothing(parts.kind.cls):
        return set().union(*map(exposed_ids, parts.children))
    return {id(place.node) for place in Place(tree).walk()}


def empty_dicts_of_linen_nodes(holders: Sequence[object]) -> set[int]:
    """The ids of the empty dicts in the fields of some Linen layers and variables."""
    classes = set(filter(_is_part_of_linen_tree, set(map(type, holders))))
    return {
        id(value)
        for holder in holders
        if type(holder) in classes
        for value in vars(holder).values()
        if type(value) in _DICTS and not value
    }


def _is_part_of_linen_tree(cls: type) -> bool:
    is_variable = cls in _PARAMETERS or cls is pz.StateVariable
    return is_variable or _is_scope_data(cls) or has_role(cls, FeatureRole.RUNS_MODULE)


def _is_scope_data(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == _SCOPE_DATA


def _hands_on_nothing(cls: type) -> bool:
    if cls in _PRIVATE_CLASSES or str(cls.__module__).startswith(_PRIVATE_MODULES):
        return True
    is_ours = code.package_of(cls.__module__) == "penzai_jit"
    roles = (FeatureRole.GROUP, FeatureRole.RUNS_MODULE)
    return is_ours and any(has_role(cls, role) for role in roles)
