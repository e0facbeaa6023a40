"""`pj.sweep`."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from penzai import pz

from ..._base import events, settings
from ..._base.context import is_transformed
from ..._base.errors import expect
from ..._base.exports import public
from ..._base.progress import progress
from ..._layers.jitted import Jitted
from ..._layers.wrapper import Wrapper
from ..._signature.call import Call, capture
from ..._trace.lookup import trace_for
from ..._trace.sandbox import Sandbox
from ..._tree import nodes
from ..._tree.flatten import BadLeafError
from ..request import capture_request
from .runner import Runner
from .variants import Group, Route, groups_of, replaced, route_to, varies


@public
def sweep(
    selection: Any,
    edit: Callable[[Any, Any], Any],
    /,
    *,
    measure: Callable[[Any], Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    values: Any = None,
    batch_size: int | None = None,
) -> Any:
    """Tries an edit at each selected site, with each value, and measures the output.

    Every run starts from the model's current state, and none writes to it. The work
    before the edited region is reused. Edits that differ only in arrays run as a batch.

    Args:
        selection: A `pz.select` of a jitted model.
        edit: `edit(node, value)` returns what should take the node's place.
        measure: `measure(output)` returns a number, an array or a tree of them.
        args: The model's positional arguments, as a tuple.
        kwargs: Its keyword arguments.
        values: A sequence, an array to be split along its first axis, or a named array
            with the axis "value". By default the one value None.
        batch_size: The most values to run at once. By default as many as keep a
            region's intermediates within 256 MiB.

    Returns:
        The measurements, as a named array with the further axes "site", in the order of
        the selection, and "value".
    """
    _check(selection, edit, measure, batch_size)
    values, model = _listed(values), selection.deselect()
    sites = [route_to(model, keypath) for keypath in selection.selected_by_path]
    if isinstance(model, Wrapper) and model._backend == "jax" and sites[0][0]:
        sites = [(route[1:], node) for route, node in sites]
    else:
        model = Jitted(model)
    base = capture_request("sweep", model, args, kwargs)
    if any(isinstance(array, jax.Ref) for array in base.arrays):
        raise TypeError(
            "pj.sweep cannot take a `jax.Ref`: every run would write to it.\n"
            "Keep that state in a `pz.StateVariable`."
        )

    runner = Runner(batch_size)
    table: list[list[Any]] = [[None] * len(values) for _ in sites]
    with progress("Sweeping", len(sites) * len(values), "run") as bar:
        for row, (route, node) in zip(table, sites, strict=True):
            for group in _groups(node, edit, values, base):
                outputs = _outputs(model, base, route, group, runner)
                for index, output in zip(group.indices, outputs, strict=True):
                    events.count_call()
                    row[index] = measure(output)
                    bar.done += 1
    return _stacked([x for row in table for x in row], len(sites), len(values), "")


def _check(selection: Any, edit: Any, measure: Any, batch_size: Any) -> None:
    if not isinstance(selection, pz.Selection):
        raise TypeError(
            f"pj.sweep takes a selection, not a {type(selection).__name__}.\nMake one, "
            "such as `pz.select(model).at_instances_of(pz.nn.Softmax)`."
        )
    if selection.is_empty():
        raise ValueError(
            "The selection is empty, so there is nothing to sweep.\nDisplay the model "
            "to see which types and paths it has."
        )
    for name, function in ("edit", edit), ("measure", measure):
        expect(callable(function), name, "a function", function)
    if batch_size is not None:
        is_count = isinstance(batch_size, (int, np.integer)) and batch_size > 0
        expect(is_count, "batch_size", "None or at least 1", batch_size, "", ValueError)
    if is_transformed():
        raise TypeError(
            "pj.sweep cannot run under a JAX transformation.\nCall it outside, or "
            "transform the function that you pass as the model."
        )


def _listed(values: Any) -> list[Any]:
    if values is None:
        return [None]
    if pz.nx.is_namedarray(values) and "value" in values.named_shape:
        values = pz.nx.unstack(values, "value")
    elif pz.nx.is_namedarray(values) and not values.positional_shape:
        raise ValueError(
            f'values has the axes {tuple(values.named_shape)}, but none is "value".\n'
            'Rename the one to sweep over: `values.untag(name).tag("value")`.'
        )
    try:
        listed = list(values)
    except TypeError:
        raise TypeError(
            f"values must be a sequence or an array, not {values!r}."
        ) from None
    if not listed:
        raise ValueError("values is empty. Pass at least one, or leave it out.")
    return listed


def _groups(node: Any, edit: Any, values: Sequence[Any], base: Call) -> Iterator[Group]:
    try:
        yield from groups_of(node, edit, values, base)
    except BadLeafError as bad:
        raise bad.explain("the result of edit") from None


def _outputs(
    model: Any, base: Call, route: Route, group: Group, runner: Runner
) -> Iterator[Any]:
    body = replaced(model.body, route, group.node)
    call = capture(
        body,
        model.regions,
        base.args,
        base.kwargs,
        base.extra_key,
        effect_mode=model.effects,
    )
    columns, count = group.columns(call, route), len(group.indices)
    # A NumPy array counts as it was when its edit was made. A later one may reuse it.
    call.arrays = tuple(columns.get(i, [x])[0] for i, x in enumerate(call.arrays))
    columns = {position: xs for position, xs in columns.items() if varies(xs)}
    if settings.runs_eagerly():
        call.snapshot(None)
        for index in range(count):
            arrays = [
                columns[i][index] if i in columns else x
                for i, x in enumerate(call.arrays)
            ]
            yield Sandbox(call, arrays).run()
        return
    trace = trace_for(call, is_expected=True)
    for outputs in runner.run(trace, call, columns, count):
        yield trace.results.build(call, outputs)[0]


def _stacked(items: Sequence[Any], sites: int, values: int, path: str) -> Any:
    """One measurement for each site and value, as a tree of named arrays."""
    first = items[0]
    parts = [None if pz.nx.is_namedarray(x) else nodes.split(x) for x in items]
    axes = dict(getattr(first, "named_shape", {}))
    try:
        if parts[0]:
            kind, meta, children = parts[0]
            steps = nodes.child_steps(kind, meta, len(children))
            columns = zip(
                steps,
                *(p[2] if p and p[:2] == (kind, meta) else () for p in parts),
                strict=True,
            )
            found = [(step, column) for step, *column in columns]
        else:
            data = np.stack(
                [
                    x.order_as(*axes).data_array
                    if axes
                    else getattr(x, "data_array", x)
                    for x in items
                ],
                -1,
            )
            data = jax.device_put(data.reshape(*data.shape[:-1], sites, values))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"What measure returns{path and ' at ' + path} cannot be stacked "
            f"({error}).\nReturn a number, an array or a tree of them, of one shape in "
            "every run."
        ) from None
    if parts[0]:
        return kind.join(meta, [_stacked(c, sites, values, path + s) for s, c in found])
    if clash := {"site", "value"}.intersection(axes):
        raise ValueError(
            f"What measure returns has an axis {clash.pop()!r} already.\nRename it "
            "there."
        )
    axes |= {"site": sites, "value": values}
    return pz.nx.NamedArray(collections.OrderedDict(axes), data)
