"""The adapters, and which of them can run here."""

import functools
import importlib.util

import penzai_jit as pj

ADAPTERS = {"numpy": pj.OnNumpy, "torch": pj.OnTorch, "cupy": pj.OnCupy}


@functools.cache
def is_available(backend):
    if importlib.util.find_spec(backend) is None:
        return False
    return backend != "cupy" or importlib.import_module("cupy").is_available()


def has_gpu(backend):
    return (
        is_available(backend) and importlib.import_module(backend).cuda.is_available()
    )


def available_adapters():
    return [adapter for name, adapter in ADAPTERS.items() if is_available(name)]
