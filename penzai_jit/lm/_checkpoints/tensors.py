"""A checkpoint's tensors by name, to be read a few rows at a time."""

import contextlib
import functools
import math
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..._base.aliases import Axes
from ..._base.errors import require
from .files import INDEX, SINGLE, is_inside, read_json
from .sources import Snapshot

if TYPE_CHECKING:
    from safetensors import safe_open

Slices = tuple[slice, ...]

HEAD_KEYS = "lm_head.weight", "embed_out.weight"
HEAD = "lm_head.weight"  # This and the next are bare keys.
EMBEDDINGS = "embed_tokens.weight", "embed_in.weight", "wte.weight"
FLOATS = ("F64", "F32", "F16", "BF16")

# The base model's attribute, and what PEFT, `torch.compile` and `DataParallel` put
# before it.
_PREFIXES = re.compile(
    r"^((transformer|gpt_neox|(language_|base_)?model|_orig_mod|module)\.)+"
)
_ENDINGS = ".safetensors", ".safetensors.index.json"
# The towers for images and sound, and Qwen's blocks that guess further tokens.
_NOT_OF_THE_TEXT_MODEL = (
    "audio_tower.",
    "embed_audio.",
    "embed_vision.",
    "mtp.",
    "multi_modal_projector.",
    "vision_embedder.",
    "vision_tower.",
    "visual.",
)
# What has been read of a file stays in memory until the file is closed, and opening it
# takes time for each tensor in it. So it is opened anew after this many bytes for each.
_BYTES_FOR_EACH_TENSOR = 8 << 10
_ENTRIES_AT_ONCE = 1 << 19

_PICKLES = """\
{0} has no {1}. Other formats, such as pytorch_model.bin, are pickles, which can run \
code, and are not read.
If you trust it, install torch and load it through transformers:
    pj.lm.load(transformers.AutoModelForCausalLM.from_pretrained({2}))"""


class Tensor(NamedTuple):
    """A tensor in a file or a torch model, whose data is read only on demand."""

    key: str  # As it is stored.
    shape: Axes
    dtype: str  # By the names of safetensors.
    read: Callable[[Slices], np.ndarray]

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self.read((slice(start, stop),))

    def whole(self) -> np.ndarray:
        return self.rows(0, self.shape[0]).astype(np.float32)

    def with_rows(
        self, shape: Axes, rows: Callable[[int, int], np.ndarray]
    ) -> "Tensor":
        """Derives a tensor, whose rows `rows` computes from a start to a stop."""

        def read(index: Slices) -> np.ndarray:
            return rows(index[0].start, index[0].stop)[:, *index[1:]]

        return self._replace(shape=shape, read=read)


def bare(key: str) -> str:
    """A key without what differs between the ways to save one model."""
    return _PREFIXES.sub("", key).replace("embed_out", "lm_head")


def row_spans(shape: Axes) -> Iterator[tuple[int, int]]:
    """Divides a tensor's rows into spans that take little memory."""
    count = max(_ENTRIES_AT_ONCE // math.prod(shape[1:]), 1)
    return ((x, min(x + count, shape[0])) for x in range(0, shape[0], count))


def by_bare_key(tensors: Iterable[Tensor], owner: object) -> dict[str, Tensor]:
    """Keys the tensors of the text model."""
    keyed: dict[str, Tensor] = {}
    for tensor in tensors:
        first = keyed.setdefault(bare(tensor.key), tensor)
        if first is not tensor:
            raise ValueError(
                f"{owner} has one weight twice, as {first.key} and {tensor.key}.\n"
                "Save it again, to an empty folder."
            )
    return {k: x for k, x in keyed.items() if not k.startswith(_NOT_OF_THE_TEXT_MODEL)}


class FileReader(contextlib.ExitStack):
    """Reads safetensors files, and has at most one of them open."""

    _file: pathlib.Path | None = None
    _opened: "safe_open"
    _bytes_left = 0

    def tensors(self, file: pathlib.Path) -> Iterator[Tensor]:
        keys = self._open(file).keys()
        for key in keys:
            view = self._open(file).get_slice(key)
            read = functools.partial(self._read, file, key)
            yield Tensor(key, tuple(view.get_shape()), view.get_dtype(), read)

    def _read(self, file: pathlib.Path, key: str, index: Slices) -> np.ndarray:
        data = self._open(file).get_slice(key)[index]
        self._bytes_left -= data.nbytes
        return data

    def _open(self, file: pathlib.Path) -> "safe_open":
        if file == self._file and self._bytes_left >= 0:
            return self._opened
        self.close()
        safetensors = require("safetensors", "lm")
        try:
            self._opened = self.enter_context(safetensors.safe_open(file, "numpy"))
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{file} is truncated or damaged ({error}).\nDelete it and fetch it "
                "again. If it is a pointer of Git LFS, run `git lfs pull`."
            ) from None
        self._file = file
        self._bytes_left = _BYTES_FOR_EACH_TENSOR * len(self._opened.keys())
        return self._opened


def stored_tensors(
    snapshot: Snapshot, chosen: object, reader: FileReader
) -> Iterator[Tensor]:
    """The tensors in a checkpoint's files. `chosen` is the one its config names."""
    source = snapshot.source
    folder = snapshot.folder
    if chosen is not None and not is_inside(chosen, *_ENDINGS):
        raise ValueError(
            f"{source} has transformers_weights={chosen!r}.\nIt must name a "
            "safetensors file or their index, inside the checkpoint."
        )
    names = [SINGLE, INDEX] if chosen is None else [str(chosen)]
    snapshot.fetch(*names)
    file = next((folder / x for x in names if (folder / x).is_file()), None)
    if file is None:
        snapshot.check_online()
        raise FileNotFoundError(
            _PICKLES.format(source, names[0], source.as_arguments())
        )
    if file.suffix != ".json":
        yield from reader.tensors(file)
        return
    homes = _weight_map(file)
    shards = sorted(set(homes.values()))
    snapshot.fetch(*shards)
    for shard in shards:
        if not (folder / shard).is_file():
            snapshot.check_online()
            raise FileNotFoundError(
                f"{source} lacks the shard {shard}, which its index lists. Copy it "
                "again."
            )
        # If several shards have a key, the index decides.
        tensors = reader.tensors(folder / shard)
        yield from (x for x in tensors if homes.get(x.key, shard) == shard)


def _weight_map(index: pathlib.Path) -> dict[str, str]:
    homes = (read_json(index) or {}).get("weight_map")
    if not (isinstance(homes, dict) and homes):
        problem = "no weight_map from each weight to its shard"
    elif odd := [x for x in homes.values() if not is_inside(x, ".safetensors")]:
        problem = f"{odd[0]!r} in its weight_map, which is no shard in this checkpoint"
    else:
        return homes
    raise ValueError(f"{index} has {problem}.\nCopy it again.")
