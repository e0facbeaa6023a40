"""Every undocumented attribute that we rely on. `tests/test_internals.py` pins them."""

import operator

# `var.value = x` maps `jnp.asarray` over `x`, which costs more than a small model's
# decode step once a KV cache has a few dozen variables.
RAW_VALUE = "_raw_value"
raw_value = operator.attrgetter(RAW_VALUE)

# Equal to `jax.typeof(x)` and over ten times faster. It runs once per weight per call.
aval_of = operator.attrgetter("aval")

# A V1 `RandomEffectImpl` only offers `next_key`. Its stream lets a program derive the
# keys itself, however many it turns out to need, in place of one eager call per key.
stream_of = operator.attrgetter("_stream")

# The only place where a V1 `SideOutputEffectImpl` has its tag, which reports show.
IMPL_TAG = "_tag"

# How often a tensor was changed in place. Its values do not always tell, and a module
# that never writes to its parameters can be lent JAX's arrays in place of copies.
writes_to = operator.attrgetter("_version")
