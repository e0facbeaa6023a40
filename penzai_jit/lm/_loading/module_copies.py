"""Copies of a transformers model, which can be run or merged in place of the user's."""

import collections
import copy
import inspect
from typing import Any

from ..._base.errors import require
from .._checkpoints.modules import Module, package_of, transformers_model_in

_NO_WRAPPER = """\
The model has PEFT's layers in it, but is not a `peft.PeftModel`.
Load the folder that its `save_pretrained` writes."""
_CANNOT_MERGE = """\
PEFT cannot merge the model's adapter into its weights{}.
Wrap the model in `pj.FromTorch`."""


def light_copy(model: Module) -> Module:
    """Copies a model's modules, configs and buffers, but not its parameters' memory.

    Each parameter is a new object, so setting its `data` leaves the original alone and
    unties it. `copy.deepcopy` would fail on an activation kept in an attribute.
    """
    torch = require("torch", "torch")
    config_class = require("transformers", "lm").PreTrainedConfig
    configs: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if type(value) in (dict, collections.OrderedDict):
            return type(value)({key: copied(x) for key, x in value.items()})
        if type(value) in (list, set):
            return value.copy()
        if isinstance(value, torch.nn.Module):
            return copied_module(value)
        if isinstance(value, torch.nn.Parameter):
            return torch.nn.Parameter(value.detach(), requires_grad=False)
        if isinstance(value, config_class):
            return copy.deepcopy(value, configs)
        return value

    def copied_module(module: Module) -> Module:
        new = object.__new__(type(module))
        state = module.__getstate__()  # That leaves out what `module.compile` adds.
        vars(new).update({name: copied(x) for name, x in state.items()})
        # accelerate and `torch.compile` wrap a `forward` that is bound to the original.
        forward = inspect.unwrap(module.forward)
        plain_forward = inspect.unwrap(type(module).forward)
        if getattr(forward, "__func__", forward) is plain_forward:
            vars(new).pop("forward", None)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(new, name, buffer.detach().clone())
        return new

    return copied(model)


def without_adapters(model: Module) -> Module:
    """Returns the plain transformers model, or a copy with PEFT's adapters merged in.

    The copy is merged in float32, and with its head untied. `merge_and_unload` on the
    model itself would add the head's update to a tied embedding too.
    """
    if not any(map(_is_of_peft, model.modules())):
        return transformers_model_in(model)
    wrapper = next(x for x in model.modules() if _is_of_peft(x))
    if transformers_model_in(model) not in wrapper.modules():
        raise ValueError(_NO_WRAPPER)
    if not hasattr(wrapper, "merge_and_unload"):
        raise ValueError(_CANNOT_MERGE.format(""))
    torch = require("torch", "torch")
    wrapper = light_copy(wrapper)
    layers = filter(_is_of_peft, transformers_model_in(wrapper).modules())
    for weight in {x for layer in layers for x in layer.parameters()}:
        if weight.is_floating_point():
            weight.data = weight.data.to("cpu", torch.float32, copy=True)
    try:
        merged = wrapper.merge_and_unload()
    except (RuntimeError, ValueError) as error:
        raise ValueError(_CANNOT_MERGE.format(f" ({error})")) from error
    head = merged.get_output_embeddings()
    table = merged.get_input_embeddings().weight.cpu().float()
    if head is not None and not torch.equal(head.weight.cpu().float(), table):
        merged.config.tie_word_embeddings = False
    return merged


def _is_of_peft(module: Module) -> bool:
    return package_of(type(module)) == "peft"


def as_its_config_says(model: Module) -> Module:
    """Builds a model anew from its config, with new buffers and no parameter values."""
    torch = require("torch", "torch")
    config = copy.deepcopy(model.config)
    cls = next(x for x in type(model).__mro__ if package_of(x) == "transformers")
    with torch.device("meta"):
        fresh = cls(config)
    for module in fresh.modules():
        for name, buffer in module.named_buffers(recurse=False):
            blank = torch.empty(buffer.shape, dtype=torch.float32, device="cpu")
            setattr(module, name, blank)
    with torch.device("cpu"):
        fresh.init_weights()
    return fresh
