"""The nodes that `pj.after` and `pj.before` make, which call layers around another.

Equinox and NNX know a weight by its path, and their layers test each other's classes.
So there the node is an instance of a subclass, with one more field. Penzai's tools
replace layers by class, which would drop that field. So any other node is put inside a
holder, which adds no step to a path. The holder passes for the node when a parent asks
`isinstance`, and not when such a tool does.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, cast

from penzai import pz
from penzai.core.tree_util import CustomGetAttrKey

from .._base.aliases import Args, Kwargs
from .._base.exports import pickled, public
from .._base.features import Feature, FeatureRole, has_role
from .._base.fields import static_field
from .._signature import askers
from .._tree import nodes
from .._tree.places import Place

Layer = Callable[..., object]

_FIELD = "after_layers"
_NO_ARGUMENT = """\
pj.before has put a layer before a {}, but that was called without any argument.
Select a layer that has an input, or change this one's result with `pj.after`."""


@pickled
@pz.pytree_dataclass
class Before(Feature, pz.Struct):
    """Marks a layer that gets a node's argument, among those that get its result."""

    _feature_roles = FeatureRole.GROUP

    layer: Layer


Edit = Layer | Before
Edits = tuple[Edit, ...]


@public
class After(Feature):
    """The base class of the nodes that `pj.after` or `pj.before` has edited.

    Attributes:
        after_layers: The layers that get the node's result, in turn. One from
            `pj.before` is listed as `Before(layer)`, and gets the argument instead.

    Examples:
        >>> edited = pj.after(pz.select(mlp).at_instances_of(pz.nn.Affine), jnp.sin)
        >>> nodes = pz.select(edited).at_instances_of(pj.After)
        >>> assert nodes.apply(lambda node: node.without_after()) == mlp
    """

    __slots__ = ()
    after_layers: Edits

    def without_after(self) -> Any:
        """The node without any of these edits, with its current weights."""
        raise NotImplementedError


def _layers_before(node: After) -> list[Layer]:
    return [edit.layer for edit in node.after_layers if type(edit) is Before]


def _layers_after(node: After) -> list[Layer]:
    return [cast(Layer, edit) for edit in node.after_layers if type(edit) is not Before]


def _call_with_edits(node: After, call: Layer, args: Args, kwargs: Kwargs) -> object:
    """Calls an edited node, whose own code is `call`."""
    layers = _layers_before(node)
    if layers and args:
        args = (_passed_on(layers, args[0], kwargs), *args[1:])
    elif layers:
        if not kwargs:
            raise TypeError(_NO_ARGUMENT.format(node._node_class().__name__))
        first, *others = kwargs
        side_inputs = {name: kwargs[name] for name in others}
        kwargs = {first: _passed_on(layers, kwargs[first], side_inputs), **side_inputs}
    return _passed_on(_layers_after(node), call(*args, **kwargs), kwargs)


def _passed_on(layers: Iterable[Layer], value: Any, kwargs: Kwargs) -> object:
    """Passes a value through layers. Of a tuple, they get the first entry."""
    for layer in layers:
        is_like_a_tuple = has_role(type(value), FeatureRole.FIRST_ENTRY)
        has_entries = (is_like_a_tuple or isinstance(value, tuple)) and value
        if has_role(type(layer), FeatureRole.WHOLE_RESULT) or not has_entries:
            value = layer(value, **kwargs)
        elif is_like_a_tuple:
            value = value._with_first(functools.partial(layer, **kwargs))
        else:
            make = getattr(value, "_make", tuple)
            value = make((layer(value[0], **kwargs), *value[1:]))
    return value


@pickled
@pz.pytree_dataclass
class WithNamedKeywords(pz.nn.Layer):
    """Calls something that is not a Penzai layer, with the keywords that it names."""

    layer: Layer | None
    function: Layer | None = static_field()

    @staticmethod
    def of(given: Layer) -> "WithNamedKeywords":
        """A plain function is static, or `jax.grad` of the model would fail on it."""
        if nodes.split(given) is None:
            return WithNamedKeywords(layer=None, function=given)
        return WithNamedKeywords(layer=given, function=None)

    def __call__(self, x: object, /, **kwargs: object) -> object:
        function = cast(Layer, self.function if self.layer is None else self.layer)
        try:
            names = [*inspect.signature(function).parameters][1:] if kwargs else []
        except (TypeError, ValueError):  # Many built-in functions have no signature.
            names = []
        return function(x, **{n: kwargs[n] for n in names if n in kwargs})


@pickled
@dataclasses.dataclass(frozen=True)
class HiddenKey(CustomGetAttrKey):
    """A step of a key path that prints as nothing, so that paths stay as they were."""

    def __str__(self) -> str:
        return ""


@pickled
@pz.pytree_dataclass
class AfterLayer(After, pz.nn.Layer):
    """Has the attributes, items and signature of `after_node`, and edits its calls."""

    _feature_roles = FeatureRole.GROUP

    after_node: Any
    after_layers: Edits

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return _call_with_edits(self, self.after_node, args, kwargs)

    def _in_turn(self) -> list[Layer]:
        """The node and its edits' layers, in the order in which they run."""
        return [*_layers_before(self), self.after_node, *_layers_after(self)]

    def without_after(self) -> Any:
        return self.after_node

    def _node_class(self) -> type:
        return type(self.after_node)

    def _stands_for(self) -> object:
        return self.after_node

    def key_for_field(self, field_name: str) -> Hashable:
        is_hidden = field_name == "after_node"
        return HiddenKey(field_name) if is_hidden else super().key_for_field(field_name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The node's class for a parent, and its own for what searches or copies it."""
        if "after_node" not in vars(self):  # It is being unpickled.
            return type(self)
        node_class = type(self.after_node)
        asker = sys._getframe(1)
        if askers.is_tested_by_a_layer(asker):
            return askers.class_behind(self)
        if askers.is_asked_by_a_model(asker):
            return node_class
        # A recording notices if its tap is dropped, so there libraries see the node.
        is_recorded = any(
            has_role(type(x), FeatureRole.WHOLE_RESULT) for x in self.after_layers
        )
        is_ours = node_class.__module__.startswith("penzai_jit")
        return node_class if is_recorded and not is_ours else type(self)

    def __reduce__(self) -> tuple[type, Args]:
        """The default would make `pickle` read `__class__` in its caller's name."""
        return type(self), (self.after_node, self.after_layers)

    def __getattr__(self, name: str) -> Any:
        # The field is not yet set during unpickling or copying.
        node = vars(self).get("after_node")
        if node is not None:
            if name == "__signature__":
                return inspect.signature(node)
            if name == "__name__" or not name.startswith("_"):
                return getattr(node, name)
        return object.__getattribute__(self, name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.after_node)

    def __getitem__(self, key: object) -> Any:
        return self.after_node[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.after_node)


class _AfterModule(After):
    """Comes before an Equinox or NNX class among the bases of its subclass."""

    __slots__ = ()

    def _node_class(self) -> type:
        return type(self).__bases__[1]

    def without_after(self) -> Any:
        node = recast(self, self._node_class())
        if nodes.is_nnx_module_type(type(node)):
            delattr(node, _FIELD)
        else:
            del nodes.attribute_of(node, "__dict__")[_FIELD]
        return node

    def __reduce_ex__(self, protocol: object) -> tuple[Any, Args]:
        return extended, (self.without_after(), *self.after_layers)


@functools.cache
def subclass_of(base: Any) -> type:
    """The class of an edited Equinox or NNX module.

    It has its base's name and module, so it counts as the same kind of code.
    """

    @functools.wraps(base.__call__)
    def call(self: Any, /, *args: object, **kwargs: object) -> object:
        return _call_with_edits(self, super(cls, self).__call__, args, kwargs)

    members = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members["__call__"] = call
    if nodes.is_module_type(base):
        members["__annotations__"] = {_FIELD: Edits}
        members[_FIELD] = dataclasses.field(default=(), kw_only=True)
    cls: Any = type(base)(base.__name__, (_AfterModule, base), members)
    return cls


def recast(node: object, cls: type) -> Any:
    """A copy of a module as an instance of another class, with the same variables."""
    if nodes.is_nnx_module_type(cls):  # Its parts can change in place, so copy them.
        node = Place(node).rebuild(lambda _, x: x, fresh=True)
    new: object = object.__new__(cls)
    nodes.attribute_of(new, "__dict__").update(nodes.attribute_of(node, "__dict__"))
    return new


@pickled
def extended(node: Any, *layers: Edit) -> After:
    """A copy of a node with these edits, which follow any that it has."""
    cls = type(node)
    if issubclass(cls, After):
        layers = (*node.after_layers, *layers)
        node = node.without_after()
        cls = type(node)
    is_nnx = nodes.is_nnx_module_type(cls)
    if issubclass(cls, pz.Struct) or not (is_nnx or nodes.is_module_type(cls)):
        return AfterLayer(node, layers)
    new = recast(node, subclass_of(cast(Hashable, cls)))
    if is_nnx:
        setattr(new, _FIELD, sys.modules["flax.nnx"].data(layers))
    else:
        nodes.attribute_of(new, "__dict__")[_FIELD] = layers
    return new
