import gc
import os
import pathlib
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

import penzai_jit as pj

from .adapters import ADAPTERS, has_gpu
from .compiler import reuse_contexts, share_programs
from .sampling import pytest_addoption, pytest_collection_modifyitems  # noqa: F401

jax.config.update("jax_num_cpu_devices", 4)

_common = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("brief", max_examples=8, derandomize=True, **_common)
settings.register_profile("quick", max_examples=25, derandomize=True, **_common)
settings.register_profile("thorough", max_examples=400, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_configure(config):
    if config.getoption("sample"):
        # Tracing makes many objects, and frequent collections slow it by a tenth.
        gc.set_threshold(50_000, 20, 100)
    if os.environ.get("PLAIN_JAX"):
        return
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    if not hasattr(config, "workerinput"):  # The workers inherit the variable.
        folder = tempfile.TemporaryDirectory(prefix="programs-")
        config.add_cleanup(folder.cleanup)
        patch.setenv("TEST_PROGRAMS", folder.name)
    share_programs(pathlib.Path(os.environ["TEST_PROGRAMS"]), patch)
    reuse_contexts(patch)


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Or else each full collection takes seconds to walk all that JAX has cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def empty_cache():
    pj.clear_cache()


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if jax.default_backend() != "gpu" or not all(map(has_gpu, mark.args)):
            pytest.skip(" and ".join(["needs a GPU", *mark.args]))


@pytest.fixture(
    scope="session",
    params=[
        "numpy",
        pytest.param("torch", marks=pytest.mark.torch),
        pytest.param("cupy", marks=pytest.mark.gpu("cupy")),
    ],
)
def backend(request):
    return request.param


@pytest.fixture
def adapter(backend):
    """On a GPU, JAX's own products would be too coarse to compare with."""
    is_cpu = jax.default_backend() == "cpu"
    with jax.default_matmul_precision(None if is_cpu else "highest"):
        yield ADAPTERS[backend]
