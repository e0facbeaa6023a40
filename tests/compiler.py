"""Spares the tests the compiler's repeated work, without changing what they count.

Every test starts with an empty `pj` cache and every worker with an empty JAX cache, so
one program is compiled many times. JAX's persistent cache does not suit the tests:
`pj.watch` reports its hits as loads, the tests of `pj.use_disk_cache` replace it, and
a worker can read an entry that another has half written. The store here sits below all
of that, in place of the call to XLA. JAX still lowers each program and still reports a
compile, so every count is that of a process without the store.

Both functions replace private functions of JAX, and do nothing if those have moved.
"""

import functools
import hashlib
import os
import pathlib
import threading
from collections.abc import Sequence
from typing import Any

import jax
import pytest
from jax._src import compiler
from jax._src.interpreters import mlir

from penzai_jit._base.events import PROGRAM_PREFIX

_USES_OF_A_CONTEXT = 50  # A context keeps every constant that was lowered in it.


def share_programs(folder: pathlib.Path, patch: pytest.MonkeyPatch) -> None:
    """Keeps each CPU program in `folder`, and loads it when it is compiled again."""
    compile_and_load = getattr(compiler, "backend_compile_and_load", None)
    if compile_and_load is None:
        return

    @functools.wraps(compile_and_load)
    def load_or_compile(
        backend: Any, module: Any, devices: Any, options: Any, callbacks: Sequence[Any]
    ) -> Any:
        # A callback is a Python object of this process, and cannot be stored. A loaded
        # program loses its machine code if a disk cache then stores it again.
        has_disk_cache = jax.config.jax_compilation_cache_dir
        if callbacks or has_disk_cache or backend.platform != "cpu":
            return compile_and_load(backend, module, devices, options, callbacks)
        key = hashlib.sha256(module.operation.get_asm().encode())
        key.update(options.SerializeAsString())
        key.update(repr([device.id for device in devices]).encode())
        entry = folder / key.hexdigest()
        if entry.exists():
            return backend.deserialize_executable(entry.read_bytes(), devices, options)
        executable = compile_and_load(backend, module, devices, options, callbacks)
        draft = entry.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        draft.write_bytes(executable.serialize())
        draft.replace(entry)  # Other workers see all of the entry or none of it.
        return executable

    patch.setattr(compiler, "backend_compile_and_load", load_or_compile)


def reuse_contexts(patch: pytest.MonkeyPatch) -> None:
    """Lowers the eager reference's many small programs in one MLIR context.

    JAX 0.10 builds a context for each program, which takes about 7 ms, and keeps it.
    Our own programs still get one each, because they are compiled on several threads.
    """
    make = getattr(mlir, "make_ir_context", None)
    lower = getattr(mlir, "lower_jaxpr_to_module", None)
    if not (make and lower) or make() is make():  # A newer JAX reuses them itself.
        return
    local = threading.local()

    def lower_module(name: str, *args: Any, **kwargs: Any) -> Any:
        # A lowering rule may run an eager operation. In the same context, that
        # operation's module would be inserted into the one that is being built.
        depth = getattr(local, "depth", 0)
        local.may_reuse = depth == 0 and PROGRAM_PREFIX not in name
        local.depth = depth + 1
        try:
            return lower(name, *args, **kwargs)
        finally:
            local.may_reuse, local.depth = False, depth

    def context() -> Any:
        if not getattr(local, "may_reuse", False):
            return make()
        local.may_reuse = False
        if not getattr(local, "uses_left", 0):
            local.context, local.uses_left = make(), _USES_OF_A_CONTEXT
        local.uses_left -= 1
        return local.context

    patch.setattr(mlir, "lower_jaxpr_to_module", lower_module)
    patch.setattr(mlir, "make_ir_context", context)
