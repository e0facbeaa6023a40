"""The selection that `lm.at` returns."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

from penzai import pz

from ..._base.exports import pickled
from ..._base.fields import static_field
from ..._tools.after import as_layer
from ..._tools.selections import are_of_one_model
from ..._tree.selection import KeyPath, PathSelection, keypaths_of
from .layout import Layout, last_layer
from .names import SiteKey
from .placing import Request


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class SiteSelection(PathSelection):
    """A selection of sites, in a copy of a model that may have no others.

    Attributes:
        sites: The key path of each site that was asked for, with its name and block.
    """

    sites: tuple[tuple[KeyPath, SiteKey], ...] = static_field(default=())

    @classmethod
    def of(cls, layout: Layout, keys: Sequence[SiteKey]) -> Self:
        keypaths = keypaths_of(last_layer(layout.site(*key)) for key in keys)
        sites = tuple(zip(keypaths, keys, strict=True))
        return cls.at_paths(layout.model, keypaths, sites=sites)

    @classmethod
    def aligned(
        cls, selections: Sequence[pz.Selection[Any]]
    ) -> list[pz.Selection[Any]]:
        """The same selections, each in a copy that has the sites of all."""
        ours = [x for x in selections if isinstance(x, SiteSelection)]
        if len(ours) < len(selections):
            return list(selections)
        keys = {key for selection in ours for _, key in selection.sites}
        aligned = [selection._in_copy_with(lambda _: keys) for selection in ours]
        if are_of_one_model(aligned):
            return [*aligned]
        # They may be of copies that had other idle sites to begin with.
        return [selection._in_copy_with(None) for selection in ours]

    def insert_after(self, value: object, and_select: bool = False) -> Any:
        """As Penzai's. A function gets only the side inputs that it names."""
        return super().insert_after(_taking_side_inputs(value), and_select=and_select)

    def insert_before(self, value: object, and_select: bool = False) -> Any:
        """As Penzai's. A function gets only the side inputs that it names."""
        return super().insert_before(_taking_side_inputs(value), and_select=and_select)

    def _in_copy_with(self, request: Request | None) -> Self:
        keys = dict(self.sites)
        layout = Layout(self.deselect(), request)
        return self.of(layout, [keys[keypath] for keypath in self.selected_by_path])


def _taking_side_inputs(layer: object) -> object:
    """What to insert for a layer or a function. A site passes on every side input."""
    if not callable(layer):
        return layer
    try:
        parameters = inspect.signature(layer).parameters.values()
    except (TypeError, ValueError):  # Many built-in functions have no signature.
        return as_layer(layer)
    takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters)
    return layer if takes_all else as_layer(layer)
