"""Looks a model's sites and parts up by name and block."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

from ..._base.errors import expect
from ..._tree.places import Place
from .._model.wrappers import transformer_in
from .layers import Site
from .placing import with_sites

Blocks: TypeAlias = int | Iterable[int] | None

BLOCK = "block"
OUTSIDE_BLOCKS = "embed", "final_norm", "logits"

_WITHOUT_SITES = (
    *(pz.nn.Affine, pz.nn.LayerNorm, pz.nn.Linear, pz.nn.NamedEinsum),
    *(pz.nn.RMSLayerNorm, pz.nx.NamedArrayBase),
)


class Layout:
    """A copy of a model with its sites.

    Attributes:
        model: The copy, with the model's wrappers and its very variables.
        transformer: The transformer in that.
        blocks: The places of its blocks.
    """

    def __init__(self, model: object) -> None:
        old = transformer_in(model)
        self.transformer = with_sites(old.node)
        self.model = old.root_with(self.transformer)
        self.blocks: list[Place] = []
        self._sites: dict[tuple[str, int | None], Place] = {}
        place = Place(self.model)
        for position in old.route:
            place = place.children()[position]
        self._visit(place)

    def _visit(self, place: Place) -> None:
        cls = type(place.node)
        if issubclass(cls, Site):
            name, count = place.node.name, len(self.blocks)
            index = count if name == "resid_pre" else count - 1
            self._sites[name, None if name in OUTSIDE_BLOCKS else index] = place
        elif not issubclass(cls, _WITHOUT_SITES):
            self.blocks += [place] * issubclass(cls, TransformerBlock)
            for child in place.children():
                self._visit(child)

    def site(self, name: str, block: int | None = None) -> Place:
        """The place of a `Site`."""
        if place := self._sites.get((name, block)):
            return place
        names = dict.fromkeys(x for x, _ in self._sites)
        owner = f"Block {block}" if name in names else "The model"
        if name in names:
            names = dict.fromkeys(x for x, index in self._sites if index == block)
        raise ValueError(
            f"{owner} has no site {name!r}.\nIts sites are: {', '.join(names)}."
        )

    def values(self, name: str, block: Blocks) -> list[Place]:
        """For each of the blocks, the layer that returns a site's value."""
        expect(isinstance(name, str), "site", 'a name such as "resid_pre"', name)
        blocks: Sequence[int | None] = [None]
        if name not in OUTSIDE_BLOCKS:
            blocks = indices(block, len(self.blocks))
        return [last_layer(self.site(name, index)) for index in blocks]


def last_layer(site: Place) -> Place:
    if not (layers := site.children()[0].children()):
        raise ValueError(
            f"The site at {site.path} has had all its layers removed.\nTo take an edit "
            "out, select that edit, or put a `pz.nn.Identity` in its place."
        )
    return layers[-1]


def is_index(block: object) -> bool:
    if isinstance(block, numbers.Integral):
        return not isinstance(block, bool)
    dtype = getattr(block, "dtype", float)
    return getattr(block, "shape", None) == () and np.issubdtype(dtype, np.integer)


def indices(block: Any, count: int) -> list[int]:
    """The blocks that are meant, counted from 0, in the order given."""
    if block is None:
        return list(range(count))
    is_many = isinstance(block, Iterable) and getattr(block, "shape", None) != ()
    given = list(block) if is_many else [block]
    forms = "an index, one or more of them in a sequence, or None"
    expect(given and all(map(is_index, given)), "block", forms, block)
    for index in given:
        if not -count <= index < count:
            raise ValueError(
                f"The model has no block {index}.\nIts blocks are 0 to {count - 1}, or "
                f"-{count} to -1."
            )
    found = [int(index) % count for index in given]
    is_distinct = len(set(found)) == len(found)
    expect(is_distinct, "block", "without repeats", block, "", ValueError)
    return found


def check_no_block(name: str, block: Blocks) -> None:
    if block is not None:
        raise ValueError(f"{name!r} is outside the blocks.\nLeave `block` out.")
