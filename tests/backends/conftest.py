import functools
import importlib.util

import pytest

import penzai_jit as pj


@functools.cache
def has_gpu_cupy():
    if importlib.util.find_spec("cupy") is None:
        return False
    import cupy

    return cupy.is_available()


ADAPTERS = [
    pytest.param(pj.OnNumpy, id="numpy"),
    pytest.param(pj.OnTorch, id="torch", marks=pytest.mark.torch),
    pytest.param(
        pj.OnCupy,
        id="cupy",
        marks=pytest.mark.skipif(not has_gpu_cupy(), reason="needs CuPy and a GPU"),
    ),
]


def available_adapters():
    has_torch = importlib.util.find_spec("torch") is not None
    return [pj.OnNumpy] + [pj.OnTorch] * has_torch + [pj.OnCupy] * has_gpu_cupy()


@pytest.fixture(params=ADAPTERS, scope="session")
def adapter(request):
    return request.param
