"""`pj.to_numpy`."""

import jax
import numpy as np
from penzai.core.named_axes import NamedArrayBase

from .._base.exports import public
from .._tree import named


@public
def to_numpy(x: object, /, *axes: str) -> np.ndarray:
    """A named array as a NumPy array, or a plain one as it is. It compiles nothing.

    JAX compiles `unwrap`, indexing and arithmetic for each new shape, which takes
    longer than a short prompt does. So read a result with this, and go on in NumPy. On
    a CPU the result may share the array's memory, and is then read-only.

    Args:
        x: A named array, or anything that `np.asarray` takes.
        *axes: All the named axes, in the order wanted. Positional axes come before
            them. An array with one named axis needs none.

    Examples:
        >>> pj.to_numpy(pz.nx.ones({"seq": 5, "features": 8}), "features", "seq").shape
        (8, 5)
    """
    if isinstance(named.data_of(x), jax.core.Tracer):
        raise TypeError(
            "pj.to_numpy needs values, but this array is being traced.\n"
            "Use `x.unwrap(...)` there, and convert the result outside."
        )
    if not isinstance(x, NamedArrayBase):
        if axes:
            raise TypeError(
                f"A {type(x).__name__} has no named axes, so it cannot be put in the "
                f"order {axes}.\nLeave them out."
            )
        return np.asarray(x)
    names = tuple(x.named_shape)
    if not axes and len(names) == 1:
        axes = names
    if len(axes) != len(names) or set(axes) != set(names):
        listed = ", ".join(map(repr, names))
        raise ValueError(
            f"The array has the axes {names}, but the order given is {axes}.\n"
            f"Name each of them once, as in `pj.to_numpy(x, {listed})`."
        )
    return named.to_numpy(x, *axes)
