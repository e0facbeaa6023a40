"""Makes a factorisation that fails give NaN, as JAX's does.

NumPy passes these calls on to CuPy, if the arrays are CuPy's.
"""

from collections.abc import Sequence

import numpy as np


def checked(ok: bool, *results: np.ndarray) -> Sequence[np.ndarray]:
    """The results if they are `ok`, or else NaN in their place."""
    return results if ok else [np.full_like(result, np.nan) for result in results]


def finite(a: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether a matrix is finite, and the matrix, or zeros if it is not.

    Iterative routines may hang or print on input that is not finite.
    """
    ok = bool(np.isfinite(a).all())
    return ok, a if ok else np.zeros_like(a)
