"""`lm.splice`."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
from penzai import pz

from ..._base.errors import expect
from ..._base.tracebacks import hiding_frames
from ..._padding.known_layers import innermost_layers
from ..._tree.places import Place
from .._model.layers import public
from .._model.standardizers import STANDARDIZERS
from .._sites.heads import BlockHeads
from .._sites.layers import Mark, without_scale_sites
from .._sites.layout import Layout, check_no_block, is_index, request_for
from .._sites.names import BEFORE_MLP, BUILT_IN, IN_MLP, OUTSIDE_BLOCKS
from .._sites.norms import is_plain_norm
from .._sites.readouts import final_norm_of
from .._sites.roles import MLP_OUTPUT, Roles, matrices_in
from .dictionary import Dictionary
from .spliced import Spliced, Transcoded, Ungained

_TRANSCODER_INPUTS = "mlp_norm", "resid_mid"
_ALONG_EMBEDDING = (
    *("embed", "resid_pre", "resid_mid", "resid_post", "final_norm"),
    *("attn_norm", "attn_out", "mlp_norm", "mlp_out"),
)

_DOES_NOT_FIT = """\
The dictionary reads {width} values along {axes}, but the model's site {site!r} has \
{shape}.
Use a dictionary that was made for this model and site{source}."""
_BEFORE_GAIN = """\
The dictionary reads a norm's value before its gain (`reads_before_gain`), but {cause}.
{fix}"""


@public
@hiding_frames
def splice(
    model: object,
    dictionary: Dictionary,
    *,
    site: str | None = None,
    block: int | None = None,
    error: bool = True,
) -> Any:
    """A model that runs through a dictionary, and has the sites "features" and "error".

    An autoencoder comes after the edits that its site already has. A transcoder stands
    in for the MLP, and its result goes to "mlp_out". In a block with several
    dictionaries, the sites are asked for as in "resid_pre.features". The copy shares
    the weights of the model and of the dictionary.

    Args:
        model: A transformer, which may be wrapped, edited and already spliced.
        dictionary: An autoencoder or a transcoder.
        site: The site that it reads, if not the one that it names. A transcoder reads
            "mlp_norm" or "resid_mid".
        block: That site's block, if not the one that it names.
        error: Whether to add what the dictionary misses. The model's values are then
            its own until features are edited. That term is a constant for those edits
            and for derivatives. Without it there is no site "error".

    Raises:
        ValueError: For a dictionary that does not fit the site.

    Examples:
        >>> sae = pj.lm.Dictionary.new(jax.random.key(0), width=768, features=32)
        >>> spliced = pj.lm.splice(gpt2, sae, site="resid_pre", block=1)
        >>> found = pj.lm.activations(spliced, tokenizer.encode("Hi"), "features")
        >>> found["features"].named_shape
        {'block': 1, 'seq': 1, 'features': 32}
    """
    is_dictionary = isinstance(dictionary, Dictionary)
    fix = "Make one with `pj.lm.load_dictionary` or `pj.lm.Dictionary.new`."
    expect(is_dictionary, "dictionary", "a Dictionary", type(dictionary), fix)
    expect(isinstance(error, bool), "error", "True or False", error)
    site = _site_for(dictionary, site)
    if block is None and site not in OUTSIDE_BLOCKS:
        block = dictionary.block
    expect(block is None or is_index(block), "block", "one index", block)
    needed = [site, "features", "resid_post"]  # The last leads to the final norm.
    if dictionary.is_transcoder:
        needed += [*BEFORE_MLP, *IN_MLP]
    layout = Layout(model, request_for(needed, block))
    (key, *_) = layout.keys(site, block)
    place = layout.site(*key)
    if layout.is_outside_blocks(site):
        check_no_block(site, block)
    elif block is None:
        raise ValueError(f"The dictionary names no block for {site!r}.\nPass `block=`.")
    _, index = key
    if site in BUILT_IN:  # At a `Mark`, only a call can tell.
        _check_fits(dictionary, site, _shapes_of_sites(layout, index or 0))

    prefix = _unused_prefix(layout, site, index)
    spliced = Spliced(
        dictionary=_for_model(dictionary, layout),
        features=Mark(f"{prefix}.features"),
        error=Mark(f"{prefix}.error") if error else None,
    )
    if dictionary.is_transcoder:
        start = place if site == "mlp_norm" else None
        return _with_transcoder(spliced, start=start, end=layout.site("mlp_out", index))
    if dictionary.reads_before_gain:
        cause = "only a transcoder can be spliced so"
        fix = "Fold the norm's gain into its weights, and set that field to False."
        raise ValueError(_BEFORE_GAIN.format(cause=cause, fix=fix))
    edits = [*place.node.sublayers, spliced]
    return place.root_with(dataclasses.replace(place.node, sublayers=edits))


def _site_for(dictionary: Dictionary, site: str | None) -> str:
    if site is None:
        site = dictionary.site
    if site is None:
        raise ValueError(
            'The dictionary names no site.\nPass one, such as `site="resid_pre"`.'
        )
    expect(isinstance(site, str), "site", 'a name such as "resid_pre"', site)
    if dictionary.is_transcoder and site not in _TRANSCODER_INPUTS:
        raise ValueError(
            f"A transcoder reads 'mlp_norm' or 'resid_mid', and not {site!r}.\n"
            "Leave `site` out. Its result always goes to 'mlp_out'."
        )
    return site


def _shapes_of_sites(layout: Layout, index: int) -> dict[str, dict[str, int]]:
    """One token's axes in a block, at each site that a dictionary can read."""
    metadata = layout.transformer.metadata
    block = layout.blocks[index].node
    heads = BlockHeads.of(block, metadata)
    inputs = (x.input_axes for x in matrices_in(block, *MLP_OUTPUT))
    usual = {"neurons": metadata.mlp_hidden_dim}
    neurons = next((x for x in inputs if "neurons" in x), usual)
    return {
        **{name: {"embedding": metadata.embedding_dim} for name in _ALONG_EMBEDDING},
        "mlp_pre": neurons,
        "mlp_post": neurons,
        "z": {"heads": len(heads.written), "projection": heads.size},
    }


def _check_fits(
    dictionary: Dictionary, site: str, shapes: dict[str, dict[str, int]]
) -> None:
    if site not in shapes:
        raise ValueError(
            f"No dictionary can read the site {site!r}.\n"
            f"Choose one of these: {', '.join(shapes)}."
        )
    shape = shapes[site]
    axes = dictionary._site_axes()
    if tuple(shape) != axes or np.prod([*shape.values()]) != dictionary._width():
        name = dictionary.model_name
        raise ValueError(
            _DOES_NOT_FIT.format(
                width=dictionary._width(),
                axes=" and ".join(map(repr, axes)),
                site=site,
                shape=shape,
                source=f". This one is for {name}" if name else "",
            )
        )


def _unused_prefix(layout: Layout, site: str, block: int | None) -> str:
    """The site's name, with a number from the second dictionary there on."""
    numbered = (f"{site}_{number}" for number in itertools.count(2))
    prefixes = itertools.chain([site], numbered)
    return next(x for x in prefixes if not layout.has(f"{x}.features", block))


def _for_model(dictionary: Dictionary, layout: Layout) -> Dictionary:
    """A copy without its place and source, so that equal ones share a trace.

    TransformerLens centres no stream that RMS norms read, whatever it is asked to do.
    """
    centres = dictionary.centres and type(final_norm_of(layout).node) is pz.nn.LayerNorm
    return dataclasses.replace(
        dictionary, site=None, block=None, model_name=None, centres=centres
    )


def _with_transcoder(spliced: Spliced, *, start: Place | None, end: Place) -> object:
    """The model with a transcoder between two sites, or from the start of a branch."""
    branch = end.parent
    assert branch is not None
    if start is not None and start.route[:-1] != branch.route:
        raise ValueError(
            f"The MLP before {end.path} is already inside a transcoder that reads "
            "'resid_mid'.\nSplice the one that reads 'mlp_norm' first."
        )
    steps = list(branch.node)
    first = 0 if start is None else start.route[-1] + 1
    last = end.route[-1]
    reading = []
    if spliced.dictionary.reads_before_gain:
        reading.append(_undoing_gain(steps[:first]))
    steps[first:last] = [
        Transcoded(
            dictionary=spliced.dictionary,
            features=spliced.features,
            error=spliced.error,
            reading=reading,
            mlp=steps[first:last] if spliced.error else [],
        )
    ]
    return branch.root_with(steps)


def _undoing_gain(steps: list[pz.nn.Layer]) -> Ungained:
    """The layer that undoes the gain of the MLP's norm, which is among these steps."""
    roles = Roles()
    norms = [without_scale_sites(x) for x in steps if roles.has(x, "pre_ffw_norm")]
    if len(norms) != 1 or not is_plain_norm(norms[0]):
        cause = "no unedited norm comes right before what it reads here"
        fix = "Splice it at 'mlp_norm' of the model that it was trained on."
        raise ValueError(_BEFORE_GAIN.format(cause=cause, fix=fix))
    skipped = *STANDARDIZERS, pz.nn.CastToDType
    layers = (place.node for place in innermost_layers(norms[0]))
    scale, *shifts = (x for x in layers if type(x) not in skipped)
    gain = scale.weights.value.data_array
    if not isinstance(gain, jax.core.Tracer) and not np.all(gain):
        cause = "this norm has a gain of 0, so that value is lost"
        fix = "Use a dictionary that reads the norm's result."
        raise ValueError(_BEFORE_GAIN.format(cause=cause, fix=fix))
    return Ungained(scale.weights, shifts[0].bias if shifts else None)
