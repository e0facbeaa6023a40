import functools
import importlib.metadata
import importlib.resources
import inspect
import operator
import pathlib
import re
import tomllib

import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from .helpers import Apply, run_python

ROOT = pathlib.Path(__file__).parent.parent


def signature_of(function):
    if isinstance(function, type):  # Penzai's metaclass hides the constructor's.
        function = functools.partial(function.__init__, None)
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


# Users' programs rely on each of these, so a change here needs an upgrade step.
SIGNATURES = {
    "Bucketed": "(body, axis='seq', *, sizes=None)",
    "FromNumpy": (
        "(fn, *, vjp=None, axes=None, out_axes=None, out_like=None, batched=False)"
    ),
    "FromTorch": (
        "(parameters, buffers, *, name, module, training, axes=None, out_axes=None, "
        "out_like=None, batched=False, device=None)"
    ),
    "FromTorch.from_module": (
        "(module, name, *, axes=None, out_axes=None, out_like=None, batched=False, "
        "device=None, framework='penzai')"
    ),
    "FromTorch.to_module": "(self)",
    "Jitted": (
        "(body, *, regions='auto', effects='carry', donate_state=False, donate='none', "
        "reuse=False)"
    ),
    "OnCupy": "(body, *, regions='auto', effects='carry')",
    "OnNumpy": "(body, *, regions='auto', effects='carry')",
    "OnTorch": (
        "(body, *, compile=False, device=None, regions='auto', effects='carry')"
    ),
    "Patch": "(value, where=True, positions=None, basis=None)",
    "Peek": "(function=None, label=None)",
    "Project": "(direction, where=True, positions=None)",
    "Steer": "(vector, where=True, positions=None)",
    "TorchLayer": "(name, kind, weights, children, constants, forwards)",
    "TorchOutput": "(entries, fields=())",
    "after": "(selection, layer, /)",
    "array_api.jit": (
        "(decorator=None, /, *, fail_on_error=False, rerun_on_error=False, "
        "decorator_args=None, decorator_kwargs=None)"
    ),
    "as_torch_module": "(layer, *, in_axes=None, out_axes=None)",
    "at_modules": "(model, pattern, /)",
    "backend_of": "(tree)",
    "before": "(selection, layer, /)",
    "cache_info": "()",
    "clear_cache": "()",
    "config": "(**options)",
    "connect_effects": "(tree, /)",
    "convert": "(tree, name, *, bits=None)",
    "converting": "(name, *, bits=None, narrow=False, back=False)",
    "effect_report": "(tree)",
    "enclose_handlers": "(tree)",
    "explain": "(layer, /, args=(), kwargs=None)",
    "float_type": "(tree)",
    "from_linen": "(module, variables, /, *, args=(), kwargs=None)",
    "handlers_around": "(tree, *, effect=None)",
    "handlers_inside": "(tree, *, effect=None)",
    "int_type": "(tree)",
    "lm.Activation": "(name)",
    "lm.AttentionScores": "(input_axes, output_axes)",
    "lm.LanguageModel": "(body, metadata)",
    "lm.MixValues": "(input_axes, output_axes)",
    "lm.PreciseLinear": "(weights, in_axis_names, out_axis_names)",
    "lm.activations": "(model, tokens, sites, *, block=None, measure=None)",
    "lm.at": "(model, site, block=None)",
    "lm.collect": (
        "(model, tokenizer, texts, sites, *, block=None, batch_size=32, "
        "max_length=None, pad_to=None, **options)"
    ),
    "lm.complete": (
        "(model, tokenizer, prompt, /, *, max_new_tokens=None, temperature=0.0, "
        "top_k=None, top_p=None, key=None, stop=(), **options)"
    ),
    "lm.edge_attribution": "(model, tokens, other_tokens, measure, *, steps=1)",
    "lm.edges": "(model)",
    "lm.generate": (
        "(model, prompt, /, *, max_new_tokens, temperature=0.0, top_k=None, "
        "top_p=None, key=None, stop=())"
    ),
    "lm.generate_steps": (
        "(model, prompt, /, *, max_new_tokens, sites=(), block=None, tokenizer=None, "
        "temperature=0.0, top_k=None, top_p=None, key=None, stop=())"
    ),
    "lm.linearize": "(model)",
    "lm.load": "(name, *, dtype='float32', revision=None, mesh=None)",
    "lm.load_dictionary": "(source, path=None, *, revision=None)",
    "lm.load_tokenizer": "(name, *, revision=None)",
    "lm.log_probs": "(model, tokens)",
    "lm.logit_attribution": "(model, tokens, target)",
    "lm.loss": "(model, tokens, where=None)",
    "lm.patch_edges": "(model, other_tokens, mask)",
    "lm.save": "(model, folder)",
    "lm.top_activations": (
        "(model, tokenizer, texts, site, *, block=None, count=10, batch_size=32, "
        "max_length=None, **options)"
    ),
    "lm.score": "(model, tokenizer, prompt, continuations, **options)",
    "lm.splice": "(model, dictionary, *, site=None, block=None, error=True)",
    "lm.unembed": "(model, stream)",
    "lm.weights": "(model, name, block=None)",
    "lower": "(layer, /, args=(), kwargs=None)",
    "record": "(selection, /, *, args=(), kwargs=None, measure=None, result=True)",
    "refresh": "(tree, /)",
    "register_effect": "(impl_type, *, export, rebuild, commit)",
    "register_primitive": "(primitive, backend, rule)",
    "set_config": "(**options)",
    "swap_backend": "(tree, name)",
    "sweep": (
        "(selection, edit, /, *, measure, args=(), kwargs=None, values=None, "
        "batch_size=None, per_site=None)"
    ),
    "to_numpy": "(x, /, *axes)",
    "translate_torch": "(module, /, *, args=(), kwargs=None, in_torch=())",
    "unwrap": "(tree)",
    "use_disk_cache": "(path)",
    "v1.Jitted": (
        "(body, *, regions='auto', effects='carry', donate_state=False, donate='none', "
        "reuse=False)"
    ),
    "verify": "(layer, /, args=(), kwargs=None, *, rtol=None, atol=None)",
    "watch": "()",
}
# Users do not construct these, so their signatures are free to change.
OTHER_CLASSES = [
    "After",
    "CacheInfo",
    "EffectBoundaryError",
    "EffectReport",
    "Entry",
    "Event",
    "Explanation",
    "Log",
    "Lowering",
    "Program",
    "Recording",
    "Verification",
]


def test_the_exported_names():
    expected = [name for name in SIGNATURES if "." not in name]
    assert sorted(pj.__all__) == sorted(expected + OTHER_CLASSES)
    public = {name for name in dir(pj) if not name.startswith("_")}
    assert public - {"array_api", "demo", "lm", "pickled", "v1"} == set(pj.__all__)
    assert issubclass(pj.EffectBoundaryError, TypeError)
    assert pj.v1.__all__ == ["Jitted"]
    assert pj.array_api.__all__ == ["jit"]
    assert importlib.resources.files(pj).joinpath("py.typed").is_file()


def test_their_signatures():
    actual = {name: signature_of(operator.attrgetter(name)(pj)) for name in SIGNATURES}
    assert actual == SIGNATURES


def test_results_are_of_the_exported_types():
    jitted = pj.Jitted(pz.nn.Sequential([pz.nn.ConstantRescale(2.0)]))
    x = jnp.ones(1)
    site = pz.select(jitted).at_instances_of(pz.nn.ConstantRescale)
    pj.clear_cache()
    with pj.watch() as log:
        jitted(x)
    lowering = pj.lower(jitted, args=(x,))
    counter = Apply(lambda x, count, _: x, pz.StateVariable(0, label="count"))
    report = pj.effect_report(pj.Jitted(counter))

    assert type(log) is pj.Log
    assert type(log.events[0]) is pj.Event
    assert type(lowering) is pj.Lowering
    assert type(lowering.programs[0]) is pj.Program
    assert type(report) is pj.EffectReport
    assert type(report[0]) is pj.Entry
    assert type(pj.explain(jitted, args=(x,))) is pj.Explanation
    assert type(pj.verify(jitted, args=(x,))) is pj.Verification
    assert type(pj.record(site, args=(x,))) is pj.Recording
    assert type(pj.cache_info()) is pj.CacheInfo


@pytest.mark.parametrize("name", ["Activations", "Edges", "Step", "TopActivations"])
def test_the_result_types_of_lm_are_those_that_pickles_name(name):
    assert getattr(pj.lm, name) is getattr(pj.pickled, name)


def test_the_version_is_the_installed_one():
    assert pj.__version__ == importlib.metadata.version("penzai-jit")


def test_a_clone_that_is_not_installed_has_no_version(monkeypatch):
    def not_installed(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", not_installed)
    assert not hasattr(pj, "__version__")
    with pytest.raises(AttributeError, match=r"(?s)being installed.*pip install -e"):
        _ = pj.__version__


def test_the_changelog_starts_with_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    changelog = (ROOT / "CHANGELOG.md").read_text()
    versions = re.findall(r"^## (\d.*)", changelog, re.MULTILINE)
    assert versions[0] == project["version"]


@pytest.mark.slow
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
        pj.effect_report(jitted)
        pj.handlers_around(jitted)
        pj.enclose_handlers(jitted)
        heavy = "torch scipy numba cupy transformers equinox penzai.deprecated.v1"
        print([name for name in heavy.split() if name in sys.modules])
    """)
    assert done.stdout.strip() == "[]"
