import importlib.resources

import penzai_jit as pj

from .helpers import (
    run_python,
)


def test_the_exported_names():
    assert pj.__all__ == [
        "EffectBoundaryError",
        "FromNumpy",
        "FromTorch",
        "Jitted",
        "OnCupy",
        "OnNumpy",
        "OnTorch",
        "as_torch_module",
        "backend_of",
        "cache_info",
        "clear_cache",
        "config",
        "convert",
        "effect_report",
        "enclose_handlers",
        "explain",
        "handlers_around",
        "handlers_inside",
        "lower",
        "register_effect",
        "register_primitive",
        "set_config",
        "swap_backend",
        "unwrap",
        "use_disk_cache",
        "verify",
        "watch",
    ]
    assert {n for n in dir(pj) if not n.startswith("_")} - {
        "array_api",
        "v1",
        "demo",
    } == set(pj.__all__)
    assert all(callable(getattr(pj, name)) for name in pj.__all__)
    assert pj.v1.__all__ == ["Jitted"]
    assert importlib.resources.files(pj).joinpath("py.typed").is_file()


def test_importing_and_calling_loads_little_and_changes_nothing():
    done = run_python("""
        import sys
        import jax
        from penzai import pz

        def state():
            classes = (pz.Struct, pz.Parameter, pz.nn.Layer, pz.nn.Sequential)
            return dict(jax.config.values), jax.jit, [dict(vars(c)) for c in classes]

        before = state()
        import penzai_jit as pj
        assert state() == before
        from tests.helpers import tokens, transformer
        jitted = pj.Jitted(transformer(2))
        jitted(tokens())
        pj.effect_report(jitted), pj.handlers_around(jitted)
        pj.enclose_handlers(jitted)
        heavy = "torch scipy numba cupy transformers equinox penzai.deprecated.v1"
        print([name for name in heavy.split() if name in sys.modules])
    """)
    assert done.stdout.strip() == "[]"
