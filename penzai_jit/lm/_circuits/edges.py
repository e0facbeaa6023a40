"""`lm.edges`."""

import collections
import dataclasses
import difflib
import fnmatch
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.errors import expect
from ..._base.exports import pickled
from ..._base.tracebacks import hiding_frames
from ..._tree.named import to_numpy
from .._model.layers import public
from .._model.wrappers import transformer_in
from .._pictures.circuit import draw_circuit
from .._pictures.svg import Picture
from .parts import ModelParts, parts_of

SOURCE = "source"
DESTINATION = "destination"
AXES = SOURCE, DESTINATION


def along_edges(matrix: np.ndarray | jax.Array) -> NamedArray:
    axes = collections.OrderedDict(zip(AXES, matrix.shape, strict=True))
    if isinstance(matrix, jax.Array):
        return pz.nx.NamedArray(axes, matrix)
    with jax.core.eval_context():  # A mask keeps its values inside a compiled step.
        return pz.nx.NamedArray(axes, jax.device_put(matrix))


@pickled
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Edges:
    """The graph of a transformer.

    Attributes:
        sources: What writes to the stream: "embed", each head as "a3.h7", and each MLP
            as "m3".
        destinations: What reads from it: each head's three inputs as "a3.h7.q", ".k"
            and ".v", each MLP, and "logits". With grouped queries, a ".k" or ".v" has
            the number of a key-value head. In Qwen3.5, an attention's ".q" also feeds
            its gate, and a DeltaNet's ".v" its gate, decay and strength.
        exists: Along "source" and "destination", whether the source comes first.
    """

    sources: tuple[str, ...]
    destinations: tuple[str, ...]
    exists: NamedArray

    def between(
        self, sources: str | Iterable[str], destinations: str | Iterable[str]
    ) -> NamedArray:
        """A mask of the edges from some sources to some destinations.

        Each is a name or several. `*` stands for any text, as in "a9.h*.q".
        """
        rows = _matches(self.sources, sources, SOURCE)
        columns = _matches(self.destinations, destinations, DESTINATION)
        return along_edges(np.outer(rows, columns) & to_numpy(self.exists, *AXES))

    def strongest(
        self, scores: NamedArrayBase, count: int = 30
    ) -> list[tuple[str, str, float]]:
        """The source, destination and score of the edges farthest from 0, in order."""
        shape = dict(getattr(scores, "named_shape", {}))
        edge_shape = dict(self.exists.named_shape)
        ok = shape == edge_shape and not scores.positional_shape
        shown = shape or type(scores)
        expect(ok, "scores", f"along {edge_shape}", shown, error=ValueError)
        is_count = isinstance(count, (int, np.integer)) and count > 0
        expect(is_count, "count", "at least 1", count, error=ValueError)
        table = np.where(to_numpy(self.exists, *AXES), to_numpy(scores, *AXES), 0.0)
        if not np.isfinite(table).all():
            raise ValueError("scores has a NaN or an infinity, so it cannot be ranked.")
        order = np.argsort(-np.abs(table), axis=None, kind="stable")[:count]
        pairs = zip(*np.unravel_index(order, table.shape), strict=True)
        return [
            (self.sources[i], self.destinations[k], float(table[i, k]))
            for i, k in pairs
            if table[i, k]
        ]

    def show(self, scores: NamedArrayBase, count: int = 30) -> Picture:
        """Draws the strongest edges of some scores or a mask, for a notebook."""
        names = [*self.sources, *self.destinations]
        return draw_circuit(self.strongest(scores, count), names)

    def __repr__(self) -> str:
        count = np.count_nonzero(self.exists.data_array)
        ends = f"{len(self.sources)} sources to {len(self.destinations)} destinations"
        return f"Edges({count} from {ends})"


def _matches(
    names: Sequence[str], wanted: str | Iterable[str], kind: str
) -> np.ndarray:
    """For each name, whether it fits one of the patterns that are wanted."""
    is_many = isinstance(wanted, Iterable) and not isinstance(wanted, str)
    patterns = list(wanted) if is_many else [wanted]
    chosen: set[str] = set()
    for pattern in patterns:
        expect(isinstance(pattern, str), f"{kind}s", "a name, or several", wanted)
        matching = fnmatch.filter(names, str(pattern))
        if not matching:
            near = difflib.get_close_matches(str(pattern), names) or names[:3]
            raise ValueError(
                f"The model has no {kind} {pattern!r}.\nIt has, for example: "
                f"{', '.join(near)}."
            )
        chosen.update(matching)
    return np.array([name in chosen for name in names])


@public
@hiding_frames
def edges(model: object) -> Edges:
    """A model's sources and destinations, and the edges between them.

    Raises:
        ValueError: If an edit changes the stream by more than a fixed vector, as a
            `Patch` at "resid_post" does. The stream is then no sum of its sources.

    Examples:
        >>> pj.lm.edges(gpt2)
        Edges(7588 from 79 sources to 223 destinations)
    """
    return edges_of(parts_of(transformer_in(model).node))


def edges_of(parts: ModelParts) -> Edges:
    sources = ["embed"]
    reach: dict[str, int] = {}  # How many of the sources each destination reads.
    for index, block in enumerate(parts.blocks):
        earlier = len(sources)
        for kind, count in zip("qkv", map(len, block.heads.reading), strict=True):
            reach |= {f"a{index}.h{head}.{kind}": earlier for head in range(count)}
        sources += [f"a{index}.h{head}" for head in range(len(block.heads.written))]
        reach[f"m{index}"] = earlier if block.is_parallel else len(sources)
        sources.append(f"m{index}")
    reach["logits"] = len(sources)
    exists = np.arange(len(sources))[:, None] < np.array([*reach.values()])
    return Edges(tuple(sources), tuple(reach), along_edges(exists))
