"""The capture of one call: a body, its arguments and the signature of the two."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from .._base.context import Context, current_context
from .._tree import effects, paths
from .._tree.flatten import BadLeafError, Flattener, Mode
from .._tree.specs import Key, Source, Spec
from .body import Body
from .search import Callbacks
from .snapshot import Snapshot

ROOT = ".body"

Arguments = tuple[int, tuple[str, ...], tuple[Spec, ...]]
"""How many are positional, the keywords of the rest, and the spec of each."""


class Signature(NamedTuple):
    """Everything that a trace depends on. JAX adds devices and shardings to it."""

    body: Key
    body_statics: Key
    arguments: Arguments
    argument_statics: Key | None
    labels: tuple[Key, tuple[Any, ...]]
    context: Context
    extra_key: Hashable

    def argument_roots(self) -> list[paths.Root]:
        count, keywords, specs = self.arguments
        return list(zip(paths.argument_names(count, keywords), specs, strict=True))


class Call:
    """A body and arguments as flat arrays, variables and statics.

    `snapshot` must run before the signature can be read, and again whenever the
    statics may have changed.
    """

    __slots__ = (
        "args",
        "arguments",
        "arrays",
        "body",
        "body_snapshot",
        "context",
        "extra_key",
        "flat",
        "kwargs",
        "last_snapshot",
    )

    body_snapshot: Snapshot
    last_snapshot: Snapshot
    """The arguments' snapshot, whose parent is the body's, or else the body's."""

    def __init__(
        self,
        body: Body,
        body_arrays: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        extra_key: Hashable,
        mode: Mode = Mode.CALL,
    ) -> None:
        self.body, self.args, self.kwargs = body, args, kwargs
        self.extra_key = extra_key
        self.context = current_context()
        flat = self.flat = Flattener(body.variable_indices, len(body.variables), mode)
        values = (*args, *kwargs.values()) if kwargs else args
        self.arguments = (len(args), tuple(kwargs), tuple(map(flat.tree, values)))
        self.arrays = (*body_arrays, *flat.arrays)

    def snapshot(self, callbacks: Callbacks | None) -> None:
        body, flat = self.body, self.flat
        snapshot = body.current_snapshot(callbacks)
        if flat.statics or flat.kinds:
            indices = body.variable_indices
            if flat.variables:
                indices = indices | flat.indices
                if any(id(var) in indices for var, _ in snapshot.hidden):
                    snapshot = Snapshot(body.statics, body.classes, indices, callbacks)
            self.last_snapshot = body.argument_snapshot(flat, indices, snapshot)
        else:
            self.last_snapshot = snapshot
        self.body_snapshot = snapshot

    def snapshots(self) -> list[Snapshot]:
        """The arguments' snapshot if there is one, then the body's."""
        last, first = self.last_snapshot, self.body_snapshot
        return [first] if last is first else [last, first]

    def runs_user_code(self) -> bool:
        return self.body_snapshot.runs_user_code or self.last_snapshot.runs_user_code

    def signature(self, with_labels: bool) -> Signature:
        """With the labels themselves, or with only the pattern of which are equal."""
        body, labels = self.body, self.flat.labels
        if with_labels:
            label_key = (body.labels, tuple(labels))
        elif labels:
            pattern = [body.label_numbers.get(x, ~labels.index(x)) for x in labels]
            label_key = (body.label_pattern, tuple(pattern))
        else:
            label_key = (body.label_pattern, ())
        last, first = self.last_snapshot, self.body_snapshot
        return Signature(
            body.key,
            first.key,
            self.arguments,
            None if last is first else last.key,
            label_key,
            self.context,
            self.extra_key,
        )

    def describe(self, snapshot: Snapshot, source: Source, path: str) -> str:
        """Words for a source of one of our snapshots, if the body is at `path`."""
        if isinstance(source, str):
            return source
        roots = [(path, self.body.spec), ("regions", self.body.key.value[1])]
        if snapshot is not self.body_snapshot:
            roots = self.signature(with_labels=True).argument_roots()
        return f"the static value at {paths.static_paths(roots)[source]}"

    def variables(self) -> list[Any]:
        return self.body.variables + self.flat.variables


def check_callable(body: Any, path: str) -> None:
    if not callable(body):
        raise TypeError(
            f"{path} must be callable, but it is a {type(body).__name__}.\nWrap the "
            "layer or function itself and call the wrapper: `pj.Jitted(layer)(x)`."
        )


def capture(
    tree: Any,
    regions: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    extra_key: Hashable,
    path: str = ROOT,
    *,
    known: Body | None = None,
    mode: Mode = Mode.CALL,
    effect_mode: str = "carry",
) -> Call:
    """Captures a call of `tree`, reusing the `known` capture if that is current."""
    try:
        body = known
        arrays = body.arrays() if body and body.is_current() else None
        if body is None or arrays is None:
            check_callable(tree, path)
            body, arrays = Body.capture(tree, regions, mode)
        call = Call(body, arrays, args, kwargs, extra_key, mode)
    except BadLeafError as bad:
        places = paths.places_in_call(path, tree, args, kwargs)
        found = (place.path for place in places if place.node is bad.leaf)
        raise bad.explain(next(found, path)) from None
    if body.effects or call.flat.effects:
        places = paths.places_in_call(path, tree, args, kwargs)
        effects.check(body.effects + call.flat.effects, effect_mode, places)
    return call
