"""One call, taken apart: its flat arrays, and the signature that keys its trace."""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .._base import settings
from .._base.aliases import Args, Arrays, EffectMode, Kwargs, OwnRegions, Regions
from .._base.context import Context, current_context
from .._tree import effects, paths
from .._tree.build import Repeats, numbered, repeats_in
from .._tree.flatten import BadLeafError, Flattener, Mode, Numbers, RegionFlattener
from .._tree.nodes import new
from .._tree.patterns import Pattern
from .._tree.places import too_deep
from .._tree.specs import Specs
from .._tree.variables import Variable
from .body import Body, BodySpecs, capture_body
from .foreign_state import byte_count
from .snapshot import Overlap, Snapshot, SnapshotKey
from .stamps import Interned, Origin
from .traced_code import TracedCode

ROOT = ".body"
_REGION = Mode.REGION

Patterns = Sequence[Pattern] | None
"""A pattern for each argument, if their specs can be guessed."""


class ArgumentSpecs(NamedTuple):
    """The spec of each argument, the positional ones first."""

    specs: Specs
    keywords: tuple[str, ...]

    @property
    def positional_count(self) -> int:
        return len(self.specs) - len(self.keywords)

    def roots(self) -> paths.Roots:
        names = paths.argument_names(self.positional_count, self.keywords)
        return list(zip(names, self.specs, strict=True))


class Sharing(NamedTuple):
    """Which of a call's arrays and nodes are one object, as `is` would tell."""

    in_body: Interned[Repeats]
    in_arguments: Repeats
    with_statics: Overlap


class Signature(NamedTuple):
    """Everything that a trace depends on. JAX adds devices and shardings to it."""

    body: Interned[BodySpecs]
    body_statics: SnapshotKey
    arguments: ArgumentSpecs
    argument_statics: SnapshotKey | None
    labels: Hashable
    sharing: Sharing | None
    traced: TracedCode
    context: Context
    extra_key: Hashable


class Call:
    """A body and arguments as flat arrays, variables and statics.

    `snapshot` must run before the signature can be read, and again whenever the
    statics may have changed.
    """

    body_snapshot: Snapshot
    last_snapshot: Snapshot
    """The arguments' snapshot, whose parent is the body's, or else the body's."""

    def __init__(
        self,
        body: Body,
        arrays: Arrays,
        args: Args,
        kwargs: Kwargs,
        *,
        mode: Mode,
        argument_patterns: Patterns = None,
    ) -> None:
        self.body = body
        self.args = args
        self.kwargs = kwargs
        self.extra_key = settings.current()["extra_key"]
        self.context = current_context()
        # The arguments' variables are numbered after the body's.
        known = body.variable_indices
        first = len(body.variables)
        if mode is _REGION:
            flat: Flattener = RegionFlattener(known, first, lambda: body.numbers)
        else:
            flat = Flattener(known, first, mode)
        self.flat = flat
        values = (*args, *kwargs.values()) if kwargs else args
        if argument_patterns and len(argument_patterns) == len(values):
            specs = tuple(map(flat.expecting, argument_patterns, values))
        else:
            specs = tuple(map(flat.tree, values))
        self.arguments = new(ArgumentSpecs, (specs, (*kwargs,)))
        self.arrays = (*arrays, *flat.arrays)

    def snapshot(self, traced: TracedCode) -> None:
        """Keys the statics by what this code reads of them."""
        body = self.body
        flat = self.flat
        snapshot = body.current_snapshot(traced)
        if flat.statics or flat.kinds:
            indices = body.variable_indices
            if flat.variables:
                indices = indices | flat.indices
                if any(id(var) in indices for var, _ in snapshot.hidden):
                    snapshot = body.new_snapshot(traced, indices)
            specs = self.arguments.specs
            self.last_snapshot = body.argument_snapshot(flat, specs, indices, snapshot)
        else:
            self.last_snapshot = snapshot
        self.body_snapshot = snapshot

    def snapshots(self) -> list[Snapshot]:
        """The arguments' snapshot if there is one, then the body's."""
        first = self.body_snapshot
        last = self.last_snapshot
        return [first] if last is first else [last, first]

    def runs_user_code(self) -> bool:
        return self.body_snapshot.runs_user_code or self.last_snapshot.runs_user_code

    def signature(self, with_labels: bool) -> Signature:
        """The call's key, with its labels or with only the pattern of equal ones."""
        body = self.body
        labels = self.flat.labels
        label_key: Hashable
        first = self.body_snapshot
        last = self.last_snapshot
        if with_labels:
            if labels or first.reaches_nodes or last.reaches_nodes:
                label_key = (body.labels, tuple(labels))
            else:
                label_key = (body.readable_labels, ())
        elif labels:
            pattern = [body.label_numbers.get(x, ~labels.index(x)) for x in labels]
            label_key = (body.label_pattern, tuple(pattern))
        else:
            label_key = (body.label_pattern, ())
        fields = (
            body.key,
            first.key,
            self.arguments,
            None if last is first else last.key,
            label_key,
            self.sharing(),
            first.traced,
            self.context,
            self.extra_key,
        )
        return new(Signature, fields)

    def sharing(self) -> Sharing | None:
        """Which objects are one, or None for stock code, which never tests identity."""
        body = self.body
        objects = self.flat.objects
        first = self.body_snapshot
        last = self.last_snapshot
        if not (first.runs_user_code or last.runs_user_code or body.is_translated):
            return None
        overlap = last.body_overlap
        if overlap is None:
            overlap = last.body_overlap = self._overlap(body.numbers, start=0)
        ids = set(map(id, objects))
        start = len(body.objects)
        if not first.locations.keys().isdisjoint(ids) or (
            last is not first and not last.locations.keys().isdisjoint(ids)
        ):
            overlap += self._overlap(numbered(objects), start)
        repeats = repeats_in(objects, body.numbers, start, ids)
        return new(Sharing, (body.repeats, repeats, overlap))

    def _overlap(self, numbers: Numbers, start: int) -> Overlap:
        """The numbered objects that the snapshots have met, counted from `start`."""
        pairs = [
            (start + numbers[key], snapshot.locations[key]._replace(level=level))
            for level, snapshot in enumerate(self.snapshots())
            for key in snapshot.locations.keys() & numbers.keys()
        ]
        return tuple(sorted(pairs, key=lambda pair: pair[0]))

    def objects(self) -> list[object]:
        """Each array and node of the body and the arguments, after its own parts."""
        return self.body.objects + self.flat.objects

    def roots(self, path: str) -> paths.Roots:
        return [*self.body.key.value.roots(path), *self.arguments.roots()]

    def describe(self, origin: Origin, path: str) -> str:
        """Words for an origin. The arguments' statics are numbered after the body's."""
        if isinstance(origin, str):
            return origin
        return f"the static value at {paths.static_paths(self.roots(path))[origin]}"

    def describe_object(self, node: object, path: str) -> str:
        places = paths.places_in_call(path, self.body.tree, self.args, self.kwargs)
        where = next((f" at {x.path}" for x in places if x.node is node), "")
        return f"the {type(node).__name__}{where}"

    def hashed_bytes(self) -> collections.Counter[Origin]:
        """How much data the snapshots hash on each call, by origin."""
        sizes = collections.Counter[Origin]()
        for snapshot in self.snapshots():
            for buffer, origin in snapshot.buffers:
                sizes[self.origin_in(snapshot, origin)] += byte_count(buffer)
        return sizes

    def origin_in(self, snapshot: Snapshot, origin: Origin) -> Origin:
        """An origin in one of the call's snapshots, as `describe` takes it."""
        if isinstance(origin, int) and snapshot is not self.body_snapshot:
            return origin + len(self.body.statics)
        return origin

    def classes(self) -> list[type]:
        return self.body.classes + [kind.cls for kind in self.flat.kinds]

    def variables(self) -> list[Variable]:
        return self.body.variables + self.flat.variables

    def variable(self, number: int) -> Variable:
        own = self.body.variables
        if number < len(own):
            return own[number]
        return self.flat.variables[number - len(own)]


def check_callable(body: object, path: str) -> None:
    if not callable(body):
        raise TypeError(
            f"{path} must be callable, but it is a {type(body).__name__}.\nWrap the "
            "layer or function itself and call the wrapper: `pj.Jitted(layer)(x)`."
        )


def capture(
    tree: object,
    regions: Regions | OwnRegions,
    args: Args,
    kwargs: Kwargs,
    *,
    path: str = ROOT,
    mode: Mode = Mode.CALL,
    effect_mode: EffectMode = "carry",
    known_body: Body | None = None,
    keeps_body: bool = False,
    argument_patterns: Patterns = None,
    body_pattern: Pattern | None = None,
) -> Call:
    """Captures a call of `tree`, reusing `known_body` if that is current."""
    try:
        body = known_body
        arrays = body.checker.arrays() if body and body.checker.is_current() else None
        if body is None or arrays is None:
            check_callable(tree, path)
            body, arrays = capture_body(
                tree, regions, mode, is_kept=keeps_body, likely=body_pattern
            )
        call = Call(
            body, arrays, args, kwargs, mode=mode, argument_patterns=argument_patterns
        )
    except BadLeafError as bad:
        places = paths.places_in_call(path, tree, args, kwargs)
        leaf_paths = (place.path for place in places if place.node is bad.leaf)
        raise bad.explain(next(leaf_paths, path)) from None
    except RecursionError:
        raise too_deep(paths.roots_of_call(path, tree, args, kwargs)) from None
    if body.effects or call.flat.effects:
        places = paths.places_in_call(path, tree, args, kwargs)
        effects.check(body.effects + call.flat.effects, effect_mode, places)
    return call
