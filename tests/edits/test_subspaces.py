"""`Patch` and `Project` on a subspace, against NumPy's least squares in 64 bits."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, compiles


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


X = normal(0, 5, 6)
VALUE = normal(1, 5, 6)
VECTORS = normal(2, 3, 6)
FIRST, SECOND, THIRD = VECTORS


def stream(data):
    return pz.nx.wrap(data, "seq", "embedding")


def basis_of(vectors):
    return pz.nx.wrap(vectors, "basis", "embedding")


def part_in(vectors, points):
    """The vectors must be independent."""
    columns = np.asarray(vectors).T + np.float64(0)
    return (columns @ np.linalg.lstsq(columns, points.T, rcond=None)[0]).T


def assert_close(found, expected, tolerance=2e-5):
    if pz.nx.is_namedarray(found):
        found = found.unwrap("seq", "embedding")
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)


def patched(vectors, wrap=lambda layer: layer):
    layer = pj.Patch(stream(VALUE), basis=basis_of(vectors))
    return wrap(layer)(stream(X)).unwrap("seq", "embedding")


SPANS = {
    "independent": (VECTORS, VECTORS),
    "repeated": ([FIRST, FIRST, SECOND], [FIRST, SECOND]),
    "dependent": ([FIRST, SECOND, 0.3 * FIRST - 7 * SECOND], [FIRST, SECOND]),
    "centred": ((VECTORS + 20) - (VECTORS + 20).mean(0), VECTORS[1:] - FIRST),
    "a zero": ([0 * FIRST, SECOND, THIRD], [SECOND, THIRD]),
    "zeros": (0 * VECTORS, VECTORS[:0]),
    "scales": ([1e-30 * FIRST, SECOND, 1e30 * THIRD], VECTORS),
}


@pytest.mark.parametrize("name", SPANS)
def test_only_the_span_counts(name):
    vectors, independent = map(np.array, SPANS[name])
    projected = pj.Project(basis_of(vectors))(stream(X))
    assert_close(projected, X - part_in(independent, X))
    assert_close(patched(vectors), X + part_in(independent, VALUE - X))


def test_vectors_that_are_nearly_parallel_span_a_plane():
    vectors = np.array([FIRST, FIRST + 1e-3 * SECOND, THIRD])
    assert_close(patched(vectors), X + part_in(vectors, VALUE - X), 2e-3)


@pytest.mark.costly("9-2")
@pytest.mark.parametrize(("count", "rank"), [(0, 0), (1, 1), (6, 6), (9, 6), (9, 2)])
def test_any_number_of_vectors(count, rank):
    independent = normal(3, rank, 6)
    vectors = normal(4, count, rank) @ independent
    assert_close(patched(vectors, pj.Jitted), X + part_in(independent, VALUE - X), 1e-4)


@pytest.mark.full  # `test_only_the_span_counts` stands for it.
@given(st.integers(0, 999), st.integers(1, 5), st.integers(0, 25))
def test_random_spans(seed, rank, decades):
    independent = np.linalg.qr(normal(seed, 6, 6))[0][:rank]
    scales = 10 ** np.random.default_rng(seed).uniform(-decades, decades, (8, 1))
    vectors = (scales * normal(seed + 1, 8, rank) @ independent).astype(np.float32)
    assert_close(patched(vectors, pj.Jitted), X + part_in(independent, VALUE - X), 1e-4)


def loss(vectors, wrap=pj.Jitted):
    return jnp.sum(patched(vectors, wrap) ** 2 * X)


def reference_loss(vectors):
    shares = jnp.linalg.solve(vectors @ vectors.T, vectors @ (VALUE - X).T)
    return jnp.sum((X + shares.T @ vectors) ** 2 * X)


ORTHONORMAL = np.eye(3, 6, dtype=np.float32)


def test_gradients():
    gradient = jax.jit(jax.grad(loss))
    expected = jax.jit(jax.grad(reference_loss))
    for vectors in VECTORS, ORTHONORMAL, np.linalg.qr(VECTORS.T)[0].T:
        assert_close(gradient(vectors), expected(vectors), 2e-4)
    assert_close(gradient(1e-20 * VECTORS) * 1e-20, expected(VECTORS), 2e-4)
    for vectors, _ in SPANS.values():
        assert np.isfinite(gradient(np.array(vectors))).all()


@pytest.mark.full  # `test_gradients` stands for it.
def test_second_derivatives_and_the_gradient_of_dependent_vectors():
    found = jax.jit(jax.hessian(loss))(ORTHONORMAL)
    assert_close(found, jax.jit(jax.hessian(reference_loss))(ORTHONORMAL), 2e-4)
    mixing = normal(5, 4, 3)
    found = jax.grad(lambda vectors: loss(mixing @ vectors))(jnp.asarray(VECTORS))
    assert_close(found, jax.grad(reference_loss)(VECTORS), 5e-4)


@pytest.mark.costly
def test_on_an_adapter(adapter):
    for vectors, independent in SPANS.values():
        expected = X + part_in(np.array(independent), VALUE - X)
        assert_close(patched(np.array(vectors), adapter), expected)
    found = jax.grad(loss)(ORTHONORMAL, adapter)
    assert_close(found, jax.jit(jax.grad(reference_loss))(ORTHONORMAL), 2e-4)
    for bad in np.nan, np.inf:
        assert np.isnan(patched(np.array([FIRST, SECOND, bad * THIRD]), adapter)).all()


@pytest.mark.costly
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bits(dtype):
    x = (100 * X).astype(dtype)
    vectors = (300 * np.array([FIRST, 3 * FIRST, SECOND])).astype(dtype)
    found = pj.Jitted(pj.Project(basis_of(vectors)))(stream(x))
    assert found.dtype == dtype
    expected = X - part_in([FIRST, SECOND], X)
    assert_close(found.astype(np.float32) / 100, expected, 2 * jnp.finfo(dtype).eps)


@pytest.mark.full  # `test_only_the_span_counts` stands for it.
def test_complex_and_integer_vectors():
    vectors = VECTORS + 1j * normal(6, 3, 6)
    x = X + 1j * VALUE
    assert_close(pj.Project(basis_of(vectors))(stream(x)), x - part_in(vectors, x))
    axes = np.eye(3, 6, dtype=np.int32)
    assert_close(patched(axes), np.hstack([VALUE[:, :3], X[:, 3:]]))


def test_masks_and_positions():
    basis = basis_of(VECTORS)
    change = part_in(VECTORS, VALUE - X)
    half = pj.Patch(stream(VALUE), 0.5, [1, 3], basis=basis)(stream(X))
    assert_close(half, X + change / 2 * np.isin(range(5), [1, 3])[:, None])
    first_two = pz.nx.arange("embedding", 6) < 2
    some = pj.Patch(stream(VALUE), where=first_two, basis=basis)(stream(X))
    assert_close(some, X + change * (np.arange(6) < 2))
    assert_close(pj.Patch(0, basis=basis)(stream(X)), X - part_in(VECTORS, X))


@pytest.mark.full  # `test_a_nan_outside_the_mask_does_not_leak` stands for it.
def test_a_nan_at_another_position_stays_out_of_the_gradient():
    def total(vectors, first_row):
        value = stream(jnp.asarray(VALUE).at[0].set(first_row))
        layer = pj.Patch(value, positions=2, basis=basis_of(vectors))
        return layer(stream(X)).data_array.sum()

    gradient = jax.jit(jax.grad(total))
    assert_same(gradient(VECTORS, np.nan), gradient(VECTORS, 0.0))


@pytest.mark.costly
@pytest.mark.parametrize("axis", ["batch", "seq"])
def test_a_subspace_for_each_row_or_position(axis):
    vectors = normal(7, 5, 2, 6)
    vectors[0, 1] = vectors[0, 0]
    layer = pj.Project(pz.nx.wrap(vectors, axis, "basis", "embedding"))
    found = pj.Jitted(layer)(pz.nx.wrap(X.T, "embedding", axis))
    independent = [vectors[0, :1], *vectors[1:]]
    expected = X - list(map(part_in, independent, X))
    assert_close(found.unwrap(axis, "embedding"), expected)


@pytest.mark.full  # `test_a_subspace_for_each_row_or_position` stands for it.
def test_heads():
    x = pz.nx.wrap(X.reshape(5, 2, 3), "seq", "heads", "projection")

    def projected(vectors, *axes, **options):
        layer = pj.Project(pz.nx.wrap(vectors, "basis", *axes), **options)
        return layer(x).unwrap("seq", "heads", "projection").reshape(5, 6)

    joint = projected(VECTORS.reshape(3, 2, 3).mT, "projection", "heads")
    assert_close(joint, X - part_in(VECTORS, X))
    plane = VECTORS[:2, :3]
    each = part_in(plane, X.reshape(10, 3)).reshape(5, 6)
    assert_close(projected(plane, "projection"), X - each)
    one = projected(plane, "projection", where=pz.nx.arange("heads", 2) == 1)
    assert_close(one, X - each * (np.arange(6) >= 3))


@pytest.mark.full  # `test_only_the_span_counts` stands for it.
def test_plain_arrays_and_vmap():
    basis = pz.nx.wrap(VECTORS).tag_prefix("basis")
    assert_close(pj.Patch(VALUE, basis=basis)(X), X + part_in(VECTORS, VALUE - X))
    assert_close(pj.Patch(VALUE, basis=FIRST)(X), X + part_in([FIRST], VALUE - X))
    mapped = jax.vmap(pj.Patch(VALUE, basis=basis))(X)
    assert_close(mapped, X + part_in(VECTORS, VALUE - X))
    matrices = X.reshape(5, 2, 3)
    mapped = jax.vmap(pj.Project(VALUE.reshape(5, 2, 3)))(matrices)
    assert_close(mapped.reshape(5, 6), X - list(map(part_in, VALUE[:, None], X)))


def test_other_vectors_cost_no_compile():
    patched(VECTORS, pj.Jitted)
    with compiles() as seen, pj.config(on_retrace="raise"):
        found = patched(np.array([FIRST, FIRST, 0 * FIRST]), pj.Jitted)
    assert seen.count == 0
    assert_close(found, X + part_in([FIRST], VALUE - X))


def test_a_pickle_with_and_without_a_basis():
    layer = pj.Patch(stream(VALUE), basis=basis_of(VECTORS))
    assert_close(pickle.loads(pickle.dumps(layer))(stream(X)), patched(VECTORS))
    old = pj.Patch(stream(VALUE), positions=slice(None))
    del vars(old)["basis"], vars(old.positions)["is_table"]
    assert_close(pj.Jitted(pickle.loads(pickle.dumps(old)))(stream(X)), VALUE)


def test_bad_bases():
    with pytest.raises(ValueError, match=r'single vector, not .*\nName .*"basis"'):
        pj.Patch(0.0, basis=VECTORS[:, :1].repeat(99, 1))
    with pytest.raises(TypeError, match="basis must be an array"):
        pj.Patch(0.0, basis=[FIRST])
    for vectors in 1.0, pz.nx.ones({"basis": 2}):
        with pytest.raises(ValueError, match="basis must be an array along an axis"):
            pj.Patch(0.0, basis=vectors)
    with pytest.raises(ValueError, match=r"Patch's basis has the shape {'rank': 3"):
        pj.Patch(0.0, basis=pz.nx.wrap(VECTORS, "rank", "embedding"))(stream(X))
    with pytest.raises(ValueError, match="has that axis too"):
        pj.Project(basis_of(VECTORS))(basis_of(VECTORS))
    short = pz.nx.ones({"seq": 2, "basis": 2, "embedding": 6})
    with pytest.raises(ValueError, match=r"basis has 2 entries .* position 3"):
        pj.Patch(0.0, positions=3, basis=short)
