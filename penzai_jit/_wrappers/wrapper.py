"""The base class of `Jitted` and the adapters, and `unwrap`, which removes wrappers."""

import copy
import dataclasses
import sys
import types
import typing
from typing import Any, ClassVar

from penzai import pz

from .._base.aliases import Args, DonateMode, Kwargs, Renderer
from .._base.errors import expect, expect_one_of
from .._base.exports import public
from .._base.internals import mismatched_trees
from .._base.tracebacks import hide_frames, hiding_frames
from .._call.driver import driver_of
from .._signature.call import ROOT, capture, check_callable
from .._trace import regions
from .._trace.executor import Executor
from .._tree.flatten import Mode
from .._tree.places import Place, naming_cycles
from .._xla.executor import REUSING_XLA, XLA
from .facade import Facade

if typing.TYPE_CHECKING:
    from .lowering import Lowering

_FLATTENING = ("tree_flatten", "tree_flatten_with_keys", "key_for_field")


class WrapperClass(type(pz.Struct)):  # type: ignore[misc]
    def __dir__(cls) -> list[str]:
        """`nnx.tabulate` replaces each listed method with one that flattens `self`."""
        return [name for name in super().__dir__() if name not in _FLATTENING]

    def __repr__(cls) -> str:
        """JAX's error for an optimizer's state from another backend shows only this."""
        first, second = mismatched_trees(sys._getframe(1)) or (None, None)
        if type(first) is not cls or not isinstance(second, Wrapper):
            return super().__repr__()
        fix = f'state = pj.swap_backend(state, "{cls._backend}")'
        return f"{super().__repr__()} (to convert an optimizer's state: `{fix}`)"


def introduce_to_nnx(wrapper: Facade) -> None:
    """Lets wrappers of this class be children of NNX modules, and be tabulated.

    A wrapped function would be a leaf that JAX cannot trace, so it changes nothing.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx and not isinstance(wrapper.body, types.FunctionType):
        nnx.Pytree.register(nnx.register_data_type(type(wrapper)))


class Wrapper(Facade, regions.Boundary, metaclass=WrapperClass):
    """The base class of layers that trace their `body` and run the trace in its place.

    A subclass is a dataclass with a `body` and options, whose `__call__` calls `_call`.
    To run traces outside XLA, it overrides `_executor` and `_backend`.
    """

    # The driver holds caches and a lock. It is kept in a slot, outside `__dict__`, so
    # that `vars`, pickles, copies and tree operations never see it.
    __slots__ = ("_driver",)
    _backend: ClassVar[str] = "jax"
    donate_state: bool
    donate: DonateMode
    reuse: bool

    def _executor(self) -> Executor:
        """Returns the executor that runs this wrapper's traces, ignoring donation."""
        return REUSING_XLA if self.reuse else XLA

    def _calling_executor(self) -> Executor:
        """Returns the executor for a real call, which donates if the options say so."""
        if self.donate_state or self.donate != "none":
            return driver_of(self).donor(self.donate_state, self.donate, self.reuse)
        return self._executor()

    def _call(self, args: Args, kwargs: Kwargs) -> Any:
        try:
            return driver_of(self).call(self, self._calling_executor(), args, kwargs)
        except Exception as error:
            # Written out, because the `hiding_frames` decorator would add a Python call
            # to every call, which is measurable for a small model.
            hide_frames(error)
            raise

    def _for_method(self, name: str) -> "Wrapper":
        """A wrapper like this one, around one of the body's methods."""
        method, known = getattr(self.body, name), driver_of(self).methods
        if name not in known or known[name].body.__func__ is not method.__func__:
            known[name] = copy.copy(self)
            vars(known[name])["body"] = method
        return known[name]

    def _call_method(self, name: str, args: Args, kwargs: Kwargs) -> object:
        return self._for_method(name)._call(args, kwargs)

    def cost_analysis(self) -> dict[str, float]:
        """After `lower(...).compile()`, XLA's estimates for that call, summed."""
        if (compiled := driver_of(self).compiled) is None:
            raise ValueError(
                "There is no call to analyse.\n"
                "Write `wrapper.lower(x).compile().cost_analysis()`."
            )
        return compiled.cost_analysis()

    def __post_init__(self) -> None:
        check_callable(self.body, ROOT)
        introduce_to_nnx(self)
        regions.check(self.regions)
        is_known = isinstance(self.effects, str) and self.effects in ("carry", "error")
        expect(is_known, "effects", '"carry" or "error"', self.effects, "", ValueError)
        for name, flag in ("donate_state", self.donate_state), ("reuse", self.reuse):
            expect(isinstance(flag, bool), name, "True or False", flag)
        expect_one_of(typing.get_args(DonateMode), "donate", self.donate)

    @hiding_frames
    def _lower(self, /, *args: object, **kwargs: object) -> "Lowering":
        """Returns the programs of a call, as `pj.lower(self, args, kwargs)` does."""
        from .lowering import lowering

        given = self.body, self.regions, args, kwargs
        call = capture(*given, ROOT, Mode.ABSTRACT, self.effects)
        return lowering(self, self._calling_executor(), call)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> Any:
        from .render import render

        return render(self, self._backend, driver_of(self), path, subtree_renderer)

    def __getstate__(self) -> dict[str, object]:
        return dict(self.__dict__)

    def __setstate__(self, state: dict[str, object]) -> None:
        # A pickle from an older release may lack a field, which then gets its default.
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            self.__dict__[field.name] = state.get(field.name, field.default)
        introduce_to_nnx(self)


@public
@naming_cycles
def unwrap(tree: object) -> Any:
    """Returns `tree` with each `Jitted`, `Bucketed` or adapter replaced by its body.

    The result shares its variables and arrays with `tree`, which is not changed.

    Examples:
        >>> assert pj.unwrap(pj.Jitted(mlp)) is mlp
    """
    return Place(tree).rebuild(lambda _, x: x.body if isinstance(x, Facade) else x)
