"""`lm.linearize`."""

import dataclasses
from typing import Any

from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

from ..._base.features import FeatureRole, has_role
from ..._base.tracebacks import hiding_frames
from ..._edits.held import Held
from ..._tree.places import Place, until
from .._model.layers import public
from .._model.standardizers import HELD_CLASSES
from .._model.wrappers import transformer_in
from .layers import Site
from .norms import NORMS, check_can_be_fixed
from .roles import DELTA_NET, NORM_ROLES, Roles, steps_of

_REPLACED = """\
The {part} at {path} has been replaced by a layer that we do not know, so its {held} \
cannot be held fixed.
Keep the model's own layer, and edit it with `pj.lm.at`."""


@public
@hiding_frames
def linearize(model: object) -> Any:
    """A model with the same values, whose derivatives hold patterns and scales fixed.

    Every attention pattern, and what every norm divides by, is a constant for them. So
    only the MLPs, any soft cap on the logits and your own layers are left nonlinear.
    The copy shares the model's weights, and keeps its wrappers and edits.

    Args:
        model: A transformer, which may be wrapped and edited.

    Examples:
        >>> tokens = tokenizer.encode("One, two, three,")
        >>> four = lambda logits: logits[{"seq": -1, "vocabulary": 1440}]
        >>> linear = pj.lm.linearize(gpt2)
        >>> found = pj.lm.activations(linear, tokens, "q", block=-1, measure=four)
        >>> bool(found.gradients["q"].data_array.any())
        False
    """
    transformer = transformer_in(model)
    _check_parts(transformer)
    return transformer.root_with(Place(transformer.node).rebuild(_holding))


def _check_parts(transformer: Place) -> None:
    """Refuses a model with a norm or an attention that `_holding` would miss."""
    roles = Roles()
    if roles.has(transformer.node, DELTA_NET):
        raise ValueError(
            "The model has gated DeltaNet blocks, which have no pattern to hold fixed "
            "and are not linear in their values.\nUse the model's own gradients."
        )

    def is_known(node: object) -> bool:
        # A layer of ours may share a norm's weights, as a spliced transcoder's does.
        is_ours = has_role(type(node), FeatureRole.PER_POSITION)
        return is_ours or type(node) in (*NORMS, pz.nn.Attention)

    for place in Place(transformer.node, transformer.path, until(is_known)).walk():
        if type(place.node) in NORMS and roles.has(place.node, *NORM_ROLES):
            check_can_be_fixed(place, "A norm")
        elif place.parts is None and not is_known(place.node):
            if roles.has(place.node, *NORM_ROLES):
                raise _replaced(place, part="norm", held="scale")
            if roles.has(place.node, "attention"):
                raise _replaced(place, part="attention", held="pattern")


def _replaced(weight: Place, *, part: str, held: str) -> ValueError:
    blocks = [x for x in weight.lineage() if type(x.node) is TransformerBlock]
    path = blocks[-1].path if blocks else weight.path
    return ValueError(_REPLACED.format(part=part, path=path, held=held))


def _holding(_: Place, node: Any) -> object:
    if held_class := HELD_CLASSES.get(type(node)):
        return held_class(across=node.across, epsilon=node.epsilon)
    if type(node) is not pz.nn.Attention:
        return node
    steps = steps_of(node.query_key_to_attn)
    # Edits at the site "pattern" come after it, whether they are older or newer.
    has_site = type(steps[-1]) is Site and steps[-1].name == "pattern"
    end = len(steps) - has_site
    if type(steps[end - 1]) is not Held:
        steps.insert(end, Held())
    return dataclasses.replace(node, query_key_to_attn=pz.nn.Sequential(steps))
