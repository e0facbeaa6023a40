"""What we know of Linen, Haiku and Keras, none of which we import.

Their functions are pure, but their code keeps books in globals and attributes. To key a
trace by those would trace every call. What does change an answer is in thread-local
stacks, which no code names as a global. So this table says which is which.

It reads private attributes, and `tests/frameworks` fails when one of them changes.
"""

import collections
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from . import code


class Caller(NamedTuple):
    """The stack by which a layer finds the model that it is created in."""

    owner: object
    attribute: str
    empty: object  # The attribute's value when no model is running.

    @property
    def is_running(self) -> bool:
        stack: Sequence[object] = getattr(self.owner, self.attribute)
        return bool(stack) and stack[-1] is not None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Framework:
    """One library.

    Attributes:
        title: Its name, for messages.
        modules: The modules that hold its code. It is loaded if the first one is.
        settings: Reads the interceptors and modes that this thread has set.
        compiled_methods: Those of its own that a wrapper forwards as compiled calls.
        caller: Gives the stack of running models, if layers find their weights by it.
        wrap_instead: What to wrap in place of a layer that needs that stack.
        bookkeeping: The attributes of its objects that no answer depends on.
    """

    title: str
    modules: tuple[str, ...]
    settings: Callable[[], tuple[object, ...]]
    compiled_methods: frozenset[str] = frozenset()
    caller: Callable[[], Caller | None] = lambda: None
    wrap_instead: str = ""
    bookkeeping: frozenset[str] = frozenset()

    def has_module(self, name: object) -> bool:
        dotted = f"{name}."
        return any(dotted.startswith(f"{module}.") for module in self.modules)


def _read(module: str, attributes: str) -> Any:
    return operator.attrgetter(attributes)(sys.modules[module])


def _items(mapping: Mapping[Any, object]) -> tuple[object, ...]:
    return tuple(mapping.items())


def _is_of_a_tree(interceptor: object) -> bool:
    """Whether it only leads a tree's Linen layer to that layer's children."""
    function = getattr(interceptor, "func", interceptor)
    package = code.package_of(getattr(function, "__module__", None))
    return package in ("penzai", "penzai_jit")


def _linens_interceptors() -> Iterable[object]:
    return _read("flax.linen.module", "_global_interceptor_stack")


def _linens_settings() -> tuple[object, ...]:
    return (
        tuple(x for x in _linens_interceptors() if not _is_of_a_tree(x)),
        _read("flax.linen", "get_logical_axis_rules")(),
        _items(_read("flax", "config._values")),
    )


def _linens_caller() -> Caller | None:
    if any(map(_is_of_a_tree, _linens_interceptors())):
        return None
    return Caller(_read("flax.linen.module", "_context"), "module_stack", empty=[None])


_HAIKUS_STACKS = (
    "base.param_creator_stack",
    "base.param_getter_stack",
    "base.state_creator_stack",
    "base.state_getter_stack",
    "base.state_setter_stack",
    "module.interceptor_stack",
    "module.method_hook_stack",
)


def _haikus_settings() -> tuple[object, ...]:
    read = functools.partial(_read, "haiku._src")
    return (
        *(tuple(read(f"{stack}._storage")) for stack in _HAIKUS_STACKS),
        _items(read("mixed_precision._thread_local_state._cls_policy")),
        _items(vars(read("config.get_config")())),
    )


def _haikus_caller() -> Caller:
    frames = _read("haiku._src.base", "frame_stack")
    return Caller(frames, "_storage", empty=collections.deque())


_KERAS_MODES = (
    "autocast_scope",
    "current_call_ctx",
    "distribution",
    "flash_attention",
    "remat_scope_stack",
    "symbolic_scope",
)


def keras_mode(name: str) -> Any:
    return _read("keras.src.backend.common.global_state", "get_global_attribute")(name)


def _keras_settings() -> tuple[object, ...]:
    config = _read("keras", "config")
    stateless = keras_mode("stateless_scope")
    return (
        # Keras leaves an empty list or None in the place of a mode that has ended.
        *(keras_mode(name) or None for name in _KERAS_MODES),
        _items(stateless.state_mapping if stateless else {}),
        config.dtype_policy().name,
        config.floatx(),
        config.epsilon(),
        config.image_data_format(),
    )


LINEN = Framework(
    title="Linen",
    modules=("flax.linen", "flax.core", "flax.ids"),
    settings=_linens_settings,
    compiled_methods=frozenset({"apply", "init", "init_with_output"}),
    caller=_linens_caller,
    wrap_instead="`pj.Jitted(module.apply)`, or the blocks of `pj.from_linen`",
)
HAIKU = Framework(
    title="Haiku",
    modules=("haiku",),
    settings=_haikus_settings,
    caller=_haikus_caller,
    wrap_instead="`pj.Jitted(f.apply)`, where `f` is what `hk.transform` returns",
)
KERAS = Framework(
    title="Keras",
    modules=("keras",),
    settings=_keras_settings,
    compiled_methods=frozenset({"call", "stateless_call"}),
    bookkeeping=frozenset(
        {"_called", "_loss_ids", "_losses", "_parent_path", "_path"}
        | {"_tracker", "tracker", "_auto_config", "_call_signature", "build", "history"}
        | {"predict_function", "test_function", "train_function"}
        # A model's graph of layers never changes, and its own identity stands for that.
        | {"_inbound_nodes", "_outbound_nodes", "_nodes", "_nodes_by_depth"}
    ),
)
_FRAMEWORKS = (LINEN, HAIKU, KERAS)


def loaded() -> list[Framework]:
    return [x for x in _FRAMEWORKS if x.modules[0] in sys.modules]


@functools.lru_cache(maxsize=4096)
def of_module(name: object) -> Framework | None:
    return next((x for x in _FRAMEWORKS if x.has_module(name)), None)


@functools.lru_cache(maxsize=1024)
def bookkeeping_of(cls: type) -> frozenset[str]:
    """The attributes to leave out of an instance's stamp."""
    owners = filter(None, (of_module(base.__module__) for base in cls.__mro__))
    return frozenset().union(*(framework.bookkeeping for framework in owners))


def is_linen_module(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("flax.linen"), "Module", ()))
