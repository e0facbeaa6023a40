"""The names of the sites that a model has without any `Mark`, by where they are."""

OUTSIDE_BLOCKS = "embed", "final_scale", "final_norm", "logits"
BETWEEN_BLOCKS = "resid_pre", "resid_post"
OF_QUERY_HEADS = "q", "rot_q", "attn_scores", "pattern", "z", "result"
OF_KEY_HEADS = "k", "rot_k", "v"
IN_ATTENTION = *OF_QUERY_HEADS, *OF_KEY_HEADS, "attn_out"
BEFORE_ATTENTION = "attn_scale", "attn_norm"
IN_MLP = "router", "mlp_pre", "mlp_post", "mlp_out"
BEFORE_MLP = "mlp_scale", "mlp_norm"
IN_BLOCKS = *BEFORE_ATTENTION, *IN_ATTENTION, "resid_mid", *BEFORE_MLP, *IN_MLP
BUILT_IN = frozenset({*OUTSIDE_BLOCKS, *BETWEEN_BLOCKS, *IN_BLOCKS})

SiteKey = tuple[str, int | None]
"""A site's name and block. One that is outside the blocks has None."""


def short_name(name: str) -> str:
    """The last part of a `Mark`'s name: "features" for "resid_pre.features"."""
    return name.rpartition(".")[2]
