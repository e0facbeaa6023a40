"""Lets a model's first block share the program of the others.

An embedding hands over its named axes in another order than a block does, which would
make the first block, and any edit to it, a program of its own.
"""

from typing import cast

from penzai import pz

from .._base.aliases import Args
from .._signature.call import Call
from .._tree.specs import is_named_array
from .trace import Trace

_RANDOM = ("random_", "threefry", "rng_")


def in_result_order(call: Call, trace: Trace) -> Args | None:
    """The call's arguments, if there is one, with its axes in the result's order.

    It is None if the order already agrees, or if it could change the answer. The user's
    code may look at the underlying array, and random numbers fill that array in order.
    """
    if len(call.args) != 1:
        return None
    spec = call.arguments.specs[0]
    result = trace.results.spec
    if not (is_named_array(spec) and is_named_array(result)):
        return None
    argument_shape = spec.named_shape()
    result_shape = result.named_shape()
    if spec.axes == result.axes or argument_shape != result_shape:
        return None
    if call.runs_user_code():
        return None
    traits = trace.graph.traits
    if traits.has_effects or any(x.startswith(_RANDOM) for x in traits.primitives):
        return None
    return (cast(pz.nx.NamedArray, call.args[0]).order_as(*result_shape),)
