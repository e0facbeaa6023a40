"""Which code a trace depends on. A snapshot reads only what that code names."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from . import code
from .stamps import Identity


class Home(NamedTuple):
    """Where some code finds its globals."""

    module: str
    is_importable: bool  # Whether `sys.modules` has those globals under that name.
    is_users: bool


Homes = Mapping[tuple[types.CodeType, Home], None]
"""An ordered set of code."""


@dataclasses.dataclass(frozen=True, eq=False)
class Focus:
    """The code that ran during a trace, or may run when it is differentiated.

    Such code is awake. `focus_on` makes equal ones one object.
    """

    homes: Homes
    packages: frozenset[str] = frozenset()
    """Installed packages that define the model. They are read like the user's code."""
    sinks: frozenset[Identity] | None = None
    """If there are host callbacks, the containers that only they use.

    Their content is ignored, as it changes on every call. All other mutable objects
    then compare by identity too: a callback writes to one list, not to its equals.
    """
    opens_closures: bool = False  # Whether to read the cells of code that is asleep.

    @functools.cached_property
    def awake(self) -> frozenset[types.CodeType]:
        return frozenset(body for body, _ in self.homes)

    @functools.cached_property
    def attributes(self) -> frozenset[str]:
        """Every name by which the code might reach into a class or a module."""
        found = map(code.names_in, self.awake)
        return frozenset().union(*(x.attributes.union(x.globals) for x in found))


NO_CODE = Focus({})
CLOSURES = Focus({}, opens_closures=True)

_focuses = weakref.WeakValueDictionary[object, Focus]()


def focus_on(
    homes: Homes, packages: frozenset[str], sinks: frozenset[Identity] | None
) -> Focus:
    if not homes and sinks is None:
        return NO_CODE
    key = frozenset(homes), packages, sinks
    return _focuses.setdefault(key, Focus(dict(homes), packages, sinks))
