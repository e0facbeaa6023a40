"""Says why a block lacks one of the usual sites."""

from collections.abc import Collection
from typing import NamedTuple

from .names import BEFORE_MLP, OF_KEY_HEADS
from .roles import DELTA_NET, Roles


class _Cause(NamedTuple):
    """A block lacks these sites if it has a part with this role, or if it has none."""

    sites: Collection[str]
    role: str
    has_role: bool
    sentence: str


_CAUSES = (
    _Cause(
        sites=("q", "rot_q", *OF_KEY_HEADS, "attn_scores", "pattern"),
        role=DELTA_NET,
        has_role=True,
        sentence="A gated DeltaNet stands in the place of attention.",
    ),
    _Cause(
        sites=OF_KEY_HEADS,
        role="recall",
        has_role=True,
        sentence="The block reuses the keys and values of an earlier one.",
    ),
    _Cause(
        sites=("mlp_pre", "mlp_post", *BEFORE_MLP),
        role="experts",
        has_role=True,
        sentence="The MLP is a mixture of experts.",
    ),
    _Cause(
        sites=("router", "mlp_pre", "mlp_post"),
        role="mlp_stand_in",
        has_role=True,
        sentence="A transcoder stands in the place of the MLP.",
    ),
    _Cause(
        sites=("router",),
        role="experts",
        has_role=False,
        sentence="The MLP has no experts.",
    ),
    _Cause(
        sites=("rot_q", "rot_k"),
        role="rope",
        has_role=False,
        sentence="The attention has no RoPE.",
    ),
    _Cause(
        sites=("attn_scale", "mlp_scale"),
        role="pre_attention_norm",
        has_role=False,
        sentence="No norm comes before the attention or the MLP.",
    ),
)


def why_missing(name: str, block: object) -> str:
    """A sentence and a space, or "" if the block's parts do not explain it."""
    roles = Roles()
    for cause in _CAUSES:
        if name in cause.sites and roles.has(block, cause.role) == cause.has_role:
            return f"{cause.sentence} "
    return ""
