"""Random uses of each primitive: a function and its arguments."""

import functools

import equinox.internal as eqxi
import jax
import jax.ad_checkpoint
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import hijax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core, linear_util
from jax.extend.random import threefry_2x32, threefry_prng_impl

FLOATS = ["float32", "float64", "bfloat16", "float16"]
COMPLEX = ["complex64", "complex128"]
SIGNED = ["int32", "int8", "int16", "int64"]
UNSIGNED = ["uint32", "uint8", "uint16", "uint64"]
INTEGERS = SIGNED + UNSIGNED
INEXACT = FLOATS + COMPLEX
REAL = FLOATS + INTEGERS
NUMBERS = REAL + COMPLEX
ORDERED = [*REAL, "bool"]
ALL = [*NUMBERS, "bool"]
BITS = [*INTEGERS, "bool"]

CASES = {}


class Draw:
    """Draws from a seed, because Hypothesis's few examples would favour simple ones."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def one(self, choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.one([False, True])

    def shape(self, low=0, high=3, empty=True):
        sizes = [1, 2, 3, 4, 5] * 2 + [0] * empty
        return tuple(self.one(sizes) for _ in range(self.one(range(low, high + 1))))

    def axes(self, rank):
        return tuple(axis for axis in range(rank) if self.flag())

    def order(self, rank):
        return tuple(map(int, self.rng.permutation(rank)))

    def tame(self, dtype, shape):
        """Small multiples of a half, with ties. Their sums are exact in every dtype."""
        dtype = jnp.dtype(dtype)
        x = self.rng.integers(0 if dtype.kind in "ub" else -4, 5, shape)
        if dtype.kind == "c":
            x = x + 1j * self.rng.integers(-4, 5, shape)
        if dtype.kind == "b":
            x = x % 2
        return np.asarray(x if dtype.kind in "iub" else x / 2).astype(dtype)

    def wild(self, dtype, shape):
        """With integers' extremes, and floats' zeros, infinities and NaN."""
        dtype = jnp.dtype(dtype)
        if dtype.kind == "b":
            return self.tame(dtype, shape)
        if dtype.kind == "c":  # Off the axes, where the branch cuts are.
            real, imag = self.rng.normal(size=(2, *shape))
            return np.asarray(real + 1j * imag).astype(dtype)
        if dtype.kind in "iu":
            info = np.iinfo(dtype)
            edges = [info.min, info.max, info.max - 1, 0, 1, info.bits, info.bits - 1]
            edges += [-1] if info.min else [info.max // 2 + 1]
            usual = self.rng.integers(info.min, info.max, shape, dtype, endpoint=True)
        else:
            edges = [0.0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan]
            usual = np.asarray(self.rng.normal(size=shape) * 2).astype(dtype)
        picks = np.array(edges, dtype)[self.rng.integers(len(edges), size=shape)]
        which = self.rng.integers(3, size=shape)
        return np.choose(which, [usual, picks, self.tame(dtype, shape)]).astype(dtype)

    def between(self, low, high, dtype, shape):
        return np.asarray(self.rng.uniform(low, high, shape)).astype(jnp.dtype(dtype))

    def indices(self, size, shape):
        dtype = self.one(["int32", "int64", "uint32", "int8"])
        low = 0 if dtype == "uint32" else -2
        return np.asarray(self.rng.integers(low, size + 2, shape)).astype(dtype)


def case(function):
    CASES[function.__name__.strip("_")] = function
    return function


def elementwise(names, dtypes, count=1, ranges=None):
    def draw(function, d):
        dtype, shape = d.one(dtypes), d.shape(1)
        shapes = [shape] + [d.one([shape, shape, ()]) for _ in range(count - 1)]
        if ranges:
            pairs = zip(ranges, shapes, strict=True)
            return function, *(d.between(*ends, dtype, s) for ends, s in pairs)
        return function, *(d.wild(dtype, s) for s in shapes)

    for name in names.split():
        if hasattr(lax, name):  # Some are newer than our lowest JAX.
            CASES[name] = functools.partial(draw, getattr(lax, name))


elementwise("sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh", INEXACT)
elementwise("exp exp2 expm1 log log2 log1p sqrt rsqrt logistic", INEXACT)
elementwise("floor ceil cbrt is_finite erf erfc erf_inv lgamma", FLOATS)
elementwise("bessel_i0e bessel_i1e asinpi acospi atanpi exp2m1 log2p1", FLOATS)
elementwise("sinpi cospi tanpi one_minus_square", FLOATS)
elementwise("digamma", FLOATS, ranges=[(0.1, 9)])
elementwise("neg sign square", NUMBERS)
elementwise("abs", INEXACT + SIGNED)
elementwise("real imag conj", COMPLEX)
elementwise("complex", FLOATS[:2], 2)
elementwise("add sub mul div", NUMBERS, 2)
elementwise("rem", REAL, 2)
elementwise("eq ne max min", ALL, 2)
elementwise("lt le gt ge", ORDERED, 2)
elementwise("pow atan2", INEXACT, 2)
elementwise("atan2pi", FLOATS, 2)
elementwise("fma fmuladd", FLOATS[:2], 3)
elementwise("bitwise_not", BITS)
elementwise("bitwise_and bitwise_or bitwise_xor", BITS, 2)
elementwise("shift_left shift_right_logical shift_right_arithmetic", INTEGERS, 2)
elementwise("population_count clz", INTEGERS)
elementwise("nextafter", FLOATS, 2, [(0.1, 9), (-9, 9)])
elementwise("igamma igammac", FLOATS, 2, [(0.1, 9), (0, 20)])
elementwise("igamma_grad_a random_gamma_grad", FLOATS[:2], 2, [(0.3, 9), (0.1, 9)])
elementwise("zeta", FLOATS[:2], 2, [(1.2, 6), (0.5, 9)])
elementwise("betainc", FLOATS[:2], 3, [(0.2, 30), (0.2, 30), (0, 1)])


@case
def mulhi(d):
    dtype = d.one(["int32", "uint32", "int16", "uint8"])
    return lax.mulhi, d.wild(dtype, (8,)), d.wild(dtype, (8,))


@case
def polynomial(d):
    dtype, shape = d.one(FLOATS), d.shape()
    function = getattr(lax, "polynomial", lambda x, cs: jnp.polyval(jnp.stack(cs), x))
    return function, d.tame(dtype, shape), [d.tame(dtype, ()) for _ in range(3)]


@case
def polygamma(d):
    dtype, shape = d.one(FLOATS[:2]), d.shape()
    orders = np.floor(d.between(0, 4, dtype, shape))
    return lax.polygamma, orders, d.between(0.5, 9, dtype, shape)


@case
def integer_pow(d):
    dtype = d.one(NUMBERS)
    y = d.int(0 if dtype in INTEGERS else -3, 5)
    return lambda x: lax.integer_pow(x, y), d.wild(dtype, d.shape())


@case
def pow_by_integers(d):
    shape = d.shape()
    return jnp.power, d.tame(d.one(REAL), shape), abs(d.tame("int32", shape))


@case
def round_(d):
    method = d.one(list(lax.RoundingMethod))
    return lambda x: lax.round(x, method), d.wild(d.one(FLOATS), d.shape(1))


@case
def clamp(d):
    dtype, shape = d.one(REAL), d.shape()
    return lax.clamp, d.tame(dtype, ()), d.wild(dtype, shape), d.wild(dtype, shape)


@case
def select(d):
    dtype, shape, count = d.one(ALL), d.shape(), d.int(2, 4)
    which = np.asarray(d.rng.integers(count, size=d.one([shape, ()])), np.int32)
    which = which.astype(bool) if count == 2 and d.flag() else which
    return lax.select_n, which, *(d.wild(dtype, shape) for _ in range(count))


@case
def convert(d):
    old = d.one(ALL)
    x = d.wild(old, d.shape(1))
    if old in FLOATS[:3] and d.flag():
        x = x * np.array(d.one([1e2, 1e9, 6e18]), x.dtype)
    news = COMPLEX if old in COMPLEX else ALL
    return lambda x: [lax.convert_element_type(x, new) for new in news], x


@case
def float8(d):
    dtype = d.one([jnp.float8_e4m3fn, jnp.float8_e5m2])
    x = d.tame("float32", d.shape())

    def square(x):  # Without the barrier XLA may skip the rounding that eager does.
        product = lax.optimization_barrier(x.astype(dtype) * x.astype(dtype))
        return product.astype(x.dtype)

    return square, x


@case
def bitcast(d):
    old, new = jnp.dtype(d.one(INTEGERS)), jnp.dtype(d.one(REAL))
    extra = (new.itemsize // old.itemsize,) if new.itemsize > old.itemsize else ()

    def there_and_back(x):
        y = lax.bitcast_convert_type(x, new)
        return lax.bitcast_convert_type(y, f"uint{8 * new.itemsize}")

    return there_and_back, d.tame(old, d.shape() + extra) & np.array(63, old)


@case
def reduce_precision(d):
    bits = d.int(2, 8), d.int(0, 12)
    x = d.wild(d.one(FLOATS), d.shape(1))
    return lambda x: lax.reduce_precision(x, *bits), x


@case
def rearrange(d):
    shape = d.shape(1, 4)
    order, axes, axis = (
        d.order(len(shape)),
        d.axes(len(shape)),
        d.int(0, len(shape) - 1),
    )
    cut, repeats = d.int(0, shape[axis]), [d.int(0, 2) for _ in shape]

    def function(x):
        y = x.transpose(order)
        return (
            (y, y.T, y.reshape(x.shape), lax.reshape(x, (x.size,), order)),
            (lax.rev(x, axes), x[None].squeeze(0), jnp.tile(x, repeats)),
            (jnp.split(x, [cut], axis), jnp.unstack(x, axis=axis)),
            (jnp.concatenate([x, x], axis), jnp.stack([x, x], axis)),
            lax.broadcast_in_dim(x, (2, *shape, 3), range(1, x.ndim + 1)),
            jnp.broadcast_to(x[..., None], (*shape, 2)),
            lax.broadcasted_iota("int32" if x.dtype == bool else x.dtype, shape, axis),
        )

    return function, d.wild(d.one(ALL), shape)


@case
def slice_(d):
    shape = d.shape()
    starts = [d.int(0, size) for size in shape]
    limits = [d.int(start, size) for start, size in zip(starts, shape, strict=True)]
    strides = [d.int(1, 3) for _ in shape]
    return lambda x: lax.slice(x, starts, limits, strides), d.wild(d.one(ALL), shape)


@case
def pad(d):
    dtype, shape = d.one(ALL), d.shape()
    config = [(d.int(-min(n, 1), 2), d.int(-(n > 1), 2), d.int(0, 2)) for n in shape]
    return lambda x, v: lax.pad(x, v, config), d.wild(dtype, shape), d.wild(dtype, ())


@case
def hints(d):
    def function(x):
        x = jax.ad_checkpoint.checkpoint_name(lax.stop_gradient(jnp.copy(x)), "x")
        x = lax.optimization_barrier(jax.device_put(x))
        x = eqxi.nondifferentiable_backward(eqxi.nontraceable(eqxi.nonbatchable(x)))
        spare = lax.empty((2,), "float32").at[:].set(1)
        return x, spare, eqxi.unvmap_any(x > 0), eqxi.unvmap_all(x > 0)

    return function, d.wild(d.one(REAL), d.shape())


@case
def dynamic_slices(d):
    dtype, shape = d.one(ALL), d.shape(1)
    sizes = [d.one([size, d.int(0, size)]) for size in shape]

    def function(x, update, starts):
        options = {"allow_negative_indices": False}
        return (
            lax.dynamic_slice(x, starts, sizes, **options),
            lax.dynamic_update_slice(x, update, starts, **options),
        )

    starts = d.indices(4, (len(shape),))
    return function, d.wild(dtype, shape), d.wild(dtype, sizes), starts


def windows_of(d):
    """A random layout for a gather or scatter."""
    shape = d.shape(1, empty=False)
    roles = [d.one(["window", "window", "collapsed", "batch"]) for _ in shape]
    batched = [axis for axis, role in enumerate(roles) if role == "batch"]
    collapsed = [axis for axis, role in enumerate(roles) if role == "collapsed"]
    indexed = [a for a in d.order(len(shape)) if a not in batched and d.int(0, 3)]
    sizes = [
        d.int(1, n) if r == "window" else 1 for n, r in zip(shape, roles, strict=True)
    ]
    free = d.shape(0, 2) if indexed else ()  # XLA applies only one such update.
    batch = (*free, *(shape[axis] for axis in batched))
    kept = [n for n, role in zip(sizes, roles, strict=True) if role == "window"]
    offsets = sorted(d.order(len(batch) + len(kept))[: len(kept)])
    result = list(batch)
    for position, size in zip(offsets, kept, strict=True):
        result.insert(position, size)
    numbers = offsets, collapsed, indexed, batched, range(len(free), len(batch))
    indices = d.indices(max(shape), (*batch, len(indexed)))
    return shape, sizes, result, list(map(tuple, numbers)), indices


@case
def gather(d):
    shape, sizes, _, numbers, indices = windows_of(d)
    numbers, mode = lax.GatherDimensionNumbers(*numbers), d.one(["fill", "clip"])
    function = functools.partial(
        lax.gather, dimension_numbers=numbers, slice_sizes=sizes, mode=mode
    )
    return function, d.wild(d.one(ALL), shape), indices


def scatter(name, dtypes, d):
    shape, _, result, numbers, indices = windows_of(d)
    numbers, mode = lax.ScatterDimensionNumbers(*numbers), d.one(["drop", "clip"])
    dtype = d.one(dtypes)
    updates = d.tame(dtype, result)
    if name == "scatter":  # Which of two updates to one place wins is not defined.
        updates = np.full_like(updates, 3)
    if name == "scatter_mul":
        updates = np.sign(updates).astype(updates.dtype)
    function = functools.partial(
        getattr(lax, name), dimension_numbers=numbers, mode=mode
    )
    return function, d.tame(dtype, shape), indices, updates


for _name, _dtypes in {
    "scatter": ALL,
    "scatter_add": NUMBERS,
    "scatter_sub": NUMBERS,
    "scatter_mul": NUMBERS,
    "scatter_min": ORDERED,
    "scatter_max": ORDERED,
}.items():
    CASES[_name] = functools.partial(scatter, _name, _dtypes)


@case
def numpy_indexing(d):
    dtype, shape = d.one(REAL), d.shape(2, empty=False)

    def function(x, i, update):
        rows = jnp.arange(len(x))[::-1]
        return (
            (x[i], x[:, i], x[i, i], x[i[:, None], ..., i], jnp.take(x, i, 1)),
            (x.at[i].add(1), x.at[rows].set(update), x.at[i].apply(lambda v: v + v)),
        )

    indices = d.indices(5, d.shape(1, 1))
    return function, d.tame(dtype, shape), indices, d.tame(dtype, shape)


def reduction(name, dtypes, d):
    shape = d.shape()
    axes, values = d.axes(len(shape)), d.tame if name in ("sum", "prod") else d.wild
    x = values(d.one(dtypes), shape)
    x = np.sign(x).astype(x.dtype) if name == "prod" and x.size > 6 else x
    return lambda x: getattr(lax, f"reduce_{name}")(x, axes), x


def cumulative(name, dtypes, d):
    shape = d.shape(1)
    axis, reverse = d.int(0, len(shape) - 1), d.flag()
    x = (d.wild if name in ("max", "min") else d.tame)(d.one(dtypes), shape)
    return lambda x: getattr(lax, f"cum{name}")(x, axis, reverse), x


for _name in ("sum", "prod", "max", "min", "and", "or", "xor"):
    _dtypes = {"sum": NUMBERS, "prod": NUMBERS, "max": ALL, "min": ALL}.get(_name, BITS)
    CASES[f"reduce_{_name}"] = functools.partial(reduction, _name, _dtypes)
for _name in ("sum", "prod", "max", "min", "logsumexp"):
    _dtypes = {"sum": NUMBERS, "prod": NUMBERS, "logsumexp": FLOATS}.get(_name, REAL)
    CASES[f"cum{_name}"] = functools.partial(cumulative, _name, _dtypes)


@case
def reduce(d):
    shape, dtype = d.shape(), d.one(REAL)
    axes = d.axes(len(shape))

    def function(x, y):
        first = np.zeros((), x.dtype), np.int32(-9)
        return lax.reduce(
            (x, y), first, lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), axes
        )

    return function, d.tame(dtype, shape), d.tame("int32", shape)


@case
def collectives(d):
    def function(x):
        return lax.psum(x, "i"), lax.pmax(x, "i"), lax.pmin(x, "i"), eqxi.unvmap_max(x)

    return jax.vmap(function, axis_name="i"), d.tame("int32", d.shape(1, empty=False))


@case
def positions(d):
    shape = d.shape(1, empty=False)
    axis = d.int(0, len(shape) - 1)
    x = d.wild(d.one(ORDERED), shape)
    return lambda x: (lax.argmax(x, axis, "int32"), lax.argmin(x, axis, "uint16")), x


@case
def sort(d):
    shape, keys = d.shape(1), d.int(1, 2)
    axis = d.int(0, len(shape) - 1)
    first = d.one([d.wild, d.tame])(d.one(ALL), shape)
    order = np.arange(first.size, dtype=np.int32).reshape(shape)
    operands = first, d.wild(d.one(ALL), shape), order
    return lambda *xs: lax.sort(xs, axis, num_keys=keys), *operands


@case
def top_k(d):
    shape = d.shape(1, empty=False)
    k = d.int(1, shape[-1])

    def function(x, y):
        return lax.top_k(x, k), lax.approx_max_k(y, k)[0], lax.approx_min_k(y, k)[0]

    return function, d.wild(d.one(REAL), shape), d.tame("float32", shape)


@case
def searchsorted(d):
    dtype, side = d.one(REAL), d.one(["left", "right"])

    def function(x, queries):
        return jnp.searchsorted(jnp.sort(x), queries, side)

    return function, d.wild(dtype, d.shape(1, 1)), d.wild(dtype, d.shape())


@case
def dot_general(d):
    batch, summed, dtype = d.shape(0, 2), d.shape(0, 2), d.one(ALL)
    shapes = [(*batch, *summed, *d.shape(0, 2)) for _ in range(2)]
    orders = [d.order(len(shape)) for shape in shapes]
    shared = range(len(batch), len(batch) + len(summed)), range(len(batch))
    numbers = [[[order.index(a) for a in axes] for order in orders] for axes in shared]
    wider = d.one([None, {"bfloat16": "float32", "int8": "int32"}.get(dtype)])

    def function(a, b):
        a, b = a.transpose(orders[0]), b.transpose(orders[1])
        return lax.dot_general(a, b, numbers, preferred_element_type=wider)

    return function, *(d.tame(dtype, shape) for shape in shapes)


@case
def ragged_dot(d):
    def function(a, b, sizes):
        y, pull = jax.vjp(lambda a, b: lax.ragged_dot(a, b, sizes), a, b)
        return y, pull(y)

    sizes = np.array([d.int(0, 2) for _ in range(3)], np.int32)
    return function, d.tame("float32", (6, 2)), d.tame("float32", (3, 2, 4)), sizes


@case
def convolution(d):
    rank, dtype = d.one([1, 2, 2, 3]), d.one([*FLOATS, "complex64", "int32"])
    features, batches = d.one([(1, 1), (2, 1), (1, 2)])
    inner = d.int(1, 2)
    shapes = (
        (batches * d.int(1, 2), features * inner, *d.shape(rank, rank, empty=False)),
        (features * batches * d.int(1, 2), inner, *(d.int(1, 3) for _ in range(rank))),
    )
    specs = [d.order(rank + 2) for _ in range(3)]
    options = {
        "window_strides": [d.int(1, 2) for _ in range(rank)],
        "padding": [(d.int(-1, 2), d.int(0, 2)) for _ in range(rank)],
        "lhs_dilation": [d.int(1, 2) for _ in range(rank)],
        "rhs_dilation": [d.int(1, 2) for _ in range(rank)],
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "feature_group_count": features,
        "batch_group_count": batches,
    }
    pairs = zip(shapes, specs, strict=False)
    operands = [
        d.tame(dtype, shape).transpose(np.argsort(spec)) for shape, spec in pairs
    ]
    return functools.partial(lax.conv_general_dilated, **options), *operands


def pooling_options(d, rank, dilated):
    sizes, strides, *dilations = (
        [d.int(1, n) for _ in range(rank)] for n in (3, 2, 2, 2)
    )
    padding = [(d.int(0, size - 1), d.int(0, size - 1)) for size in sizes]
    return sizes, strides, padding, *(dilations if dilated else ())


@case
def pooling(d):
    shape, dtype = d.shape(1), jnp.dtype(d.one(REAL))
    options = pooling_options(d, len(shape), dilated=True)
    is_integer = dtype.kind in "iu"
    low, high = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    )

    def function(x):
        kinds = (0, lax.add), (low, lax.max), (high, lax.min), (1, lax.mul)
        return [
            lax.reduce_window(
                lax.sign(x) if first == 1 else x,
                np.array(first, dtype),
                combine,
                *options,
            )
            for first, combine in kinds
        ]

    return function, d.tame(dtype, shape)


@case
def pooling_derivatives(d):
    shape = tuple(size + 2 for size in d.shape(1))
    options = pooling_options(d, len(shape), dilated=False)
    first, combine = d.one([(-np.inf, lax.max), (np.inf, lax.min)])

    def function(x, tangent):
        def pool(x):
            return lax.reduce_window(x, np.float32(first), combine, *options)

        # Going forward, XLA leaves open which of two equal elements is chosen.
        distinct = x + jnp.arange(x.size, dtype=x.dtype).reshape(x.shape) / 1024
        y, pull = jax.vjp(pool, x)
        return pull(y), jax.jvp(pool, (distinct,), (tangent,))

    return function, d.tame("float32", shape), d.tame("float32", shape)


@case
def fft(d):
    shape = d.shape(1, empty=False)
    axes = tuple(range(d.int(0, len(shape) - 1), len(shape)))

    def function(x):
        half, whole = jnp.fft.rfftn(x, axes=axes), jnp.fft.fftn(x, axes=axes)
        back = jnp.fft.irfftn(half, [shape[axis] for axis in axes], axes)
        return half, whole, back, jnp.fft.ifftn(whole, axes=axes)

    return function, d.tame(d.one(FLOATS[:2]), shape)


@case
def random_bits(d):
    shape, dtype, partitionable = d.shape(), d.one(UNSIGNED), d.flag()

    def function(seeds, data):
        def one(seed):
            key = jax.random.fold_in(jax.random.clone(jax.random.key(seed)), data)
            keys = jax.random.split(key, (2, 2))
            again = jax.random.wrap_key_data(jax.random.key_data(keys[1, data % 2]))
            return keys, jax.random.bits(again, shape, dtype)

        with jax.threefry_partitionable(partitionable):
            return jax.vmap(one)(seeds), threefry_2x32(
                jnp.stack([data, data]), data[None]
            )

    return function, d.wild(d.one(["int32", "int64"]), (2,)), d.wild("uint32", ())


@case
def control_flow(d):
    length, reverse = d.int(0, 3), d.flag()

    def function(index, x, limits):
        def count(limit):
            return lax.while_loop(
                lambda c: c[0] < limit, lambda c: (c[0] + 1, c[1] + x), (0, x)
            )

        def step(total, item):
            return total + item, (total * 2, item)

        items = jnp.broadcast_to(x, (length, *x.shape)).cumsum(0, x.dtype)
        return (
            lax.switch(index, [lambda x: x + 1, lambda x: x * 2, jnp.zeros_like], x),
            (count(limits[0]), jax.vmap(count)(limits)),
            lax.scan(step, x, items, reverse=reverse),
            lax.platform_dependent(x, tpu=lambda x: x * 5, default=lambda x: x * 3),
        )

    x = d.tame(d.one(NUMBERS), d.shape())
    return function, np.int32(d.int(-1, 4)), x, d.tame("int32", (3,))


@case
def calls(d):
    doubled = jax.custom_vjp(lambda x: x * 2)
    doubled.defvjp(lambda x: (x * 2, None), lambda _, g: (g * 3,), optimize_remat=True)
    batched = jax.custom_batching.custom_vmap(lambda x: x + 1)
    batched.def_vmap(lambda size, is_batched, x: (x + 1, True))

    def function(x):
        x = jax.checkpoint(jax.jit(jax.nn.relu))(doubled(batched(x)))
        x = lax.composite(lambda x: x - 1, name="tests.less")(x)
        x = jax.custom_derivatives.linear_call(
            lambda r, x: r * x, lambda r, g: r * g, x, x
        )
        return x, jax.grad(lambda x: (doubled(x) * x).sum())(x)

    return function, d.tame(d.one(FLOATS), d.shape())


@case
def callbacks(d):
    def function(x):
        jax.debug.callback(lambda _: None, x)
        jax.debug.print("", ordered=True)
        x = jax.pure_callback(lambda x: np.asarray(x) + np.asarray(x), x, x)
        return jax.experimental.io_callback(np.flip, x, x)

    return function, d.tame(d.one(NUMBERS), d.shape(1, empty=False))


@case
def bare_calls(d):
    class Twice(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return x + x

    def function(x):
        x = Twice(jax.typeof(x))(x)
        square = jax.make_jaxpr(lambda x: x * x)(x)
        options = {"call_jaxpr": square}
        if core.primitives.closed_call_p.name == "closed_call":  # Later `eval_jaxpr`.
            run = core.jaxpr_as_fun(square)
            info = square.jaxpr.debug_info
            options["subfuns"] = (linear_util.wrap_init(run, debug_info=info),)
        return core.primitives.closed_call_p.bind(x, **options)

    return function, d.tame(d.one(NUMBERS), d.shape())


@case
def placement(d):
    shape, device = d.shape(), jax.devices()[0]
    order, kinds = d.order(len(shape)), jax.sharding.AxisType

    def on(kind):
        mesh = jax.make_mesh((1,), ("i",), (kind,), devices=[device])
        return jax.NamedSharding(mesh, jax.P())

    def function(x):
        x = with_layout_constraint(x, Layout(order))
        return lax.with_sharding_constraint(x, on(kinds.Auto))

    def resharded(x):
        return jax.sharding.reshard(x, on(kinds.Explicit))

    return d.one([function, resharded]), d.wild(d.one(ALL), shape)


@case
def total_order(d):
    dtype, shape = d.one(ORDERED), d.shape()
    tests = lax.eq_to_p, lax.lt_to_p, lax.le_to_p
    x, y = d.wild(dtype, shape), d.wild(dtype, shape)
    return lambda x, y: [p.bind(x, z) for p in tests for z in (x, y)], x, y


@case
def parts_of_loops(d):
    def function(x, y, flag):
        options = {"dtype": x.dtype, "memory_space": jax.typeof(x).memory_space}
        blank = core.primitives.empty2_p.bind(**options)
        return jnp.where(flag | True, x, blank), eqxi.select_if_vmap_p.bind(flag, x, y)

    dtype, shape = d.one(ALL), d.shape()
    return function, d.wild(dtype, shape), d.wild(dtype, shape), np.bool_(d.flag())


@case
def linear_solves(d):
    def function(scale, b):
        def solve(_, b):
            return b / scale

        def solved(b):
            return lax.custom_linear_solve(lambda x: scale * x, b, solve, solve)

        return jax.linear_transpose(solved, b)(solved(b))

    dtype, shape = d.one(INEXACT), d.shape()
    return function, d.between(1, 2, dtype, shape), d.tame(dtype, shape)


@case
def gamma(d):
    sample = d.one([jax.random.gamma, jax.random.loggamma])

    def function(key, alpha):
        y, pull = jax.vjp(lambda a: sample(key, a, dtype=a.dtype), alpha)
        return y, pull(jnp.ones_like(y))

    alpha = d.between(0.3, d.one([2, 20]), d.one(FLOATS[:2]), d.shape())
    return function, jax.random.key(d.int(0, 999)), alpha


@case
def poisson(d):
    rate = d.between(0, d.one([5, 40]), d.one(FLOATS[:2]), d.shape())
    function = functools.partial(jax.random.poisson, dtype=d.one(SIGNED))
    return function, jax.random.key(d.int(0, 999)), rate


if jax.__version_info__ >= (0, 12):

    @case
    def random_streams(d):
        options = {"shape": d.shape(), "dtype": d.one(UNSIGNED)}
        bits = functools.partial(jax.random.bits, num_streams=d.one([2, 4]), **options)
        return bits, jax.random.key(d.int(0, 999))


@case
def counters(d):
    shape, impl = d.shape(1), threefry_prng_impl
    return lambda words: impl.random_bits(words, 32, shape), d.wild("uint32", (2,))
