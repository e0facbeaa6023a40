"""Shows the programs behind a call."""

from .._base.aliases import Args
from .._base.exports import public
from .._base.tracebacks import hiding_frames
from .._call.steps import INSPECTING
from .._wrappers.lowering import Lowering, lowering
from .._wrappers.wrapper import Wrapper
from .request import Keywords, prepare_request


@public
@hiding_frames
def lower(layer: Wrapper, /, args: Args = (), kwargs: Keywords = None) -> Lowering:
    """Traces `layer(*args, **kwargs)` and returns its programs, without running them.

    A `jax.ShapeDtypeStruct` may stand for any array, in the arguments or the layer.
    On several devices this also compiles, to learn where results are left.
    `layer.lower(*args, **kwargs)` does the same.

    Examples:
        >>> assert pj.lower(pj.Jitted(mlp), (x,)).cost_analysis()["flops"] > 0
    """
    prepared = prepare_request("lower", layer, args, kwargs, purpose=INSPECTING)
    return lowering(layer, prepared)
