"""Compares a translated model with the module that it came from."""

import collections
from collections.abc import Mapping

import jax
import numpy as np
import torch
from penzai import pz

import penzai_jit as pj


def arrays_in(tree, path=""):
    """Each array by its path, in the same way for both libraries' containers."""
    if isinstance(tree, (Mapping, tuple, list)):
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {
            k: x for key, y in items for k, x in arrays_in(y, f"{path}/{key}").items()
        }
    if torch.is_tensor(tree):
        return {path: np.asarray(pj.convert(tree, "jax"))}
    return {path: np.asarray(tree)} if hasattr(tree, "shape") else {}


def assert_agree(ours, theirs, what="", tolerance=2e-4):
    ours = arrays_in(ours)
    theirs = arrays_in(theirs)
    assert list(ours) == list(theirs), what
    for path, x in theirs.items():
        assert (ours[path].shape, ours[path].dtype) == (x.shape, x.dtype), what + path
        x = x.astype(float)
        scale = np.abs(x[np.abs(x) < 1e30]).max(initial=0.1)
        np.testing.assert_allclose(
            ours[path].astype(float),
            x,
            tolerance,
            tolerance * scale,
            err_msg=what + path,
        )


def translated(module, *args, in_torch=(), **kwargs):
    return pj.translate_torch(module, args=args, kwargs=kwargs, in_torch=in_torch)


def check_call(model, module, *args, **kwargs):
    given, keywords = pj.convert((args, kwargs), "jax")
    ours = model(*given, **keywords)
    assert_agree(ours, module(*args, **kwargs))
    return ours


def first_of(result):
    while not hasattr(result, "shape"):
        result = next(iter(result.values() if isinstance(result, Mapping) else result))
    return result


def check_gradients(model, module, *args, **kwargs):
    y = first_of(module(*args, **kwargs))
    weights = np.cos(np.arange(y.numel(), dtype=np.float32)).reshape(y.shape)
    trained = {n: x for n, x in module.named_parameters() if x.requires_grad}
    module.zero_grad()
    y.backward(torch.tensor(weights))
    slopes = [
        torch.zeros_like(x) if x.grad is None else x.grad for x in trained.values()
    ]
    unbound, params = pz.unbind_params(model, freeze=True)
    given, keywords = pj.convert((args, kwargs), "jax")

    def loss(params):
        result = pz.bind_variables(unbound, params)(*given, **keywords)
        return (first_of(result) * weights).sum()

    ours = {x.label: x.value for x in pj.Jitted(jax.grad(loss), regions=None)(params)}
    assert ours.keys() == trained.keys()
    assert_agree({n: ours[n] for n in trained}, dict(zip(trained, slopes, strict=True)))


def check_submodules(model, module, *args, **kwargs):
    """The result, and that of each submodule which runs once, are what hooks see."""
    seen = collections.defaultdict(list)
    handles = []
    for name, part in module.named_modules():

        def keep(part, args, result, name=name):
            seen[name].append(arrays_in(result))

        handles.append(part.register_forward_hook(keep))
    result = module(*args, **kwargs)
    for handle in handles:
        handle.remove()
    names = [name for name, runs in seen.items() if name and len(runs) == 1]
    # Experts get their tokens from an unstable sort, so that order is torch's own.
    names = [name for name in names if ".experts." not in name]
    given, keywords = pj.convert((args, kwargs), "jax")
    sites = [pj.at_modules(model, name) for name in names]
    found = pj.record(sites, args=given, kwargs=keywords)
    assert_agree(found.result, result)
    for name, value in zip(names, found.values, strict=True):
        assert_agree(arrays_in(value), seen[name][0], name)
    return names
