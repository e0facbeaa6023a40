"""The layers that stand at a model's sites, in the copy that `lm.at` makes."""

import dataclasses
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.toolshed.save_intermediates import SaveIntermediate

from ..._base.aliases import Args
from ..._base.errors import expect
from ..._base.exports import pickled
from ..._base.features import Feature, FeatureRole, has_role
from ..._base.fields import static_field
from ..._edits.after import AfterLayer
from ..._edits.positions import SEQ, SideInputs
from ..._tree.layer_roles import Landmark
from ..._tree.named import length_of
from ..._tree.places import Place
from .._model.layers import public
from .._model.standardizers import Standardizer, divided, divisor_of
from .heads import HEADS, HeadAxes, for_each_head
from .names import BUILT_IN, short_name
from .roles import is_linear

# It is one of `Bucketed`'s sizes, so a size has one answer.
_LONGEST_CUT_ATTENTION = 64


def through(
    layers: Iterable[pz.nn.Layer], x: NamedArray, side_inputs: SideInputs
) -> NamedArray:
    """Calls the layers in turn."""
    for layer in layers:
        x = layer(x, **side_inputs)
    return x


@public
@pz.pytree_dataclass
class Site(Feature, Landmark, pz.nn.Layer):
    """Stands at a named activation, in the copy of a model that `at` selects in.

    Until it is edited or recorded, it adds nothing to the compiled program. Its edits
    are a program of their own, so another kind of edit there compiles only itself.

    Attributes:
        sublayers: A `pz.nn.Identity`, and then the edits that have been made here.
        name: The site's name, such as "resid_pre".
        heads: The model's own head axes, which the sublayers get as one.

    Examples:
        >>> copy = pj.lm.at(gpt2, "z").deselect()
        >>> pz.select(copy).at_instances_of(pj.lm.Site).get_sequence()[0].name
        'z'
    """

    _feature_roles = FeatureRole.PLACEHOLDER | FeatureRole.GROUP

    sublayers: list[pz.nn.Layer]
    name: str = static_field()
    heads: HeadAxes | None = static_field()

    @classmethod
    def _place_name(
        cls, statics: Mapping[str, object], *, block: int | None, blocks_before: int
    ) -> str:
        name = short_name(str(statics["name"]))
        if block is None:
            between = {"resid_pre": blocks_before, "resid_post": blocks_before - 1}
            block = between.get(name)
        return name if block is None else f"block {block}, {name}"

    def _is_idle(self) -> bool:
        return all(type(x) is pz.nn.Identity for x in self.sublayers)

    def _is_region(self) -> bool:
        # A measure can narrow the head only while nothing follows that.
        return self.name != "logits" and not all(map(_only_records, self.sublayers))

    def _joins_parent(self, args: Args) -> bool:
        """A long attention stays in one program, which need not hold all its scores."""
        if self.name not in ("attn_scores", "pattern"):
            return False
        return (length_of(args[0], SEQ) or 0) > _LONGEST_CUT_ATTENTION

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        if self._is_idle():
            return x
        if self.heads is None:
            y = through(self.sublayers, x, side_inputs)
        else:
            y = through(self.sublayers, self.heads.merged(x), side_inputs)
            y = self.heads.split(y)
        return _laid_out_like(y, x)


def _only_records(layer: pz.nn.Layer) -> bool:
    """Whether one of a site's layers passes its input on as it is."""
    if type(layer) is AfterLayer:
        return all(map(_only_records, [layer.after_node, *layer.after_layers]))
    is_tap = has_role(type(layer), FeatureRole.WHOLE_RESULT)
    return is_tap or type(layer) in (pz.nn.Identity, SaveIntermediate)


def _laid_out_like(y: NamedArray, x: NamedArray) -> NamedArray:
    """An edit's result in its input's layout, so what follows keeps its program."""
    if y is x or not (isinstance(y, NamedArrayBase) and isinstance(x, NamedArrayBase)):
        return y
    is_alike = y.positional_shape == x.positional_shape
    is_alike = is_alike and dict(y.named_shape) == dict(x.named_shape)
    return y.order_like(x) if is_alike else y


@public
@pz.pytree_dataclass
class Mark(Site):
    """A layer that makes its input a site, in the block that holds it.

    Put it anywhere in a transformer, also inside a layer of your own. `at`,
    `activations`, `collect` and `generate_steps` then take its name. Between two blocks
    it belongs to the first, and among a site's edits to that site's block.

    Attributes:
        name: The new site's name. One with dots, such as "probe.hidden", can also be
            asked for by its last part, in a block where no other ends like it.

    Examples:
        >>> marked = pj.lm.at(gpt2, "z", block=2).insert_after(pj.lm.Mark("mine"))
        >>> found = pj.lm.activations(marked, tokenizer.encode("Hi"), "mine", block=2)
        >>> sorted(found["mine"].named_shape)
        ['heads', 'projection', 'seq']
    """

    sublayers: list[pz.nn.Layer] = dataclasses.field(
        default_factory=lambda: [pz.nn.Identity()], kw_only=True
    )
    name: str = static_field()
    heads: HeadAxes | None = static_field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        expect(isinstance(self.name, str), "name", "a string", self.name)
        expect(
            short_name(self.name) not in ("", *BUILT_IN),
            "name",
            "a name that is not that of a model's own site",
            self.name,
            fix='Choose another, such as "mine".',
            error=ValueError,
        )


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class ScaleSite(Site):
    """Holds a norm's division, and hands the divisor to its edits unless it is idle."""

    standardizer: Standardizer

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        if self._is_idle():
            return self.standardizer(x, **side_inputs)
        scale = through(self.sublayers, divisor_of(self.standardizer, x), side_inputs)
        return divided(self.standardizer, x, scale)


def without_scale_sites(norm: pz.nn.Layer) -> pz.nn.Layer:
    """A norm as it is without its site, and without the edits there."""
    return Place(norm).rebuild(
        lambda _, x: x.standardizer if type(x) is ScaleSite else x
    )


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class ResultSite(Site):
    """Holds the output projection, and runs it head by head unless it is idle."""

    projection: pz.nn.Layer

    def __call__(self, z: NamedArray, /, **side_inputs: object) -> NamedArray:
        if self._is_idle():
            return self.projection(z, **side_inputs)
        return summed(self.each_head(z, side_inputs))

    def each_head(self, z: NamedArray, side_inputs: SideInputs) -> NamedArray:
        if self.heads is None or not is_linear(self.projection):
            raise ValueError(
                "After an edit, attention's output projection is no longer linear, "
                'so a head has no "result" of its own.\nMake that edit at the site "z" '
                'or "attn_out".'
            )
        results = for_each_head(self.projection, self.heads.names)(z, **side_inputs)
        return through(self.sublayers, self.heads.merged(results), side_inputs)


def summed(results: NamedArray) -> NamedArray:
    """The sum over the heads, rounded once as in a matrix product."""
    wide = jnp.promote_types(results.dtype, jnp.float32)
    return results.untag(HEADS).sum(dtype=wide).astype(results.dtype)
