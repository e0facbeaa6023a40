"""Traces a module on an example, and notes which submodules it calls."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from .._base.aliases import Args, Kwargs
from . import attributes, scopes
from .attributes import Curiosity
from .scopes import Module, Names, Scope
from .tree import Definition, is_within
from .variables import PARAMS, Address, flattened


@dataclasses.dataclass(eq=False, kw_only=True)
class SeenCall:
    """One call of a module's method from outside that module.

    Attributes:
        path: The module's path.
        method: The method's name.
        cls: The module's class.
        definition: Its class and options.
        curiosity: What its own code may ask about its place.
        is_attached: Whether it was seen to need its caller's `apply`.
        calls: Those that it made in turn.
    """

    path: Names
    method: str
    cls: type
    definition: Definition
    curiosity: Curiosity = dataclasses.field(default_factory=Curiosity)
    is_attached: bool = False
    calls: list["SeenCall"] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator["SeenCall"]:
        yield self
        for call in self.calls:
            yield from call.walk()


class Example:
    """What a module does on one input.

    Attributes:
        root: The outermost call. Those inside a transformation are left out.
        written: The variables that the call changes or creates.
    """

    def __init__(
        self,
        module: Module,
        variables: Mapping[str, Any],
        call: Callable[[Module], object],
        *,
        method: str,
        rngs: Any,
    ) -> None:
        definition = Definition(type(module).__name__, module, is_root=True)
        self.root = SeenCall(
            path=(), method=method, cls=type(module), definition=definition
        )
        self.written: list[Address] = []
        self._stack = [self.root]
        self._scope: Scope = None
        self._in_setup: list[Names] = []
        self._busy_in_setup: set[Names] = set()  # Their `setup` calls a submodule.
        self._transformed: set[tuple[Names, str]] = set()  # Paths and methods.
        self._known: dict[type, list[tuple[Definition, Curiosity]]] = {}
        jax.eval_shape(lambda: self._trace(module, variables, call, rngs))
        self._settle(self.root)

    def _trace(
        self,
        module: Module,
        variables: Mapping[str, Any],
        call: Callable[[Module], object],
        rngs: Any,
    ) -> None:
        import flax

        def start(bound: Module) -> None:
            self._scope = bound.scope
            call(bound)

        if rngs is None:  # Linen falls back on this key for any other name.
            rngs = {PARAMS: jax.random.key(0)}
        mutable = [name for name in variables if name != PARAMS]
        with flax.linen.intercept_methods(self._intercept):
            _, state = flax.linen.apply(start, module, mutable)(variables, rngs=rngs)
        before = flattened(variables)
        self.written = [
            address
            for address, value in flattened(state).items()
            if address not in before or value is not before[address]
        ]

    def _intercept(
        self, proceed: Callable[..., object], args: Args, kwargs: Kwargs, context: Any
    ) -> object:
        module = context.module
        path = scopes.path_in(self._scope, module)
        if path is None:
            if scopes.is_transformed(module):
                self._transformed.add((module.path, context.method_name))
            return proceed(*args, **kwargs)
        if context.method_name == "setup":
            self._in_setup.append(path)
            try:
                return proceed(*args, **kwargs)
            finally:
                self._in_setup.pop()
        if is_within(self._stack[-1].path, path):
            return proceed(*args, **kwargs)
        self._busy_in_setup.update(self._in_setup)
        definition, curiosity = self._definition_of(module)
        call = SeenCall(
            path=path,
            method=context.method_name,
            cls=type(module),
            definition=definition,
            curiosity=curiosity,
        )
        self._stack[-1].calls.append(call)
        self._stack.append(call)
        try:
            result = proceed(*args, **kwargs)
        finally:
            self._stack.pop()
        shares = attributes.holds_bound((args, kwargs, result))
        call.is_attached = shares or definition.module is None
        return result

    def _definition_of(self, module: Module) -> tuple[Definition, Curiosity]:
        cls = type(module)
        unbound = module.copy(parent=None) if attributes.stands_alone(module) else None
        # A `__post_init__` that changes a field would do so again in each copy.
        if unbound is None or not attributes.are_same_modules(module, unbound):
            return Definition(cls.__name__, None), Curiosity.of([module])
        known = self._known.setdefault(cls, [])
        for definition, curiosity in known:
            if attributes.are_same_modules(unbound, definition.module):
                return definition, curiosity
        known.append((Definition(cls.__name__, unbound), Curiosity.of([unbound])))
        return known[-1]

    def _settle(self, call: SeenCall) -> None:
        """Applies what is known only at the end.

        A method that also runs inside a transformation gets no layer, since an edit
        would reach only some of its calls.
        """
        call.is_attached |= call.path in self._busy_in_setup
        kept = []
        for inner in call.calls:
            self._settle(inner)
            call.curiosity |= inner.curiosity
            is_hidden = (inner.path, inner.method) in self._transformed
            kept += inner.calls if is_hidden else [inner]
        call.calls = kept
