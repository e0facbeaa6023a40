"""Shows a value for a `Peek` that has no function.

This runs inside a compiled call, often on one of XLA's few threads. Treescope would
summarize a JAX array with a program of its own, which can wait for that very thread
forever. So all arrays are shown through NumPy.
"""

import contextlib
import sys
import threading
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import treescope
from treescope import ndarray_adapters, rendering_parts
from treescope.external.numpy_support import NumpyArrayAdapter

from .._base.aliases import Renderer
from .._tree.flatten import is_array, is_key
from .._tree.named import data_of, root_of, to_numpy
from .._tree.places import Place

_one_at_a_time = threading.Lock()  # Treescope's options are shared by all threads.


def show(value: object, label: str | None) -> None:
    """Displays a value in a notebook, and prints it anywhere else."""
    parts = [] if label is None else [label]
    value = root_of(value).rebuild(_in_numpy)
    with _one_at_a_time:
        if _notebook_shell():
            treescope.show(*parts, value, autovisualize=True)
        else:
            print(*parts, treescope.render_to_text(value))


def keep_in_cell() -> None:
    """Makes a notebook's cells wait for their displays, from now on.

    A plain `jax.jit` returns before its program has run. If the cell ended then, the
    value would show in the next one, or nowhere.
    """
    shell = _notebook_shell()
    if shell and _wait_for_displays not in shell.events.callbacks["post_execute"]:
        shell.events.register("post_execute", _wait_for_displays)


def _wait_for_displays() -> None:
    # A failed program raises where its result is read, and not after every later cell.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()


def _notebook_shell() -> Any:
    """IPython's shell, if it runs in a kernel."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None


def _in_numpy(_: Place, node: Any) -> object:
    data = data_of(node)
    if not is_array(data):
        return node
    if is_key(data.dtype):
        return node  # Showing a key computes nothing.
    if data is node:
        return np.asarray(data)
    names = tuple(node.named_shape)
    return _Named(to_numpy(node, *names), names)


class _Named:
    """A NumPy array whose last axes have names."""

    def __init__(self, data: np.ndarray, names: tuple[Hashable, ...]) -> None:
        self.data = data
        self.positional_shape = data.shape[: data.ndim - len(names)]
        sizes = data.shape[len(self.positional_shape) :]
        self.named_shape = dict(zip(names, sizes, strict=True))

    def summary(self) -> str:
        """Its type, as Penzai writes that of a named array."""
        positional = ", ".join(map(str, self.positional_shape))
        named = ", ".join(f"{name}:{size}" for name, size in self.named_shape.items())
        axes = f"{positional} | {named}".strip()
        return f"NamedArray {self.data.dtype}({axes})"

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        numbers = np.array2string(self.data, precision=4, threshold=64, edgeitems=2)
        lines = list(map(rendering_parts.text, numbers.splitlines()))
        return rendering_parts.siblings(
            self.summary(), rendering_parts.indented_children(lines)
        )

    def __treescope_ndarray_adapter__(self) -> "_NamedAdapter":
        return _NamedAdapter()


class _NamedAdapter(ndarray_adapters.NDArrayAdapter[_Named]):
    """Lets treescope draw a `_Named` as it draws a named array."""

    _numpy = NumpyArrayAdapter()

    def get_axis_info_for_array_data(
        self, array: _Named
    ) -> tuple[ndarray_adapters.AxisInfo, ...]:
        positional = [
            ndarray_adapters.PositionalAxisInfo(index, size)
            for index, size in enumerate(array.positional_shape)
        ]
        named = [
            ndarray_adapters.NamedPositionlessAxisInfo(name, size)
            for name, size in array.named_shape.items()
        ]
        return (*positional, *named)

    def get_array_data_with_truncation(
        self,
        array: _Named,
        mask: np.ndarray | None,
        edge_items_per_axis: tuple[int | None, ...],
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._numpy.get_array_data_with_truncation(
            array.data, mask, edge_items_per_axis
        )

    def get_array_summary(self, array: _Named, fast: bool) -> str:
        if fast or not array.data.size or array.data.dtype.kind in "bc":
            return array.summary()
        least = float(array.data.min())
        greatest = float(array.data.max())
        return f"{array.summary()} [≥{least:.4g}, ≤{greatest:.4g}]"

    def get_numpy_dtype(self, array: _Named) -> np.dtype:
        return array.data.dtype
