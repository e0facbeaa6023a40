"""`Jitted` for Penzai's V1 API. It has its own module, as V1 is slow to import."""

from typing import Any

from penzai.deprecated.v1 import pz

from .._base.aliases import DonateMode, EffectMode, Regions
from .._base.exports import named_in
from .._base.fields import option
from .facade import with_edit_advice
from .wrapper import BackendWrapper


@named_in("penzai_jit.v1")
@with_edit_advice
@pz.pytree_dataclass
class Jitted(BackendWrapper, pz.Layer):
    """`penzai_jit.Jitted` as a V1 layer, with its body's input and output structure.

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

    def input_structure(self) -> object:
        is_layer = isinstance(self.body, pz.Layer)
        return self.body.input_structure() if is_layer else pz.chk.ANY

    def output_structure(self) -> object:
        is_layer = isinstance(self.body, pz.Layer)
        return self.body.output_structure() if is_layer else pz.chk.ANY
