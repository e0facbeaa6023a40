"""The base classes of the wrappers, and `unwrap`, which removes wrappers."""

import dataclasses
import sys
import types
import typing
from typing import Any, ClassVar, Self

from penzai import pz

from .._base.aliases import Args, DonateMode, Kwargs, Renderer
from .._base.errors import expect, expect_one_of
from .._base.exports import public
from .._base.internals import mismatched_trees
from .._base.tracebacks import hide_frames, hiding_frames
from .._call.steps import CALLING, INSPECTING, PreparedCall, Purpose
from .._signature.call import ROOT, check_callable
from .._trace import regions
from .._trace.executor import Executor
from .._trace.regions import with_body
from .._tree.places import Place, naming_cycles
from .._xla.donation import DonationPolicy
from .._xla.executor import REUSING_XLA, XLA, DonatingXla
from .facade import Facade
from .state import HasState, state_of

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
        is_swap = isinstance(first, BackendWrapper) and isinstance(
            second, BackendWrapper
        )
        if type(first) is not cls or not is_swap:
            return super().__repr__()
        fix = f'state = pj.swap_backend(state, "{cls._backend}")'
        return f"{super().__repr__()} (to convert an optimizer's state: `{fix}`)"


class Wrapper(Facade, HasState, metaclass=WrapperClass):
    """The base class of layers that give their `body`'s answer in some other way.

    A subclass is a dataclass with a `body` and options. It implements `_prepare`, on
    which its calls and all the tools are built.
    """

    __slots__ = ()

    def _prepare(self, args: Args, kwargs: Kwargs, purpose: Purpose) -> PreparedCall:
        """Chooses how a call is traced and run."""
        raise NotImplementedError

    def _for_method(self, name: str) -> "Wrapper":
        """A wrapper like this one, around one of the body's methods."""
        method = getattr(self.body, name)
        derived = state_of(self).derived
        if name not in derived or derived[name].body.__func__ is not method.__func__:
            derived[name] = with_body(self, method)
        return derived[name]

    @hiding_frames
    def _lower(self, /, *args: object, **kwargs: object) -> "Lowering":
        """Returns the programs of a call, as `pj.lower(self, args, kwargs)` does."""
        from .lowering import lowering

        return lowering(self, self._prepare(args, kwargs, INSPECTING))

    def cost_analysis(self) -> dict[str, float]:
        """After `lower(...).compile()`, XLA's estimates for that call, summed."""
        compiled = state_of(self).compiled
        if compiled is None:
            raise ValueError(
                "There is no call to analyse.\n"
                "Write `wrapper.lower(x).compile().cost_analysis()`."
            )
        return compiled.cost_analysis()

    def __post_init__(self) -> None:
        check_callable(self.body, ROOT)
        self._introduce_to_nnx()

    def _introduce_to_nnx(self) -> None:
        """Lets wrappers of this class be children of NNX modules, and be tabulated.

        A wrapped function would be a leaf that JAX cannot trace, so it changes nothing.
        """
        nnx = sys.modules.get("flax.nnx")
        if nnx and not isinstance(self.body, types.FunctionType):
            nnx.Pytree.register(nnx.register_data_type(type(self)))

    def __getstate__(self) -> dict[str, object]:
        return dict(self.__dict__)

    def __setstate__(self, state: dict[str, object]) -> None:
        # A pickle from an older release may lack a field, which then gets its default.
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            self.__dict__[field.name] = state.get(field.name, field.default)
        self._introduce_to_nnx()


class BackendWrapper(Wrapper, regions.Boundary):
    """The base class of `Jitted` and the adapters, which trace their `body` themselves.

    A subclass's `__call__` calls `_call`. To run traces outside XLA, it overrides
    `_executor` and `_backend`.
    """

    __slots__ = ()
    _backend: ClassVar[str] = "jax"
    donate_state: bool
    donate: DonateMode
    reuse: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        regions.check(self.regions)
        is_known = isinstance(self.effects, str) and self.effects in ("carry", "error")
        expect(
            is_known, "effects", '"carry" or "error"', self.effects, error=ValueError
        )
        for name, flag in ("donate_state", self.donate_state), ("reuse", self.reuse):
            expect(isinstance(flag, bool), name, "True or False", flag)
        expect_one_of(typing.get_args(DonateMode), "donate", self.donate)

    def _executor(self) -> Executor:
        """Returns the executor that runs this wrapper's traces, ignoring donation."""
        return REUSING_XLA if self.reuse else XLA

    def _prepare(self, args: Args, kwargs: Kwargs, purpose: Purpose) -> PreparedCall:
        state = state_of(self)
        if purpose.may_donate and (self.donate_state or self.donate != "none"):
            if state.donor is None:
                policy = DonationPolicy(self.donate_state, self.donate)
                state.donor = DonatingXla(policy, reuses=self.reuse)
            executor: Executor = state.donor
        else:
            executor = self._executor()
        return PreparedCall(
            wrapper=self,
            executor=executor,
            args=args,
            kwargs=kwargs,
            mode=purpose.mode,
            capturer=state.driver.capturer if purpose.is_real else None,
        )

    def _call(self, args: Args, kwargs: Kwargs) -> Any:
        try:
            driver = state_of(self).driver
            result = None if kwargs else driver.repeat(self, args)
            if result is None:
                return driver.call(self._prepare(args, kwargs, CALLING))
            return result
        except Exception as error:
            # Written out, because the `hiding_frames` decorator would add a Python call
            # to every call, which is measurable for a small model.
            hide_frames(error)
            raise

    def _call_method(self, name: str, args: Args, kwargs: Kwargs) -> object:
        return typing.cast(Self, self._for_method(name))._call(args, kwargs)

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        from .render import render

        return render(
            self,
            backend=self._backend,
            last_trace=state_of(self).driver.capturer.last_trace,
            path=path,
            renderer=subtree_renderer,
        )


def drive(prepared: PreparedCall) -> object:
    """Makes a real call that was prepared in a special way, as by `Bucketed`."""
    wrapper = typing.cast(Wrapper, prepared.wrapper)
    return state_of(wrapper).driver.call(prepared)


@public
@naming_cycles
def unwrap(tree: object) -> Any:
    """Returns `tree` with each `Jitted`, `Bucketed` or adapter replaced by its body.

    The result shares its variables and arrays with `tree`, which is not changed.

    Examples:
        >>> assert pj.unwrap(pj.Jitted(mlp)) is mlp
    """
    return Place(tree).rebuild(lambda _, x: x.body if isinstance(x, Wrapper) else x)
