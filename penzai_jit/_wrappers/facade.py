"""Makes a wrapper look like its body, by forwarding attributes, items and metadata."""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from .._base.aliases import Args, Kwargs
from .._base.features import Feature, FeatureRole
from .._base.internals import NNX_TABLE_ID, is_nnx_capture
from .._signature import askers, frameworks
from .._trace.regions import with_body
from .._tree import nodes
from .._tree.flatten import is_array
from .._tree.places import Place

T = TypeVar("T")

_BASE_MODULES = ("flax.nnx.module", "flax.nnx.helpers", "penzai.core")

_FROZEN = """\
Cannot set {name!r} on a {cls}, which is immutable like any Penzai layer.
{fix}"""
_SET_OPTION = "Make a copy with `dataclasses.replace(wrapper, {}=...)`."
_SET_IN_BODY = """\
Edit a copy with `pz.select(wrapper).at(lambda m: m.body.{0}).set(...)`, or with \
`eqx.tree_at`. If the body can change in place, as in NNX, set `wrapper.body.{0}`."""
_CAPTURED_METHOD = """\
nnx.capture cannot find the module behind a method that was read from a {0}, and \
would capture nothing.
Wrap the method itself, as in `nnx.capture(pj.{0}(model.encode), nnx.Intermediate)`."""


class _Doc:
    """A descriptor for `__doc__`, so that a wrapped function keeps its docstring.

    The wrapper's class, and a wrapper of a layer, show the class's own docstring.
    """

    def __init__(self, text: str | None) -> None:
        self._text = text

    def __get__(self, wrapper: "Facade | None", cls: type | None = None) -> str | None:
        body = vars(wrapper).get("body") if wrapper is not None else None
        return body.__doc__ if hasattr(body, "__qualname__") else self._text


class Facade(Feature):
    """The base class of wrappers, which forwards to `body` what the wrapper lacks.

    Public attributes, items, the name and the `inspect` signature are read from the
    body on each access, so the wrapper stores no copy that could go stale.
    """

    _feature_roles = FeatureRole.GROUP

    __slots__ = ()
    body: Any
    _lower: Callable[..., object]
    __call__: Callable[..., Any]
    _call_method: Callable[[str, Args, Kwargs], object]

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.__doc__ = _Doc(cls.__doc__)  # type: ignore[assignment]

    def __new__(cls, *args: object, **options: object) -> Self:
        """Given only options, returns a decorator, as in `@Jitted(donate="all")`."""
        # A user's subclass may have a constructor that takes no `body` at all.
        is_own = cls.__module__.startswith("penzai_jit")
        if options and not args and "body" not in options and is_own:
            return functools.partial(cls, **options)  # type: ignore[return-value]
        return super().__new__(cls)

    def __getattr__(self, name: str) -> Any:
        # `body` is not yet set during unpickling or copying. Reading `self.body` then
        # would recurse into this method.
        if "body" in self.__dict__:
            body = self.__dict__["body"]
            if name == "lower":
                # If the model has an attribute named `lower`, ours must not hide it.
                while issubclass(type(body), Facade):
                    body = body.body
                return getattr(body, name, self._lower)
            if name == "bind" and frameworks.is_linen_module(body):
                return lambda *args, **kwargs: with_body(
                    self, body.bind(*args, **kwargs)
                )
            if not name.startswith("_") and _is_own_method(body, name):
                return types.MethodType(
                    _forwarding(name, getattr(body, name).__func__), self
                )
            if not name.startswith("_") or name in ("__qualname__", NNX_TABLE_ID):
                return getattr(body, name)
            # Without `__name__` and `__code__`, transformations such as `jax.vmap`
            # would render the whole model as text to get a name for it.
            if name == "__name__":
                return getattr(body, name, type(body).__name__)
            if name == "__code__":
                methods = inspect.unwrap(body), type(body).__call__, type(self).__call__
                return next(x.__code__ for x in methods if hasattr(x, name))
            if name == "__signature__":
                return _signature_of(body)
            if name == "__self__" and is_nnx_capture(sys._getframe(1)):
                return _nnx_module_in(body)
        return object.__getattribute__(self, name)  # Raises the usual AttributeError.

    @property
    def __class__(self) -> type:
        """The wrapper's own class, with two exceptions.

        A parent layer that tests `isinstance` sees the body's class too. For
        `nnx.capture`, the wrapper is a method of the module in it.
        """
        asker = sys._getframe(0).f_back
        if asker is None or "body" not in vars(self):
            return type(self)
        if askers.is_tested_by_a_layer(asker):
            return askers.class_behind(self)
        if not is_nnx_capture(asker.f_back) or _nnx_module_in(self.body) is None:
            return type(self)
        if asker.f_code is inspect.ismethod.__code__:
            return types.MethodType
        raise TypeError(_CAPTURED_METHOD.format(type(self).__name__))

    @__class__.setter
    def __class__(self, cls: type) -> None:  # `%autoreload` sets it.
        vars(object)["__class__"].__set__(self, cls)

    def _stands_for(self) -> object:
        return self.body

    def __dir__(self) -> Iterable[str]:
        forwarded = (name for name in dir(self.body) if not name.startswith("_"))
        return {*super().__dir__(), "lower", *forwarded}

    def __bool__(self) -> bool:
        # Python would otherwise call `__len__`, which raises for most bodies.
        return True

    def __len__(self) -> int:
        return len(self.body)

    def __getitem__(self, key: object) -> Any:
        return self.body[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.body)

    def __get__(self, instance: object, cls: type | None = None) -> Self:
        """Binds a wrapped method to `instance`, so that `@Jitted` works in a class.

        Returns a copy of the wrapper whose body is the bound method.
        """
        # `classmethod` passes the class as the instance, before Python 3.13.
        if instance is None or not (
            isinstance(instance, type) or _is_method(self.body)
        ):
            return self
        if isinstance(self.body, Facade):
            return with_body(self, self.body.__get__(instance))
        return with_body(self, types.MethodType(self.body, instance))


def with_edit_advice(cls: type[T]) -> type[T]:
    """Decorates a wrapper's dataclass, whose own `__setattr__` would give no fix."""

    def refuse(self: Any, name: str, _: object) -> None:
        if name != NNX_TABLE_ID:  # The body's will do.
            is_field = name in {x.name for x in dataclasses.fields(self)}
            fix = (_SET_OPTION if is_field else _SET_IN_BODY).format(name)
            message = _FROZEN.format(name=name, cls=type(self).__name__, fix=fix)
            raise dataclasses.FrozenInstanceError(message)

    cls.__setattr__ = refuse  # type: ignore[method-assign]
    return cls


def _nnx_module_in(body: object) -> object:
    """The NNX module that a body is, or is a method of. None if there is none."""
    if issubclass(type(body), Facade):
        return _nnx_module_in(vars(body)["body"])
    if isinstance(body, types.MethodType):
        return _nnx_module_in(body.__self__)
    return body if nodes.is_nnx_module_type(type(body)) else None


def _is_own_method(body: object, name: str) -> bool:
    """Whether it is a method of the model's class, and not of its library's base."""
    method = getattr(body, name, None)
    function = getattr(method, "__func__", None)
    if function is None or getattr(method, "__self__", None) is not body:
        return False
    if framework := frameworks.of_module(function.__module__):
        return name in framework.compiled_methods  # And not Keras's `predict`.
    return not str(function.__module__).startswith(_BASE_MODULES)


@functools.lru_cache(maxsize=256)
def _forwarding(name: str, function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def method(self: Facade, /, *args: object, **kwargs: object) -> object:
        leaves = (place.node for place in Place((args, kwargs)).walk())
        if any(is_array(x) or hasattr(type(x), "__torch_function__") for x in leaves):
            return self._call_method(name, args, kwargs)
        return getattr(self.body, name)(*args, **kwargs)

    return method


def _signature_of(body: Callable[..., object]) -> inspect.Signature | None:
    try:
        return inspect.signature(body)
    except (TypeError, ValueError):  # Many built-in functions have none.
        return None


def _is_method(body: Callable[..., object]) -> bool:
    """Whether the body is an unbound function whose first parameter is named `self`.

    Any other body stays unbound when its wrapper is a class attribute, like a
    `staticmethod`.
    """
    if isinstance(body, Facade):
        return _is_method(body.body)
    signature = _signature_of(body) if hasattr(type(body), "__get__") else None
    return signature is not None and [*signature.parameters][:1] == ["self"]
