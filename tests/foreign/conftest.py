import pytest

import penzai_jit as pj

WAYS = {"eager": lambda layer: layer, "Jitted": pj.Jitted, "OnTorch": pj.OnTorch}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture(autouse=True)
def seeded(request):
    if request.node.get_closest_marker("torch"):
        pytest.importorskip("torch").manual_seed(0)
