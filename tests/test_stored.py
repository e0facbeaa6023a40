"""What users stored with an earlier release still opens, whole.

The files in `data` were written by the release in their name, or a later one, and
are never written again. A new format gets new files.
"""

import dataclasses
import operator
import pathlib
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.deprecated.v1 import pz as pz1
from penzai.models.transformer import model_parts

import penzai_jit as pj

from .helpers import assert_same, check, run_python, vector
from .lm.checkpoints import IDS, as_matrix, reference_of

DATA = pathlib.Path(__file__).parent / "data"


@pytest.fixture(params=["as stored", "stored again"])
def load(request):
    def load(name, release="0.1.0"):
        found = pickle.loads((DATA / f"{name}-{release}.pickle").read_bytes())
        if request.param == "as stored":
            return found
        data = pickle.dumps(found)
        assert not re.search(rb"penzai_jit[a-z.]*\._", data)
        return pickle.loads(data)

    return load


def stored_body(x):
    """What the Penzai layer in the files computes. It adds one parameter twice."""
    return (x + 0.5) * 3 + 0.5


def test_wrappers(load):
    current, old = load("wrappers")
    assert current == pj.Jitted(
        pz.nn.ConstantRescale(2.0), regions=None, donate_state=True
    )
    assert old == pj.v1.Jitted(pz1.nn.Sequential([pz1.nn.Identity()]))
    check(current, vector()), check(old, vector())


def test_adapters_and_numpy_functions(load):
    *adapters, function = load("adapters")
    body = pz.nn.ConstantRescale(2.0)
    assert adapters == [
        pj.OnNumpy(body, regions=None),
        pj.OnTorch(body, compile=True),
        pj.OnCupy(body),
    ]
    check(adapters[0], vector())
    assert_same(pj.Jitted(function)(vector()), -vector())


def test_every_option_of_a_wrapper(load):
    found = load("options")
    body, bias, rescale = found["type"].body, pz.nn.AddBias, pz.nn.ConstantRescale
    assert body.sublayers[0].bias is body.sublayers[2].bias
    strict = {"regions": None, "effects": "error"}
    runnable = {
        "type": pj.Jitted(body, regions=bias, effects="error", donate_state=True),
        "types": pj.Jitted(body, regions=(bias, rescale)),
        "union": pj.Jitted(body, regions=bias | rescale),
        "predicate": pj.Jitted(body, regions=dataclasses.is_dataclass),
        "nested": pj.Jitted(pz.nn.Sequential([pj.OnNumpy(body, **strict)])),
        "numpy": pj.OnNumpy(body, regions=bias, effects="error"),
    }
    for name, expected in runnable.items():
        assert found[name] == expected
        assert_same(found[name](vector()), stored_body(vector()))
    assert found["cupy"] == pj.OnCupy(body, **strict)
    assert type(found["torch"]) is pj.OnTorch
    options = {"body": body, "compile": True, "device": "cpu", **strict}
    assert vars(found["torch"]) == options
    assert found["v1"] == pj.v1.Jitted(found["v1"].body, donate_state=True, **strict)
    assert_same(found["v1"](vector()), vector() * 3)


def test_every_option_of_a_numpy_function(load):
    layer = load("options")["function"]
    assert (layer.axes, layer.out_axes, layer.batched) == (("x",), ("y",), True)
    assert layer.out_like == jax.ShapeDtypeStruct((4,), np.float32)
    assert_same(pj.Jitted(layer)(vector()), vector().untag("x").tag("y") * 2)
    gradient = jax.grad(lambda x: layer(x).data_array.sum())(vector())
    assert_same(gradient, vector() + 1)  # Its `vjp` adds the cotangent to the argument.


def test_reports(load):
    found = load("reports")
    log, (entry,) = found["log"], found["effects"]
    assert (log.calls, log.traces, log.compiles) == (1, 1, 1)
    assert "first call" in log._repr_mimebundle_()["text/html"]
    assert found["verification"] == pj.verify(pj.Jitted(abs), (jnp.ones(1),))
    assert found["explanation"].reasons == ("argument axes: ('x',) -> ('x', 'b')",)
    assert dataclasses.astuple(found["cache"]) == (1, 1, 512, 1, 1, 0)
    assert (entry.path, entry.status) == (".body.sublayers[1].saved", "crossing")


def test_references_to_public_names(load):
    found = load("exports")
    assert len(found) == 30
    assert found.pop("demo.load_pretrained") is pj.lm.load
    assert found == {name: operator.attrgetter(name)(pj) for name in found}


@pytest.mark.costly("as stored-llama", "as stored-edited")
@pytest.mark.parametrize(
    "name", ["gpt2", "gpt_neox", "llama", "gemma2", "gpt_neox bfloat16", "edited"]
)
def test_language_models(load, name):
    found = load("language")
    model, batch = found["models"][name], found["batch"]
    assert type(batch) is pj.lm.Padded
    assert batch.last.unwrap("batch").tolist() == [8, 4]
    (metadata,) = (x.metadata for x in transformers_in(model))
    assert (type(metadata), metadata.max_positions) == (pj.lm.Metadata, 40)
    assert all(hasattr(metadata, x.name) for x in dataclasses.fields(metadata))

    model = model if name == "edited" else pj.OnNumpy(model)  # That compiles nothing.
    logits = model(batch.tokens)
    assert logits.dtype == metadata.activation_dtype
    matrix = np.asarray(logits.unwrap("batch", "seq", "vocabulary"), np.float32)
    tolerance = 0.1 if logits.dtype == jnp.bfloat16 else 1e-4
    np.testing.assert_allclose(matrix, found["logits"][name], atol=tolerance)
    new = pj.lm.generate(model, batch, max_new_tokens=3)
    assert new.unwrap("batch", "seq").tolist() == found["generated"][name]
    at_site = pj.lm.activations(model, batch, "logits")["logits"]
    kept = np.asarray(at_site.unwrap("batch", "seq", "vocabulary"), np.float32)
    np.testing.assert_allclose(kept[0], matrix[0], atol=tolerance)


@pytest.mark.parametrize("name", ["phi3", "qwen3_moe"])
def test_language_models_with_sites_and_configs(name, tmp_path):
    pytest.importorskip("transformers")
    found = pickle.loads((DATA / "language-sites.pickle").read_bytes())
    plain, edited, *logits = found[name]
    pj.lm.save(plain, tmp_path)
    for model, expected in zip([pj.lm.load(tmp_path), edited], logits, strict=True):
        ours = pj.OnNumpy(model)(pz.nx.wrap(np.array(IDS), "seq"))
        np.testing.assert_allclose(as_matrix(ours), expected, atol=1e-3)


def transformers_in(tree):
    return pz.select(tree).at_instances_of(model_parts.TransformerLM).get_sequence()


def test_every_field_of_an_edited_model(load):
    model = load("language")["models"]["edited"]
    assert model == pj.Bucketed(pj.Jitted(model.body.body))
    steer = pz.select(model).at_instances_of(pj.Steer).get()
    patch = pz.select(model).at_instances_of(pj.Patch).get()
    assert_same(steer, pj.Steer(pz.nx.wrap(jnp.linspace(-1, 1, 16), "embedding")))
    assert_same(patch, pj.Patch(0.5, where=pz.nx.arange("head_groups", 2) == 1))


@pytest.mark.torch
def test_an_old_16_bit_model_gets_float32_attention_by_rebinding(load, tmp_path):
    """It opens with the layers that it was stored with, so its scores have 16 bits."""
    found = load("language")
    name, tokens = "gpt_neox bfloat16", found["batch"].tokens
    reference = reference_of("gpt_neox", num_hidden_layers=2, hidden_size=16)
    reference.get_input_embeddings().weight.data.zero_()  # As if `old` were fine-tuned.
    reference.save_pretrained(tmp_path)
    old, fresh = found["models"][name], pj.lm.load(tmp_path, dtype="bfloat16")

    new = pz.bind_variables(pz.unbind_params(fresh)[0], pz.unbind_params(old)[1])

    assert pz.select(new).at_instances_of(pj.lm.AttentionScores).count() == 2
    logits = pj.OnNumpy(new)(tokens).unwrap("batch", "seq", "vocabulary")
    np.testing.assert_allclose(np.float32(logits), found["logits"][name], atol=0.1)


def test_a_process_that_has_not_imported_us_opens_them():
    program = """
        import pickle, sys
        print(pickle.load(open(sys.argv[1], "rb"))["verification"])
    """
    assert "Matches" in run_python(program, DATA / "reports-0.1.0.pickle").stdout


@pytest.mark.torch
def test_torch_layers_and_modules(load):
    import torch

    layer, module = load("torch")
    assert pj.Jitted(layer)(jnp.ones(1)) == 3
    assert layer.to_module().weight == 2
    assert list(module.state_dict()) == ["add.bias"]
    assert module(torch.ones(4)).tolist() == [2] * 4
    assert_same(module.to_layer()(vector()), vector() + 1)


@pytest.mark.torch
def test_tied_torch_weights_and_buffers(load):
    found = load("torch-options")
    tied, norm = found["tied"], found["buffers"]
    assert (list(tied.parameters), tied.training) == (["0.weight"], False)
    assert_same(pj.Jitted(tied)(vector()), vector().untag("x").tag("y") * 4)
    module = tied.to_module()
    assert module[0].weight is module[1].weight

    pj.Jitted(norm)(pz.nx.ones({"batch": 2, "x": 4}))
    assert_same(norm.buffers["running_mean"].value, jnp.full(4, 0.1, np.float32))


@pytest.mark.torch
def test_every_option_of_a_torch_module(load):
    import torch

    found, ones = load("torch-options"), torch.ones(4)
    assert found["named"](torch.ones(2, 4)).tolist() == [[stored_body(1)] * 2] * 4
    layer = found["named"].to_layer()
    assert layer == pj.OnTorch(layer.body, regions=None, device="cpu")
    assert not found["frozen"](ones).requires_grad
    assert found["state"](ones).tolist() == found["state"].saved.tolist() == [5] * 4
    found["equinox"](ones).sum().backward()
    gradients = {name: x.grad.sum() for name, x in found["equinox"].named_parameters()}
    assert gradients == {"layers.0.weight": 16, "layers.0.bias": 4}


@pytest.mark.torch
def test_a_file_that_torch_saved():
    import torch

    found = torch.load(DATA / "module-0.1.0.pt", weights_only=False)
    assert found["module"](torch.ones(1, 4)).tolist() == [[stored_body(1)]] * 4
    fresh = pj.as_torch_module(found["module"].to_layer(), in_axes=["x"])
    torch.nn.init.zeros_(fresh.tied)
    fresh.load_state_dict(found["weights"])
    assert fresh(torch.ones(4)).tolist() == [stored_body(1)] * 4


@pytest.mark.torch
def test_a_torch_module_with_a_replaced_forward():
    import torch

    layer, module = pickle.loads((DATA / "torch-patched.pickle").read_bytes())
    assert pj.Jitted(layer)(jnp.ones(1)) == module(torch.ones(1)).item() == 2
    layer.parameters["weight"].value *= 3
    module.weight.data *= 4
    assert (pj.Jitted(layer)(jnp.ones(1)), module(torch.ones(1)).item()) == (6, 8)


def test_a_translated_model():
    """It has blocks, a constant, state, a hidden value and a `backward` of its own."""
    model, x, expected, slope = pickle.loads((DATA / "translated.pickle").read_bytes())
    found = jax.grad(lambda x: model.children["jump"](x).sum())(x)
    np.testing.assert_allclose(found, slope, atol=1e-6)
    output = pj.Jitted(model)(x)
    np.testing.assert_allclose(output.first.values, expected.first.values, atol=1e-5)
    assert model.norm.num_batches_tracked.value == 1
    assert not re.search(rb"penzai_jit[a-z.]*\._", pickle.dumps((model, output)))


def test_buckets_edits_and_reuse(load):
    calls = load("layers", release="005f4cd")
    assert len(calls) == 10
    for layer, x, expected in calls.values():
        assert_same(layer(x), expected)
    with_options = calls["options"][0]
    assert (with_options.donate, with_options.reuse) == ("all-except-first", True)
    assert calls["bucketed"][0].sizes == (4, 8)
    assert calls["bucketed plain"][0].axis == "embedding"


def test_results_of_tools(load):
    results = load("results", release="005f4cd")
    assert results["log"].calls == 2
    assert "2 pieces" in repr(results["log"])
    assert [piece.runs for piece in results["explanation"].pieces] == [False, False]
    recording = results["recording"]
    assert recording.paths == (".body.sublayers[0]",)
    assert_same(recording.values[0] * 6, recording.result)


@pytest.mark.costly
def test_circuits_and_activations(load):
    stored = load("language", release="005f4cd")
    tokens = pz.nx.wrap(jnp.array(IDS), "seq")
    for model, expected in stored["models"].values():
        np.testing.assert_allclose(as_matrix(model(tokens)), expected, atol=1e-3)
    plain = stored["plain"]
    edges = pj.lm.edges(plain)
    assert_same(stored["edges"].between("m0", "logits"), edges.between("m0", "logits"))
    activations = pj.lm.activations(plain, tokens, "resid_post", block=0)
    assert_same(stored["activations"], activations, 1e-3)
    step = stored["step"]
    last = activations["resid_post"][{"seq": slice(-1, None)}]
    assert_same(step.activations["resid_post"].order_like(last), last, 1e-3)
    assert step.text is None


@pytest.mark.torch
def test_torch_layers_for_each_library_and_edited_translations(load):
    calls = load("torch", release="005f4cd")
    assert len(calls) == 4
    for layer, x, expected in calls.values():
        np.testing.assert_allclose(layer(jnp.asarray(x)), expected, atol=1e-5)
