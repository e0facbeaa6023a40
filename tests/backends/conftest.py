import functools
import importlib.util

import pytest

import penzai_jit as pj

ADAPTERS = {"numpy": pj.OnNumpy, "torch": pj.OnTorch, "cupy": pj.OnCupy}


@functools.cache
def is_available(backend):
    if importlib.util.find_spec(backend) is None:
        return False
    return backend != "cupy" or importlib.import_module("cupy").is_available()


def available_adapters():
    return [adapter for name, adapter in ADAPTERS.items() if is_available(name)]


NEEDS_GPU = pytest.mark.skipif(not is_available("cupy"), reason="needs CuPy and a GPU")


@pytest.fixture(
    scope="session",
    params=[
        "numpy",
        pytest.param("torch", marks=pytest.mark.torch),
        pytest.param("cupy", marks=NEEDS_GPU),
    ],
)
def backend(request):
    return request.param


@pytest.fixture
def adapter(backend):
    return ADAPTERS[backend]
