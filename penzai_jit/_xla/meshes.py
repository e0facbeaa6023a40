"""Runs a program whose inputs are spread over a mesh of devices."""

import functools
import weakref
from collections.abc import Callable, Sequence

import jax
from jax.sharding import Mesh

from .._base.aliases import Arrays, Ints

_MAX_COPIED_BYTES = 1 << 16

_copies: dict[tuple[int, Mesh], tuple[weakref.ref[jax.Array], jax.Array]] = {}
"""By an array's id and a mesh: what removes the entry when it dies, and its copy."""


def copy_of(x: jax.Array) -> jax.Array:
    """An array with memory of its own, on the same devices, in any process."""
    return jax.device_put(x, x.sharding if x.committed else None, may_alias=False)


def _mesh_of(operands: Sequence[object]) -> Mesh | None:
    for x in operands:
        sharding = getattr(x, "sharding", None)
        if isinstance(sharding, jax.NamedSharding) and type(sharding.mesh) is Mesh:
            return sharding.mesh
    return None


def _on_every_device(x: object, mesh: Mesh) -> object:
    """A copy that lasts as long as the array, if that is small and may go anywhere."""
    if not isinstance(x, jax.Array) or x.committed or x.is_deleted():
        return x
    key = id(x), mesh
    if entry := _copies.get(key):
        _, copy = entry
        return copy
    if x.size * x.dtype.itemsize > _MAX_COPIED_BYTES:
        return x
    with jax.core.eval_context():
        copy = jax.device_put(x, jax.NamedSharding(mesh, jax.P()), may_alias=False)
    _copies[key] = weakref.ref(x, functools.partial(_copies.pop, key)), copy
    return copy


def with_copies(operands: Sequence[object], positions: Ints) -> Sequence[object]:
    """Puts the operands at some positions on the mesh that the others are on.

    A sharded model's scalars are usually left on one device, and JAX would copy each to
    the others on every call. Across processes a copy is a collective operation, which
    must not depend on what one of them has cached.
    """
    mesh = _mesh_of(operands)
    if mesh is None or mesh.is_multi_process:
        return operands
    placed = list(operands)
    for position in positions:
        placed[position] = _on_every_device(placed[position], mesh)
    return placed


def run_on_mesh(
    run: Callable[..., Arrays], positions: Ints, *operands: object
) -> Arrays:
    """Runs a program with `with_copies` of its operands. On a CPU, it waits for it.

    Each CPU device queues at most 32 runs. If one device's queue is full while another
    has started a run that needs both, they wait for each other for good.
    """
    outputs = run(*with_copies(operands, positions))
    if jax.default_backend() == "cpu":
        jax.block_until_ready(outputs)
    return outputs
