"""`pj.sweep`."""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

from ..._base import events, settings
from ..._base.aliases import Args
from ..._base.context import is_transformed
from ..._base.errors import expect
from ..._base.exports import public
from ..._base.progress import progress
from ..._base.tracebacks import hiding_frames
from ..._call.steps import REWRITING, PreparedCall, TracedCall
from ..._signature.call import Call
from ..._trace.regions import with_body
from ..._trace.results import Write
from ..._tree.places import Place, until
from ..._tree.selection import KeyPath
from ..._wrappers.access import Model, backend_name, is_plain_wrapper
from ..._wrappers.jitted import Jitted
from ..._wrappers.wrapper import BackendWrapper, Wrapper
from ..measures import Measure, MeasureCompiler, check_nnx_state, written
from ..request import Keywords, prepare_request
from ..selections import check_selection, model_of, places_of
from .batches import Batcher, Columns
from .tables import stacked
from .variants import Edit, Group, groups_of, varies


@public
@hiding_frames
def sweep(
    selection: pz.Selection[Any],
    edit: Edit,
    /,
    *,
    measure: Callable[[Any], object],
    args: Args = (),
    kwargs: Keywords = None,
    values: Any = None,
    batch_size: int | None = None,
    per_site: Sequence[object] | None = None,
) -> Any:
    """Tries an edit at each selected site, with each value, and measures the output.

    Every run starts from the model's current state, and none writes to it. The work
    before the edited region is reused. Edits that differ only in arrays run as a batch,
    which may round differently from single runs. A model with callbacks runs one at a
    time. The settings `post_hook` and `on_retrace` do not apply.

    Args:
        selection: A `pz.select` of a model, which is compiled if it is not wrapped.
        edit: `edit(node, value)` returns what should take the node's place. It must
            change nothing that the model reads, as edits are made ahead of their runs.
        measure: `measure(output)` returns a number, an array or a tree of them. If it
            is plainly pure or is a `Jitted`, it is compiled with the model, and the
            output head computes only what it reads. Any other runs eagerly, while the
            model's variables hold what that run wrote.
        args: The model's positional arguments, as a tuple.
        kwargs: Its keyword arguments.
        values: A sequence, an array to be split along its first axis, or a named array
            with the axis "value". By default the one value None.
        batch_size: The most values to run at once. By default up to 64, and as many
            as keep a region's intermediates within a quarter of the device's free
            memory, or within 256 MiB on a CPU.
        per_site: One item for each site, such as a recording's values. With it, the
            call is `edit(node, value, item)`.

    Returns:
        The measurements, as a named array with the further axes "site", in the order of
        the selection, and "value".

    Examples:
        >>> sites = pz.select(mlp).at_instances_of(pz.nn.Elementwise)
        >>> scale = lambda _, by: pz.nn.ConstantRescale(by)
        >>> pj.sweep(sites, scale, values=[1, 2], args=(x,), measure=abs).named_shape
        {'features': 2, 'site': 1, 'value': 2}
    """
    _check(selection, edit, measure, batch_size)
    values = _listed(values)
    model = model_of(selection)
    keypaths = list(selection.selected_by_path)
    wrapper, depth = _wrapper_for(model, keypaths)
    prepared = prepare_request("sweep", wrapper, args, kwargs, purpose=REWRITING)
    body = prepared.wrapper.body
    sites = places_of("sweep", body, [keypath[depth:] for keypath in keypaths])
    edits = _edits(edit, per_site, len(sites))
    base = prepared.capture().call
    if any(isinstance(array, jax.Ref) for array in base.arrays):
        raise TypeError(
            "pj.sweep cannot take a `jax.Ref`: every run would write to it.\n"
            "Keep that state in a `pz.StateVariable`."
        )

    batcher = Batcher(batch_size, reuses=prepared.executor.reuses)
    runner = _Runner(prepared, measure, batcher)
    table: list[list[object]] = [[None] * len(values) for _ in sites]
    with progress("Sweeping", len(sites) * len(values), "run") as bar:
        for row, site, site_edit in zip(table, sites, edits, strict=True):
            for group in groups_of(site.node, site_edit, values, base):
                runs = runner.measurements(site, group)
                for index, measurement in zip(group.indices, runs, strict=True):
                    events.count_call()
                    row[index] = measurement
                    bar.done += 1
    split = until(pz.nx.is_namedarray)
    measurements = [Place(x, split=split) for row in table for x in row]
    return stacked(measurements, sites=len(sites), values=len(values))


def _check(
    selection: object, edit: object, measure: object, batch_size: object
) -> None:
    check_selection("sweep", selection)
    for name, function in ("edit", edit), ("measure", measure):
        expect(callable(function), name, "a function", function)
    if batch_size is not None:
        is_count = isinstance(batch_size, (int, np.integer)) and batch_size > 0
        expect(
            is_count, "batch_size", "None or at least 1", batch_size, error=ValueError
        )
    if is_transformed():
        raise TypeError(
            "pj.sweep cannot run under a JAX transformation.\nCall it outside, or "
            "transform the function that you pass as the model."
        )


def _wrapper_for(model: Model, keypaths: Sequence[KeyPath]) -> tuple[Wrapper, int]:
    """The wrapper that runs a sweep, and the steps from the model to its traced body.

    The sites must be in that body, and batching needs XLA. If the model's own wrappers
    do not offer both, a `Jitted` goes around them.
    """
    depth = 0
    layer = model
    while is_plain_wrapper(layer):
        depth += 1
        if isinstance(layer, BackendWrapper):
            break
        layer = layer.body
    are_inside = all(len(keypath) >= depth for keypath in keypaths)
    if is_plain_wrapper(model) and are_inside and backend_name(model) == "jax":
        return model, depth
    return Jitted(model), 0


def _listed(values: Any) -> list[object]:
    if values is None:
        return [None]
    if pz.nx.is_namedarray(values) and "value" in values.named_shape:
        # JAX lists an array in chunks, where `unstack` would be one huge program.
        others = {k: v for k, v in values.named_shape.items() if k != "value"}
        data = values.order_as("value", *others).data_array
        rows = jnp.moveaxis(data, len(values.positional_shape), 0)
        values = [pz.nx.NamedArray(collections.OrderedDict(others), x) for x in rows]
    elif pz.nx.is_namedarray(values) and not values.positional_shape:
        raise ValueError(
            f'values has the axes {tuple(values.named_shape)}, but none is "value".\n'
            'Rename the one to sweep over: `values.untag(name).tag("value")`.'
        )
    try:
        listed = list(values)
    except TypeError:
        listed = None
    expect(listed is not None, "values", "a sequence or an array", values)
    if not listed:
        raise ValueError("values is empty. Pass at least one, or leave it out.")
    return listed


def _edits(edit: Edit, per_site: Any, count: int) -> list[Edit]:
    if per_site is None:
        return [edit] * count
    is_listed = isinstance(per_site, (Sequence, np.ndarray, jax.Array))
    expect(is_listed, "per_site", "a sequence or an array", per_site)
    if len(per_site) != count:
        raise ValueError(
            f"per_site has {len(per_site)} items, but the selection has {count} "
            "sites.\nRecord with the selection that you sweep."
        )

    def with_item(item: object) -> Edit:
        return lambda node, value: edit(node, value, item)

    return list(map(with_item, per_site))


class _Runner:
    """Runs each group of one sweep's edits, and measures the runs."""

    def __init__(
        self, prepared: PreparedCall, measure: Measure, batcher: Batcher
    ) -> None:
        self._prepared = prepared
        self._measure = measure
        self._batcher = batcher
        self._compiler = MeasureCompiler(measure)
        self._is_checked = False

    def measurements(self, site: Place, group: Group) -> Iterator[object]:
        edited = with_body(self._prepared.wrapper, site.root_with(group.node))
        captured = dataclasses.replace(self._prepared, wrapper=edited).capture()
        call = captured.call
        columns = group.columns(call, site.route)
        count = len(group.indices)
        # A NumPy array counts as it was at its edit, as a later edit may reuse it.
        call.arrays = _arrays_of(call, columns, index=0)
        columns = {position: xs for position, xs in columns.items() if varies(xs)}
        if settings.runs_eagerly():
            for index in range(count):
                outcome = captured.run_eagerly(_arrays_of(call, columns, index))
                yield self._measured(*outcome)
            return
        traced = captured.trace(is_tool=True)
        if not traced.trace.why_not_kept:
            yield from self._of_trace(traced, columns, count)
            return
        # The body draws random numbers or counts in Python, so each run needs a trace.
        for index in range(count):
            call.arrays = _arrays_of(call, columns, index)
            traced = captured.trace(is_tool=True) if index else traced
            yield from self._of_trace(traced, columns={}, count=1)

    def _of_trace(
        self, traced: TracedCall, columns: Columns, count: int
    ) -> Iterator[object]:
        compiled = self._compiler.compiled(traced)
        joined = compiled.after(traced, kept=()) if compiled else traced
        on_xla = joined.on_backend()
        columns = dict(itertools.starmap(on_xla.backend_column, columns.items()))
        for batch in self._batcher.batches(on_xla.trace, on_xla.inputs, columns, count):
            for row in batch.rows(on_host=bool(compiled)):
                outputs = on_xla.own_outputs(row)
                if compiled:
                    yield compiled.build(outputs)
                else:
                    yield self._measured(*traced.outcome(outputs))

    def _measured(self, result: object, writes: Sequence[Write]) -> object:
        if not self._is_checked:
            self._is_checked = True
            check_nnx_state(self._measure, writes)
        with written(writes):
            # The measure may return one buffer or container every time.
            return Place(self._measure(result)).rebuild(_copied, fresh=True)


def _copied(_: Place, node: object) -> object:
    is_buffer = hasattr(node, "__array__") and not isinstance(node, jax.Array)
    return copy.deepcopy(node) if is_buffer else node


def _arrays_of(call: Call, columns: Columns, index: int) -> tuple[jax.Array, ...]:
    """The inputs of one of a group's runs."""
    return tuple(
        columns[i][index] if i in columns else x for i, x in enumerate(call.arrays)
    )
