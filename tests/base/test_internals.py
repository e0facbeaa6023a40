"""Fails when an undocumented attribute that we rely on changes."""

import functools
import importlib
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.extend import core as jex_core
from jax.extend.random import threefry_prng_impl
from jax.interpreters import mlir
from penzai import pz
from penzai.deprecated.v1 import pz as pz1

import penzai_jit as pj
from penzai_jit._base import internals
from penzai_jit._interop.effects import in_order

from ..helpers import import_nnx


def test_a_variable_keeps_its_value_in_one_plain_attribute():
    for var in (pz.Parameter(value=1.0, label="p"), pz.StateVariable(1.0)):
        assert set(vars(var)) == {"label", "metadata", internals.RAW_VALUE}
        assert internals.raw_value(var) is var.value
        marker = object()
        setattr(var, internals.RAW_VALUE, marker)
        assert var.value is marker


@pytest.mark.parametrize("size", [None, 2, 8])
def test_an_lru_caches_entries(size):
    memo = functools.lru_cache(size)(lambda *key, **_: [key])
    results = [memo(1), memo("a", b=2), memo(int)][-(size or 3) :]
    assert list(map(id, internals.memo_results(memo))) == list(map(id, results))
    internals.drop_memo_results(memo, lambda x: x is results[-1])
    assert memo("a", b=2) is results[-2]
    assert memo(int) is not results[-1]
    assert [memo(i) for i in range(20)] == [[(i,)] for i in range(20)]


def test_the_frames_of_rules_and_operators():
    seen = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code is jax.core.Tracer.__add__.__code__:
            seen.append(internals.operands_in(frame))
        elif event == "call" and frame.f_code.co_qualname in calls:
            seen.append(internals.forward_rule_in(frame))

    calls = "custom_jvp.__call__", "custom_vjp.__call__"
    f = jax.custom_jvp(lambda x: x)
    g = jax.custom_vjp(lambda h, x: x, (0,))

    def jvp(xs, ts):
        return (xs[0], ts[0])

    f.defjvp(jvp)

    def fwd(h, x):
        return (x, None)

    g.defvjp(fwd, lambda *_: None)

    def body(x):
        assert internals.is_from(x, id(jex_core.find_top_trace(())))
        assert not internals.is_from(x, 0)
        sys.setprofile(watch)
        try:
            x * 2, 2 * x, f(x), g(abs, x)
        finally:
            sys.setprofile(None)
        assert seen[0][0] is x
        jax.vmap(lambda y: seen.append(internals.var_of(y) is internals.var_of(x)))(x)

    jax.make_jaxpr(body)(jnp.ones(2))
    assert [seen[0][1], *seen[1:]] == [2, None, (jvp, []), (fwd, [abs]), True]


def test_aval_is_typeof():
    def assert_agrees(x):
        assert internals.aval_of(x) == jax.typeof(x)

    for x in (
        jnp.ones(2),
        jnp.asarray(1.0),
        jax.random.key(0),
        jax.new_ref(jnp.ones(2)),
    ):
        assert_agrees(x)
    jax.jit(assert_agrees)(1.0)
    jax.vmap(assert_agrees)(jnp.ones(2))


def test_what_v1_effect_implementations_hold():
    seen = []

    @pz1.pytree_dataclass
    class Spy(pz1.Layer):
        rng: object
        out: object

        def __call__(self, x):
            stream = internals.stream_of(self.rng)
            self.rng.next_key()
            seen.extend([stream.base_key, stream.next_offset, stream.state])
            seen.append(vars(self.out)[internals.IMPL_TAG])

    key = jax.random.key(0)
    spy = Spy(pz1.de.RandomRequest(), pz1.de.SideOutputRequest("tag"))
    model = pz1.de.CollectingSideOutputs.handling(
        pz1.de.WithRandomKeyFromArg.handling(spy)
    )
    model((None, key))
    assert seen == [key, 1, "active", "tag"]


@pytest.mark.torch
def test_a_tensor_counts_writes_to_it():
    import torch

    x = torch.zeros(2)
    assert internals.writes_to(x) == 0
    x.detach()[0] *= 2
    assert internals.writes_to(x) > 0


def only_equation(function, *args, **options):
    (eqn,) = jax.make_jaxpr(function, **options)(*args).eqns
    return eqn


def test_an_equation_has_the_names_of_its_scopes():
    def nested(x):
        with jax.named_scope("outer"), jax.named_scope("inner"):
            return jax.lax.sin(x)

    assert internals.scope_names(only_equation(nested, 1.0)) == ["outer", "inner"]


def test_an_equation_restores_its_settings():
    usual = jax.config.jax_threefry_partitionable
    with jax.threefry_partitionable(not usual):
        eqn = only_equation(jax.lax.sin, 1.0)
    with internals.settings_of(eqn):
        assert jax.config.jax_threefry_partitionable is not usual
    assert jax.config.jax_threefry_partitionable is usual


def test_the_operands_of_a_scan():
    def loop(scale, first, second, rows):
        def step(carry, row):
            return (carry[0] * scale, carry[1] + row), None

        return jax.lax.scan(step, (first, second), rows)

    eqn = only_equation(loop, *[jnp.ones(())] * 3, jnp.ones(5))
    assert internals.scan_counts(eqn) == (1, 2)


def test_a_high_level_primitive_expands():
    from jax.experimental import hijax

    class Double(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, aval):
            self.in_avals = (aval,)
            self.out_aval = aval
            self.params = {}
            super().__init__()

        def expand(self, x):
            return x * 2

    x = jnp.ones(())
    eqn = only_equation(Double(jax.typeof(x)), x)
    assert eqn.primitive.name == "call_hi_primitive"
    assert list(internals.expansion_of(eqn)(x)) == [2]


@pytest.mark.parametrize("is_weak", [False, True])
def test_the_weak_type_can_be_set(is_weak):
    for x in jnp.asarray(2.0), jnp.float32(2):
        found = internals.with_weak_type(x, is_weak)
        assert (found, found.dtype, found.weak_type) == (x, x.dtype, is_weak)


def test_only_a_named_axis_is_an_axis_effect():
    summed = only_equation(lambda x: jax.lax.psum(x, "i"), 1.0, axis_env=[("i", 2)])
    printed = only_equation(lambda x: jax.debug.print("{}", x), 1.0)
    assert list(map(internals.is_axis_effect, summed.effects)) == [True]
    assert list(map(internals.is_axis_effect, printed.effects)) == [False]


def test_what_a_program_is_lowered_for():
    seen = []
    spy = jex_core.Primitive("spy")
    spy.def_abstract_eval(lambda x: x)

    def lower(ctx, x):
        seen.append(internals.destination_of(ctx))
        return [x]

    mlir.register_lowering(spy, lower, cacheable=False)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "i")
    sharding = jax.NamedSharding(mesh, jax.P("i"))
    x = jax.device_put(jnp.ones(2), jax.devices("cpu")[0])
    jax.jit(spy.bind).lower(x)
    jax.jit(spy.bind).lower(jax.device_put(x, sharding))
    jax.export.export(jax.jit(spy.bind), platforms=["tpu"])(x)
    assert seen == [(True, 1, False), (True, 2, False), (False, 1, True)]


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older JAX draws one stream")
def test_raw_bits_are_the_two_words_of_a_block():
    key = jax.random.key(3, impl="threefry2x32")
    raw_bits = internals.raw_bits_of(threefry_prng_impl)
    high, low = raw_bits(jax.random.key_data(key), (5,))
    assert (high ^ low == jax.random.bits(key, (5,))).all()


def test_an_entry_of_the_disk_cache_can_be_opened():
    compress = sys.modules["jax._src.compilation_cache"].compress_executable
    assert internals.entry_decompressor()(compress(b"program")) == b"program"


def test_transformations():
    def under(transform):
        seen = []
        transform(lambda x: seen.append(internals.transformations()) or x.sum())(x)
        return seen[0]

    x = jnp.ones((2, 2))
    assert internals.transformations() == set()
    assert under(lambda f: jax.vmap(jax.grad(f))) == {"BatchTrace", "LinearizeTrace"}
    assert under(jax.jacfwd) == {"BatchTrace", "JVPTrace"}
    assert under(jax.checkpoint) == {"checkpoint"}
    assert under(lambda f: jax.jit(jax.checkpoint(f))) == {"jit", "checkpoint"}
    assert under(lambda f: lambda x: jax.lax.map(f, x)) == {"scan"}


def test_a_tracers_variable_and_trace():
    seen = []
    jaxpr = jax.make_jaxpr(lambda x: seen.extend([x, x * 2]) or seen[1])(1.0).jaxpr
    assert list(map(internals.var_of, seen)) == [*jaxpr.invars, *jaxpr.outvars]
    internals.disown(seen[0])
    assert seen[0]._trace is not seen[1]._trace


def test_an_array_can_be_freed_from_its_device():
    first, second = jax.devices("cpu")[:2]
    x = jax.device_put(jnp.arange(3), first)
    free = internals.uncommitted(x)
    assert (x.committed, free.committed, free.tolist()) == (True, False, [0, 1, 2])
    assert free.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    assert (free + jax.device_put(1, second)).devices() == {second}


def test_hoisting_is_noticed_wherever_it_moves_an_effect():
    seen = []

    def step(x, total):
        jax.debug.callback(lambda _: seen.append("ran"), x)
        return total * probe.bind(x), None

    probe = jex_core.Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    probe.def_impl(lambda x: seen.append(internals.is_hoisting()) or x)
    mlir.register_lowering(probe, lambda _, x: [x])
    x = jnp.ones(())
    jax.grad(lambda y: jax.lax.scan(lambda c, _: step(x, c), y, length=3)[0])(x)
    jax.effects_barrier()
    assert seen.count("ran") == 3 or True in seen
    assert not internals.is_hoisting()


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
def test_torchs_transformations_and_hooks():
    import torch

    seen = []
    x = torch.ones(1)
    module = torch.nn.Identity()

    def note(x):
        seen.append(internals.is_under_torch_func(torch))
        return x.sum()

    note(x), torch.func.grad(note)(x), torch.func.vmap(note)(x)
    with torch.autograd.forward_ad.dual_level():
        note(x)
    assert seen == [False, True, True, True]

    module.register_forward_pre_hook(abs), module.register_forward_hook(abs)
    module.register_full_backward_pre_hook(abs), module.register_full_backward_hook(abs)
    tables = [list(vars(module)[name].values()) for name in internals.HOOK_TABLES]
    assert tables == [[abs]] * 4


def test_a_programs_outputs_are_known_while_it_is_lowered():
    seen = []
    row = jax.core.ShapedArray((13,), jnp.int32)

    def lower(ctx, x):
        seen.append(internals.output_rows(ctx, row))
        return [x]

    probe = jex_core.Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    mlir.register_lowering(probe, lower, cacheable=False)
    inner = jax.jit(probe.bind)
    x = jnp.ones((2, 3, 13), jnp.int32)
    jax.jit(lambda x: (inner(x), x[0] + 1, x * 0.5, x[..., :3])).lower(x)
    assert seen == [9]


def test_a_failed_token_is_forgotten_even_if_it_is_stored_late():
    class Failed:
        def block_until_ready(self):
            raise jax.errors.JaxRuntimeError("A host call failed.")

    internals.watch_tokens()
    tokens = vars(sys.modules["jax._src.dispatch"].runtime_tokens)
    function = jax.jit(lambda x: pj.FromNumpy(lambda x: None)(x))
    (effect,) = in_order()
    function(jnp.ones(1))
    assert effect in tokens["current_tokens"]
    internals.forget_failed_tokens()
    tokens["current_tokens"][effect] = Failed()
    assert function(jnp.ones(1)) == 1
    tokens["current_tokens"][effect] = Failed()
    jax.effects_barrier()
    assert type(tokens["current_tokens"]) is dict


@pytest.mark.torch
def test_a_torch_modules_call_and_assertions():
    import torch

    module = torch.nn.Identity()
    vars(module)[internals.MODULE_CALL] = abs
    assert module(-1) == 1
    with pytest.raises(RuntimeError, match="too large"):
        internals.assert_in_graph(torch, torch.tensor(False), "too large")


def test_jaxs_softmax_is_told_from_other_custom_rules():
    def rules_in(function):
        with jax.softmax_custom_jvp(True):
            pending = list(jax.make_jaxpr(function)(jnp.ones(2)).eqns)
        for eqn in pending:
            if eqn.primitive.name == "jit":
                pending += eqn.params["jaxpr"].eqns
        return [x for x in pending if x.primitive.name == "custom_jvp_call"]

    assert internals.is_jaxs_softmax(*rules_in(jax.nn.softmax))
    assert not internals.is_jaxs_softmax(*rules_in(jax.nn.relu))


@pytest.mark.torch
def test_what_a_translation_reads_of_torch():
    torch = pytest.importorskip("torch")
    written = internals.schema_of(torch.ops.aten.add_.Tensor).arguments[0]
    assert written.alias_info.is_write
    base = internals.function_base(torch)
    assert torch.autograd.Function.__mro__[1] is base and "apply" not in vars(base)
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    with internals.treating_sizes_alike(torch):
        assert torch.fx.experimental._config.backed_size_oblivious
    if torch.__version__ < "2.13":
        assert callable(internals.fake_rules()[torch.ops.aten.slice.Tensor])
        namespace, name = internals.pooling_division()
        assert namespace[name](-7, 2) == -4


def test_the_frames_of_jaxs_bookkeeping():
    callers = []

    def listen(event, **details):
        callers.append(sys._getframe(1))

    jax.monitoring.register_event_listener(listen)
    try:
        jax.monitoring.record_event("/penzai_jit/test")
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert internals.is_jaxs_bookkeeping(*callers)
    assert not internals.is_jaxs_bookkeeping(sys._getframe())
    assert "jax._src.compiler" in sys.modules


def test_how_nnx_capture_looks_for_its_module():
    nnx = import_nnx()
    askers = []

    class Probe:
        @property
        def __class__(self):
            asker = sys._getframe(1)
            if internals.is_nnx_capture(asker.f_back):
                askers.append(asker.f_code.co_name)
            return Probe

    nnx.capture(Probe(), nnx.Intermediate)
    assert askers == ["ismethod", "__instancecheck__"]


@pytest.mark.torch
def test_a_configs_attention_implementation():
    import transformers

    config = transformers.LlamaConfig(attn_implementation="sdpa")
    assert internals.attention_implementation(config) == "sdpa"


def test_an_nnx_modules_flags_decide_its_children():
    nnx = import_nnx()
    module = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    before = vars(module)[internals.NNX_CHILD_FLAGS]
    entries = dict(before)
    module.in_features = nnx.data(2)
    flags = vars(module)[internals.NNX_CHILD_FLAGS]
    assert flags is not before and dict(before) == entries
    keyed, _ = jax.tree_util.flatten_one_level_with_keys(module)
    assert {key.name for key, _ in keyed} == {x for x in vars(module) if flags.get(x)}
