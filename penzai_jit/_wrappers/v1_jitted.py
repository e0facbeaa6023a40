"""`Jitted` for Penzai's V1 API. It has its own module, as V1 is slow to import."""

from typing import Any

from penzai.deprecated.v1 import pz

from .._base import settings
from .._base.aliases import Args, DonateMode, EffectMode, Kwargs, Regions
from .._base.exports import named_in
from .._base.fields import option
from .._call.steps import PreparedCall, Purpose
from .facade import with_edit_advice
from .state import state_of
from .v1_integers import TraceableIntegers
from .wrapper import BackendWrapper


@named_in("penzai_jit.v1")
@with_edit_advice
@pz.pytree_dataclass
class Jitted(BackendWrapper, pz.Layer):
    """`penzai_jit.Jitted` as a V1 layer, with its body's input and output structure.

    Python numbers are static, except for an integer in the argument that only Penzai's
    own attention reads, such as Gemma's `cache_end_index`. That is traced.

    Examples:
        >>> model = pj.v1.Jitted(pz1.nn.Identity())
    """

    body: Any
    regions: Regions = option("auto")
    effects: EffectMode = option("carry")
    donate_state: bool = option(False)
    donate: DonateMode = option("none")
    reuse: bool = option(False)

    # The body checks its own input and output structure while it is traced.
    @pz.unchecked_layer_call
    def __call__(self, argument: object, /) -> Any:
        return self._call((argument,), {})

    def _prepare(self, args: Args, kwargs: Kwargs, purpose: Purpose) -> PreparedCall:
        prepared = super()._prepare(args, kwargs, purpose)
        if (
            purpose.may_trace_integers
            and len(args) == 1
            and not settings.runs_eagerly()
        ):
            traced = self._traceable_integers().trace(args[0])
            prepared.args = (traced.argument,)
            prepared.restore = traced.restore
        return prepared

    def _traceable_integers(self) -> TraceableIntegers:
        state = state_of(self)
        integers = state.integers
        if integers is None or not integers.is_for(self.body):
            integers = TraceableIntegers(self.body)
            state.integers = integers
        return integers

    def input_structure(self) -> object:
        is_layer = isinstance(self.body, pz.Layer)
        return self.body.input_structure() if is_layer else pz.chk.ANY

    def output_structure(self) -> object:
        is_layer = isinstance(self.body, pz.Layer)
        return self.body.output_structure() if is_layer else pz.chk.ANY
