"""Callbacks. Also the calls of adapters and foreign layers."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from ..._base.aliases import Arrays
from ..._graph.graph import HOST_CALL
from ..._graph.overflow import OVERFLOW_CHECK, check_now
from ..._interop import libraries
from ..._interop.libraries.base import Stored
from ..table import CALLBACKS, Implementation, Op, rule
from ..user_rules import checked


@rule(CALLBACKS)
def _callback(op: Op) -> Implementation:
    """As under XLA, a callback is given JAX arrays."""
    lib = op.lib
    ins = op.ins
    outs = op.outs
    numpy = libraries.get("numpy")
    callback: Callable[..., Arrays] = op.get("callback") or op.bind
    who = f"The function given to {op.name}"

    def call(*arrays: Stored) -> list[Stored]:
        with jax.core.eval_context():
            results = callback(*map(lib.to_jax, arrays, ins))
        if not outs:
            return []
        arrays = tuple(np.array(x, jax.dtypes.result_type(x)) for x in results)
        return [
            lib.from_numpy(checked(numpy, x, aval, who))
            for x, aval in zip(arrays, outs, strict=True)
        ]

    return lib.opaque(call, op.name)


@rule(OVERFLOW_CHECK)
def _overflow_check(op: Op) -> Implementation:
    lib = op.lib
    check = lib.opaque(functools.partial(check_now, message=op["message"]), op.name)
    if lib.name != "torch":
        return check

    from ..._interop.libraries.torch import is_exporting

    def check_in_torch(flags: Stored) -> Stored:
        if not is_exporting():
            return check(flags)
        # An exported program runs no Python, but it fails on an index out of range.
        index = lib.cast(flags, lib.xp.int64).reshape(-1)
        only_false = lib.zeros((1,), lib.xp.bool)
        return lib.xp.index_select(only_false, 0, index).reshape(flags.shape)

    return check_in_torch


@rule(HOST_CALL)
def _host_call(op: Op) -> Implementation:
    """An adapter or a foreign layer. Its own library's arrays reach it as they are."""
    lib = op.lib
    ins = op.ins
    outs = op.outs
    call = op["call"]
    theirs = lib if call.follows(lib) else call.library
    function = call.function(theirs)
    if theirs is lib:
        return function if call.graph else lib.opaque(function, call.title)

    def across(*arrays: Stored) -> list[Stored]:
        operands = zip(arrays, ins, strict=True)
        with theirs.running():
            results = function(*(theirs.adopt(x, lib, a.dtype) for x, a in operands))
        pairs = zip(results, outs, strict=True)
        return [lib.adopt(x, theirs, aval.dtype) for x, aval in pairs]

    return lib.opaque(across, call.title)
