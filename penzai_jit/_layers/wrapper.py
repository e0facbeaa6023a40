"""What all wrappers share, and how to take them off."""

import dataclasses
import threading
from collections.abc import Iterable
from typing import Any, ClassVar

from .._base.errors import expect
from .._base.exports import public
from .._signature.call import ROOT, check_callable
from .._trace import regions
from .._tree.places import Place
from . import engine

_creating = threading.Lock()


def option(default: Any) -> Any:
    """A wrapper's static, keyword-only field."""
    metadata = {"pytree_node": False}
    return dataclasses.field(default=default, kw_only=True, metadata=metadata)


class Wrapper(regions.Boundary):
    """Base of the layers that run a `body` some other way."""

    # A slot, so that `vars`, pickles, copies and tree operations never see it.
    __slots__ = ("_memory",)
    _backend: ClassVar[str] = "jax"

    def _executor(self) -> engine.Executor | None:
        """What runs its traces, unless XLA does."""
        return None

    def __post_init__(self) -> None:
        check_callable(self.body, ROOT)
        regions.check(self.regions)
        is_known = self.effects in ("carry", "error")
        expect(is_known, "effects", '"carry" or "error"', self.effects, "", ValueError)
        donates = self.donate_state
        expect(isinstance(donates, bool), "donate_state", "True or False", donates)

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if name.startswith("_") or "body" not in state:
            raise AttributeError(
                f"{type(self).__name__!r} object has no attribute {name!r}"
            )
        return getattr(state["body"], name)

    def __dir__(self) -> Iterable[str]:
        forwarded = (name for name in dir(self.body) if not name.startswith("_"))
        return {*super().__dir__(), *forwarded}

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        from .render import render

        return render(self, path, subtree_renderer)

    def __getstate__(self) -> dict[str, Any]:
        return dict(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A field that is newer than the pickle gets its default.
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            self.__dict__[field.name] = state.get(field.name, field.default)


def memory_of(wrapper: Wrapper) -> engine.Memory:
    try:
        return wrapper._memory
    except AttributeError:
        with _creating:
            if not hasattr(wrapper, "_memory"):
                object.__setattr__(wrapper, "_memory", engine.Memory())
        return wrapper._memory


@public
def unwrap(tree: Any) -> Any:
    """Returns `tree` with every `Jitted` and adapter in it replaced by its body.

    The result shares its variables and arrays with `tree`, which is not changed.
    """
    return Place(tree).rebuild(lambda _, x: x.body if isinstance(x, Wrapper) else x)
