"""One call of a `Bucketed` whose axis is shorter than its bucket."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from penzai import pz

from .._base import settings
from .._base.aliases import Args, Kwargs
from .._base.internals import raw_value
from .._signature.call import Call, capture
from .._signature.focus import Focus
from .._trace.trace import Trace
from .._tree.named import with_data
from .._tree.places import Place
from .._tree.variables import Variable, kind_of
from . import causality
from .causality import Crops, PaddingError, Probe
from .jitted import Jitted
from .padding import concrete, cropped, length_of, resized, root_of
from .wrapper import Wrapper, driver_of


class _Verdict(NamedTuple):
    """What trying a trace has shown. It is kept with that trace."""

    crops: Crops
    written: list[int]  # The numbers of the variables.


class PaddedCall:
    """If it fails or is refused, the variables are as they were."""

    def __init__(
        self, body: Any, args: Args, kwargs: Kwargs, axis: str, length: int
    ) -> None:
        self._body, self._args, self._kwargs = body, args, kwargs
        self._axis, self._length = axis, length
        self._olds: dict[int, tuple[Variable, object]] = {}

    def run(self, size: int, other_size: Callable[[], int]) -> object:
        try:
            return self._run(size, other_size)
        except BaseException as error:
            self._restore()
            if (
                isinstance(error, (TypeError, ValueError))
                and type(error) is not PaddingError
            ):
                error.add_note(
                    f"Bucketed had padded {self._axis!r} from {self._length} to "
                    f"{size}. It does not pad an array that the body itself holds: "
                    "call such a model without Bucketed."
                )
            raise

    def _restore(self) -> None:
        while self._olds:
            _, (var, old) = self._olds.popitem()
            kind_of(var).write(var, old)

    def resized(
        self, size: int, is_trial: bool = False, is_varied: bool = False
    ) -> tuple[Args, Kwargs]:
        def pad(name: str, tree: object) -> object:
            def replace(_: Place, x: Any) -> object:
                if length_of(x, self._axis) is None:
                    return x
                x = with_data(x, concrete(x.data_array)) if is_trial else x
                return resized(x, self._axis, size, name, is_varied)

            return root_of(tree).rebuild(replace)

        args = tuple(pad("", x) for x in self._args)
        return args, {name: pad(name, x) for name, x in self._kwargs.items()}

    def _run(self, size: int, other_size: Callable[[], int]) -> object:
        args, kwargs = self.resized(size)
        call, trace = self._find(args, kwargs)
        if call.body.effects or call.flat.effects:
            raise causality.refusal("a V1 effect would take the padding to its handler")
        key, tried = (PaddedCall, self._axis), None
        if (verdict := trace.products.get(key)) is None:
            verdict, tried = self._try(size, other_size(), trace.focus)
        variables = call.variables()
        written = {i: variables[i] for i in verdict.written}
        for var in written.values():
            self._olds.setdefault(id(var), (var, kind_of(var).read(var)))

        result = self._body(*args, **kwargs)
        roots = causality.roots_of(result, written)
        if tried:
            real = Probe(causality.leaves_of(roots), verdict.written, size)
            causality.compare(real, tried, verdict.crops, self._length, self._axis)
            trace.products[key] = verdict

        def crop(place: Place, node: object) -> object:
            return cropped(node, verdict.crops.get(place.path, ()), size - self._length)

        result, *values = (root.rebuild(crop) for root in roots)
        for var, value in zip(written.values(), values, strict=True):
            self._olds[id(var)] = var, value
        self._restore()  # The new values, and the old of those that were set aside.
        return result

    def _try(self, size: int, other: int, focus: Focus) -> tuple[_Verdict, Probe]:
        """Runs the body with other padding, and at another size."""
        with settings.config(on_retrace="allow", post_hook=None):
            given = self.resized(size, is_trial=True, is_varied=True)
            varied = causality.probe(self._body, *given, size, focus)
            given = self.resized(other, is_trial=True)
            second = causality.probe(self._body, *given, other, focus)
            if varied.written:  # The real run may donate them, so it must come last.
                given = self.resized(size, is_trial=True)
                usual = causality.probe(self._body, *given, size, focus)
        crops = causality.crops_between(varied, second, self._axis)
        causality.compare(varied, second, crops, min(self._length, other), self._axis)
        if varied.written:
            causality.compare(usual, varied, crops, self._length, self._axis)
        return _Verdict(crops, varied.written), varied

    def _find(self, args: Args, kwargs: Kwargs) -> tuple[Call, Trace]:
        """The padded call and its trace. A new trace must be tried again."""
        body = self._body
        wrapper = body if isinstance(body, Wrapper) else Jitted(body)
        driver = driver_of(wrapper)
        known = driver.body or capture(wrapper.body, None, (), {}).body
        if stubs := self._set_aside(known.variables):
            with contextlib.suppress(TypeError, ValueError, IndexError):
                call, trace = driver.find(wrapper, args, kwargs)
                _, used, sources = trace.graph.trimmed
                read = {
                    id(call.arrays[i])
                    for i in (*used, *sources)
                    if i < len(call.arrays)
                }
                if read.isdisjoint(map(id, stubs)):
                    return call, trace
            self._restore()
        return driver.find(wrapper, args, kwargs)

    def _set_aside(self, variables: list[Variable]) -> list[jax.Array]:
        """Puts stubs for what the last call saved, whose length would cost a trace."""
        stubs = []

        def stub(_: Place, x: Any) -> object:
            if length_of(x, self._axis) is None:
                return x
            stubs.append(jax.device_put(np.zeros((1,) * x.data_array.ndim, x.dtype)))
            return with_data(x, stubs[-1])

        for var in variables:
            if isinstance(var, pz.StateVariable):
                old = raw_value(var)
                if (new := root_of(old).rebuild(stub)) is not old:
                    self._olds[id(var)] = var, old
                    kind_of(var).write(var, new)
        return stubs
