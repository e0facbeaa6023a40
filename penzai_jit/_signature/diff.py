"""Says in words how two signatures differ."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from .._base.context import Context
from .._tree import paths
from .._tree.places import Place
from .._tree.specs import Alias, ArraySpec, Atom, Blank, NodeSpec, Spec
from .call import Signature
from .snapshot import SnapshotKey
from .stamps import Buffer, Composite, Identity, Location, Stamp


class Change(NamedTuple):
    """One difference."""

    path: str
    text: str
    about: Literal["static", "float", "structure", "sharing", "length", "other"] = (
        "other"
    )

    def __str__(self) -> str:
        return f"{self.path}{self.text}"


def changes(old: Signature, new: Signature, path: str) -> list[Change]:
    """What differs between two calls of the layer at `path`."""
    found = list(_context_changes(old.context, new.context))
    before, after = old.body.value.roots(path), new.body.value.roots(path)
    found += _part_changes(before, after, old.body_statics, new.body_statics)
    if _call_form(old) == _call_form(new):
        before, after = old.arguments.roots(), new.arguments.roots()
        statics = old.argument_statics, new.argument_statics
        found += _part_changes(before, after, *statics)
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
        text = " changed: a mesh, a mapped axis or `jax.clear_caches()`"
        yield Change("JAX's context", text)


def _part_changes(
    old_roots: paths.Roots,
    new_roots: paths.Roots,
    old_statics: SnapshotKey | None,
    new_statics: SnapshotKey | None,
) -> list[Change]:
    found = [
        change
        for (_, old), (path, new) in zip(old_roots, new_roots, strict=True)
        for change in _changes(old, new, path)
    ]
    if old_statics is new_statics:
        return found
    aligned = all(change.about != "structure" for change in found)
    old_entries = dict(old_statics.value if old_statics else ())
    static_paths: list[str] = []
    for origin, stamp in new_statics.value if new_statics else ():
        if old_entries.get(origin, stamp) == stamp:
            continue
        if isinstance(origin, str):
            found += _changes(old_entries[origin], stamp, origin)
        elif aligned:
            static_paths = static_paths or paths.static_paths(new_roots)
            found += _changes(old_entries[origin], stamp, static_paths[origin])
    if not found:
        text = ": the globals or attributes that its code names have changed"
        found.append(Change(new_roots[0][0] if new_roots else "", text))
    return found


def _describe(key: Spec | Stamp) -> str:
    match key:
        case Atom():
            return _short(key.value)
        case NodeSpec():
            return key.kind.cls.__name__
        case ArraySpec():
            return ("" if key.axes is None else "named ") + key.aval.str_short()
        case Identity():
            return f"a {key.type_name}"
        case Buffer(shape=()):
            return repr(np.frombuffer(key.content, key.dtype)[0])
        case Buffer():
            return f"NumPy {key.dtype}{list(key.shape)}"
        case Composite(head=type() as cls):
            return f"a {cls.__name__} of {len(key.parts)}"
    return "an object"


def _changes(old: Spec | Stamp, new: Spec | Stamp, path: str) -> Iterator[Change]:
    if old == new:
        return
    match old, new:
        case (Alias() | Location(), _) | (_, Alias() | Location()):
            yield Change(path, ": shared with other places than before", "sharing")
        case ArraySpec() as a, ArraySpec() as b:
            yield from _array_changes(a, b, path)
        case NodeSpec() as a, NodeSpec() as b if a.kind is b.kind:
            yield from _node_changes(a, b, path)
        case Composite() as a, Composite() as b if _are_aligned(a, b):
            steps = b.steps or range(len(b.parts))
            for step, before, after in zip(steps, a.parts, b.parts, strict=True):
                if not isinstance(step, str):
                    key = step if isinstance(step, int) else paths.key_value(step)
                    step = f"[{key!r}]"
                yield from _changes(before, after, path + step)
        case _:
            yield _replacement(old, new, path)


def _are_aligned(a: Composite, b: Composite) -> bool:
    return (a.head, a.steps, len(a.parts)) == (b.head, b.steps, len(b.parts))


def _replacement(old: Spec | Stamp, new: Spec | Stamp, path: str) -> Change:
    before, after, is_replaced = _describe(old), _describe(new), type(new) is Identity
    if before != after:
        text = f": {before} -> {after}"
    elif isinstance(new, NodeSpec):
        text = f": {after} was redefined"
    else:
        text = f": {after} that {'was replaced' if is_replaced else 'changed'}"
    if any(isinstance(key, (ArraySpec, NodeSpec, Blank)) for key in (old, new)):
        return Change(path, text, "structure")
    are_floats = all(type(key) is Atom and key.cls is float for key in (old, new))
    return Change(path, text, "float" if are_floats else "static")


def _node_changes(old: NodeSpec, new: NodeSpec, path: str) -> Iterator[Change]:
    if new.kind.keyed and old.statics != new.statics:
        keys = (list(map(paths.key_value, spec.statics)) for spec in (old, new))
        yield Change(f"{path}.keys()", _arrow(*keys), "structure")
        return
    for before, (step, after) in zip(old.statics, paths.statics_of(new), strict=True):
        yield from _changes(before, after, path + step)
    olds, news = (Place(x, path, paths.split_spec).children() for x in (old, new))
    if len(olds) != len(news):
        # Line the two up from both ends, and report what is left in the middle.
        for end in (0, -1):
            while olds and news and olds[end].node == news[end].node:
                del olds[end], news[end]
    for a, b in zip(olds, news, strict=False):
        yield from _changes(a.node, b.node, b.path)
    for verb, extra in ("inserted", news[len(olds) :]), ("removed", olds[len(news) :]):
        for place in extra:
            yield Change(place.path, f": {_describe(place.node)} {verb}", "structure")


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
