"""The `Jitted` layer."""

from collections.abc import Callable
from typing import Any

from penzai import pz

from .._base.aliases import DonateMode, EffectMode, Regions
from .._base.exports import public
from .._base.fields import option
from .facade import with_edit_advice
from .wrapper import BackendWrapper


@public
@with_edit_advice
@pz.pytree_dataclass
class Jitted(BackendWrapper, pz.nn.Layer):
    """Runs `body` compiled, and stays a model that can be inspected and edited.

    Call it as you would call the body. The wrapper has the body's signature, name,
    length and items, and forwards any public attribute that it lacks to the body. A
    forwarded method that is given arrays is compiled, with the wrapper's options.
    `lower(*args, **kwargs)` returns the programs of a call, as `pj.lower` does.

    It also decorates a function, or a method whose first parameter is `self`, with or
    without options: `@pj.Jitted(donate="all")`.

    Attributes:
        body: A pure Penzai layer, Equinox or NNX module, bound method or function.
        regions: The parts that are compiled on their own and shared with equal parts.
            "auto" finds the repeated blocks. A type, a tuple of types or a predicate
            on layers chooses others. None compiles one fused program.
        effects: What to do with a V1 effect whose handler is outside: "carry" it across
            the boundary, or raise an "error".
        donate_state: Whether to update written state variables in place. That makes
            their old values, and any reference you kept to them, unusable.
        donate: Which arrays' memory the results may reuse: "none", "all" the arrays in
            the body and the arguments, or those after the first argument
            ("all-except-first"). A variable's value is donated only if the call writes
            that variable. "warn" and "warn-except-first" donate in the same way, and
            also warn of an array that no result could reuse.
        reuse: Whether to keep what each region computes, and skip a region whose
            program and inputs are those of an earlier call, by any wrapper with this
            option. The setting `reuse_bytes` bounds what is kept.

    Examples:
        >>> pj.Jitted(mlp)(x).named_shape
        {'features': 2}
    """

    body: Callable[..., Any]
    regions: Regions = option("auto")
    effects: EffectMode = option("carry")
    donate_state: bool = option(False)
    donate: DonateMode = option("none")
    reuse: bool = option(False)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._call(args, kwargs)
