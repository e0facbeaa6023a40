"""What happens when a body that is being traced calls a closed block's stand-in.

The first block of each kind is built, and called as any other region is. That shows
which region call such a block makes with such arguments. Any later one, in this trace
or in that of an edited model, only repeats that call on its own weights.
"""

import functools
from collections.abc import Hashable
from typing import cast

from penzai import pz

from .._base import settings
from .._base.aliases import Args, Arrays, Kwargs
from .._base.caches import per_object
from .._base.context import current_context
from .._base.sequences import are_identical
from .._graph.graph import Graph, avals_of
from .._graph.passes.closed import RegionTemplate, closed_call
from .._graph.region_calls import region_scope
from .._signature.call import Call
from .._signature.guard import Guard
from .._signature.libraries import bases_of, methods_of
from .._signature.snapshot import BlockKind
from .._signature.stamps import Interned
from .._signature.traced_code import NO_CODE
from .._tree.build import repeats_in
from .._tree.flatten import RegionFlattener
from .._tree.paths import split_spec
from .._tree.places import Place
from . import blocks, cache, hooks
from .stand_ins import StandIn
from .trace import Trace


def call_region_or_stand_in(layer: object, args: Args, kwargs: Kwargs) -> object:
    """Runs in place of `layer(*args, **kwargs)`."""
    if type(layer) is not StandIn:
        return blocks.call_region(layer, args, kwargs)
    with hooks.paused():
        key = _key(layer, args, kwargs)
        # Once it is built, the user's code may have written to its variables.
        if key and layer.copy is None and not layer.writes:
            result = _repeated_call(layer, key, args, kwargs)
            if result is not None:
                return result
        copy = layer.opened()
    remember = functools.partial(_remember, layer, key, args) if key else None
    return blocks.call_region(copy, args, kwargs, step=layer.path, on_trace=remember)


def _flattened(args: Args, kwargs: Kwargs) -> tuple[Hashable, RegionFlattener]:
    flat = RegionFlattener()
    specs = tuple(map(flat.tree, (*args, *kwargs.values())))
    repeats = repeats_in(flat.objects, earlier={}, start=0)
    return (specs, repeats, *kwargs), flat


def _key(stand_in: StandIn, args: Args, kwargs: Kwargs) -> Hashable:
    """All that a block's region call depends on, or None if no short key can say."""
    specs, flat = _flattened(args, kwargs)
    if flat.statics or flat.labels or flat.variables or flat.effects:
        return None
    # The user's code may have changed the block's statics during this trace.
    if stand_in.meets_user_code and not stand_in.block.snapshot.guard.is_intact():
        return None
    if settings.runs_eagerly():
        return None
    methods = methods_of(_library_classes(stand_in.block.kind), Guard()).stamp
    extra_key = settings.current()["extra_key"]
    return stand_in.block.kind, methods, specs, current_context(), extra_key


@per_object
def _library_classes(kind: Interned[BlockKind]) -> tuple[type, ...]:
    """The classes whose methods may run in a block of this kind."""
    places = Place(kind.value.spec.value, split=split_spec).walk()
    return bases_of(dict.fromkeys(x.parts.kind.cls for x in places if x.parts))


def _repeated_call(
    stand_in: StandIn, key: Hashable, args: Args, kwargs: Kwargs
) -> object:
    """The block's result, or None if no equal block has had such arguments."""
    link = cache.links.get(key)
    trace = link and cache.traces.get(link.signature)
    # The trace may have been evicted, and made again for a block that was built.
    if not (link and trace and RegionTemplate in trace.products):
        return None
    if link.axis_order:
        args = (cast(pz.nx.NamedArray, args[0]).order_as(*link.axis_order),)
    _, flat = _flattened(args, kwargs)
    cache.counts["hits"] += 1
    with region_scope(stand_in.path):
        outputs = closed_call(
            trace.products[RegionTemplate],
            weights=stand_in.block.span.arrays,
            others=[*flat.arrays, *trace.constants],
        )
    result, stand_in.writes = trace.results.of_block(stand_in.block.span, outputs)
    return result


def _remember(
    stand_in: StandIn, key: Hashable, args: Args, call: Call, trace: Trace
) -> None:
    """Notes the region call that a block has made, if equal blocks can repeat it."""
    is_plain = trace.traced is NO_CODE and not (trace.rules or trace.closure_arrays)
    if not (is_plain and trace.results.needs_no_call) or call.runs_user_code():
        return
    signature = call.signature(with_labels=False)
    if cache.traces.get(signature) is not trace:
        return
    weights = call.arrays[: len(call.arrays) - len(call.flat.arrays)]
    if not are_identical(weights, stand_in.weights):
        return
    template = trace.products.get(RegionTemplate) or _template_of(trace)
    if template is None:
        return
    trace.products[RegionTemplate] = template
    axis_order = None
    if not are_identical(call.args, args):
        axis_order = tuple(cast(pz.nx.NamedArray, call.args[0]).named_shape)
    cache.links.put(key, cache.Link(signature, axis_order))


def _template_of(trace: Trace) -> RegionTemplate | None:
    def call(*inputs: object) -> Arrays:
        return trace.region_plan().run(inputs)

    return RegionTemplate.of(Graph.traced(call, avals_of(trace.graph.invars)))
