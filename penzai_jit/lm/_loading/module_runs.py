"""Runs a copy of a transformers model in float32, and records what its modules give."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..._base.errors import require
from ..._base.internals import attention_implementation
from .._checkpoints.modules import Module, package_of
from .module_copies import light_copy

if TYPE_CHECKING:
    from torch import Tensor

_ROUTER = re.compile(
    r"\.(mlp\.gate|mlp\.router|router\.proj)$"
)  # After a block's path.


class Run(NamedTuple):
    """What a model computed for one text. Each array has a row for each token.

    Attributes:
        blocks: The paths of the blocks.
        streams: The input of each block, and then the output of the last.
        result: The logits, or for a model without a head the final norm's output.
        has_head: Which of those it is.
        router_logits: For each block with experts, by its path.
        outputs: What each module first returned, by its path, in the order in which
            they finished. It is empty unless it was asked for.
    """

    blocks: list[str]
    streams: list[np.ndarray]
    result: np.ndarray
    has_head: bool
    router_logits: dict[str, np.ndarray]
    outputs: dict[str, list[np.ndarray]]


def run_copy(
    model: Module, fresh: Module, ids: np.ndarray, *, keep_outputs: bool = False
) -> Run:
    """Runs a copy without dropout, on the CPU, whatever the model's type and device.

    Args:
        model: The model, which stays as it is.
        fresh: One that was just built from its config, for buffers without rounding.
        ids: The tokens of one text.
        keep_outputs: Whether to record every module's output.
    """
    torch = require("torch", "torch")
    model = light_copy(model).eval()
    _use_plain_kernels(model)
    _widen_buffers(model, fresh)
    blocks = _blocks_of(model)
    for part in _parts(model, blocks):
        _widen_during_calls(part)
    paths = {module: path for path, module in model.named_modules()}
    inputs: list[np.ndarray] = []
    block_outputs: list[np.ndarray] = []
    router_logits: dict[str, np.ndarray] = {}
    outputs: dict[str, list[np.ndarray]] = {}

    def keep_output(module: Module, _: object, output: object) -> None:
        outputs.setdefault(paths[module], [*map(_as_array, _tensors_in(output))])

    def keep_routing(router: Module, args: Sequence["Tensor"]) -> None:
        block = _ROUTER.sub("", paths[router])
        bias = getattr(router, "bias", None)
        logits = torch.nn.functional.linear(args[0], router.weight, bias)
        router_logits[block] = _as_array(logits)

    def keep_input(_: Module, args: Sequence["Tensor"]) -> None:
        inputs.append(_as_array(args[0]))

    def keep_block_output(_: Module, args: object, output: object) -> None:
        block_outputs[:] = [_as_array(_tensors_in(output)[0])]

    for block in blocks:
        block.register_forward_pre_hook(keep_input)
        block.register_forward_hook(keep_block_output)
    for module, path in paths.items():
        if _ROUTER.search(path):
            module.register_forward_pre_hook(keep_routing)
        if keep_outputs:
            module.register_forward_hook(keep_output)

    has_head = model.get_output_embeddings() is not None
    with (
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        # With a lower `float32_matmul_precision`, oneDNN multiplies in bfloat16.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        run = model if has_head else model.base_model
        result = run(torch.tensor(ids[None]), use_cache=False, return_dict=True)
    return Run(
        blocks=[paths[block] for block in blocks][: len(inputs)],
        streams=inputs + block_outputs,
        result=_as_array(result.logits if has_head else result.last_hidden_state),
        has_head=has_head,
        router_logits=router_logits,
        outputs=outputs,
    )


def _use_plain_kernels(model: Module) -> None:
    """transformers' faster kernels may need a GPU, and sdpa leaves out a soft cap.

    An attention function that the user has registered stays, so that it is compared.
    """
    functions = require("transformers", "lm").AttentionInterface()
    function = functions.get(attention_implementation(model.config))
    if function is None or package_of(function) == "transformers":
        model.set_attn_implementation("eager")
    if any(path.endswith(".experts") for path, _ in model.named_modules()):
        model.set_experts_implementation("eager")


def _widen_buffers(model: Module, fresh: Module) -> None:
    """Undoes the rounding of buffers, such as `.half()` gives RoPE's frequencies."""
    torch = require("torch", "torch")
    exact_buffers = dict(fresh.named_buffers(remove_duplicate=False))
    for path, buffer in model.named_buffers():
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        buffer.data = buffer.data.to("cpu", dtype)
        exact = exact_buffers.get(path)
        if exact is None or (exact.shape, exact.dtype) != (buffer.shape, dtype):
            continue
        # These are bfloat16's precision, and float16's smallest number.
        if torch.allclose(buffer, exact, rtol=2**-7, atol=2**-24):
            buffer.data = exact.clone()


def _blocks_of(model: Module) -> Module:
    cls = require("torch", "torch").nn.ModuleList
    return next(x for x in model.get_decoder().children() if isinstance(x, cls))


def _parts(module: Module, blocks: Module) -> Iterator[Module]:
    """Divides a model into its blocks and the largest modules beside them."""
    for child in module.children():
        if blocks in child.modules():
            yield from _parts(child, blocks)
        else:
            yield child


def _widen_during_calls(part: Module) -> None:
    """Has a module copy its weights to float32 for a call, so that few copies live."""
    torch = require("torch", "torch")
    originals = {weight: weight.data for weight in part.parameters()}

    def widen(*_: object) -> None:
        for weight, data in originals.items():
            weight.data = data.to("cpu", torch.float32, copy=True)

    def release(*_: object) -> None:
        for weight, data in originals.items():
            weight.data = data

    part.register_forward_pre_hook(widen, prepend=True)
    part.register_forward_hook(release)


def _tensors_in(output: object) -> list["Tensor"]:
    if isinstance(output, dict):
        output = tuple(output.values())
    entries = output if isinstance(output, tuple) else [output]
    return list(filter(require("torch", "torch").is_tensor, entries))


def _as_array(tensor: "Tensor") -> np.ndarray:
    """Copies a tensor as a matrix, without the axis of the batch."""
    array = tensor.detach().float().numpy()
    return array.reshape(-1, *array.shape[-1:]).copy()
