"""What all wrappers share, and how to take them off."""

import dataclasses
import threading
import typing
from typing import Any, ClassVar

from .._base.aliases import Args, DonateMode, Kwargs, Renderer
from .._base.errors import expect, expect_one_of
from .._base.exports import public
from .._base.tracebacks import hide_frames, hiding_frames
from .._signature.call import ROOT, capture, check_callable
from .._trace import regions
from .._trace.executor import Executor
from .._tree.flatten import Mode
from .._tree.places import Place, naming_cycles
from .._xla.executor import XLA
from .engine import Driver
from .facade import Facade

if typing.TYPE_CHECKING:
    from .ahead import Lowering

_creating = threading.Lock()


def option(default: object) -> Any:
    """A wrapper's static, keyword-only field."""
    metadata = {"pytree_node": False}
    return dataclasses.field(default=default, kw_only=True, metadata=metadata)


class Wrapper(Facade, regions.Boundary):
    """Base of the layers that run a `body` some other way."""

    # A slot, so that `vars`, pickles, copies and tree operations never see it.
    __slots__ = ("_driver",)
    _backend: ClassVar[str] = "jax"
    donate_state: bool
    donate: DonateMode

    def _executor(self) -> Executor:
        """What runs its traces, without donating."""
        return XLA

    def _calling_executor(self) -> Executor:
        if self.donate_state or self.donate != "none":
            return driver_of(self).donor(self.donate_state, self.donate)
        return self._executor()

    def _call(self, args: Args, kwargs: Kwargs) -> Any:
        try:
            return driver_of(self).call(self, self._calling_executor(), args, kwargs)
        except Exception as error:  # `hiding_frames` would show in a small call's time.
            hide_frames(error)
            raise

    def __post_init__(self) -> None:
        check_callable(self.body, ROOT)
        regions.check(self.regions)
        is_known = isinstance(self.effects, str) and self.effects in ("carry", "error")
        expect(is_known, "effects", '"carry" or "error"', self.effects, "", ValueError)
        donates = self.donate_state
        expect(isinstance(donates, bool), "donate_state", "True or False", donates)
        expect_one_of(typing.get_args(DonateMode), "donate", self.donate)

    @hiding_frames
    def _lower(self, /, *args: object, **kwargs: object) -> "Lowering":
        """As `pj.lower(self, args, kwargs)`."""
        from .ahead import lowering

        given = self.body, self.regions, args, kwargs
        call = capture(*given, ROOT, Mode.ABSTRACT, self.effects)
        return lowering(self, driver_of(self), self._calling_executor(), call)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Renderer) -> Any:
        from .render import render

        return render(self, self._backend, driver_of(self), path, subtree_renderer)

    def __getstate__(self) -> dict[str, object]:
        return dict(self.__dict__)

    def __setstate__(self, state: dict[str, object]) -> None:
        # A field that is newer than the pickle gets its default.
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            self.__dict__[field.name] = state.get(field.name, field.default)


def driver_of(wrapper: Wrapper) -> Driver:
    try:
        return wrapper._driver
    except AttributeError:
        with _creating:
            if not hasattr(wrapper, "_driver"):
                object.__setattr__(wrapper, "_driver", Driver())
        return wrapper._driver


@public
@naming_cycles
def unwrap(tree: object) -> Any:
    """Returns `tree` with each `Jitted`, `Bucketed` or adapter replaced by its body.

    The result shares its variables and arrays with `tree`, which is not changed.

    Examples:
        >>> assert pj.unwrap(pj.Jitted(mlp)) is mlp
    """
    return Place(tree).rebuild(lambda _, x: x.body if isinstance(x, Facade) else x)
