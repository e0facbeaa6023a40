"""Small Linen modules, each with one way of using Linen. Import it after Flax."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

WIDTH = 4


class Block(nn.Module):
    gain: float = 1.0

    @nn.compact
    def __call__(self, x, train=False):
        y = nn.Dense(x.shape[-1], kernel_init=nn.initializers.normal(0.5))(x)
        return x + self.gain * nn.Dropout(0.5, deterministic=not train)(jnp.tanh(y))


class Stack(nn.Module):
    block: Callable = Block

    @nn.compact
    def __call__(self, x, train=False):
        for _ in range(3):
            x = self.block()(x, train)
        return nn.Dense(2)(x)


class Graded(nn.Module):
    """Its blocks differ in an option."""

    @nn.compact
    def __call__(self, x, train=False):
        for index in range(3):
            x = Block(gain=index + 1.0 + train)(x)
        return x


class NormBlock(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dense(WIDTH)(x)
        return nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)


class AttentionBlock(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        attention = nn.MultiHeadDotProductAttention(2, dropout_rate=0.3)
        return x + attention(nn.LayerNorm()(x), deterministic=not train)


class Repeated(nn.Module):
    """Calls one block once for each row."""

    block: Callable = Block

    def setup(self):
        self.cell = self.block()

    def __call__(self, x, train=False):
        for _ in range(len(x)):
            x = self.cell(x, train)
        return x


class Reader(nn.Module):
    embed: nn.Module

    @nn.compact
    def __call__(self, x, train):
        return self.embed.attend(Block()(x, train))


class Tied(nn.Module):
    """Shares a submodule, has a second method, and reads a submodule's parameter."""

    def setup(self):
        self.embed = nn.Embed(5, WIDTH)
        self.reader = Reader(self.embed)

    def encode(self, x):
        return self.embed(jnp.argmax(x, axis=-1))

    def __call__(self, x, train=False):
        return self.reader(self.encode(x), train) @ self.embed.embedding


class Peering(nn.Module):
    """Reads a parameter deep inside a submodule, after that has run."""

    def setup(self):
        self.tied = Tied()

    def __call__(self, x, train=False):
        return self.tied(x, train) + self.tied.embed.embedding[0]


class Borrowing(nn.Module):
    """Draws a key from its submodule, after that has run."""

    @nn.compact
    def __call__(self, x, train=False):
        block = Block()
        return block(x, train) + jax.random.normal(block.make_rng("dropout"), x.shape)


class HelperUnderRemat(nn.Module):
    @functools.partial(nn.remat, static_argnums=2)
    def helper(self, x, train):
        return Block()(x, train)

    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(WIDTH)(self.helper(x, train))


class Chained(nn.Module):
    """Hands its own submodules to others: as a field, a closure and an argument."""

    @nn.compact
    def __call__(self, x, train=False):
        dense = nn.Dense(WIDTH)
        x = nn.Sequential([dense, nn.relu, nn.Dropout(0.5, deterministic=not train)])(x)
        x = Applying(lambda y: dense(y) * x)(x)
        x = Applying(lambda y: y + x)(x)
        return Applying()(x, dense)


class Applying(nn.Module):
    function: Callable | None = None

    def __call__(self, x, function=None):
        return (function or self.function)(x)


class Holder(nn.Module):
    """Adopts the module in its field."""

    inner: nn.Module

    def __call__(self, x, train=False):
        return self.inner(x, train)


def depth_of(module):
    return int(module.name[-1])


class Named(nn.Module):
    def __call__(self, x, train=False):
        return x * 2 + depth_of(self)


class Nosy(nn.Module):
    def __call__(self, x, train=False):
        return x + len(type(self.parent).__name__)


class BusySetup(nn.Module):
    """Draws a key and writes state before it is called."""

    def setup(self):
        self.noise = jax.random.normal(self.make_rng("dropout"), (WIDTH,))
        self.count = self.variable("counts", "setups", lambda: jnp.zeros(()))
        self.count.value += 1

    def __call__(self, x, train=False):
        return x + self.noise * self.count.value


class Doubling(nn.Module):
    gain: float = 1.0

    def __post_init__(self):
        self.gain *= 2
        super().__post_init__()

    def __call__(self, x, train=False):
        return x * self.gain


class Overseer(nn.Module):
    """Reads and writes the state of its submodule."""

    @nn.compact
    def __call__(self, x, train=False):
        x = NormBlock(name="first")(x, train)
        stats = self.get_variable("batch_stats", "first")
        if train:
            self.put_variable("batch_stats", "first", jax.tree.map(jnp.abs, stats))
        return x + stats["BatchNorm_0"]["mean"]


class Carrying(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return NormBlock()(Block()(x, train), train), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        blocks = nn.scan(
            Carrying,
            variable_axes={"params": 0, "batch_stats": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=3,
        )
        x, _ = blocks(name="blocks")(nn.Dense(WIDTH)(x), train)
        return nn.Dense(2)(x)


class PartlyTransformed(nn.Module):
    def setup(self):
        self.dense = nn.Dense(WIDTH)

    def __call__(self, x, train=False):
        x = self.dense(x)
        return nn.remat(lambda model, y: model.dense(y))(self, x) if train else x


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        self.sow("losses", "size", x.sum(), reduce_fn=jnp.add, init_fn=float)
        return nn.Dense(WIDTH)(x)


boxed_init = nn.with_partitioning(nn.initializers.normal(), (None, "model"))


class Boxed(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(WIDTH, kernel_init=boxed_init)(x)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.RNN(nn.GRUCell(WIDTH))(x)


MODULES = {
    "dropout": Stack,
    "batch norm": functools.partial(Stack, NormBlock),
    "attention": functools.partial(Stack, AttentionBlock),
    "options": Graded,
    "repeated": Repeated,
    "repeated state": functools.partial(Repeated, NormBlock),
    "tied": Tied,
    "peering": Peering,
    "helper under remat": functools.partial(Stack, HelperUnderRemat),
    "handed on": Chained,
    "adopted": lambda: Holder(Holder(Block())),
    "own name": functools.partial(Stack, Named),
    "own parent": functools.partial(Stack, Nosy),
    "busy setup": functools.partial(Stack, BusySetup),
    "post init": functools.partial(Stack, Doubling),
    "child's state": Overseer,
    "scan": Scanned,
    "remat": functools.partial(Stack, nn.remat(Block, static_argnums=2)),
    "partly transformed": PartlyTransformed,
    "sow": functools.partial(Stack, Sowing),
    "boxed": functools.partial(Stack, Boxed),
    "rnn": Recurrent,
}
