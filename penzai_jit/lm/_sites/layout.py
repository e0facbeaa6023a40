"""Looks a model's sites and parts up by name and block."""

import numbers
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

from ..._base.errors import expect
from ..._tree.places import Place
from .._model.wrappers import transformer_in
from .layers import Site
from .placing import OUTSIDE_BLOCKS, Request, SiteKey, blocks_to_open, with_sites

Blocks: TypeAlias = int | Iterable[int] | None

BLOCK = "block"

_WITHOUT_SITES = {
    pz.nn.Affine,
    pz.nn.LayerNorm,
    pz.nn.Linear,
    pz.nn.NamedEinsum,
    pz.nn.RMSLayerNorm,
    pz.nx.NamedArrayBase,
}


class Layout:
    """A copy of a model with the sites of a request, or else with all its sites.

    Attributes:
        model: The copy, with the model's wrappers and its very variables.
        transformer: The transformer in that.
        blocks: The places of its blocks.
    """

    def __init__(self, model: object, request: Request | None = None) -> None:
        original = transformer_in(model)
        self._original = model
        self._opened: set[int] | None = None  # The blocks with sites, if not all.

        def noting_blocks(count: int) -> Collection[SiteKey]:
            assert request is not None
            keys = request(count)
            self._opened = blocks_to_open(keys)
            return keys

        self.transformer = with_sites(original.node, noting_blocks if request else None)
        self.model = original.root_with(self.transformer)
        self.blocks: list[Place] = []
        self._sites: dict[SiteKey, Place] = {}
        place = Place(self.model)
        for position in original.route:
            place = place.children()[position]
        self._visit(place)

    def _visit(self, place: Place) -> None:
        bases = type(place.node).__mro__  # `issubclass` is slow for abstract classes.
        if Site in bases:
            name = place.node.name
            self._sites[name, self._block_of_next_site(name)] = place
        elif _WITHOUT_SITES.isdisjoint(bases):
            if TransformerBlock in bases:
                self.blocks.append(place)
                if (
                    self._opened is not None
                    and len(self.blocks) - 1 not in self._opened
                ):
                    return
            for child in place.children():
                self._visit(child)

    def _block_of_next_site(self, name: str) -> int | None:
        if name in OUTSIDE_BLOCKS:
            return None
        if name == "resid_pre":  # It stands before its block.
            return len(self.blocks)
        return len(self.blocks) - 1

    def site(self, name: str, block: int | None = None) -> Place:
        """The place of a `Site`."""
        if place := self._sites.get((name, block)):
            return place
        whole = self if self._opened is None else Layout(self._original)
        raise whole._missing(name, block)

    def _missing(self, name: str, block: int | None) -> ValueError:
        names = dict.fromkeys(x for x, _ in self._sites)
        owner = "The model"
        if name in names:
            owner = f"Block {block}"
            names = dict.fromkeys(x for x, index in self._sites if index == block)
        return ValueError(
            f"{owner} has no site {name!r}.\nIts sites are: {', '.join(names)}."
        )

    def values(self, name: str, block: Blocks) -> list[Place]:
        """For each of the blocks, the layer that returns a site's value."""
        keys = keys_of(name, block, len(self.blocks))
        return [last_layer(self.site(*key)) for key in keys]


def keys_of(name: str, block: Blocks, count: int) -> list[SiteKey]:
    expect(isinstance(name, str), "site", 'a name such as "resid_pre"', name)
    if name in OUTSIDE_BLOCKS:
        return [(name, None)]
    return [(name, index) for index in indices(block, count)]


def request_for(names: Iterable[str], block: Blocks) -> Request:
    """The request for some sites in some blocks."""
    return lambda count: [key for x in names for key in keys_of(x, block, count)]


def reusable(block: Blocks) -> Blocks:
    """The same blocks in a form that can be read several times."""
    return list(block) if isinstance(block, Iterator) else block


def last_layer(site: Place) -> Place:
    layers = site.children()[0].children()
    if not layers:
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
    requested = list(block) if is_many else [block]
    forms = "an index, one or more of them in a sequence, or None"
    expect(requested and all(map(is_index, requested)), "block", forms, block)
    for index in requested:
        if not -count <= index < count:
            raise ValueError(
                f"The model has no block {index}.\nIts blocks are 0 to {count - 1}, or "
                f"-{count} to -1."
            )
    chosen = [int(index) % count for index in requested]
    is_distinct = len(set(chosen)) == len(chosen)
    expect(is_distinct, "block", "without repeats", block, error=ValueError)
    return chosen


def check_no_block(name: str, block: Blocks) -> None:
    if block is not None:
        raise ValueError(f"{name!r} is outside the blocks.\nLeave `block` out.")
