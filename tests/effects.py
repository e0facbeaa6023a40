"""V1 layers that use each effect, and a custom effect."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from penzai.deprecated.v1 import pz

import penzai_jit as pj


@pz.pytree_dataclass
class Noise(pz.Layer):
    rng: Any = dataclasses.field(default_factory=pz.de.RandomRequest)

    def __call__(self, x):
        return x * 3 + jax.random.randint(self.rng.next_key(), x.shape, 0, 1000)


@pz.pytree_dataclass
class Ask(pz.Layer):
    side: Any

    def __call__(self, x):
        return x * 2 + self.side.ask()


@pz.pytree_dataclass
class Count(pz.Layer):
    state: Any

    def __call__(self, x):
        self.state.set(self.state.get() * 2 + x)
        return x + self.state.get()


def ask(tag="offset"):
    return Ask(pz.de.SideInputRequest(tag))


def tell(tag="seen"):
    return pz.de.TellIntermediate.from_config(tag)


def zeros():
    return jnp.zeros(3, jnp.int32)


def count(name=None):
    return Count(pz.de.InitialLocalStateRequest(zeros, "counts", name))


def numbers():
    return jax.device_put(jnp.arange(3))


class LogEffect(Protocol):
    def log(self, value): ...


@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class LogRef(pz.de.HandledEffectRef):
    @classmethod
    def effect_protocol(cls):
        return LogEffect


@pz.pytree_dataclass
class Log(pz.Layer):
    log: Any = LogRef("log_3fa1")

    def __call__(self, x):
        self.log.log(x)
        return x + 1


def log_handler():
    """A handler class and its implementation class, new and so unregistered."""

    @dataclasses.dataclass
    class LogImpl(pz.de.EffectRuntimeImpl):
        handler: str
        lines: list

        def log(self, value):
            self.lines.append(value)

        def handler_id(self):
            return self.handler

        @classmethod
        def effect_protocol(cls):
            return LogEffect

    @pz.pytree_dataclass(has_implicitly_inherited_fields=True)
    class WithLog(pz.de.EffectHandler):
        @classmethod
        def effect_protocol(cls):
            return LogEffect

        def __call__(self, x):
            impl = LogImpl(self.handler_id, [])
            body = pz.select(self.body).at_equal_to(LogRef(self.handler_id)).set(impl)
            return body(x), impl.lines

    return WithLog, LogImpl


def register(impl_type):
    pj.register_effect(
        impl_type,
        export=lambda impl: (impl.handler, impl.lines),
        rebuild=lambda state: impl_type(*state),
        commit=lambda impl, state: setattr(impl, "lines", state[1]),
    )
