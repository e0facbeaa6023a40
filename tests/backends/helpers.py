import jax
import jax.numpy as jnp
import numpy as np

TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 3e-5, "float64": 1e-9}


def assert_close(ours, theirs, scale=1):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert isinstance(a, jax.Array)
        assert jax.typeof(a).str_short() == jax.typeof(b).str_short()
        if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a), np.asarray(b)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            tol = scale * TOLERANCES[jnp.finfo(b.dtype).dtype.name]
            wide = np.complex128 if np.iscomplexobj(b) else np.float64
            np.testing.assert_allclose(a.astype(wide), b.astype(wide), tol, tol)
        else:
            np.testing.assert_array_equal(a, b)
