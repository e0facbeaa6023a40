"""`lm.at` and `lm.activations`."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.errors import expect
from ..._base.exports import pickled
from ..._base.tracebacks import hiding_frames
from ..._padding.arrays import is_on_one_device, placed_like
from ..._tools.measures import Measure
from ..._tools.record.record import record_places
from ..._tree.named import to_numpy
from ..._wrappers.jitted import Jitted
from .._model.buckets import Bucket
from .._model.layers import public
from .._model.tokens import Padded, checked_rows
from .layout import (
    BLOCK,
    Blocks,
    Layout,
    check_no_block,
    indices,
    request_for,
    reusable,
)
from .selection import SiteSelection


@public
@hiding_frames
def at(model: object, site: str, block: Blocks = None) -> pz.Selection[Any]:
    """Selects a named activation, for `insert_after`, `pj.record` or `pj.sweep`.

    The selection is in a copy of the model that has a `Site` there. The copy shares the
    model's weights, and the very blocks that have no such site. Selections of one model
    can be recorded together. A site's value includes the edits that have been made
    there.

    Args:
        model: A transformer, which may be wrapped and edited.
        site: A name from [the table of sites](activations.md#sites), or a `Mark`'s.
        block: An index, which may be negative, a sequence of them, or None for all
            the blocks that have the site.

    Raises:
        ValueError: For a site or block that the model lacks. It lists what there is.

    Examples:
        >>> here = pz.nx.arange("heads", 12) == 7
        >>> edited = pj.lm.at(gpt2, "z", block=-1).insert_after(pj.Patch(0.0, here))
        >>> pj.lm.at(edited, "pattern").count()
        6
    """
    block = reusable(block)
    layout = Layout(model, request_for([site], block))
    selection = SiteSelection.of(layout, layout.keys(site, block))
    if layout.is_outside_blocks(site):
        check_no_block(site, block)
    return selection


@pickled
@jax.tree_util.register_pytree_with_keys_class
class Activations(dict[str, NamedArray]):
    """A dict from the name of each site to its value. It is a pytree.

    Attributes:
        gradients: The measure's derivative by each value, or None without a measure.
    """

    gradients: dict[str, NamedArray] | None = None

    def tree_flatten_with_keys(
        self,
    ) -> tuple[list[tuple[object, object]], tuple[str, ...]]:
        children: list[tuple[object, object]] = [
            (jax.tree_util.DictKey(name), value) for name, value in self.items()
        ]
        children.append((jax.tree_util.GetAttrKey("gradients"), self.gradients))
        return children, tuple(self)

    @classmethod
    def tree_unflatten(
        cls, names: tuple[str, ...], children: Sequence[NamedArray]
    ) -> Self:
        *values, gradients = children
        result = cls(zip(names, values, strict=True))
        result.gradients = gradients
        return result


@public
@hiding_frames
def activations(
    model: object,
    tokens: NamedArrayBase | Padded,
    sites: str | Iterable[str],
    *,
    block: Blocks = None,
    measure: Measure | None = None,
) -> Activations:
    """Runs a model, compiled, as far as is needed to get the values at some sites.

    Neither the model nor its variables change. The values at padding mean nothing.

    Args:
        model: A transformer, which may be wrapped and edited.
        tokens: Ids along "seq", or a `Padded`.
        sites: One or more names from [the table of sites](activations.md#sites).
        block: As for `at`. Unless it is one index, a site in the blocks gets the axis
            "block", in the order given.
        measure: A function from the logits to one real number. With it the result also
            has `gradients`.

    Examples:
        >>> found = pj.lm.activations(gpt2, tokenizer.encode("Hello, world"), ["z"])
        >>> sorted(found["z"].named_shape.items())
        [('block', 6), ('heads', 12), ('projection', 64), ('seq', 3)]
    """
    return SiteRecorder(model, sites, block).run(tokens, measure)


class SiteRecorder:
    """Finds some sites of a model once, for any number of runs."""

    def __init__(
        self, model: object, sites: str | Iterable[str], block: Blocks
    ) -> None:
        names = site_names(sites)
        block = reusable(block)
        layout = Layout(model, request_for(names, block))
        indices(block, len(layout.blocks))  # A bad one is refused with any sites.
        self.model = layout.model
        self.metadata = layout.transformer.metadata
        self._places = {name: layout.values(name, block) for name in names}
        self._stacked = {name for name in names if layout.has_block_axis(name, block)}

    def run(self, tokens: object, measure: Measure | None = None) -> Activations:
        checked_rows(tokens, "tokens", self.metadata.vocab_size)
        recording = record_places(
            self.model,
            [place for places in self._places.values() for place in places],
            args=(tokens,),
            kwargs=None,
            measure=measure,
            result=False,
        )
        on_host = Bucket.of(self.model, tokens).size is not None
        result = Activations(self._by_name(recording.values, on_host=on_host))
        result.gradients = None
        if recording.gradients:
            result.gradients = self._by_name(recording.gradients, on_host=on_host)
        return result

    def _by_name(
        self, values: Sequence[NamedArray], *, on_host: bool
    ) -> dict[str, NamedArray]:
        remaining = iter(values)
        by_name = {}
        for name, places in self._places.items():
            of_blocks = [next(remaining) for _ in places]
            by_name[name] = joined(
                name, of_blocks, stacks=name in self._stacked, on_host=on_host
            )
        return by_name


def site_names(sites: str | Iterable[str]) -> list[str]:
    if isinstance(sites, str):
        return [sites]
    names = list(sites) if isinstance(sites, Iterable) else []
    are_names = names and all(isinstance(name, str) for name in names)
    fix = 'Pass a name such as "z", with `block=`. For a selection, use `pj.record`.'
    expect(are_names, "sites", "a site's name, or one or more in a list", sites, fix)
    return names


def joined(
    name: str, values: list[NamedArray], *, stacks: bool, on_host: bool = False
) -> NamedArray:
    """The values of a site as a stack along "block", or else its one value.

    A stack that is made `on_host` compiles nothing for a new length.
    """
    if not stacks:
        return values[0]
    shapes = [dict(x.named_shape) for x in values]
    for shape in shapes:
        if shape != shapes[0]:
            raise ValueError(
                f"{name!r} has the shape {shapes[0]} in one block and {shape} in "
                "another, so it cannot be stacked.\n"
                "Pass one `block=`, or several of one kind."
            )
    if on_host and all(map(_suits_numpy, values)):
        axes = collections.OrderedDict({BLOCK: len(values), **shapes[0]})
        data = np.stack([to_numpy(x, *shapes[0]) for x in values])
        return NamedArray(axes, placed_like(data, values[0].data_array))
    return stacked(values)


def _suits_numpy(value: NamedArray) -> bool:
    return is_on_one_device(value.data_array) and not value.positional_shape


@Jitted
def stacked(values: list[NamedArray]) -> NamedArray:
    return pz.nx.stack(values, BLOCK).order_as(BLOCK, *values[0].named_shape)
