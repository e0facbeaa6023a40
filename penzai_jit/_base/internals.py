"""Every undocumented attribute of another library that we read. Tests pin each."""

import contextlib
import copy
import functools
import gc
import math
import operator
import os
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import core as jex_core
from jax.extend.core import primitives
from jax.interpreters import mlir

from .aliases import Aval, Eqn

# `var.value = x` maps `jnp.asarray` over `x`, which costs more than a small model's
# decode step once a KV cache has a few dozen variables.
RAW_VALUE = "_raw_value"
raw_value = operator.attrgetter(RAW_VALUE)

# Equal to `jax.typeof(x)` and over ten times faster. It runs once per weight per call.
aval_of = operator.attrgetter("aval")

# A V1 `RandomEffectImpl` only offers `next_key`. Its stream lets a program derive the
# keys itself, however many it turns out to need, in place of one eager call per key.
stream_of = operator.attrgetter("_stream")

# The only place where a V1 `SideOutputEffectImpl` has its tag, which reports show.
IMPL_TAG = "_tag"

# How often a tensor was changed in place. Its values do not always tell, and a module
# that never writes to its parameters can be lent JAX's arrays in place of copies.
writes_to = operator.attrgetter("_version")

# Where a torch module keeps the hooks that a call runs, which a trial run must spare.
HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)

# Which attention function a transformers model calls. It has a setter, and no getter.
attention_implementation = operator.attrgetter("_attn_implementation")

# What a torch module's `__call__` runs. It also runs torch's global hooks.
MODULE_CALL = "_call_impl"

# The only place that says which arguments an ATen operation writes to.
schema_of = operator.attrgetter("_schema")

# `nnx.tabulate` sets this on each module, and reads it when the module is called.
NNX_TABLE_ID = "_nnx_tabulate_id"

# The immutable mapping that decides, with their names, which attributes of an NNX
# module are children. Asking NNX for each module would take a tenth of an edit's time.
NNX_CHILD_FLAGS = "_pytree__nodes"

# Both words of a threefry block. JAX 0.12 draws several streams at once from them.
raw_bits_of = operator.attrgetter("raw_bits")


def scope_names(eqn: Eqn) -> list[str]:
    """The `jax.named_scope`s around an equation, the innermost last."""
    return [scope.name for scope in eqn.source_info.name_stack.stack]


def settings_of(eqn: Eqn) -> contextlib.AbstractContextManager[object]:
    """Restores the settings, such as the mesh, that an equation was traced under."""
    return eqn.ctx.manager


def scan_counts(eqn: Eqn) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many after those are carried."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    fixed, carried, _ = map(len, eqn.params["ft_in"].unpack())  # JAX 0.11 and later.
    return fixed, carried


def is_jaxs_softmax(eqn: Eqn) -> bool:
    """Whether a `custom_jvp_call` is that of `jax.nn.softmax`, as from JAX 0.12 on."""
    info = eqn.params["call_jaxpr"].jaxpr.debug_info
    is_jaxs = str(info.func_filename).startswith(jax.__path__[0] + os.sep)
    return is_jaxs and info.func_name == "_softmax"


def expansion_of(eqn: Eqn) -> Callable[..., object]:
    """What one of JAX's high-level primitives computes, in ordinary ones."""
    return functools.partial(eqn.primitive.to_lojax, **eqn.params)


def with_weak_type(x: jax.Array, is_weak: bool) -> jax.Array:
    """JAX has no function that sets the weak type of an array."""
    return primitives.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=is_weak, sharding=None
    )


def uncommitted(x: Any) -> jax.Array:
    """The same buffer, free to move. DLPack commits, and only the host undoes that."""
    return type(x)(x.aval, x.sharding, x._arrays, committed=False)


def is_hoisting() -> bool:
    """Whether JAX 0.10 is moving what a differentiated `scan` repeats out of it.

    It moves effects too, so that they happen once.
    """
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "_scan_known_hoisting" for frame, _ in frames)


def is_under_torch_func(torch: types.ModuleType) -> bool:
    """Whether a transformation of `torch.func` or forward-mode autograd is active."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_axis_effect(effect: jex_core.Effect) -> bool:
    """Whether an effect only says that a named axis of `vmap` or a mesh is used."""
    return "NamedAxis" in type(effect).__name__


def transformations(inside: int | None = None) -> set[str]:
    """The transformations that this thread is under: "jit", "scan", "BatchTrace" etc.

    With the id of a trace, only those that were entered `inside` it.
    """
    trace: object = jex_core.find_top_trace(())
    names = set()
    while id(trace) != inside:
        class_name = type(trace).__name__
        if class_name == "EvalTrace":
            break
        info = getattr(getattr(trace, "frame", None), "debug_info", None)
        purpose = getattr(info, "traced_for", class_name)
        names.add("checkpoint" if "remat" in purpose else purpose)
        trace = getattr(trace, "parent_trace", None)
        if trace is None:
            break
    return names


def var_of(tracer: object) -> jex_core.Var | None:
    """The variable that a tracer stands for in the jaxpr that is being traced.

    For one of `vmap`, it is the variable of the whole batch.
    """
    while isinstance(tracer, jax.core.Tracer):
        tracer = getattr(tracer, "val", None)
    return tracer if isinstance(tracer, jex_core.Var) else None


def is_from(tracer: jax.core.Tracer, trace_id: int) -> bool:
    """Whether a tracer belongs to the trace with this id, or to one inside it."""
    trace = tracer._trace
    while trace is not None and id(trace) != trace_id:
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def forward_rule_in(frame: types.FrameType) -> object:
    """In a call of a `custom_jvp` or `custom_vjp`, the rule that eager JAX runs now.

    With it come the arguments that are functions, which the rule may call.
    """
    function = frame.f_locals["self"]
    args = frame.f_locals["args"]
    is_jvp = isinstance(function, jax.custom_jvp)
    rule = getattr(function, "jvp" if is_jvp else "fwd", None)
    callables = [x for x in args if callable(x) and not isinstance(x, jax.core.Tracer)]
    return rule, callables


def operands_in(frame: types.FrameType) -> tuple[object, object] | None:
    """In a tracer's binary operator, both operands, unless it is on the right.

    A tracer has no `__iadd__`, so only its caller's frame shows an update in place.
    """
    name = frame.f_locals["name"]
    args = frame.f_locals["args"]
    is_reflected = name.startswith("r") and name != "rshift"
    if is_reflected or len(args) != 1:
        return None
    return frame.f_locals["self"], args[0]


def error_behind(error: BaseException) -> BaseException | None:
    """The error that JAX was passing on, if its traceback filter raised this one.

    The filter fails on a frame without a line number. A signal handler's exception has
    one when the signal arrives at the end of a loop's body.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_from_filter = frames and frames[-1].f_code.co_name == "filter_traceback"
    return error.__context__ if is_from_filter and type(error) is TypeError else None


def _memo_entries(
    memo: Any,
) -> tuple[dict[object, object], list[tuple[object, object]]]:
    """An `lru_cache`'s table, and its entries, which only the collector can list."""
    parts = gc.get_referents(memo)
    end = next(i for i in reversed(range(len(parts))) if parts[i] is memo.__wrapped__)
    table = next(x for x in reversed(parts[:end]) if type(x) is dict)
    if memo.cache_info().maxsize is None:
        return table, list(table.copy().items())
    # A bounded cache's table holds links. For each the collector lists three objects,
    # of which the second is the key and the third is the result.
    key_ids = set(map(id, list(table)))
    entries = [
        (parts[index], parts[index + 1])
        for index in range(1, end - 1, 3)
        if id(parts[index]) in key_ids
    ]
    return table, entries


def memo_results(memo: object) -> list[object]:
    """The results that an `lru_cache` holds."""
    _, entries = _memo_entries(memo)
    return [result for _, result in entries]


def drop_memo_results(memo: object, is_unwanted: Callable[[object], bool]) -> None:
    """Removes some entries of an `lru_cache`, which itself can only remove all."""
    table, entries = _memo_entries(memo)
    for key, result in entries:
        if is_unwanted(result):
            table.pop(key, None)


def disown(tracer: jax.core.Tracer) -> None:
    """Parts a dead tracer from its trace, or JAX 0.12 refuses a rule that holds it."""
    tracer._trace = copy.copy(tracer._trace)


def entry_decompressor() -> Callable[[bytes], bytes] | None:
    """What opens an entry of the disk cache, or None if JAX has moved it.

    JAX picks the codec by what is installed, and has no public way to read an entry.
    """
    module = sys.modules.get("jax._src.compilation_cache")
    return getattr(module, "decompress_executable", None)


class Destination(NamedTuple):
    """What a program is being lowered for."""

    is_cpu: bool
    device_count: int
    is_export: bool


def destination_of(ctx: mlir.LoweringRuleContext) -> Destination:
    module = ctx.module_context
    return Destination(
        is_cpu=tuple(module.platforms) == ("cpu",),
        device_count=getattr(module.axis_context, "num_devices", 1),
        is_export=module.lowering_parameters.for_export,
    )


def output_rows(ctx: mlir.LoweringRuleContext, row: Aval) -> int:
    """How many rows of this integer type the program's outputs have room for."""
    main: Any = ctx.module_context.module.body.operations[0]
    ending = f"{row.shape[0]}xi{8 * row.dtype.itemsize}>"
    shapes = (x.shape for x in main.type.results if str(x).endswith(ending))
    return sum(math.prod(shape[:-1]) for shape in shapes if shape[-1] == row.shape[0])


_Function = TypeVar("_Function", bound=Callable[..., object])
_Tokens = dict[jex_core.Effect, object]
_token_tables = weakref.WeakKeyDictionary[threading.Thread, dict[str, _Tokens]]()


def watch_tokens() -> None:
    """Lets `forget_failed_tokens` reach this thread's tokens, from any thread."""
    tokens = sys.modules["jax._src.dispatch"].runtime_tokens
    _token_tables[threading.current_thread()] = vars(tokens)


def forget_failed_tokens() -> None:
    """After a failure, JAX would fail each later program that has the same effect.

    A host call may fail before JAX has stored its program's token, as it does on a GPU.
    So the tokens are checked when they are read, until a barrier replaces the table.
    """
    for table in list(_token_tables.values()):
        table["current_tokens"] = _CheckedTokens(table["current_tokens"])


class _CheckedTokens(dict[jex_core.Effect, Any]):
    """JAX's table of tokens, which drops the failed ones of our own effects."""

    def get(self, effect: jex_core.Effect, default: object = None, /) -> Any:
        self._drop_failed()
        return super().get(effect, default)

    def values(self) -> Any:
        self._drop_failed()
        return super().values()

    def items(self) -> Any:
        self._drop_failed()
        return super().items()

    def _drop_failed(self) -> None:
        for effect, token in list(super().items()):
            if type(effect).__module__.startswith("penzai_jit"):
                try:
                    token.block_until_ready()
                except jax.errors.JaxRuntimeError:
                    del self[effect]


def constant_for_dynamo(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, whose imports take a second."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def assert_in_graph(torch: types.ModuleType, condition: object, message: str) -> None:
    """A check of a tensor's value that `torch.compile` and `torch.export` keep."""
    torch._assert_async(condition, message)


def function_base(torch: types.ModuleType) -> type:
    """The class whose `apply` every `torch.autograd.Function` calls through `super()`.

    torch's export drops such a function's `backward`, and has no hook for its calls.
    """
    return torch.autograd.function._SingleLevelFunction


def treating_sizes_alike(
    torch: types.ModuleType,
) -> contextlib.AbstractContextManager[object]:
    """By default an export assumes without a record that no size is 1."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=True)


def fake_rules() -> dict[object, Callable[..., object]]:
    """The functions that give an export the shapes of some operations' results.

    The rule for a slice fails in torch 2.10, and no public call replaces one.
    """
    return sys.modules["torch._subclasses.fake_impls"].op_implementations_dict


def pooling_division() -> tuple[dict[str, object], str]:
    """The namespace and the name of the function by which pooling divides a size."""
    return vars(sys.modules["torch._meta_registrations"]), "div_rtn"


def mismatched_trees(frame: types.FrameType) -> tuple[object, object] | None:
    """If a frame is wording JAX's error for two trees' different nodes, those nodes."""
    if frame.f_globals.get("__name__") != "jax._src.tree_util":
        return None
    return frame.f_locals.get("prefix_tree"), frame.f_locals.get("full_tree")


def is_jaxs_bookkeeping(frame: types.FrameType) -> bool:
    """Whether a frame is of JAX's compiler, or calls a `jax.monitoring` listener."""
    return frame.f_globals.get("__name__") in (
        "jax._src.compiler",
        "jax._src.monitoring",
    )


def is_nnx_capture(frame: types.FrameType | None) -> bool:
    """Whether a frame is that of `nnx.capture`, as it looks for its function's module.

    It asks `inspect.ismethod` and reads `__self__`, or else asks `isinstance`. If all
    that fails, it takes the first argument for the module, and captures nothing.
    """
    capture = getattr(sys.modules.get("flax.nnx"), "capture", None)
    return bool(frame and capture and frame.f_code is capture.__code__)
