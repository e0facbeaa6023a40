"""Lists the objects that a snapshot has met, and finds each of them again."""

from typing import Any

from .._tree.variables import EffectImpl, Variable
from .libraries import Memo
from .stamps import Location, Origin


class Inventory:
    """What a snapshot has met in the values that it stamped.

    Attributes:
        objects: Each object that has an identity of its own, by where it was first met.
        locations: The reverse of `objects`, by id.
        in_parent: Where the parent finds those of its objects that were met again.
        by_identity: The objects whose stamp is their identity.
        by_equality: The objects whose stamp relies on their own `==`.
        hidden: Variables that only a global, a cell or a static object leads to.
        effects: Changeable V1 effect implementations that are reached that way.
        buffers: The arrays, tensors and tables whose content is hashed.
        memos: The functions under `lru_cache`.
        tracer_origins: The origin of each tracer.
        iterators: The origin of each iterator that does not show its position.
        names_variables: Whether some value leads to a variable of the tree.
        has_arrays: Whether some value leads to an array of any library.
        has_opaque_state: Whether some object keeps its state in C.
    """

    def __init__(self, parent: "Inventory | None") -> None:
        self._parent = parent
        self.objects: dict[Location, object] = {}
        self.locations: dict[int, Location] = {}
        self.in_parent: dict[int, Location] = {}
        self.by_identity: list[object] = []
        self.by_equality: list[object] = []
        self.hidden: list[tuple[Variable, Origin]] = []
        self.effects: list[tuple[EffectImpl, Origin]] = []
        self.buffers: list[tuple[object, Origin]] = []
        self.memos: list[tuple[Memo, Origin]] = []
        self.tracer_origins: list[Origin] = []
        self.iterators: list[Origin] = []
        self.names_variables = False
        self.has_arrays = False
        self.has_opaque_state = False

    @property
    def has_data(self) -> bool:
        """Whether it has met an array or a variable, and so keeps that alive."""
        return bool(self.has_arrays or self.hidden or self.names_variables)

    def locate(self, value: object) -> Location | None:
        """Where this snapshot or one of its parents met `value`."""
        location = self.locations.get(id(value))
        if location is None and self._parent:
            location = self._parent.locate(value)
            if location:
                return location._replace(level=location.level + 1)
        return location

    def fetch(self, location: Location) -> Any:
        """The object at a location, which may come from an equal snapshot."""
        if location.level and self._parent:
            return self._parent.fetch(location._replace(level=location.level - 1))
        return self.objects[location]
