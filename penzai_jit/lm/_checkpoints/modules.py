"""Reads the tensors of a transformers model in memory."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._base.internals import HOOK_TABLES
from .tensors import Tensor

_DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_STOCK = "accelerate", "torch", "transformers"
_ADAPTED = """\
The model holds a PEFT adapter.
Pass `model.merge_and_unload()`, or load the folder that `save_pretrained` writes."""
_CHANGED = """\
{} of the model has {}, which would be lost, as only the weights and config are read.
Remove it and make that edit with `pj.lm.at`, or wrap the model in `pj.FromTorch`."""


def is_module(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def _package_of(code: Any) -> str:
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0]


def check_plain(model: Any) -> None:
    """Refuses a model that computes something other than its config says."""
    if not hasattr(getattr(model, "config", None), "to_dict"):
        raise TypeError(
            f"This {type(model).__name__} is not a model of transformers.\nWrap any "
            "other torch module in `pj.FromTorch`."
        )
    for path, module in model.named_modules():
        where = f"The module {path}" if path else "The outermost module"
        if _package_of(type(module)) == "peft":
            raise ValueError(_ADAPTED)
        if _package_of(module.forward) not in _STOCK:
            raise ValueError(_CHANGED.format(where, "a `forward` of its own"))
        tables = (getattr(module, x) for x in HOOK_TABLES if "forward" in x)
        if any(_package_of(x) not in _STOCK for own in tables for x in own.values()):
            raise ValueError(_CHANGED.format(where, "a hook"))


def tensors_of(model: Any) -> Iterator[Tensor]:
    for key, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise ValueError(
                f"The model's {key} has no values, as it is offloaded or was never "
                "loaded.\nPass the checkpoint's name instead."
            )
        dtype = str(tensor.dtype).removeprefix("torch.")
        rows = functools.partial(_rows, tensor)
        yield Tensor(key, (*tensor.shape,), _DTYPES.get(dtype, dtype), rows)


def _rows(tensor: Any, start: int, stop: int) -> np.ndarray:
    return tensor[start:stop].cpu().float().numpy()
