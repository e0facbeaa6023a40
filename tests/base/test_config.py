import concurrent.futures

import jax
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import Accumulate, Apply, block, ones


@pytest.fixture(autouse=True)
def defaults():
    yield
    pj.set_config(enabled=True, on_retrace="allow", post_hook=None, extra_key=None)


def is_traced():
    return pj.Jitted(lambda x: isinstance(x, jax.core.Tracer))(ones())


def on_another_thread(task):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(task).result()


def test_overrides_nest_over_global_settings_on_their_own_thread():
    with pj.config(enabled=False):
        assert not is_traced()
        assert on_another_thread(is_traced)
        with pj.config(extra_key=1):
            assert not is_traced()
            with pj.config(enabled=True):
                assert is_traced()
    with pj.config(extra_key=2):
        assert is_traced()
        pj.set_config(enabled=False)
        assert not is_traced()
    assert not on_another_thread(is_traced)
    with pytest.raises(KeyError), pj.config(enabled=True):
        raise KeyError
    assert not is_traced()


@pytest.mark.parametrize("configure", [pj.config, pj.set_config])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable": False}, "Unknown option 'enable'.*enabled"),
        ({"on_retrace": "error"}, "allow.*warn.*raise"),
        ({"post_hook": 1}, "post_hook must be"),
        ({"extra_key": []}, "must be hashable"),
        ({"enabled": "no"}, "True or False"),
    ],
)
def test_bad_options_change_nothing(configure, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        configure(**{"enabled": False} | options)
    assert is_traced()


def test_on_retrace():
    total = Accumulate(pz.StateVariable(ones()))
    jitted = pj.Jitted(pz.nn.Sequential([block(), block(1), total]))
    reason = r"argument shape: \(4,\) -> \(2, 4\)"
    with pj.config(on_retrace="raise"):
        jitted(ones()), jitted(ones())
        before = total.total.value
        with pytest.raises(RuntimeError, match=reason):
            jitted(jnp.ones((2, 4)))
        assert total.total.value is before
    with (
        pj.config(on_retrace="warn"),
        pytest.warns(UserWarning, match=reason) as caught,
    ):
        assert jitted(jnp.ones((2, 4))).shape == (2, 4)
    assert len(caught) == 1


def test_post_hook_sees_each_completed_call():
    seen = []
    total = Accumulate(pz.StateVariable(0))
    jitted = pj.Jitted(pz.nn.Sequential([pj.Jitted(total)]))

    def hook(layer, result):
        seen.append((layer is jitted, int(result), int(total.total.value)))

    with pj.config(post_hook=hook):
        for _ in range(5):
            jitted(1)
        with pytest.raises(TypeError):
            jitted("text")
        jax.jit(lambda x: pj.Jitted(jnp.sin)(x))(1.0)
    assert seen == [(True, 2 * n, n) for n in range(1, 6)]


def test_extra_key_covers_state_that_cannot_be_seen(tmp_path):
    file = tmp_path / "scale"
    file.write_text("2")
    layer = Apply(lambda x, *_: x * int(file.read_text()))
    jitted = pj.Jitted(pz.nn.Sequential([layer, layer]))
    results = []
    for key in (1, 1, 1, 1, 2, 1):
        with pj.config(extra_key=key):
            results.append(int(jitted(jnp.ones(()))))
        file.write_text("3")
    assert results == [2 * 2] * 4 + [3 * 3, 2 * 2]
