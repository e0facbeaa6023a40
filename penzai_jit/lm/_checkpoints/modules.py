"""Reads the config and the tensors of a transformers model in memory."""

import functools
import inspect
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ..._base.errors import require
from ..._base.internals import HOOK_TABLES
from .files import Fields
from .tensors import Slices, Tensor

if TYPE_CHECKING:
    import torch

Module: TypeAlias = "torch.nn.Module"

_DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_STOCK = "accelerate", "peft", "torch", "transformers"
_CHANGED = """\
{} of the model has {}, which would be lost, as only the weights and config are read.
Remove it and make that edit with `pj.lm.at`, or wrap the model in `pj.FromTorch`."""


def is_module(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def package_of(code: object) -> str:
    """Names the package that a class or callable is from, despite `functools.wraps`."""
    code = getattr(code, "func", code)
    name = getattr(code, "__globals__", {}).get("__name__")
    return str(name or getattr(code, "__module__", "")).partition(".")[0]


def transformers_model_in(model: Module) -> Module:
    """Finds the model itself, inside any wrapper of PEFT or `torch.compile`."""
    cls = require("transformers", "lm").PreTrainedModel
    inner = next((x for x in model.modules() if isinstance(x, cls)), None)
    if inner is None or not hasattr(model, "config"):
        raise TypeError(
            f"This {type(model).__name__} is not a model of transformers.\nWrap any "
            "other torch module in `pj.FromTorch`."
        )
    return inner


def check_plain(model: Module) -> None:
    """Refuses a model that runs the user's code, or that lacks some of its values."""
    transformers_model_in(model)
    for path, module in model.named_modules():
        where = f"The module {path}" if path else "The outermost module"
        if not _has_stock_forward(module):
            raise ValueError(_CHANGED.format(where, "a `forward` of its own"))
        tables = (getattr(module, x) for x in HOOK_TABLES if "forward" in x)
        hooks = (hook for table in tables for hook in table.values())
        if any(package_of(hook) not in _STOCK for hook in hooks):
            raise ValueError(_CHANGED.format(where, "a hook"))
    for key, tensor in model.named_parameters():
        if tensor.is_meta:
            raise ValueError(
                f"The model's {key} has no values, as it is offloaded or was never "
                "loaded.\nPass the checkpoint's name instead."
            )


def _has_stock_forward(module: Module) -> bool:
    if "forward" in vars(module):
        return package_of(module.forward) in _STOCK
    # A class's may have another library's decorator. Running it shows what that does.
    return package_of(inspect.unwrap(module.forward)) in _STOCK


def generation_fields(model: Module) -> Fields | None:
    generation = getattr(model, "generation_config", None)
    return generation and json.loads(generation.to_json_string())


def tensors_of(model: Module) -> Iterator[Tensor]:
    for key, tensor in model.state_dict().items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        read = functools.partial(_read, tensor)
        yield Tensor(key, tuple(tensor.shape), _DTYPES.get(dtype, dtype), read)


def _read(tensor: "torch.Tensor", index: Slices) -> np.ndarray:
    return tensor[index].cpu().float().numpy()
