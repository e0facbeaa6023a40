"""Says in words how two signatures differ."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from .._base.context import Context
from .._tree import paths
from .._tree.places import Place
from .._tree.specs import Alias, ArraySpec, Atom, Blank, NodeSpec, Spec
from .call import Signature
from .libraries import METHODS
from .snapshot import SnapshotKey
from .stamps import Buffer, Composite, Identity, Location, Origin, Secret, Stamp

_CONTAINERS = (list, tuple, dict, set, frozenset)
_Topic = Literal["static", "float", "structure", "sharing", "length", "other"]
_Keys = tuple[SnapshotKey | None, SnapshotKey | None]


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
    found = list(_context_changes(old.context, new.context))
    before, after = old.body.value.roots(path), new.body.value.roots(path)
    statics: _Keys = old.body_statics, new.body_statics
    found += _part_changes(
        before, after, *statics, _first_extra(before, after, *arrays)
    )
    if _call_form(old) == _call_form(new):
        before, after = old.arguments.roots(), new.arguments.roots()
        statics = old.argument_statics, new.argument_statics
        found += _part_changes(before, after, *statics, "")
    else:
        text = f": {_call_form(old)} -> {_call_form(new)}"
        found.append(Change("arguments", text, "structure"))
    if old.extra_key != new.extra_key:
        found.append(Change("extra_key", _arrow(old.extra_key, new.extra_key)))

    # An insertion renumbers what follows it, so these say little beside anything else.
    telling = [change for change in found if change.about != "sharing"]
    if not found and old.sharing != new.sharing:
        text = ": other arrays or layers than before are one object, as `is` can tell"
        return [Change(path, text)]
    if not found and old.labels != new.labels:
        text = ": labels or group names differ, and its code may read them"
        return [Change(path, text)]
    return telling or found


def _call_form(signature: Signature) -> str:
    count, keywords = signature.arguments.positional_count, signature.arguments.keywords
    return "(" + ", ".join(["_"] * count + [f"{name}=_" for name in keywords]) + ")"


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _arrow(old: object, new: object) -> str:
    return f": {_short(old)} -> {_short(new)}"


def _context_changes(old: Context, new: Context) -> Iterator[Change]:
    if old is new:
        return
    names = [name for name, v in new.settings.items() if old.settings.get(name) != v]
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
    old_roots: paths.Roots, new_roots: paths.Roots, old: list[int], new: list[int]
) -> str:
    """The path of the first array that only the larger of two bodies has, or "".

    Equal blocks have equal specs, so only their arrays show which one was removed.
    """
    roots, longer, other = (
        (old_roots, old, new) if len(old) > len(new) else (new_roots, new, old)
    )
    if len(old) == len(new) or not (shared := set(other).intersection(longer)):
        return ""
    pairs = zip(paths.array_places(roots), longer, strict=False)
    return next((place.path for place, key in pairs if key not in shared), "")


def _part_changes(
    old_roots: paths.Roots,
    new_roots: paths.Roots,
    old_statics: SnapshotKey | None,
    new_statics: SnapshotKey | None,
    extra: str,
) -> list[Change]:
    found = [
        change
        for (_, old), (path, new) in zip(old_roots, new_roots, strict=True)
        for change in _changes(old, new, path, extra)
    ]
    if old_statics is not new_statics:
        is_aligned = all(change.about != "structure" for change in found)
        found += static_changes(
            old_statics, new_statics, new_roots if is_aligned else None
        )
    return found


def static_changes(
    old: SnapshotKey | None, new: SnapshotKey | None, roots: paths.Roots | None
) -> Iterator[Change]:
    """Without the trees that number the statics, only named places are compared."""
    olds, news = (dict(key.value if key else ()) for key in (old, new))
    static_paths = functools.cache(lambda: paths.static_paths(roots or ()))
    found: list[Change] = []
    for origin in (x for x in news if x in olds and olds[x] != news[x]):
        if isinstance(origin, str) or roots:
            at = origin if isinstance(origin, str) else static_paths()[origin]
            # A function that several layers use is stamped where it is first met.
            a, b = (_first_stamp(entries, origin) for entries in (olds, news))
            found += _changes(*(a, b) if a != b else (olds[origin], news[origin]), at)
    yield from found
    # After another change, other names come into reach, which is no news.
    for origin in () if found or not roots else olds.keys() ^ news.keys():
        yield Change(str(origin), " is now there" if origin in news else " is gone")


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
            return f"a {cls.__name__}" + f" of {len(key.parts)}" * (cls in _CONTAINERS)
        case Composite(head=Identity() | str() as head):
            return head if isinstance(head, str) else _describe(head)
    return "a static object"


def _changes(
    old: Spec | Stamp, new: Spec | Stamp, path: str, extra: str = ""
) -> Iterator[Change]:
    if old == new:
        return
    match old, new:
        case (Alias() | Location(), _) | (_, Alias() | Location()):
            yield Change(path, ": shared with other places than before", "sharing")
        case ArraySpec() as a, ArraySpec() as b:
            yield from _array_changes(a, b, path)
        case NodeSpec() as a, NodeSpec() as b if a.kind.cls is b.kind.cls:
            yield from _node_changes(a, b, path, extra)
        case Composite() as a, Composite() as b if _are_comparable(a, b):
            yield from _changes_by_step(_parts_of(a), _parts_of(b), path, "static")
        case _:
            yield _replacement(old, new, path)


def _are_comparable(a: Composite, b: Composite) -> bool:
    """Two lists of different lengths are better described by those."""
    return a.head == b.head and (a.steps is not None or len(a.parts) == len(b.parts))


def _parts_of(stamp: Composite) -> dict[object, Stamp]:
    return dict(zip(stamp.steps or range(len(stamp.parts)), stamp.parts, strict=False))


def _changes_by_step(
    old: Mapping[Any, Spec | Stamp],
    new: Mapping[Any, Spec | Stamp],
    path: str,
    about: _Topic,
    extra: str = "",
) -> Iterator[Change]:
    for key in {**old, **new}:
        index = key if isinstance(key, int) else paths.key_value(key)
        at = path + (key if isinstance(key, str) else f"[{index!r}]")
        if at.startswith(f"{path}._pytree"):  # NNX's own list of the attributes.
            continue
        if key in old and key in new:
            yield from _changes(old[key], new[key], at, extra)
        elif path != METHODS:  # Which classes the tree has is reported with the tree.
            part, verb = (new[key], "inserted") if key in new else (old[key], "removed")
            yield Change(at, f": {_describe(part)} {verb}", about, _size(part))
    if old.keys() == new.keys() and list(old) != list(new) and path != METHODS:
        yield Change(path, ": its entries have another order", about)


def _size(spec: Spec | Stamp) -> int:
    return 1 + sum(map(_size, spec.children)) if isinstance(spec, NodeSpec) else 1


def _replacement(old: Spec | Stamp, new: Spec | Stamp, path: str) -> Change:
    before, after = _describe(old), _describe(new)
    if before != after:
        text = f": {before} -> {after}"
    elif isinstance(new, NodeSpec) and isinstance(old, NodeSpec):
        # `pj.after` makes a subclass with the same name.
        did = "lost the layers after it" * (new.kind.cls in old.kind.cls.__bases__)
        did += "got layers after it" * (old.kind.cls in new.kind.cls.__bases__)
        text = f": {after} {did or 'was redefined'}"
    else:
        is_data = type(new) in (Buffer, Secret)
        text = f": {after} {'changed' if is_data else 'was replaced'}"
    if any(isinstance(key, (ArraySpec, NodeSpec, Blank)) for key in (old, new)):
        return Change(path, text, "structure")
    are_floats = all(type(key) is Atom and key.cls is float for key in (old, new))
    return Change(path, text, "float" if are_floats else "static")


def _node_changes(
    old: NodeSpec, new: NodeSpec, path: str, extra: str
) -> Iterator[Change]:
    if new.kind.keyed and old.statics != new.statics:
        keys = (list(map(paths.key_value, spec.statics)) for spec in (old, new))
        yield Change(f"{path}.keys()", _arrow(*keys), "structure")
        return
    olds, news = (Place(x, path, paths.split_spec).children() for x in (old, new))
    if new.kind.child_steps is not None:  # It has attributes, which may have changed.
        a, b = (
            dict(paths.statics_of(spec)) | {x.step: x.node for x in children}
            for spec, children in ((old, olds), (new, news))
        )
        yield from _changes_by_step(a, b, path, "structure", extra)
        return
    # Line the two up from both ends, and report what is left in the middle.
    for end in (0, -1) if len(olds) != len(news) else ():
        while olds and news and olds[end].node == news[end].node:
            if not end and extra.startswith(olds[end].path):
                break
            del olds[end], news[end]
    for x, y in zip(olds, news, strict=False):
        yield from _changes(x.node, y.node, y.path, extra)
    for verb, rest in ("inserted", news[len(olds) :]), ("removed", olds[len(news) :]):
        for place in rest:
            text = f": {_describe(place.node)} {verb}"
            yield Change(place.path, text, "structure", _size(place.node))


def _array_changes(old: ArraySpec, new: ArraySpec, path: str) -> Iterator[Change]:
    before, after = old.aval, new.aval
    old_axes, axes = old.named_shape(), new.named_shape()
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
