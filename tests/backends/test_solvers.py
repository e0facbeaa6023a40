"""Libraries of solvers, which bring primitives of their own."""

import jax
import jax.numpy as jnp
import pytest
from jax.scipy.sparse import linalg

from ..adapters import available_adapters
from .helpers import assert_close

pytestmark = pytest.mark.slow
diffrax, optimistix = map(pytest.importorskip, ["diffrax", "optimistix"])


def ode(solver, adaptive=True, **options):
    def solve(rate):
        term = diffrax.ODETerm(lambda t, y, k: k * jnp.array([y[1], -jnp.sin(y[0])]))
        if adaptive:
            options["stepsize_controller"] = diffrax.PIDController(1e-4, 1e-4)
        given = term, solver, 0.0, 1.0, 0.25, jnp.array([1.0, 0.0]), rate
        return diffrax.diffeqsolve(*given, max_steps=32, **options).ys

    return solve


def sde(rate):
    noise = diffrax.VirtualBrownianTree(0.0, 1.0, 0.05, (), jax.random.key(0))
    drift = diffrax.ODETerm(lambda t, y, _: -rate * y)
    terms = diffrax.MultiTerm(drift, diffrax.ControlTerm(lambda *_: 0.1, noise))
    return diffrax.diffeqsolve(terms, diffrax.Euler(), 0.0, 1.0, 0.25, 1.0).ys


def cubic(y, a):
    return y**3 + y - a * jnp.arange(1, 1 + y.size).reshape(y.shape)


def optimised(kind, solver, function=cubic, shape=(2,), **options):
    return lambda a: kind(function, solver, jnp.ones(shape), a, **options).value


def sparse(solver):
    return lambda a: solver(lambda v: a * v + v.sum(), jnp.arange(3.0))[0]


TOLERANCES = {"rtol": 1e-5, "atol": 1e-5}
SOLVES = {
    "Euler": ode(diffrax.Euler(), adaptive=False),
    "Tsit5": ode(diffrax.Tsit5(), saveat=diffrax.SaveAt(ts=[0.3, 0.6, 1.0])),
    "Dopri5": ode(diffrax.Dopri5(), adjoint=diffrax.BacksolveAdjoint()),
    "Kvaerno3": ode(diffrax.Kvaerno3()),
    "SDE": sde,
    "Newton": optimised(optimistix.root_find, optimistix.Newton(**TOLERANCES)),
    "Bisection": optimised(
        optimistix.root_find,
        optimistix.Bisection(**TOLERANCES),
        shape=(),
        options={"lower": 0, "upper": 3},
    ),
    "LevenbergMarquardt": optimised(
        optimistix.least_squares, optimistix.LevenbergMarquardt(**TOLERANCES)
    ),
    "BFGS": optimised(
        optimistix.minimise,
        optimistix.BFGS(**TOLERANCES),
        lambda y, a: (cubic(y, a) ** 2).sum(),
    ),
    "fixed point": optimised(
        optimistix.fixed_point,
        optimistix.FixedPointIteration(**TOLERANCES),
        lambda y, a: jnp.cos(y) / a,
    ),
    "cg": sparse(linalg.cg),
    "gmres": sparse(linalg.gmres),
    "bicgstab": sparse(linalg.bicgstab),
}
TRANSFORMED = {
    "Euler": lambda f: jax.vmap(jax.jacrev(f)),
    "Tsit5": jax.vmap,
    "Dopri5": jax.jacrev,
    "Newton": lambda f: jax.vmap(jax.jacrev(f)),
    "gmres": jax.jacrev,
}


def check(function, x):
    expected = jax.jit(function)(x)
    for adapter in available_adapters():
        assert_close(adapter(function)(x), expected, scale=30)


@pytest.mark.costly
@pytest.mark.parametrize("name", [name for name in SOLVES if name not in TRANSFORMED])
def test_solve(name):
    check(SOLVES[name], jnp.float32(1.5))


@pytest.mark.costly
@pytest.mark.parametrize("name", TRANSFORMED)
def test_solve_with_its_derivative_or_a_batch(name):
    transform, solve = TRANSFORMED[name], SOLVES[name]
    x = jnp.float32(1.5) if transform is jax.jacrev else jnp.array([1.5, 0.7])
    check(transform(solve), x)


def test_a_solver_that_fails_says_so(adapter):
    solve = optimised(
        optimistix.root_find, optimistix.Newton(**TOLERANCES), max_steps=1
    )
    with pytest.raises(Exception, match="maximum number of steps"):
        adapter(solve)(jnp.float32(99))
