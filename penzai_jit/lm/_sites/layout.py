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
from .layers import Mark, Site
from .missing import why_missing
from .names import BETWEEN_BLOCKS, BUILT_IN, OUTSIDE_BLOCKS, SiteKey, short_name
from .placing import Request, with_sites
from .roles import is_ending_weight

Blocks: TypeAlias = int | Iterable[int] | None

BLOCK = "block"

_WITHOUT_SITES = {pz.nn.Linear, pz.nn.NamedEinsum, pz.nx.NamedArrayBase}

_AMBIGUOUS = """\
{owner} has {count} sites that are called {name!r}.
{fix}"""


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
        self._searched: set[int | None] | None = None  # The blocks to look in, or all.

        def noting_blocks(count: int) -> Collection[SiteKey]:
            assert request is not None
            keys = request(count)
            self._searched = {i for name, i in keys if name not in BETWEEN_BLOCKS}
            return keys

        self.transformer = with_sites(original.node, noting_blocks if request else None)
        self.model = original.root_with(self.transformer)
        self.blocks: list[Place] = []
        self._sites: dict[SiteKey, list[Place]] = {}
        self._current_block: int | None = None  # During the search.
        place = Place(self.model)
        for position in original.route:
            place = place.children()[position]
        self._visit(place)

    def _visit(self, place: Place) -> None:
        bases = type(place.node).__mro__  # `issubclass` is slow for abstract classes.
        if Site in bases:
            self._add(place)
            return
        if TransformerBlock in bases:
            self._current_block = len(self.blocks)
            self.blocks.append(place)
            if self._searched is not None and self._current_block not in self._searched:
                return
        if _WITHOUT_SITES.isdisjoint(bases):
            for child in place.children():
                self._visit(child)
        elif is_ending_weight(place.node):
            self._current_block = None

    def _add(self, site: Place) -> None:
        """Notes a site, and the marks among its edits."""
        name = site.node.name
        block = self._current_block
        if name in OUTSIDE_BLOCKS:
            block = None
        elif name == "resid_pre":  # It stands before its block.
            block = len(self.blocks)
        if name in BUILT_IN:
            self._sites[name, block] = [site]
        for mark in (x for x in site.walk() if issubclass(type(x.node), Mark)):
            for alias in dict.fromkeys([mark.node.name, short_name(mark.node.name)]):
                self._sites.setdefault((alias, block), []).append(mark)

    def has(self, name: str, block: int | None = None) -> bool:
        return (name, block) in self._sites

    def is_outside_blocks(self, name: str) -> bool:
        blocks = {block for x, block in self._sites if x == name}
        return name in OUTSIDE_BLOCKS or blocks == {None}

    def site(self, name: str, block: int | None = None) -> Place:
        """The place of a `Site`."""
        places = self._sites.get((name, block))
        if not places:
            whole = self if self._searched is None else Layout(self._original)
            raise whole._missing(name, block)
        if len(places) > 1:
            owner = "The model" if block is None else f"Block {block}"
            raise _ambiguous(owner, name, places)
        return places[0]

    def _missing(self, name: str, block: int | None) -> ValueError:
        names = dict.fromkeys(x for x, _ in self._sites)
        owner = "The model"
        why = "" if block is None else why_missing(name, self.blocks[block].node)
        if name in names:
            owner = f"Block {block}"
            names = dict.fromkeys(x for x, index in self._sites if index == block)
        return ValueError(
            f"{owner} has no site {name!r}.\n{why}Its sites are: {', '.join(names)}."
        )

    def keys(self, name: str, block: Blocks) -> list[SiteKey]:
        """The sites that are meant. "All blocks" are those that have the site."""
        if self.is_outside_blocks(name):
            return [(name, None)]
        keys = _keys_of(name, block, len(self.blocks))
        if block is not None:
            return keys
        present = [key for key in keys if key in self._sites]
        if self.has(name):
            raise ValueError(
                f"The model has a site {name!r} outside its blocks, and also in them."
                "\nGive the `Mark` outside a name of its own."
            )
        return present or keys

    def values(self, name: str, block: Blocks) -> list[Place]:
        """For each of the blocks, the layer that returns a site's value."""
        return [last_layer(self.site(*key)) for key in self.keys(name, block)]

    def has_block_axis(self, name: str, block: Blocks) -> bool:
        """Whether a site's values in these blocks are handed out as a stack."""
        return not (self.is_outside_blocks(name) or is_index(block))


def _ambiguous(owner: str, name: str, marks: list[Place]) -> ValueError:
    full_names = dict.fromkeys(mark.node.name for mark in marks)
    fix = "Give each `Mark` a name of its own."
    if len(full_names) == len(marks) and name not in full_names:
        fix = f"Ask for {' or '.join(map(repr, full_names))}."
    return ValueError(
        _AMBIGUOUS.format(owner=owner, count=len(marks), name=name, fix=fix)
    )


def _keys_of(name: str, block: Blocks, count: int) -> list[SiteKey]:
    expect(isinstance(name, str), "site", 'a name such as "resid_pre"', name)
    if name in OUTSIDE_BLOCKS:
        return [(name, None)]
    return [(name, index) for index in indices(block, count)]


def request_for(names: Iterable[str], block: Blocks) -> Request:
    """The request for some sites in some blocks."""
    return lambda count: [key for x in names for key in _keys_of(x, block, count)]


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
