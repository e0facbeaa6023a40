"""The code that ran during a trace, and what that code can have read.

A snapshot leaves out what the code cannot have read, so that a change to it costs no
trace. Names are matched across all of the code, whichever object they belong to. That
errs on the safe side: if any function reads `.alpha`, every `alpha` counts as read.
"""

import collections
import dataclasses
import functools
import types
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from .._tree.specs import atom
from . import bytecode, code
from .bytecode import CALL, SET_ATTRIBUTE, STORE, UPDATE, WHOLE, Use, Uses
from .frameworks import Framework, loaded, of_module
from .stamps import Identity

PASSED_ON: Uses = frozenset({WHOLE})
"""The uses of a value that reaches the code under a name that we do not know."""

DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_DATA = (*DICTS, list, set, collections.deque, np.ndarray)
WRITING_METHODS = ("add", "append", "appendleft", "clear", "extend", "insert", "update")
_WRITES = {STORE[0], UPDATE[0], *(f".{name}" for name in WRITING_METHODS)}
# With these, code can read an attribute whose name it does not spell out.
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "getmembers", "asdict"}
_REFLECTION |= {"astuple", "globals", "locals", "eval"}
# These take in all the attributes of an object that is passed to them.
_COPYING = {"copy", "deepcopy", "replace", "dumps", "dump", "dir", "fields"}
_FORMATTING = {"repr", "str", "format"}
# JAX and NumPy read these from any object, and we do not watch their code.
_DUCK_TYPING = dict.fromkeys(("shape", "dtype", "ndim", "size"), PASSED_ON)


class Home(NamedTuple):
    """The module in which some code finds its globals."""

    module: str
    is_importable: bool  # Whether `sys.modules` has those globals under that name.
    is_users: bool


Functions = Mapping[tuple[types.CodeType, Home], None]
"""An ordered set of code objects, each with its module."""


@dataclasses.dataclass(frozen=True, eq=False)
class TracedCode:
    """The functions that a trace depends on. Compared by identity: use `interned`."""

    functions: Functions
    packages: frozenset[str] = frozenset()
    """Installed packages that define the model. They are read like the user's code."""
    sinks: frozenset[Identity] | None = None
    """If there are host callbacks, the containers that only the callbacks use.

    Their content is ignored, as it changes on every call. All other mutable objects
    then compare by identity too: a callback writes to one list, not to its equals.
    """
    is_guessed: bool = False  # Whether other code may have run without our knowing.
    counts_writes: bool = False
    """Whether what the code only writes is keyed too, as it must be for a block.

    A block that sets a flag which is already set seems to have no side effect. Its
    trace may stand for another block only while the flag still has that value.
    """
    opens_closures: bool = False  # Whether to read the cells of every function.
    environment: frozenset[str | None] = frozenset()
    """The environment variables that the code has read. None stands for all."""

    def interned(self) -> "TracedCode":
        """The one instance that stands for all that are equal to this one."""
        if not self.functions and self.sinks is None:
            return NO_CODE
        key = (
            frozenset(self.functions),
            self.packages,
            self.sinks,
            self.is_guessed,
            self.counts_writes,
            self.environment,
        )
        return _interned.setdefault(key, self)

    def follows(self, home: Home) -> bool:
        """Whether a module's code is the user's, or is read as if it were."""
        return home.is_users or code.package_of(home.module) in self.packages

    def follows_class(self, cls: type) -> bool:
        is_packaged = code.package_of(cls.__module__) in self.packages
        return is_packaged or code.is_user_class(cls)

    def follows_function(self, function: types.FunctionType) -> bool:
        package = code.package_of(function.__globals__.get("__name__"))
        return package in self.packages or code.is_user_namespace(function.__globals__)

    @functools.cached_property
    def code_objects(self) -> frozenset[types.CodeType]:
        return frozenset(body for body, _ in self.functions)

    @functools.cached_property
    def frameworks(self) -> list[Framework]:
        """The libraries with interceptors or modes, some of whose code has run."""
        owners = {of_module(home.module) for _, home in self.functions}
        return [framework for framework in loaded() if framework in owners]

    @functools.cached_property
    def uses(self) -> Mapping[str, Uses]:
        """What the code does with each name of a global, a cell or an attribute."""
        merged = dict(_DUCK_TYPING) if self.functions else {}
        for body in self.code_objects:
            for name, uses in bytecode.names_in(body).uses.items():
                merged[name] = merged.get(name, uses) | uses
        return merged

    @functools.cached_property
    def reflects(self) -> bool:
        """Whether the user's code may read attributes that it does not name."""
        followed = (body for body, home in self.functions if self.follows(home))
        return self.is_guessed or uses_reflection(followed)

    @functools.cached_property
    def _names_all_reads(self) -> bool:
        """Whether an object that is passed around is read only by named attributes."""
        is_all_ours = all(self.follows(home) for _, home in self.functions)
        return is_all_ours and not self.reflects and _COPYING.isdisjoint(self.uses)

    @functools.cached_property
    def _compares_or_formats(self) -> bool:
        """Whether the code may compare or format an object.

        A `SimpleNamespace` does both in C, where no name shows what is read.
        """
        if not _FORMATTING.isdisjoint(self.uses):
            return True
        return any(bytecode.names_in(x).compares_or_formats for x in self.code_objects)

    def may_read(self, attribute: str) -> bool:
        """Whether the code may have read this attribute of any object."""
        followed = (body for body, home in self.functions if self.follows(home))
        takes_in_objects = any(
            names.compares_or_formats or names.uses.keys() & (_COPYING | _FORMATTING)
            for names in map(bytecode.names_in, followed)
        )
        return takes_in_objects or self.reflects or attribute in self.uses

    def uses_of(self, name: str | None, *, is_field: bool = False) -> Uses | None:
        """What is done with the value called `name`. None means all of it is read."""
        if not self.functions:  # Before a trace, nothing is known to be unread.
            return None
        may_be_unnamed = self.reflects if is_field else "globals" in self.uses
        if not name or may_be_unnamed:
            return PASSED_ON
        return self.uses.get(name, frozenset())

    def is_unread(self, value: object, uses: Uses | None) -> bool:
        """Whether the uses at most write to `value`, as `log.append(x)` does."""
        if uses is None or WHOLE in uses or (uses and self.counts_writes):
            return False
        # A call of a list or a number is that of another object with the same name.
        others = uses - ({STORE} if callable(value) else {STORE, CALL})
        return all(_only_writes(value, use) for use in others)

    def can_skip(self, value: object, uses: Uses | None) -> bool:
        """Whether even its identity is irrelevant, which it is not to a callback."""
        return self.is_unread(value, uses) and (self.sinks is None or bool(atom(value)))

    def attributes_read(
        self, cls: type, state: Mapping[str, object], uses: Uses | None
    ) -> list[str] | None:
        """Which of an object's attributes the code can read, or None for all."""
        if uses is None:
            return None
        direct = direct_attributes(uses - {STORE, SET_ATTRIBUTE})
        if direct is not None and direct <= state.keys():  # No method gets the object.
            if self.counts_writes and SET_ATTRIBUTE in uses:
                direct |= state.keys() & self.uses.keys()
            return sorted(direct)
        is_hidden = is_namespace(cls) and self._compares_or_formats
        if is_plain(cls) and self._names_all_reads and not is_hidden:
            return sorted(x for x in state if x in self.uses or x.startswith("__"))
        return None


NO_CODE = TracedCode({})
ALL_CLOSURES = TracedCode({}, opens_closures=True)

_interned = weakref.WeakValueDictionary[object, TracedCode]()


def is_namespace(cls: type) -> bool:
    return any(x.__name__ in ("SimpleNamespace", "Namespace") for x in cls.__mro__)


def is_plain(cls: type) -> bool:
    """Whether no library has a part in the class, and so may read its attributes."""
    is_users = all(map(code.is_user_class, cls.__mro__[:-1]))
    return (is_users or is_namespace(cls)) and not jax.tree_util.is_tree_node(cls)


def uses_reflection(bodies: Iterable[types.CodeType]) -> bool:
    return any(not _REFLECTION.isdisjoint(bytecode.names_in(x).uses) for x in bodies)


def direct_attributes(uses: Uses) -> set[str] | None:
    """The attributes that the uses read, or None if they do anything else."""
    steps = [use[0] if use else None for use in uses]
    names = [x[1:] for x in steps if isinstance(x, str) and x.startswith(".")]
    return set(names) if len(names) == len(steps) else None


def items_read(uses: Uses) -> dict[Hashable, Uses] | None:
    """The uses of each key of a dict, or None unless all its keys are constants."""
    uses_by_key: dict[Hashable, Uses] = {}
    for use in sorted(uses - {STORE, CALL}, key=repr):
        if use[:1] == (".get",):
            use = use[1:]
        if not (use and isinstance(use[0], tuple)):
            return None
        (key,) = use[0]
        uses_by_key[key] = uses_by_key.get(key, frozenset()) | {use[1:]}
    return uses_by_key


def _only_writes(value: Any, use: Use) -> bool:
    """Whether a use writes to a value and reads nothing of it.

    Only built-in data is known to do nothing else on `append` or `+=`.
    """
    is_number = bool(atom(value)) or isinstance(value, (np.generic, jax.Array))
    if not (use and use[-1] in _WRITES and (is_number or type(value) in _DATA)):
        return False
    if len(use) == 1 or use[1:] == STORE or is_number or type(value) is np.ndarray:
        return True
    items = list(value.values() if isinstance(value, dict) else value)
    return all(_only_writes(item, use[1:]) for item in items)
