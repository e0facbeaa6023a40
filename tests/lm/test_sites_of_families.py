"""In every family, sites, weights, attributions and edges are those of transformers."""

import jax
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from .checkpoints import ALL_SETTINGS, IDS, as_matrix, reference_of
from .edits import named
from .hooks import Hooked, as_numpy, child

pytestmark = pytest.mark.torch

OTHER = IDS[::-1]
TOKENS = named(IDS)
OTHER_TOKENS = named(OTHER)
ALL = """
    embed resid_pre q k v rot_q rot_k attn_scores pattern z result attn_out resid_mid
    mlp_pre mlp_post mlp_out resid_post final_norm logits
    attn_scale attn_norm mlp_scale mlp_norm final_scale router
""".split()  # noqa: SIM905


@pytest.fixture(scope="module", params=ALL_SETTINGS)
def pair(request, tmp_path_factory):
    reference = reference_of(request.param)
    folder = tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    return pj.Jitted(pj.lm.load(folder)), Hooked(reference)


def close(ours, theirs, name=""):
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=1e-3, err_msg=name)


@pytest.mark.costly
def test_sites(pair):
    model, hooked = pair
    expected = hooked.sites(IDS)
    uneven = [name for name in expected if len({x.shape for x in expected[name]}) > 1]
    found = pj.lm.activations(model, TOKENS, expected.keys() - uneven)
    for name, ours in found.items():
        pair = as_numpy(ours, name), expected[name]
        close(*(np.maximum(x, -1e30) for x in pair), name)
    for name in uneven:
        values = pj.record(pj.lm.at(model, name), args=(TOKENS,)).values
        for ours, theirs in zip(values, expected[name], strict=True):
            close(as_numpy(ours, name), theirs, name)
    # With sinks, transformers' softmax gets the scores less their maximum.
    for name in set(ALL) - set(expected) - {"attn_scores"}:
        with pytest.raises(ValueError, match=f"no site '{name}'.\n.*resid_post"):
            pj.lm.at(model, name)
    lens = pj.lm.unembed(model, found["resid_post"])
    close(as_numpy(lens, "logits")[-1], expected["logits"])


@pytest.mark.costly
def test_weights_and_loss(pair):
    import torch

    model, hooked = pair
    reference = hooked.reference
    index = 2 if hooked.blocks[2].has_keys or hooked.blocks[2].is_delta_net else 0
    own = hooked.blocks[index]

    def ours(name, *axes, block=None):
        return pj.lm.weights(model, name, block).unwrap(*axes)

    tables = reference.get_input_embeddings(), reference.get_output_embeddings()
    for name, table in zip(["embed", "unembed"], tables, strict=True):
        close(ours(name, "vocabulary", "embedding"), table.weight.detach())
    outputs = ours("o", "block", "heads", "projection", "embedding", block=[index])
    close(outputs[0], own.output_matrix())
    with torch.no_grad():
        eye = torch.eye(32)[None]
        axes = ["heads", "kv_heads", "kv_heads"][:: -1 if own.is_delta_net else 1]
        for kind, axis in zip("qkv", axes, strict=True):
            matrix = own.projection(kind)(eye) - own.projection(kind)(0 * eye)
            close(
                ours(kind, "embedding", axis, "projection", block=index),
                own.part(matrix, kind),
            )
        ids = torch.tensor([IDS])
        close(pj.lm.loss(model, TOKENS), reference(ids, labels=ids).loss)
    mlp = child(own.module.mlp, "experts") or child(own.module, "experts", "mlp")
    found = {k.removesuffix(".weight"): x for k, x in mlp.state_dict().items()}
    if "gate_up_proj_bias" in found:  # gpt-oss's are transposed and interleaved.
        found["gate_proj"] = found["gate_up_proj"][..., 0::2].mT
        found["up_proj"] = found["gate_up_proj"][..., 1::2].mT
        found["down_proj"] = found["down_proj"].mT
    elif "gate_up_proj" in found:
        found["gate_proj"], found["up_proj"] = found["gate_up_proj"].chunk(2, -2)
    for name, key in ("mlp_in", "up"), ("mlp_gate", "gate"), ("mlp_out", "down"):
        weight = found.get(f"{key}_proj")
        if weight is not None:
            axes = ("experts", "neurons", "embedding")[-weight.ndim :]
            close(
                ours(name, *axes, block=index - 4),
                weight.mT if key == "down" else weight,
            )
        elif key == "gate":
            with pytest.raises(ValueError, match=r"no weights 'mlp_gate'.\n.*mlp_in"):
                pj.lm.weights(model, name)


@pytest.mark.costly
def test_logit_attribution(pair):
    model, hooked = pair
    logits = hooked.run(IDS)[:, 7]
    if cap := getattr(hooked.reference.config, "final_logit_softcapping", None):
        logits = np.arctanh(logits / cap) * cap
    shares = pj.lm.logit_attribution(model, TOKENS, 7)
    close(shares.pop("edits").data_array, 0)
    parts = (x.untag(*x.named_shape.keys() - {"seq"}).sum() for x in shares.values())
    close(sum(parts).unwrap("seq"), logits)


@pytest.mark.costly
def test_edges(pair):
    model, hooked = pair
    if hooked.reference.config.model_type.startswith("gemma4"):
        with pytest.raises(ValueError, match=r"Gemma 4's blocks scale.*no edges"):
            pj.lm.edges(model)
        return
    edges = pj.lm.edges(model)
    assert edges.between("a1.h2", "m1").data_array.any() != hooked.blocks[0].is_parallel

    def patched(mask):
        return as_matrix(pj.lm.patch_edges(model, OTHER_TOKENS, mask)(TOKENS))

    close(patched(0.0), hooked.run(IDS))
    close(patched(edges.exists), hooked.run(OTHER))
    own = hooked.blocks[2]
    last = getattr(own.attention, "num_k_heads", own.kv_heads) - 1
    cases = [("embed", "a3.h2.q"), ("a0.h1", f"a2.h{last}.k"), ("m1", "a3.h0.v")]
    cases += [("embed", "a1.h1.q"), ("m0", "a1.h0.v")]
    cases += [("a1.h0", "m2"), ("a2.h1", "logits")]
    cases += [("a1.h2", "m1")] * (not hooked.blocks[0].is_parallel)
    for edge in cases:
        expected = hooked.with_edge(IDS, OTHER, *edge)
        assert np.abs(expected - hooked.run(IDS)).max() > 1e-3
        np.testing.assert_allclose(patched(edges.between(*edge)), expected, atol=2e-4)


@pytest.mark.full  # tests/lm/test_edges.py has the same for Penzai's own transformer.
def test_edge_attribution_is_the_derivative_by_the_mask(pair):
    model, hooked = pair
    if hooked.reference.config.model_type.startswith("gemma4"):
        pytest.skip("It has no edges.")

    def measure(logits):
        return logits[{"seq": -1, "vocabulary": 3}].unwrap()

    def patched(mask):
        return measure(pj.lm.patch_edges(model, OTHER_TOKENS, mask)(TOKENS))

    edges = pj.lm.edges(model)
    expected = jax.grad(patched)(0.0 * edges.exists) * edges.exists
    scores = pj.lm.edge_attribution(model, TOKENS, OTHER_TOKENS, measure)
    close(scores.data_array, expected.order_like(scores).data_array)
    assert "<svg" in edges.show(scores, count=200).html


@pytest.mark.full  # test_sixteen_bits.py has the model itself in these types.
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits(tmp_path, dtype):
    reference_of("gemma2", num_hidden_layers=2).save_pretrained(tmp_path)
    models = [pj.Jitted(pj.lm.load(tmp_path, dtype=x)) for x in (dtype, "float32")]

    def measure(logits):
        return logits[{"seq": -1, "vocabulary": 3}]

    for tool in (
        lambda x: pj.lm.logit_attribution(x, TOKENS, 7)["heads"],
        lambda x: pj.lm.patch_edges(x, OTHER_TOKENS, 0.5)(TOKENS),
        lambda x: pj.lm.edge_attribution(x, TOKENS, OTHER_TOKENS, measure),
        lambda x: pz.nx.wrap(pj.lm.loss(x, TOKENS)),
    ):
        ours, exact = (np.float32(tool(x).canonicalize().data_array) for x in models)
        np.testing.assert_allclose(ours, exact, atol=0.1 * np.abs(exact).max())
