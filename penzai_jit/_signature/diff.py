"""Says in words how two signatures differ."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from penzai import pz

from .._base.context import Context
from .._tree import paths
from .._tree.layer_roles import (
    class_of,
    is_block,
    is_chain,
    is_landmark,
    is_named_by_module,
    model_class,
    steps_in,
)
from .._tree.place_names import PlaceNames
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
    """One difference.

    Attributes:
        path: Where it is. For a removal, that is where it was.
        text: What happened, to follow the path.
        about: Its sort.
        size: Lets the nearest of several signatures be chosen. It is 0 for a change
            that one of our tools has made on the way to the user's edit.
        holder: For a removal, the path of what has lost it, if that gives its name.
        name: Its name, if the new tree could not tell that.
    """

    path: str
    text: str
    about: _Topic = "other"
    size: int = 1
    holder: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.path}{self.text}"

    def named(self, name_of: Callable[[str], str]) -> str:
        """The change in words, with its place's name if that has one."""
        return (self.name or name_of(self.holder or self.path) or self.path) + self.text


class _Alignment(NamedTuple):
    """How to line the parts of two trees up.

    Attributes:
        extra_path: What `_first_extra` has found.
        skips_landmarks: Whether to compare the steps that are taken, however they are
            grouped and whichever landmarks stand between them.
    """

    extra_path: str = ""
    skips_landmarks: bool = False


_AS_THEY_ARE = _Alignment()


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
        for change in _changes(old, new, path, _Alignment(extra_path))
    ]
    is_aligned = all(change.about != "structure" for change in differences)
    if not is_aligned:
        edits = _edits_at_landmarks(old_roots, new_roots, extra_path)
        if any(change.size for change in edits):
            differences = edits
    if old_statics is not new_statics:
        roots = new_roots if is_aligned else None
        differences += static_changes(old_statics, new_statics, roots)
    return differences


def _edits_at_landmarks(
    old_roots: paths.Roots, new_roots: paths.Roots, extra_path: str
) -> list[Change]:
    """What the user has changed in trees that have landmarks, or else nothing.

    Placing a landmark regroups the layers around it, which is no edit of theirs.
    """
    edits: list[Change] = []
    has_landmarks = False
    for (_, old), (path, new) in zip(old_roots, new_roots, strict=True):
        if old == new:
            continue
        olds = PlaceNames(old, path).landmarks()
        news = PlaceNames(new, path).landmarks()
        for name in {**news, **olds}:
            edits += _edits_at(name, olds.get(name), news.get(name))
        is_marked = bool(olds or news) and not is_landmark(new)
        has_landmarks |= is_marked
        edits += _changes(old, new, path, _Alignment(extra_path, is_marked))
    return edits if has_landmarks else []


def _edits_at(name: str, old: Place | None, new: Place | None) -> Iterator[Change]:
    """How the edits at a landmark differ. One tree may lack the landmark."""

    def edits_in(landmark: Place | None) -> list[Place]:
        layers = landmark.children()[0].children() if landmark else []
        return [x for x in layers if class_of(x.node) is not pz.nn.Identity]

    holder = new.path if new else ""
    for change in _sequence_changes(edits_in(old), edits_in(new), holder, _AS_THEY_ARE):
        yield change._replace(name=name) if change.text.endswith("removed") else change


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
        case NodeSpec() if ".after_node" in (key.kind.child_steps or ()):
            return f"an edited {_describe(key.children[0])}"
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
    old: Spec | Stamp,
    new: Spec | Stamp,
    path: str,
    alignment: _Alignment = _AS_THEY_ARE,
) -> Iterator[Change]:
    if old == new:
        return
    match old, new:
        case (Alias() | Location(), _) | (_, Alias() | Location()):
            yield Change(path, ": shared with other places than before", "sharing")
        case ArraySpec() as a, ArraySpec() as b:
            yield from _array_changes(a, b, path)
        case NodeSpec() as a, NodeSpec() as b if alignment.skips_landmarks and (
            is_chain(a) or is_chain(b)
        ):
            olds = steps_in(Place(a, path, paths.split_spec))
            news = steps_in(Place(b, path, paths.split_spec))
            yield from _sequence_changes(olds, news, path, alignment)
        case NodeSpec() as a, NodeSpec() as b if a.kind.cls is b.kind.cls:
            yield from _node_changes(a, b, path, alignment)
        case NodeSpec() as a, NodeSpec() as b if _are_one_model(a, b):
            yield _replacement(a, b, path)._replace(size=0)
            yield from _node_changes(a, b, path, alignment)
        case Composite() as a, Composite() as b if _are_comparable(a, b):
            yield from _changes_by_step(
                _parts_of(a), _parts_of(b), path, about="static"
            )
        case _:
            yield _replacement(old, new, path)


def _are_one_model(a: NodeSpec, b: NodeSpec) -> bool:
    return model_class(a.kind.cls) is model_class(b.kind.cls)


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
    alignment: _Alignment = _AS_THEY_ARE,
) -> Iterator[Change]:
    """What differs between the parts of two objects, each by its step or its key."""
    for key in {**old, **new}:
        index = key if isinstance(key, int) else paths.key_value(key)
        part_path = path + (key if isinstance(key, str) else f"[{index!r}]")
        if part_path.startswith(f"{path}._pytree"):  # NNX's own list of the attributes.
            continue
        if key in old and key in new:
            yield from _changes(old[key], new[key], part_path, alignment)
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
    old: NodeSpec, new: NodeSpec, path: str, alignment: _Alignment
) -> Iterator[Change]:
    if new.kind.keyed and old.statics != new.statics:
        old_keys = list(map(paths.key_value, old.statics))
        new_keys = list(map(paths.key_value, new.statics))
        yield Change(f"{path}.keys()", _arrow(old_keys, new_keys), "structure")
        return
    old_children = Place(old, path, paths.split_spec).children()
    new_children = Place(new, path, paths.split_spec).children()
    if new.kind.child_steps is None:
        yield from _sequence_changes(old_children, new_children, path, alignment)
        return
    # It has attributes, which may have changed.
    old_parts = dict(paths.statics_of(old)) | {x.step: x.node for x in old_children}
    new_parts = dict(paths.statics_of(new)) | {x.step: x.node for x in new_children}
    yield from _changes_by_step(
        old_parts, new_parts, path, about="structure", alignment=alignment
    )


def _sequence_changes(
    olds: list[Place], news: list[Place], path: str, alignment: _Alignment
) -> Iterator[Change]:
    """Lines the children at `path` up from both ends, and reports what is between."""

    def are_alike(old: Place, new: Place) -> bool:
        if alignment.skips_landmarks:
            return not any(_changes(old.node, new.node, new.path, alignment))
        return bool(old.node == new.node)

    has_lost_some = len(olds) > len(news)
    blocks = [place for place in olds if has_lost_some and is_block(place.node)]
    if len(olds) != len(news):
        while olds and news and are_alike(olds[0], news[0]):
            if alignment.extra_path.startswith(olds[0].path):
                break
            del olds[0], news[0]
        while olds and news and are_alike(olds[-1], news[-1]):
            del olds[-1], news[-1]
    for old, new in zip(olds, news, strict=False):
        yield from _changes(old.node, new.node, new.path, alignment)
    for place in news[len(olds) :]:
        text = f": {_describe(place.node)} inserted"
        yield Change(place.path, text, "structure", _size(place.node))
    for place in olds[len(news) :]:
        is_module = is_named_by_module(class_of(place.node))
        yield Change(
            place.path,
            text=f": {_describe(place.node)} removed",
            about="structure",
            size=_size(place.node),
            holder="" if is_module else path,
            name=f"block {blocks.index(place)}" if place in blocks else "",
        )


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
