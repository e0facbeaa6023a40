"""Compares a wrapper's answer with its body's."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from penzai import pz

from .._base import settings
from .._base.aliases import Args, Kwargs
from .._base.context import is_transformed
from .._base.errors import expect
from .._base.exports import pickled, public
from .._base.tables import Summary, Table, Tabular
from .._base.tracebacks import hiding_frames
from .._call.steps import CHECKING, REWRITING, CapturedCall
from .._graph import precision
from .._graph.graph import Graph
from .._interop.libraries.base import default_device
from .._signature.call import ROOT, Call, capture
from .._signature.snapshot import Snapshot
from .._signature.traced_code import NO_CODE
from .._trace import history, regions, scope
from .._trace.sandbox import Sandbox
from .._tree import paths, variables
from .._tree.flatten import is_array, is_key, is_numpy
from .._tree.patches import IN_PLACE
from .._tree.places import Place
from .._wrappers.access import backend_name, prepare
from .._wrappers.wrapper import BackendWrapper, Wrapper, unwrap
from .request import Keywords, prepare_request

# By the size of the float in bytes. Compiled code fuses and reorders operations, and a
# deep model compounds the rounding.
_TOLERANCES = {1: 0.25, 2: 5e-2, 4: 1e-4, 8: 1e-9}
_ROUNDINGS = 10  # What is allowed for products that round their operands, as TF32 does.


@pickled
@dataclasses.dataclass(frozen=True, repr=False)
class Verification(Tabular):
    """The outcome of `verify`. It is truthy if `ok`.

    Attributes:
        ok: Whether the results and the new values of all variables agree.
        max_error: The largest absolute difference, or infinity if there is no number
            to give: the structures differ, or one side has a NaN.
        path: The first region that differs when given its eager inputs, ".body" if none
            does on its own, or None if `ok`.
        detail: The first value that differs, or None if `ok`.
    """

    ok: bool
    max_error: float
    path: str | None = None
    detail: str | None = None
    _name: str = dataclasses.field(default="", compare=False)  # That of `path`.

    def __bool__(self) -> bool:
        return self.ok

    def _table(self) -> Table:
        if self.ok:
            return Table(repr(self))
        header = ("first region", "first value", "largest error")
        region = Summary(self._name or str(self.path), detail=str(self.path))
        row = (region, str(self.detail), f"{self.max_error:.3g}")
        return Table("Differs from the unwrapped model:", header, [row])

    def __repr__(self) -> str:
        error = f"largest error {self.max_error:.3g}"
        if self.ok:
            return f"Matches the unwrapped model ({error})."
        where = f"at {self._name or self.path}: {self.detail}"
        return f"Differs from the unwrapped model {where} ({error})."


@public
@hiding_frames
def verify(
    layer: Wrapper,
    /,
    args: Args = (),
    kwargs: Keywords = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Compares `layer(*args, **kwargs)` with the unwrapped model, writing no variable.

    Integers, bools and random keys must be equal. Floats must satisfy
    `abs(ours - eager) <= atol + rtol * abs(eager)`. Callbacks fire in both runs.
    The unwrapped model gets NumPy inputs as they are, so this shows what narrowing
    64 bits to 32 costs.

    Args:
        layer: A `Jitted`, a `Bucketed` or an adapter.
        args: The positional arguments, as a tuple.
        kwargs: The keyword arguments.
        rtol: By default 1e-4 for float32, 1e-9 for float64 and 0.05 for 16-bit floats,
            going by the narrowest that the model computes with. 0.25 for 8-bit results.
            Products in TF32, a GPU's default, get 0.01, and those in bfloat16 0.05.
        atol: By default that same figure times the largest magnitude in the array.

    Examples:
        >>> assert pj.verify(pj.Jitted(mlp), (x,)).ok
    """
    for name, value in (("rtol", rtol), ("atol", atol)):
        is_number = isinstance(value, numbers.Real) or getattr(value, "shape", 0) == ()
        expect(is_number or value is None, name, "None or a number", value)
        is_in_range = value is None or value >= 0
        expect(is_in_range, name, "None or at least 0", value, error=ValueError)
    prepared = prepare_request("verify", layer, args, kwargs, purpose=CHECKING)
    # The wrapper's own trace may be of padded arguments, unlike the eager run.
    unpadded = prepare(layer, prepared.args, prepared.kwargs, REWRITING).capture()
    call = unpadded.call
    if any(isinstance(array, jax.Ref) for array in call.arrays):
        raise TypeError(
            "pj.verify cannot take a `jax.Ref`: both runs would write to it.\n"
            "Verify a function that makes the reference itself, with `jax.new_ref`."
        )
    tolerance = _Tolerance(rtol, atol)
    captured = prepared.capture()
    wide = _wide_inputs(call)
    eager_inputs = {position: data for position, (_, data) in wide.items()}
    outcome = _compare(captured, call, tolerance, eager_inputs=eager_inputs)
    if outcome.ok:
        return outcome
    if wide and _compare(captured, call, tolerance).ok:  # It agrees once narrowed.
        names = " and ".join(f"{path} ({x.dtype})" for path, x in wide.values())
        detail = f"{outcome.detail}, as JAX narrows {names} to 32 bits"
        return dataclasses.replace(outcome, path=ROOT, detail=detail)
    path = _first_bad_region(unpadded, tolerance)
    name = history.namer_of(call, ROOT)(path)
    return dataclasses.replace(outcome, path=path, _name=name)


def _wide_inputs(call: Call) -> dict[int, tuple[str, np.ndarray]]:
    """The path and the data of each NumPy input that JAX narrows, by position."""
    places = paths.places_in_call(ROOT, call.body.tree, call.args, call.kwargs)
    numpy_leaves = {place.path: place.node for place in places if is_numpy(place.node)}
    wide = {}
    for position, place in enumerate(paths.array_places(call.roots(ROOT))):
        data = numpy_leaves.get(place.path)
        narrow = call.arrays[position]
        if data is not None and data.dtype != narrow.dtype:
            wide[position] = place.path, data.copy()
    return wide


class _Tolerance(NamedTuple):
    """The tolerances that the user gave. None stands for the default."""

    rtol: float | None
    atol: float | None
    least: float = 0  # A lower bound on the default.


def _compare(
    captured: CapturedCall,
    call: Call,
    requested: _Tolerance,
    *,
    eager_inputs: Mapping[int, Any] = {},
) -> Verification:
    """Compares a wrapper's captured call with an eager run of `call`."""
    with settings.config(enabled=True, on_retrace="allow", post_hook=None):
        traced = captured.trace()
        outputs = traced.run()
    result, writes = traced.outcome(outputs)
    trace = traced.trace

    if call is not traced.call:
        call.snapshot(trace.traced)
    inputs = [eager_inputs.get(i, x) for i, x in enumerate(call.arrays)]
    sandbox = Sandbox(call, inputs, trace.pinned)
    with settings.config(enabled=False, post_hook=None):
        pairs = [("result", result, sandbox.run())]
    for var, value in zip(call.variables(), sandbox.values.values(), strict=True):
        ours = [x.value for x in writes if x.var is var and x.kind is not IN_PLACE]
        eager = [update.value for update in value.updates()]
        name = f"variable {variables.name_of(var)}"
        if value.kind.updates:
            pairs.append((name, ours, eager))
        elif ours or eager:
            unchanged = [value.first()]
            pairs.append((name, (ours or unchanged)[0], (eager or unchanged)[0]))

    tolerance = requested._replace(least=_coarsest_tolerance(trace.graph))
    gaps = [
        gap
        for name, ours, eager in pairs
        for gap in _gaps(Place(unwrap(ours)), Place(unwrap(eager), name), tolerance)
    ]
    bad = next((gap.path for gap in gaps if not gap.is_ok), None)
    if bad and trace.why_not_kept:
        bad += f", but no two runs need agree: the layer {trace.why_not_kept}"
    largest = max((gap.size for gap in gaps), default=0.0)
    return Verification(ok=bad is None, max_error=largest, detail=bad)


def _coarsest_tolerance(graph: Graph) -> float:
    """Float32 logits that were computed in bfloat16 are only that exact."""
    floats = [x for x in graph.traits.dtypes if jnp.issubdtype(x, jnp.floating)]
    tolerances = [_TOLERANCES[x.itemsize] for x in floats if x.itemsize > 1]
    for asked in graph.traits.precisions:
        bits = precision.kept_bits(asked, default_device())
        tolerances.append(min(_ROUNDINGS * 2.0**-bits, _TOLERANCES[2]))
    return max(tolerances, default=0)


class _Gap(NamedTuple):
    """How far apart two leaves are."""

    path: str
    size: float
    is_ok: bool


def _gaps(ours: Place, eager: Place, tolerance: _Tolerance) -> Iterator[_Gap]:
    a = ours.node
    b = eager.node
    if variables.is_variable(a) and variables.is_variable(b):
        return  # Their values are compared on their own.
    if pz.nx.is_namedarray(a) and pz.nx.is_namedarray(b):
        if a.named_shape == b.named_shape:
            ours = Place(a.order_like(b))
    if is_array(a) and is_array(b):
        yield _Gap(eager.path, *_array_error(a, b, tolerance))
    elif not (ours.parts and eager.parts):
        same = _same_static(a, b)
        yield _Gap(eager.path, 0.0 if same else math.inf, same)
    elif ours.parts.kind is eager.parts.kind and _same_static(
        (ours.parts.statics, len(ours.parts.children)),
        (eager.parts.statics, len(eager.parts.children)),
    ):
        for pair in zip(ours.children(), eager.children(), strict=True):
            yield from _gaps(*pair, tolerance)
    else:
        yield _Gap(eager.path, math.inf, False)


def _same_static(a: object, b: object) -> bool:
    return Snapshot([a], (), {}, NO_CODE).key is Snapshot([b], (), {}, NO_CODE).key


def _array_error(
    ours: ArrayLike, eager: ArrayLike, tolerance: _Tolerance
) -> tuple[float, bool]:
    ours = jnp.asarray(ours)
    eager = jnp.asarray(eager)
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return math.inf, False
    if is_key(eager.dtype):
        ours = jax.random.key_data(ours)
        eager = jax.random.key_data(eager)
    wide = np.complex128 if jnp.iscomplexobj(eager) else np.float64
    a = np.asarray(ours).astype(wide)
    b = np.asarray(eager).astype(wide)
    with np.errstate(invalid="ignore"):
        agree = (a == b) | (np.isnan(a) & np.isnan(b))
        gaps = np.where(agree, 0, abs(a - b))
    gaps[np.isnan(gaps)] = math.inf
    error = float(gaps.max(initial=0))
    if not jnp.issubdtype(eager.dtype, jnp.inexact):
        return error, np.array_equal(ours, eager)
    rtol, atol, least = tolerance
    default = max(_TOLERANCES[jnp.finfo(eager.dtype).dtype.itemsize], least)
    sizes = np.where(np.isfinite(b), np.abs(b), 0)
    allowed = default * sizes.max(initial=0) if atol is None else atol
    allowed = allowed + (default if rtol is None else rtol) * sizes
    return error, bool((gaps <= allowed).all())


def _first_bad_region(whole: CapturedCall, tolerance: _Tolerance) -> str:
    """Runs the body eagerly and checks each region on the inputs that it gets there."""
    call = whole.call
    sites = regions.choose(call.body.tree, call.body.regions or "auto", wrappers=True)
    sandbox = Sandbox(call, call.arrays)
    bad_paths: list[str] = []

    def captured_alone(layer: object, args: Args, kwargs: Kwargs) -> CapturedCall:
        if not isinstance(layer, BackendWrapper):
            region_call = capture(layer, regions.NESTED, args, kwargs)
            return CapturedCall(region_call, whole.executor)
        captured = prepare(layer, args, kwargs, REWRITING).capture()
        if backend_name(layer) == "jax":  # It becomes part of the outer one's graph.
            return CapturedCall(captured.call, whole.executor)
        return captured

    def check(layer: object, args: Args, kwargs: Kwargs) -> object:
        path = inside.path + inside.path_of(layer)
        if not bad_paths and not is_transformed():
            part = captured_alone(layer, args, kwargs)
            with scope.active.holding(None):
                if not _compare(part, part.call, tolerance).ok:
                    if isinstance(layer, BackendWrapper):
                        path += _first_bad_region(part, tolerance)
                    bad_paths.append(path)
        return scope.plain(layer)(*args, **kwargs)

    inside = scope.Scope(ROOT, sites, check)
    with settings.config(enabled=False, post_hook=None):
        inside.run(sandbox.body, sandbox.run)
    return bad_paths[0] if bad_paths else ROOT
