"""What a trace did besides returning and writing variables, and what that entails."""

import functools
from collections.abc import Iterator

from .._base.tracebacks import warn
from .._graph.graph import Graph
from .._signature.call import Call
from .._signature.snapshot import holds_tracer
from .._tree import paths
from .._tree.flatten import is_array
from .._tree.places import Place
from .._tree.variables import is_variable
from .callbacks import HostCode
from .journal import Journal
from .sandbox import Aftermath

_RECORDERS = """\
To record a value on every call, insert `pj.FromNumpy(seen.append)` or Penzai's \
`SaveIntermediate`."""
_LEFT_TRACER = f"""\
left a traced value in {{}}. Its Python code runs only while it is traced, and a \
tracer has no numbers.
{_RECORDERS}"""
_CACHED_TRACER = """\
left a traced value in the cache of {}. No later call could use that, so the cache has \
been emptied.
Build the value with NumPy, or inside `with jax.ensure_compile_time_eval():`."""
_EDITED_COPY = f"""\
edits {{}}. It is traced on a copy, so yours is unchanged.
Return it, or keep state in a variable. {_RECORDERS}"""
_REBOUND = """\
has a derivative rule that closes over the variable {}, which is assigned more than \
once. Rules run after the trace, so each sees the last value, and gradients may differ \
from eager ones.
Make the rule in a function of its own, which takes that value as an argument."""
_WRITTEN_BY_CALLBACK = """\
has a callback that writes to {}, so every call of it is traced anew.
Keep that in a static field or a global."""


class SideEffects:
    """Those of one attempt at a trace, for the body at `path`."""

    def __init__(
        self, call: Call, after: Aftermath, journal: Journal, graph: Graph, path: str
    ) -> None:
        self._call, self._after, self._journal, self._path = call, after, journal, path
        self.changes = journal.changes()  # To the user's own objects.
        self._leaks = [entry for entry in self.changes if entry.gained_tracer()]
        self._memos = journal.ledger.empty_leaky_memos()
        targets = HostCode(graph.traits.callbacks).targets()
        self.targets = [after.copies[id(x)] for x in targets if id(x) in after.copies]
        """The places of the copies that a callback writes to."""

    def first_change(self) -> str:
        return f"changes {self._journal.describe(self.changes[0].origin, self._path)}"

    def obstacle(self) -> str | None:
        """Why a region's caller would not see what it sees without the region."""
        for origin in [*(entry.origin for entry in self._leaks), *self._memos]:
            where = self._journal.describe(origin, self._path)
            return f"stores a traced array in {where}"
        for name in self._journal.rebound:
            return f"has a rule that closes over {name}"  # Its parent will warn.
        for place in self._after.edited:
            return f"edits {self._describe(place)}, which its caller can see"
        for place in self.targets:
            return f"has a callback that writes to {self._describe(place)}"
        if (sharing := self._call.sharing()) and sharing.with_statics:
            return "is given an object that it can also reach by a global or closure"
        return None

    def pins(self) -> set[int]:
        """The places of the objects that must be traced as themselves, not as copies.

        Code that can reach an original might compare it with the copy.
        """
        call, sharing = self._call, self._call.sharing()
        found, objects = set(self.targets), call.objects()
        for place, _ in sharing.with_statics if sharing else ():
            leaves = [leaf.node for leaf in Place(objects[place]).leaves()]
            is_weight = place < len(call.body.objects) and any(map(is_array, leaves))
            if not (is_weight or any(map(is_variable, leaves))):
                found.add(place)
        return found

    def warn(self) -> None:
        for message in dict.fromkeys(self._warnings()):
            warn(f"The layer at {self._path} {message}")

    def _warnings(self) -> Iterator[str]:
        describe = functools.partial(self._journal.describe, path=self._path)
        for entry in self._leaks:
            if not holds_tracer(entry.old):  # Or else this has been said before.
                yield _LEFT_TRACER.format(describe(entry.origin))
        yield from map(_REBOUND.format, self._journal.rebound)
        yield from map(_CACHED_TRACER.format, map(describe, self._memos))
        yield from map(_EDITED_COPY.format, map(self._describe, self._after.lost))

    def warn_of_targets(self) -> None:
        for where in map(self._describe, self.targets):
            warn(f"The layer at {self._path} {_WRITTEN_BY_CALLBACK.format(where)}")

    def _describe(self, place: int) -> str:
        call, node = self._call, self._call.objects()[place]
        places = paths.places_in_call(
            self._path, call.body.tree, call.args, call.kwargs
        )
        found = next((f" at {x.path}" for x in places if x.node is node), "")
        return f"the {type(node).__name__}{found}"
