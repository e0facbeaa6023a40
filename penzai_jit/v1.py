"""`Jitted` for Penzai's V1 API (`penzai.deprecated.v1`)."""

from collections.abc import Callable
from typing import Any, Literal

from penzai.deprecated.v1 import pz

from . import _engine
from ._program.regions import Regions
from ._wrapper import Wrapper, memory_of, option

__all__ = ["Jitted"]


@pz.pytree_dataclass
class Jitted(Wrapper, pz.Layer):
    """`penzai_jit.Jitted` as a V1 layer, with its body's input and output structure."""

    body: Callable[[Any], Any]
    regions: Regions = option("auto")
    effects: Literal["carry", "error"] = option("carry")
    donate_state: bool = option(False)

    @pz.unchecked_layer_call  # The body checks itself, while it is traced.
    def __call__(self, argument: Any, /) -> Any:
        return _engine.apply(self, memory_of(self), (argument,), {})

    def input_structure(self) -> Any:
        return (
            self.body.input_structure()
            if isinstance(self.body, pz.Layer)
            else pz.chk.ANY
        )

    def output_structure(self) -> Any:
        return (
            self.body.output_structure()
            if isinstance(self.body, pz.Layer)
            else pz.chk.ANY
        )
