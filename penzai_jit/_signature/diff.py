"""Says in words how two signatures differ."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._base.context import Context
from .._tree import paths
from .._tree.specs import (
    ALIAS,
    ARRAY,
    ATOM,
    BUFFER,
    FLOAT,
    GROUP,
    IDENTITY,
    NAMED,
    NODE,
    SAME,
    VARIABLE,
    VIEW,
    Key,
    Spec,
    float_value,
)
from .call import Signature

_ARRAYS = (ARRAY, NAMED, VIEW)
_SWITCHES = {"jax_enable_x64": "64-bit mode"}


@dataclasses.dataclass(frozen=True)
class Change:
    """One difference.

    Attributes:
        about: "static", "float", "array", "structure", "sharing" or "other".
    """

    path: str
    text: str
    about: str

    def __str__(self) -> str:
        return f"{self.path}{self.text}"


def changes(old: Signature, new: Signature, path: str) -> list[Change]:
    """What differs between two calls of the layer at `path`."""
    found = list(_context_changes(old.context, new.context))
    (old_body, old_regions), (new_body, new_regions) = old.body.value, new.body.value
    found += _part_changes(
        [(path, old_body), ("regions", old_regions)],
        [(path, new_body), ("regions", new_regions)],
        old.body_statics,
        new.body_statics,
    )
    if old.arguments[:2] == new.arguments[:2]:
        found += _part_changes(
            old.argument_roots(),
            new.argument_roots(),
            old.argument_statics,
            new.argument_statics,
        )
    else:
        text = f": {_call_form(old)} -> {_call_form(new)}"
        found.append(Change("arguments", text, "structure"))
    if old.extra_key != new.extra_key:
        found.append(Change("extra_key", _arrow(old.extra_key, new.extra_key), "other"))

    # An insertion renumbers what follows it, so these say little beside anything else.
    telling = [change for change in found if change.about != "sharing"]
    if not found and old.labels != new.labels:
        text = ": labels or group names differ, and its code may read them"
        return [Change(path, text, "other")]
    return telling or found


def _call_form(signature: Signature) -> str:
    count, keywords, _ = signature.arguments
    return "(" + ", ".join(["_"] * count + [f"{name}=_" for name in keywords]) + ")"


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _arrow(old: Any, new: Any) -> str:
    return f": {_short(old)} -> {_short(new)}"


def _context_changes(old: Context, new: Context) -> Iterator[Change]:
    if old is new:
        return
    names = [name for name, v in new.settings.items() if old.settings.get(name) != v]
    for name in names:
        value = new.settings[name]
        if name in _SWITCHES:
            yield Change(
                _SWITCHES[name], f" turned {'on' if value else 'off'}", "other"
            )
        else:
            yield Change(name, _arrow(old.settings.get(name), value), "other")
    if not names:
        text = " changed: a mesh, a mapped axis or `jax.clear_caches()`"
        yield Change("JAX's context", text, "other")


def _part_changes(
    old_roots: list[paths.Root],
    new_roots: list[paths.Root],
    old_statics: Key | None,
    new_statics: Key | None,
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
    for source, token in new_statics.value if new_statics else ():
        if old_entries.get(source, token) == token:
            continue
        if isinstance(source, str):
            found += _changes(old_entries[source], token, source)
        elif aligned:
            static_paths = static_paths or paths.static_paths(new_roots)
            found += _changes(old_entries[source], token, static_paths[source])
    if not found:
        text = ": the globals or attributes that its code names have changed"
        found.append(Change(new_roots[0][0] if new_roots else "", text, "other"))
    return found


def _describe(token: Spec) -> str:
    tag = token[0]
    if tag is ATOM:
        return _short(token[2])
    if tag is FLOAT:
        return repr(float_value(token))
    if tag is NODE or tag is VARIABLE:
        return token[1].cls.__name__
    if tag in _ARRAYS:
        return ("" if tag is ARRAY else "named ") + token[1].str_short()
    if tag is IDENTITY:
        return f"a {token[1].type_name}"
    if tag is BUFFER:
        if token[2]:
            return f"NumPy {token[1]}{list(token[2])}"
        return repr(np.frombuffer(token[3], token[1])[0])
    if tag is GROUP and isinstance(token[1], type):
        return f"a {token[1].__name__} of {len(token[3])}"
    return "an object"


def _changes(old: Spec, new: Spec, path: str) -> Iterator[Change]:
    if old == new:
        return
    tag = new[0]
    if {old[0], tag} & {ALIAS, SAME}:
        yield Change(path, ": shared with other places than before", "sharing")
    elif old[0] in _ARRAYS and tag in _ARRAYS:
        yield from _array_changes(old, new, path)
    elif tag is old[0] and tag in (NODE, VARIABLE) and old[1] is new[1]:
        yield from _node_changes(old, new, path)
    elif tag is old[0] is GROUP and old[1:3] == new[1:3] and len(old[3]) == len(new[3]):
        steps = new[2] or range(len(new[3]))
        for step, before, after in zip(steps, old[3], new[3], strict=True):
            if not isinstance(step, str):
                step = f"[{step if isinstance(step, int) else paths.key_value(step)!r}]"
            yield from _changes(before, after, path + step)
    else:
        before, after = _describe(old), _describe(new)
        in_spec = {old[0], tag} - {ATOM, FLOAT, GROUP, IDENTITY, BUFFER}
        about = "structure" if in_spec else "static"
        if tag is old[0] is FLOAT:
            about = "float"
        if before != after:
            yield Change(path, f": {before} -> {after}", about)
        elif tag is NODE:
            yield Change(path, f": {after} was redefined", about)
        else:
            verb = "was replaced" if tag is IDENTITY else "changed"
            yield Change(path, f": {after} that {verb}", about)


def _node_changes(old: Spec, new: Spec, path: str) -> Iterator[Change]:
    (old_meta, old_children), (meta, children) = map(paths.spec_parts, (old, new))
    if new[1].keyed and old[2] != new[2]:
        keys = ([paths.key_value(key) for key in spec[2]] for spec in (old, new))
        yield Change(f"{path}.keys()", _arrow(*keys), "structure")
        return
    for (_, before), (step, after) in zip(old_meta, meta, strict=True):
        yield from _changes(before, after, path + step)
    if len(children) != len(old_children):
        # Line the two up from both ends, and report what is left in the middle.
        while children and old_children and children[0][1] == old_children[0][1]:
            del children[0], old_children[0]
        while children and old_children and children[-1][1] == old_children[-1][1]:
            del children[-1], old_children[-1]
    for (_, before), (step, after) in zip(old_children, children, strict=False):
        yield from _changes(before, after, path + step)
    for step, spec in children[len(old_children) :]:
        yield Change(path + step, f": {_describe(spec)} inserted", "structure")
    for step, spec in old_children[len(children) :]:
        yield Change(path + step, f": {_describe(spec)} removed", "structure")


def _axes(spec: Spec) -> dict[str, int]:
    if spec[0] is VIEW:
        return {name: spec[2][index] for name, index in spec[4]}
    return dict(spec[2]) if spec[0] is NAMED else {}


def _array_changes(old: Spec, new: Spec, path: str) -> Iterator[Change]:
    before, after = old[1], new[1]
    old_axes, axes = _axes(old), _axes(new)
    texts = []
    if old_axes.keys() != axes.keys():
        texts.append(" axes" + _arrow(tuple(old_axes), tuple(axes)))
    elif old_axes != axes:
        texts += [
            f" axis {name}" + _arrow(old_axes[name], size)
            for name, size in axes.items()
            if old_axes[name] != size
        ]
    elif (old[0], *old[2:]) != (new[0], *new[2:]):
        texts.append(" axis order" + _arrow(tuple(old_axes), tuple(axes)))
    elif before.shape != after.shape:
        texts.append(" shape" + _arrow(before.shape, after.shape))
    if before.dtype != after.dtype:
        texts.append(f" dtype: {before.dtype} -> {after.dtype}")
    elif before.weak_type != after.weak_type:
        texts.append(" weak type" + _arrow(before.weak_type, after.weak_type))
    for text in texts or [" sharding" + _arrow(before.sharding, after.sharding)]:
        yield Change(path, text, "array")
