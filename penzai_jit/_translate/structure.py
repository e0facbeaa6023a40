"""A module's arguments and results, as templates that need no torch.

A template has a `Container` for each tuple, list, mapping or record, and a `Slot` for
each array. Any other object, such as a config or a cache, is known only by a text.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np

from .._base.aliases import Renderer
from .._base.exports import pickled, public
from .._base.features import Feature, FeatureRole

_LITERALS = (type(None), bool, int, float, complex, str)

Template = object
"""A `Container` or a leaf. Most leaves are slots, sizes and literals."""


@pickled
@dataclasses.dataclass(frozen=True)
class Container:
    """One level of a template.

    Attributes:
        kind: A "record" is a named tuple, and an "output" becomes a `TorchOutput`.
        keys: The index or key of each item.
        name: The class's name, for a record or an output.
        fields: Those of a record or an output, with any that are None.
    """

    kind: Literal["tuple", "list", "dict", "record", "output"]
    keys: tuple[Any, ...]
    items: tuple[Template, ...]
    name: str = ""
    fields: tuple[str, ...] = ()

    def steps(self) -> list[str]:
        """The code that picks each item, for messages."""
        return [f"[{key!r}]" for key in self.keys]


@public
@jax.tree_util.register_pytree_with_keys_class
class TorchOutput(Feature, Mapping[str, Any]):
    """What a translated layer returns in place of a transformers output or a dataclass.

    It is a pytree and a mapping. Its keys are also attributes, and an integer or a
    slice picks from its values. A field that the module left as None is no key.

    Examples:
        >>> output = pj.TorchOutput({"logits": jnp.ones(2)}, fields=["loss", "logits"])
        >>> output.logits is output["logits"] is output[0], output.loss, list(output)
        (True, None, ['logits'])
    """

    _feature_roles = FeatureRole.FIRST_ENTRY

    __slots__ = ("_entries", "_fields")

    def __init__(
        self, entries: Mapping[str, object], fields: Sequence[str] = ()
    ) -> None:
        self._entries = dict(entries)
        self._fields = tuple(fields)

    def __getitem__(self, key: str | int | slice) -> Any:
        return self._entries[key] if isinstance(key, str) else self.to_tuple()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__slots__ and name in (*self._entries, *self._fields):
            return self._entries.get(name)
        return object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._entries]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self._entries, self._fields)

    def __repr__(self) -> str:
        return f"TorchOutput({self._entries!r})"

    def to_tuple(self) -> tuple[Any, ...]:
        """The values, in order."""
        return tuple(self._entries.values())

    def _with_first(self, edit: Callable[[Any], object]) -> Self:
        key = next(iter(self))
        return type(self)(self._entries | {key: edit(self[key])}, self._fields)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], Hashable]:
        keyed: list[tuple[object, object]] = [
            (jax.tree_util.DictKey(key), value) for key, value in self.items()
        ]
        return keyed, (tuple(self), self._fields)

    @classmethod
    def tree_unflatten(
        cls, static: tuple[Sequence[str], Sequence[str]], values: Sequence[object]
    ) -> Self:
        keys, fields = static
        return cls(dict(zip(keys, values, strict=True)), fields)

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        from treescope import repr_lib

        return repr_lib.render_dictionary_wrapper(
            type(self), self._entries, path, subtree_renderer
        )


def _reduce_record(record: NamedTuple) -> tuple[object, ...]:
    return record_of, (type(record).__name__, record._fields, tuple(record))


@functools.cache
def _record_class(name: str, fields: tuple[str, ...]) -> type:
    # mypy takes a direct call for the definition of a class with literal fields.
    namedtuple: Callable[..., Any] = collections.namedtuple
    cls = namedtuple(name, fields, module="penzai_jit")
    cls.__reduce__ = _reduce_record
    return cls


@pickled
def record_of(name: str, fields: tuple[str, ...], values: Sequence[object]) -> object:
    """A named tuple of our own, as the original would need torch to unpickle."""
    return _record_class(name, fields)(*values)


def split(node: object) -> Container | None:
    """One level of a structure, with the real items. It is None for a leaf."""
    name = type(node).__name__
    if isinstance(node, (tuple, list)):
        # torch's own, as from `x.max(0)`, have only `__match_args__`.
        fields = getattr(node, "_fields", getattr(node, "__match_args__", ()))
        keys = tuple(range(len(node)))
        items = tuple(node)
        if fields:
            return Container("record", keys, items, name=name, fields=fields)
        return Container("list" if isinstance(node, list) else "tuple", keys, items)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = tuple(field.name for field in dataclasses.fields(node))
        if isinstance(node, Mapping):
            entries = dict(node)
        else:
            entries = {field: getattr(node, field, None) for field in fields}
        kept = {key: value for key, value in entries.items() if value is not None}
        items = tuple(kept.values())
        return Container("output", tuple(kept), items, name=name, fields=fields)
    if isinstance(node, Mapping) and all(type(key) in _LITERALS for key in node):
        return Container("dict", tuple(node), tuple(node.values()))
    return None


def as_static(value: object) -> tuple[object, bool]:
    """A literal for a value, and whether that tells it from every other value."""
    cls = type(value)
    if cls in _LITERALS:
        return value, True
    if isinstance(value, np.generic):
        return value.item(), True
    if isinstance(value, (enum.Enum, slice, range)) or value is Ellipsis:
        return f"<{value!r}>", True
    if isinstance(value, np.dtype) or isinstance(getattr(value, "dtype", 0), np.dtype):
        if isinstance(value, (np.dtype, type)):  # JAX's stand for torch's.
            return f"<torch.{np.dtype(value)}>", True
    if cls.__module__ == "torch" and cls.__name__ in ("dtype", "device"):
        return f"<{value}>", True
    return f"<{cls.__name__} object>", False


def template_of(tree: object, leaf: Callable[[object], object]) -> Template:
    """`leaf` gives what stands for an array or a size, or else `NotImplemented`."""
    stand_in = leaf(tree)
    if stand_in is not NotImplemented:
        return stand_in
    parts = split(tree)
    if parts is None or _is_config(tree):
        return as_static(tree)[0]
    items = tuple(template_of(item, leaf) for item in parts.items)
    return dataclasses.replace(parts, items=items)


def _is_config(node: object) -> bool:
    return any(cls.__name__ == "PreTrainedConfig" for cls in type(node).__mro__)


def mapped(template: Template, function: Callable[[object], object]) -> Template:
    """A template with other leaves."""
    if type(template) is not Container:
        return function(template)
    return mapped_items(template, function)


def mapped_items(
    container: Container, function: Callable[[object], object]
) -> Container:
    """As `mapped`, for a template that is known to be a container."""
    items = tuple(mapped(item, function) for item in container.items)
    return dataclasses.replace(container, items=items)


def leaves_of(template: Template, path: str = "") -> Iterator[tuple[str, object]]:
    """Each leaf, after the code that picks it."""
    if type(template) is not Container:
        yield path, template
        return
    for step, item in zip(template.steps(), template.items, strict=True):
        yield from leaves_of(item, path + step)


def build(template: Template, leaf: Callable[[object], object]) -> Any:
    """The structure that a template stands for, with what `leaf` gives for each."""
    if type(template) is not Container:
        return leaf(template)
    items = [build(item, leaf) for item in template.items]
    if template.kind in ("tuple", "list"):
        return items if template.kind == "list" else tuple(items)
    if template.kind == "record":
        return record_of(template.name, template.fields, items)
    entries = dict(zip(template.keys, items, strict=True))
    return entries if template.kind == "dict" else TorchOutput(entries, template.fields)
