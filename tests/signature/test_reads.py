"""A change to what a trace did not read costs nothing. One to what it read is seen."""

import argparse
import ast
import collections
import copy
import dataclasses
import enum
import functools
import importlib
import operator
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._signature import foreign_state, stamps

from ..helpers import Apply, check, check_often, import_nnx, linear, ones, vector
from .test_staleness import assert_follows


class Run:
    def __init__(self, alpha, results, step):
        self.alpha, self.results, self.step = alpha, results, step

    def scale(self, x):
        return x * self.alpha


@dataclasses.dataclass
class Settings:
    alpha: float
    results: list
    step: int


class Slotted:
    __slots__ = ("alpha", "results", "step")
    __init__ = Run.__init__


class Holder(eqx.Module):
    run: object = eqx.field(static=True)

    def __call__(self, x):
        return x * self.run.alpha


def scaled(x, run):
    return x * run.alpha


def in_nnx(run):
    nnx = import_nnx()

    class Module(nnx.Module):
        def __init__(self):
            self.run, self.linear = run, nnx.Linear(4, 4, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.linear(x) * self.run.alpha

    return (Module(),)


def aliased(run):
    def body(x):
        own = run
        return x * own.alpha

    return (body,)


REACHES = {
    "closure": lambda run: (lambda x: x * run.alpha,),
    "alias": aliased,
    "argument": lambda run: (scaled, run),
    "helper": lambda run: (lambda x: scaled(x, run),),
    "field": lambda run: (Holder(run),),
    "blocks": lambda run: (pz.nn.Sequential([Holder(run)] * 3),),
    "leaf": lambda run: (Apply(lambda x, own, _: x * own.alpha, run),),
    "in a dict": lambda run: (lambda x, t={"r": run}: x * t["r"].alpha,),
    "nnx": in_nnx,
}


@pytest.mark.parametrize(
    "cls", [Run, Settings, Slotted, types.SimpleNamespace, argparse.Namespace]
)
@pytest.mark.parametrize("reach", REACHES)
def test_an_attribute_that_is_not_read(reach, cls):
    run = cls(alpha=2, results=[], step=0)
    body, *args = REACHES[reach](run)
    jitted = pj.Jitted(body)
    jitted(ones(), *args)
    with pj.config(on_retrace="raise"):
        for _ in range(6):
            run.results.append(jitted(ones(), *args))
            run.step += 1
    assert_follows(jitted, lambda: setattr(run, "alpha", 3), ones(), *args)


@pytest.mark.parametrize(
    "read",
    [
        lambda run: getattr(run, "".join(["st", "ep"])),
        lambda run: sum(v for v in vars(run).values() if type(v) is int),
        lambda run: len(run.__dict__) + list(run.__dict__.values())[-1],
        lambda run: dataclasses.astuple(run)[-1],
        lambda run: operator.attrgetter("step")(run),
        lambda run: int("{0.step}".format(run)),  # noqa: UP030, UP032
        lambda run: int(f"{run}"[-2]),
        lambda run: int(repr(run)[-2]),
        lambda run: int(run == Settings(2, [], 0)),
        lambda run: copy.copy(run),
        lambda run: dataclasses.replace(run, alpha=1),
        lambda run: (own := run).alpha + own.step,
    ],
)
@pytest.mark.parametrize("in_closure", [False, True])
def test_an_attribute_that_is_read_without_its_name(read, in_closure):
    run = Settings(2, [], 0)
    given = (lambda x: read(run), 0) if in_closure else (read, run)
    assert_follows(pj.Jitted(given[0]), lambda: setattr(run, "step", 5), given[1])


@pytest.mark.parametrize(
    "read",
    [
        lambda a, b: int(a == b),
        lambda a, b: int(a in [b]),
        lambda a, b: f"{a}",
        lambda a, b: "%s" % a,  # noqa: UP031
        lambda a, b: "{}".format(a),  # noqa: UP032
    ],
)
def test_a_namespace_that_is_read_in_c(read):
    a, b = types.SimpleNamespace(k=1), types.SimpleNamespace(k=1)
    assert_follows(pj.Jitted(read), lambda: setattr(a, "k", 2), a, b)


def test_an_object_with_two_names():
    first = second = {"a": 1, "b": 2, "c": 3}
    jitted = pj.Jitted(lambda x: x * first["a"] + second["b"])
    assert_follows(jitted, lambda: first.update(b=5))
    assert_follows(jitted, lambda: first.update(a=5))


def test_an_attribute_or_a_key_that_appears():
    run, table = Run(2, [], 0), {}
    jitted = pj.Jitted(lambda x: x + hasattr(run, "extra") + table.get("extra", 0))
    assert_follows(jitted, lambda: setattr(run, "extra", 1))
    assert_follows(jitted, lambda: table.update(extra=4))
    assert_follows(jitted, lambda: delattr(run, "extra"))


def test_a_users_object_that_a_stock_layer_reads():
    class Table:
        vocabulary_axis = "v"

    table = Table()
    table.embeddings = pz.ParameterValue("e", pz.nx.arange("v", 3) * 1.0)
    layers = [pz.nn.EmbeddingLookup(table), pz.nn.Elementwise(lambda x: x + 1)]
    other = pz.ParameterValue("e", pz.nx.arange("v", 3) * 2.0)
    jitted, x = pj.Jitted(pz.nn.Sequential(layers)), pz.nx.arange("seq", 2)
    assert_follows(jitted, lambda: setattr(table, "embeddings", other), x)


DATA = {"gain": 2.0, "images": np.zeros(10 << 20, np.uint8), "seen": []}


def test_one_entry_of_a_large_dict(monkeypatch):
    jitted = pj.Jitted(lambda x: x * DATA["gain"] * DATA.get("other", 1))
    jitted(ones())
    with monkeypatch.context() as patch, pj.config(on_retrace="raise"):
        patch.setattr(stamps.Buffer, "of", None)  # Nothing is hashed.
        DATA["seen"].append(1), DATA["images"].fill(1)
        check_often(jitted, ones())
    assert_follows(jitted, lambda: monkeypatch.setitem(DATA, "gain", 3.0))


def test_a_large_array_that_is_hashed_on_every_call_gets_one_warning():
    jitted = pj.Jitted(lambda x, name: x * DATA[name])
    with pytest.warns(UserWarning, match="global DATA.* 10 MB.*\n.*asarray") as caught:
        for size in (2, 2, 3):
            check(jitted, jnp.ones(size), "gain")
    assert len(caught) == 1


CALLS, LOG = 0, []


def writers():
    """Each is a function that only writes, and one that reads how often it has."""
    count, cell, table, run = 0, [0], collections.Counter(), Run(1, [], 0)
    lists, array, key = collections.defaultdict(list), np.zeros(1), "k"

    class Counted:
        calls = 0

    def a_global():
        global CALLS
        CALLS += 1

    def a_cell():
        nonlocal count
        count += 1

    def an_item():
        cell[0] += 1

    def a_key():
        table[key] += 1

    def an_element():
        array[0] += 1

    def an_attribute():
        run.step += 1

    def a_class():
        Counted.calls += 1

    globals().update(CALLS=0, LOG=[])
    return [
        (a_global, lambda: CALLS),
        (a_cell, lambda: count),
        (an_item, lambda: cell[0]),
        (a_key, lambda: table["k"]),
        (an_element, lambda: array[0]),
        (an_attribute, lambda: run.step),
        (a_class, lambda: Counted.calls),
        (lambda: LOG.append(1), lambda: len(LOG)),
        (lambda: run.results.append(run.alpha), lambda: len(run.results)),
        (lambda: lists[key].append(1), lambda: len(lists["k"])),
    ]


@pytest.mark.parametrize("which", range(len(writers())))
def test_a_write_alone_happens_while_tracing(which):
    write, read = writers()[which]
    jitted = pj.Jitted(lambda x: write() or jnp.log(x))
    for size in (2, 3, 2, 3, 2):
        jitted(jnp.ones(size))
    assert read() == 2


def test_a_layer_that_appends_to_its_own_static_list():
    class Logged(eqx.Module):
        log: list = eqx.field(static=True)

        def __call__(self, x):
            self.log.append(x.shape)
            return jnp.log(x)

    jitted = pj.Jitted(pz.nn.Sequential([Logged(log := [])] * 3))
    for _ in range(4):
        jitted(ones())
    assert log == [(4,)] * 3


def test_blocks_that_set_a_flag_which_the_parent_clears():
    flags = types.SimpleNamespace(ran=True)

    class Block(eqx.Module):
        def __call__(self, x):
            flags.ran = True
            return x

    def parent(x, blocks, _):
        seen = [blocks[0](x), blocks[1](x)]
        flags.ran = False
        return seen, blocks[2](x), flags.ran

    assert pj.Jitted(Apply(parent, [Block()] * 3))(ones())[2] is True


def test_an_enum_member_a_partial_and_a_metaclass():
    class Mode(enum.Enum):
        FAST = 1

    class Meta(type):
        scale = 2

    class Plain(metaclass=Meta):
        pass

    partial = functools.partial(abs)
    partial.scale = Mode.FAST.scale = 2
    for given, owner in [(Mode.FAST, Mode.FAST), (partial, partial), (Plain, Meta)]:
        change = functools.partial(setattr, owner, "scale", 3)
        assert_follows(
            pj.Jitted(Apply(lambda x, _, k: x * k.scale, None, given)), change
        )
    jitted = pj.Jitted(lambda x: x * Mode.FAST.scale)
    assert_follows(jitted, lambda: setattr(Mode.FAST, "scale", 4))


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
@pytest.mark.parametrize(
    "view",
    [
        lambda d: functools.partial(sum, d.values()),
        lambda d: functools.partial(sum, d.keys()),
        lambda d: functools.partial(lambda items: sum(map(sum, items)), d.items()),
        lambda d: d.__len__,
        lambda d: functools.partial(len, types.MappingProxyType(d)),
    ],
)
def test_a_view_of_a_dict(view, cls):
    table = cls({1: 2})
    jitted = pj.Jitted(Apply(lambda x, _, read: x * read(), None, view(table)))
    assert_follows(jitted, lambda: table.update({3: 4}))


def test_a_frozen_field_that_is_set_all_the_same():
    layer = Holder(Run(2, [], 0))
    change = functools.partial(object.__setattr__, layer, "run", Run(3, [], 0))
    assert_follows(pj.Jitted(pz.nn.Sequential([layer])), change)

    norm = eqx.nn.LayerNorm(4)
    step = pj.Jitted(lambda layer, x: object.__setattr__(layer, "bias", x))
    assert_follows(pj.Jitted(norm), lambda: step(norm, ones()))


@pytest.mark.parametrize("regions", ["auto", None])
def test_a_field_of_a_librarys_frozen_layer_that_is_set_between_calls(regions):
    def follows(layer, owner, name, value, x):
        jitted = pj.Jitted(pz.nn.Sequential([layer, layer]), regions=regions)
        assert_follows(jitted, lambda: object.__setattr__(owner, name, value), x)

    rescale = pz.nn.ConstantRescale(2)
    follows(rescale, rescale, "by", 3, ones())
    activation = pz.nn.Elementwise(jnp.sin)
    follows(pz.nn.Residual(activation), activation, "fn", jnp.cos, vector())
    frozen = pz.freeze_params(linear())
    weights = frozen.sublayers[0].weights
    follows(frozen, weights, "value", weights.value * 2, vector())
    follows(frozen, weights.value, "data_array", jnp.eye(4), vector())
    norm = eqx.nn.LayerNorm(4)
    follows(norm, norm, "bias", jnp.ones(4), ones())
    follows(norm, norm, "use_bias", False, ones())


def test_a_cache_that_is_cleared_after_what_it_reads_has_changed():
    rates = [2]
    rate = functools.cache(lambda: rates[0])
    jitted = pj.Jitted(lambda x: x * rate())
    check(jitted, ones())
    rates[0] = 3
    assert_follows(jitted, rate.cache_clear)


def test_an_object_that_a_cache_returns():
    config = functools.cache(lambda name: Run(2, [], 0))
    jitted = pj.Jitted(lambda x: x * config("a").alpha)
    assert_follows(jitted, lambda: setattr(config("a"), "alpha", 3))


def test_code_whose_parts_all_have_one_position():
    """pytest rewrites an `assert` so, and so do other tools that generate code."""
    table, key = {"a": 2, "b": 3}, ["a"]
    tree = ast.parse("def body(x): return x * table[key[0]]")
    for node in ast.walk(tree):
        node.lineno, node.end_lineno, node.col_offset, node.end_col_offset = 1, 1, 0, 9
    exec(
        compile(tree, "generated", "exec"),
        namespace := {"table": table, "key": key, "__name__": "generated"},
    )
    assert_follows(pj.Jitted(namespace["body"]), lambda: key.insert(0, "b"))


def test_a_setting_of_an_installed_library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_tools.py").write_text(
        "GAIN, OPTIONS, _uses = 2, {'shift': 0}, 0\n"
        "def finish(x): return x\n"
        "def apply(x):\n"
        "    global _uses\n"
        "    _uses = _uses + 1\n"
        "    return finish(x * GAIN + OPTIONS['shift'])\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "installed_tools", raising=False)
    tools = importlib.import_module("installed_tools")
    jitted = pj.Jitted(lambda x: tools.apply(x))
    assert_follows(jitted, lambda: setattr(tools, "GAIN", 3))
    assert_follows(jitted, lambda: tools.OPTIONS.update(shift=1))
    assert_follows(jitted, lambda: setattr(tools, "finish", lambda x: -x))


def test_a_function_that_is_called_directly_and_as_a_callback():
    scale = [2]

    def times(x):
        return x * scale[0]

    jitted = pj.Jitted(lambda x: times(x) + jax.pure_callback(times, x, x))
    assert_follows(jitted, lambda: scale.insert(0, 3))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("size", "change"),
    [
        (4, lambda t: t.add_(1)),
        (4, lambda t: t.data.mul_(2)),
        (4, lambda t: t.numpy().fill(5)),
        (100_000, lambda t: t[:2].add_(1)),
        (100_000, lambda t: setattr(t, "data", t * 2)),
    ],
)
@pytest.mark.parametrize("place", ["closure", "field", "module"])
def test_a_torch_tensor_that_is_changed_in_place(place, size, change):
    import torch

    tensor, module = torch.ones(size), torch.nn.Module()
    module.register_buffer("weight", tensor)
    body = {
        "closure": lambda x: x * tensor[0].item(),
        "field": Apply(lambda x, t, _: x * jnp.asarray(t[:4].numpy()), tensor),
        "module": lambda x: x * float(module.weight[0]),
    }[place]
    assert_follows(pj.Jitted(body), lambda: change(tensor))


def fused_step(weight):
    import torch

    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.5, fused=True).step()


@pytest.mark.torch
@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda weight: weight.data[-1, -1].mul_(2),
        lambda weight: weight.detach().numpy().fill(5),
    ],
)
@pytest.mark.parametrize("place", ["closure", "subclass", "view", "deep module"])
def test_a_write_to_a_large_tensor_that_torch_does_not_count(place, change):
    import torch

    class Tagged(torch.nn.Parameter):
        pass

    cls = Tagged if place == "subclass" else torch.nn.Parameter
    weight = cls(torch.ones(200, 200))
    read = weight.detach().T[100:, 150:] if place == "view" else weight
    module = torch.nn.ParameterList([weight])
    for _ in range(7):
        module = torch.nn.Sequential(module)

    def from_module(x):
        return x * module[0][0][0][0][0][0][0][0][-1, -1].item()

    body = from_module if place == "deep module" else lambda x: x * read[-1, -1].item()
    assert_follows(pj.Jitted(body), lambda: change(weight))


@pytest.mark.torch
def test_a_sparse_tensor_and_a_gradient():
    import torch

    sparse = torch.eye(3).to_sparse()
    jitted = pj.Jitted(lambda x: x * sparse.sum().item())
    assert_follows(jitted, lambda: sparse.values().numpy().fill(2))

    weight = torch.ones(3, requires_grad=True)
    weight.sum().backward()
    jitted = pj.Jitted(lambda x: x * weight.grad[0].item())
    assert_follows(jitted, lambda: weight.sum().backward())
    assert_follows(jitted, lambda: setattr(weight, "grad", torch.zeros(3)))


@pytest.mark.torch
def test_a_large_tensor_is_hashed_in_chunks_with_one_warning(monkeypatch):
    import torch

    monkeypatch.setattr(foreign_state, "_CHUNK_BYTES", 3 << 20)
    table = torch.zeros(10 << 20, dtype=torch.uint8)
    jitted = pj.Jitted(lambda x: x * int(table[-1]))
    with pytest.warns(UserWarning, match="table.* 10 MB.*\n.*pj.convert") as caught:
        assert_follows(jitted, lambda: table.data[-1].fill_(2))
    assert len(caught) == 1

    converted = pj.convert(table, "jax")
    check(pj.Jitted(lambda x: x * converted[-1]), ones())


def test_a_pandas_table_that_is_changed_in_place():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"gain": [1.0, 2.0], "notes": [["a"], None]})
    series = pandas.Series([1.0, 2.0])
    jitted = pj.Jitted(lambda x: x * float(table["gain"].sum() * series.sum()))
    assert_follows(jitted, lambda: operator.setitem(table.loc, (0, "gain"), 5.0))
    assert_follows(jitted, lambda: operator.setitem(table, "gain", [7.0, 8.0]))
    assert_follows(jitted, lambda: operator.setitem(series, 0, 4.0))
    assert not pj.explain(jitted, (ones(),)).will_trace
