"""The selection that `lm.at` returns."""

from collections.abc import Sequence
from typing import Any, Self

from penzai import pz

from ..._base.exports import pickled
from ..._base.fields import static_field
from ..._tools.selections import are_of_one_model
from ..._tree.selection import KeyPath, PathSelection, keypaths_of
from .layout import Layout, last_layer
from .placing import Request, SiteKey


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

    def _in_copy_with(self, request: Request | None) -> Self:
        keys = dict(self.sites)
        layout = Layout(self.deselect(), request)
        return self.of(layout, [keys[keypath] for keypath in self.selected_by_path])
