"""`pj.record`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from penzai import pz

from ..._base import events
from ..._base.aliases import Args, Renderer
from ..._base.errors import expect
from ..._base.exports import pickled, public
from ..._base.tracebacks import hiding_frames
from ..._call.steps import CHECKING, REWRITING
from ..._tree.places import Place, naming_cycles
from ..._tree.selection import PathSelection
from ..._wrappers.access import as_wrapper
from ..after import with_layers
from ..measures import Measure
from ..request import Keywords, prepare_request, with_checked_arguments
from ..selections import are_of_one_model, check_selection, layers_of, model_of
from .runs import TappedModel
from .taps import Tap


@pickled
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """The outcome of `record`. It is a pytree.

    Attributes:
        result: What the model returned, or None with `result=False`.
        paths: Each site's path, to be pasted after the name of the selected model.
        values: What each site returned. An axis that `jax.vmap` had mapped is in front,
            and one in a `LayerStack` has the stack's named axis.
        gradients: The measure's derivative by each value, or None without a measure.
            It has None in place of an array of integers.
    """

    result: Any
    paths: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: tuple[Any, ...]
    gradients: tuple[Any, ...] | None = None

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        from treescope import repr_lib

        shown = {"result": self.result}
        for name in ("values", "gradients"):
            if arrays := getattr(self, name):
                shown[name] = dict(zip(self.paths, arrays, strict=True))
        return repr_lib.render_object_constructor(
            type(self), shown, None, subtree_renderer
        )


@public
@hiding_frames
@naming_cycles
def record(
    selection: pz.Selection[Any] | Sequence[pz.Selection[Any]],
    /,
    *,
    args: Args = (),
    kwargs: Keywords = None,
    measure: Measure | None = None,
    result: bool = True,
) -> Recording:
    """Runs a model once, compiled, and keeps what the selected layers return.

    Neither the model nor its variables change. Each site must run exactly once.

    Args:
        selection: A `pz.select` of layers in a model, wrapped or not. For sites inside
            other sites, pass a list of selections of one model.
        args: The model's positional arguments, as a tuple.
        kwargs: Its keyword arguments.
        measure: A function from the model's result to one real number. With it, one
            backward pass gives that number's derivative by every value. It is
            compiled with the model if it can be, as for `sweep`.
        result: Whether the model's result is wanted. If not, what only the result needs
            does not run: the model stops after its last site, unless there is a
            measure.

    Examples:
        >>> sites = pz.select(mlp).at_instances_of(pz.nn.Elementwise)
        >>> found = pj.record(sites, args=(x,), measure=lambda y: y[{"features": 0}])
        >>> found.paths, found.gradients[0].named_shape
        (('.sublayers[1]',), {'features': 32})
    """
    expect(isinstance(result, bool), "result", "True or False", result)
    model, sites = _sites(selection)
    return record_places(model, sites, args, kwargs, measure=measure, result=result)


def record_places(
    model: Any,
    sites: Sequence[Place],
    args: Args,
    kwargs: Keywords,
    *,
    measure: Measure | None,
    result: bool,
) -> Recording:
    """As `record`, for a model and the places of its sites."""
    is_measure = measure is None or callable(measure)
    expect(is_measure, "measure", "a function or None", measure)
    taps = {site.path: Tap.at(site) for site in sites}
    model = with_layers(model, {site.route: taps[site.path] for site in sites})
    model = with_checked_arguments(model, args, kwargs)
    wrapper = as_wrapper(model)
    # A measure sees the arrays' true shapes.
    purpose = REWRITING if measure else CHECKING
    prepared = prepare_request("record", wrapper, args, kwargs, purpose=purpose)
    recorder = TappedModel(prepared, taps, wants_result=result)
    events.count_call()
    if measure:
        outcome, gradients = recorder.with_gradients(measure)
    else:
        outcome = recorder.run()
        gradients = None
    paths = tuple(site.path for site in sites)
    values = tuple(outcome.values[path] for path in paths)
    slopes = None if gradients is None else tuple(gradients[path] for path in paths)
    return Recording(outcome.result if result else None, paths, values, slopes)


def _sites(selected: Any) -> tuple[Any, list[Place]]:
    selections = (
        selected if type(selected) in (list, tuple) and selected else [selected]
    )
    for selection in selections:
        check_selection("record", selection)
    if len(selections) > 1:
        for cls in dict.fromkeys(map(type, selections)):
            if issubclass(cls, PathSelection):
                selections = cls.aligned(selections)
        if not are_of_one_model(selections):
            raise ValueError("The selections must all be of one model. Select from it.")
    keypaths = [keypath for x in selections for keypath in x.selected_by_path]
    model = model_of(selections[0])
    return model, layers_of("record", model, keypaths)
