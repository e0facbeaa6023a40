"""Says in words how two signatures differ."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from .._base.context import Context
from .._tree import paths
from .._tree.places import Place
from .._tree.specs import Alias, ArraySpec, Atom, Blank, NodeSpec, Spec
from .body import Body
from .call import Signature
from .libraries import METHODS
from .snapshot import SnapshotKey
from .stamps import (
    Buffer,
    Composite,
    Identity,
    Interned,
    Location,
    Origin,
    Secret,
    Stamp,
)

_CONTAINERS = (list, tuple, dict, set, frozenset)
_Topic = Literal["static", "float", "structure", "sharing", "length", "other"]


class Change(NamedTuple):
    """One difference. Its `size` lets the nearest of several signatures be chosen."""

    path: str
    text: str
    about: _Topic = "other"
    size: int = 1

    def __str__(self) -> str:
        return f"{self.path}{self.text}"


def changes(
    old: Signature, new: Signature, path: str, arrays: tuple[list[int], list[int]]
) -> list[Change]:
    """What differs between two calls of the layer at `path`, with these array ids."""
    differences = list(_context_changes(old.context, new.context))
    old_roots = old.body.value.roots(path)
    new_roots = new.body.value.roots(path)
    old_ids, new_ids = arrays
    differences += _part_changes(
        old_roots,
        new_roots,
        old.body_statics,
        new.body_statics,
        extra_path=_first_extra(old_roots, new_roots, old_ids, new_ids),
    )
    if _call_form(old) == _call_form(new):
        differences += _part_changes(
            old.arguments.roots(),
            new.arguments.roots(),
            old.argument_statics,
            new.argument_statics,
        )
    else:
        text = f": {_call_form(old)} -> {_call_form(new)}"
        differences.append(Change("arguments", text, "structure"))
    if old.extra_key != new.extra_key:
        differences.append(Change("extra_key", _arrow(old.extra_key, new.extra_key)))

    if not differences and old.sharing != new.sharing:
        text = ": other arrays or layers than before are one object, as `is` can tell"
        return [Change(path, text)]
    if not differences and old.labels != new.labels:
        text = ": labels or group names differ, and its code may read them"
        return [Change(path, text)]
    # An insertion renumbers what follows it, so sharing says little beside the rest.
    telling = [change for change in differences if change.about != "sharing"]
    return telling or differences


def first_structural_change(old: Signature, new: Body, path: str) -> Change | None:
    """The first edit to the body's structure, which is quicker to find than all."""
    differences = _changes(old.body.value.tree, new.spec, path)
    return next((change for change in differences if change.about == "structure"), None)


def _call_form(signature: Signature) -> str:
    """How the arguments were passed, such as "(_, _, mask=_)"."""
    positional = ["_"] * signature.arguments.positional_count
    keywords = [f"{name}=_" for name in signature.arguments.keywords]
    return f"({', '.join(positional + keywords)})"


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _arrow(old: object, new: object) -> str:
    return f": {_short(old)} -> {_short(new)}"


def _context_changes(old: Context, new: Context) -> Iterator[Change]:
    if old is new:
        return
    names = [
        name for name, value in new.settings.items() if old.settings.get(name) != value
    ]
    for name in names:
        value = new.settings[name]
        if name == "jax_enable_x64":
            yield Change("64-bit mode", f" turned {'on' if value else 'off'}")
        else:
            yield Change(name, _arrow(old.settings.get(name), value))
    if not names:
        text = " changed: a mesh, a mapped axis, `jax.clear_caches()`, or what a "
        text += "derivative rule reads, before its backward pass"
        yield Change("JAX's context", text)


def _first_extra(
    old_roots: paths.Roots,
    new_roots: paths.Roots,
    old_ids: list[int],
    new_ids: list[int],
) -> str:
    """The path of the first array that only the larger of two bodies has, or "".

    Equal blocks have equal specs, so only their arrays show which one was removed.
    """
    shared = set(old_ids).intersection(new_ids)
    if len(old_ids) == len(new_ids) or not shared:
        return ""
    if len(old_ids) > len(new_ids):
        pairs = zip(paths.array_places(old_roots), old_ids, strict=False)
    else:
        pairs = zip(paths.array_places(new_roots), new_ids, strict=False)
    return next((place.path for place, key in pairs if key not in shared), "")


def _part_changes(
    old_roots: paths.Roots,
    new_roots: paths.Roots,
    old_statics: SnapshotKey | None,
    new_statics: SnapshotKey | None,
    *,
    extra_path: str = "",
) -> list[Change]:
    """What differs in the body, or in the arguments. `_first_extra` gives the path."""
    differences = [
        change
        for (_, old), (path, new) in zip(old_roots, new_roots, strict=True)
        for change in _changes(old, new, path, extra_path)
    ]
    if old_statics is not new_statics:
        is_aligned = all(change.about != "structure" for change in differences)
        roots = new_roots if is_aligned else None
        differences += static_changes(old_statics, new_statics, roots)
    return differences


def static_changes(
    old: SnapshotKey | None, new: SnapshotKey | None, roots: paths.Roots | None
) -> Iterator[Change]:
    """What differs between two snapshots.

    Without the `roots` that number the statics, only named places are compared.
    """
    old_entries = _entries_of(old, opens_blocks=bool(roots))
    new_entries = _entries_of(new, opens_blocks=bool(roots))
    static_paths = functools.cache(lambda: paths.static_paths(roots or ()))
    differences: list[Change] = []
    for origin, new_stamp in new_entries.items():
        if origin not in old_entries or old_entries[origin] == new_stamp:
            continue
        if isinstance(origin, int) and not roots:
            continue
        path = origin if isinstance(origin, str) else static_paths()[origin]
        # A function that several layers use is stamped where it is first met.
        old_first = _first_stamp(old_entries, origin)
        new_first = _first_stamp(new_entries, origin)
        if old_first != new_first:
            differences += _changes(old_first, new_first, path)
        else:
            differences += _changes(old_entries[origin], new_stamp, path)
    yield from differences
    # After another change, other names come into reach, which is no news.
    if roots and not differences:
        for origin in old_entries.keys() ^ new_entries.keys():
            text = " is now there" if origin in new_entries else " is gone"
            yield Change(str(origin), text)


def _entries_of(key: SnapshotKey | None, *, opens_blocks: bool) -> dict[Origin, Stamp]:
    """A snapshot's entries, if asked with one for each static of its closed blocks."""
    entries: dict[Origin, Stamp] = {}
    for origin, stamp in key.value if key else ():
        if opens_blocks and isinstance(stamp, Interned) and isinstance(origin, int):
            entries.update(_entries_of_block(stamp, start=origin))
        else:
            entries[origin] = stamp
    return entries


def _entries_of_block(key: SnapshotKey, *, start: int) -> dict[Origin, Stamp]:
    """A closed block's entries, numbered as among the statics of its body."""
    entries: dict[Origin, Stamp] = {}
    for origin, stamp in key.value:
        if type(stamp) is Location and isinstance(stamp.origin, int):
            stamp = stamp._replace(origin=start + stamp.origin)
        entries[start + origin if isinstance(origin, int) else origin] = stamp
    return entries


def _first_stamp(entries: Mapping[Origin, Stamp], origin: Origin) -> Stamp:
    stamp = entries[origin]
    if type(stamp) is Location and not (stamp.serial or stamp.level):
        return entries[stamp.origin]
    return stamp


def _describe(key: object) -> str:
    match key:
        case Atom():
            return _short(key.value)
        case NodeSpec():
            return key.kind.cls.__name__
        case ArraySpec():
            return ("" if key.axes is None else "named ") + key.aval.str_short()
        case Identity():
            name = getattr(key.get(), "__name__", None)
            return name if isinstance(name, str) else f"a {key.type_name}"
        case Buffer(shape=()):
            return repr(np.frombuffer(key.content, key.dtype)[0])
        case Buffer():
            return f"NumPy {key.dtype}{list(key.shape)}"
        case Secret():
            return "its value"
        case Composite(steps=(".__class__", *_)):
            return f"a {_describe(key.parts[0])}"
        case Composite(head=type() as cls):
            length = f" of {len(key.parts)}" if cls in _CONTAINERS else ""
            return f"a {cls.__name__}{length}"
        case Composite(head=Identity() | str() as head):
            return head if isinstance(head, str) else _describe(head)
    return "a static object"


def _changes(
    old: Spec | Stamp, new: Spec | Stamp, path: str, extra_path: str = ""
) -> Iterator[Change]:
    if old == new:
        return
    match old, new:
        case (Alias() | Location(), _) | (_, Alias() | Location()):
            yield Change(path, ": shared with other places than before", "sharing")
        case ArraySpec() as a, ArraySpec() as b:
            yield from _array_changes(a, b, path)
        case NodeSpec() as a, NodeSpec() as b if a.kind.cls is b.kind.cls:
            yield from _node_changes(a, b, path, extra_path)
        case Composite() as a, Composite() as b if _are_comparable(a, b):
            yield from _changes_by_step(
                _parts_of(a), _parts_of(b), path, about="static"
            )
        case _:
            yield _replacement(old, new, path)


def _are_comparable(a: Composite, b: Composite) -> bool:
    """Whether to compare part by part. For two lists, their lengths may say more."""
    return a.head == b.head and (a.steps is not None or len(a.parts) == len(b.parts))


def _parts_of(stamp: Composite) -> dict[object, Stamp]:
    return dict(zip(stamp.steps or range(len(stamp.parts)), stamp.parts, strict=False))


def _changes_by_step(
    old: Mapping[Any, Spec | Stamp],
    new: Mapping[Any, Spec | Stamp],
    path: str,
    *,
    about: _Topic,
    extra_path: str = "",
) -> Iterator[Change]:
    """What differs between the parts of two objects, each by its step or its key."""
    for key in {**old, **new}:
        index = key if isinstance(key, int) else paths.key_value(key)
        part_path = path + (key if isinstance(key, str) else f"[{index!r}]")
        if part_path.startswith(f"{path}._pytree"):  # NNX's own list of the attributes.
            continue
        if key in old and key in new:
            yield from _changes(old[key], new[key], part_path, extra_path)
        elif path != METHODS:  # Which classes the tree has is reported with the tree.
            part = new[key] if key in new else old[key]
            verb = "inserted" if key in new else "removed"
            yield Change(part_path, f": {_describe(part)} {verb}", about, _size(part))
    if old.keys() == new.keys() and list(old) != list(new) and path != METHODS:
        yield Change(path, ": its entries have another order", about)


def _size(spec: Spec | Stamp) -> int:
    return 1 + sum(map(_size, spec.children)) if isinstance(spec, NodeSpec) else 1


def _replacement(old: Spec | Stamp, new: Spec | Stamp, path: str) -> Change:
    before = _describe(old)
    after = _describe(new)
    if before != after:
        text = f": {before} -> {after}"
    elif isinstance(new, NodeSpec) and isinstance(old, NodeSpec):
        # `pj.after` makes a subclass with the same name.
        if new.kind.cls in old.kind.cls.__bases__:
            text = f": {after} lost the layers after it"
        elif old.kind.cls in new.kind.cls.__bases__:
            text = f": {after} got layers after it"
        else:
            text = f": {after} was redefined"
    else:
        is_data = type(new) in (Buffer, Secret)
        text = f": {after} {'changed' if is_data else 'was replaced'}"
    if any(isinstance(key, (ArraySpec, NodeSpec, Blank)) for key in (old, new)):
        return Change(path, text, "structure")
    are_floats = all(type(key) is Atom and key.cls is float for key in (old, new))
    return Change(path, text, "float" if are_floats else "static")


def _node_changes(
    old: NodeSpec, new: NodeSpec, path: str, extra_path: str
) -> Iterator[Change]:
    if new.kind.keyed and old.statics != new.statics:
        old_keys = list(map(paths.key_value, old.statics))
        new_keys = list(map(paths.key_value, new.statics))
        yield Change(f"{path}.keys()", _arrow(old_keys, new_keys), "structure")
        return
    old_children = Place(old, path, paths.split_spec).children()
    new_children = Place(new, path, paths.split_spec).children()
    if new.kind.child_steps is None:
        yield from _sequence_changes(old_children, new_children, extra_path)
        return
    # It has attributes, which may have changed.
    old_parts = dict(paths.statics_of(old)) | {x.step: x.node for x in old_children}
    new_parts = dict(paths.statics_of(new)) | {x.step: x.node for x in new_children}
    yield from _changes_by_step(
        old_parts, new_parts, path, about="structure", extra_path=extra_path
    )


def _sequence_changes(
    olds: list[Place], news: list[Place], extra_path: str
) -> Iterator[Change]:
    """Lines two lists of children up from both ends, and reports what is between."""
    if len(olds) != len(news):
        while olds and news and olds[0].node == news[0].node:
            if extra_path.startswith(olds[0].path):
                break
            del olds[0], news[0]
        while olds and news and olds[-1].node == news[-1].node:
            del olds[-1], news[-1]
    for old, new in zip(olds, news, strict=False):
        yield from _changes(old.node, new.node, new.path, extra_path)
    verb = "inserted" if len(news) > len(olds) else "removed"
    for place in news[len(olds) :] + olds[len(news) :]:
        text = f": {_describe(place.node)} {verb}"
        yield Change(place.path, text, "structure", _size(place.node))


def _array_changes(old: ArraySpec, new: ArraySpec, path: str) -> Iterator[Change]:
    before = old.aval
    after = new.aval
    old_axes = old.named_shape()
    axes = new.named_shape()
    texts = []
    if old_axes.keys() != axes.keys():
        texts.append(" axes" + _arrow(tuple(old_axes), tuple(axes)))
    elif old_axes != axes:
        for name, size in axes.items():
            if old_axes[name] != size:
                text = f" axis {name}" + _arrow(old_axes[name], size)
                yield Change(path, text, "length")
        if before.dtype == after.dtype:
            return
    elif (old.axes, old.view) != (new.axes, new.view):
        texts.append(" axis order" + _arrow(tuple(old_axes), tuple(axes)))
    elif before.shape != after.shape:
        texts.append(" shape" + _arrow(before.shape, after.shape))
    if before.dtype != after.dtype:
        texts.append(f" dtype: {before.dtype} -> {after.dtype}")
    elif before.weak_type != after.weak_type:
        texts.append(" weak type" + _arrow(before.weak_type, after.weak_type))
    for text in texts or [" sharding" + _arrow(before.sharding, after.sharding)]:
        yield Change(path, text)
