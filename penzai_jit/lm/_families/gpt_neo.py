"""GPT-Neo: a GPT-2 with windows in some blocks, and no scale on its scores."""

from penzai.models.transformer.model_parts import TransformerLM
from penzai.nn.layer import Layer

from .._checkpoints.config import refuse, reject
from .._checkpoints.files import Fields
from .gpt2 import build_around
from .kit import Kit

PREFIX = "transformer"
_MOST_BLOCKS = 10_000


def prepare(fields: Fields) -> None:
    """Checks the pairs of some kinds of block and a count, before they are expanded."""
    runs = fields.get("attention_types") or []
    try:
        is_valid = all(
            0 <= count <= _MOST_BLOCKS // max(len(kinds), 1) for kinds, count in runs
        )
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        expected = f'like [[["global", "local"], 6]], for up to {_MOST_BLOCKS:,} blocks'
        reject("attention_types", runs, expected)


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    width = kit.width
    heads = kit.queries
    kinds = config.attention_layers  # transformers expands `attention_types` to this.
    if not all(kind in ("global", "local") for kind in kinds):
        refuse("attention_layers", kinds, "global or local attention in each block")

    def attention(index: int, label: str, key: str) -> Layer:
        def project(name: str) -> Layer:
            stored = f"{key}.attention.{name[0]}_proj"
            return kit.linear(f"{label}/{name}", stored, width, heads, has_bias=False)

        output_key = f"{key}.attention.out_proj"
        return kit.attention(
            query=[project("query")],
            key=[project("key")],
            value=project("value"),
            output=kit.linear(
                f"{label}/output", output_key, heads, width, has_bias=True
            ),
            scale=1.0,
            window=config.window_size if kinds[index] == "local" else None,
        )

    size = config.intermediate_size
    return build_around(kit, attention, mlp_size=size, is_input_first=False)
