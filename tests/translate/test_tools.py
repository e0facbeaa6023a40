"""Our tools on a translated model, against torch's hooks."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from penzai import pz

import penzai_jit as pj
from penzai_jit._trace.sandbox import Sandbox

from ..helpers import assert_same, compiles, run_python

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

from .architectures import MAIN, text  # noqa: E402
from .oracle import assert_agree, check_call, translated  # noqa: E402

BLOCKS = "bert.encoder.layer.*"


@pytest.fixture(scope="module")
def module():
    bert = MAIN[0]
    return bert._replace(config=bert.config | {"num_hidden_layers": 4}).build()


@pytest.fixture(scope="module")
def model(module):
    return pj.Jitted(translated(module, **text(1, 6)))


INPUTS = text(2, 5)
ARRAYS = pj.convert(INPUTS, "jax")


def test_the_tree_is_the_modules(model, module):
    for name, part in module.named_modules():
        layer = pj.at_modules(model.body, name).get()
        assert (layer.name, layer.kind) == (name, type(part).__name__)
    labels = {x.label for x in pz.unbind_params(model)[1]}
    assert (
        labels == dict(module.named_parameters()).keys() <= module.state_dict().keys()
    )
    assert model.bert.encoder.layer[-1].output.dense.name.endswith("3.output.dense")


def test_a_moved_edit_builds_no_other_block(model, module, monkeypatch):
    built = []
    build = Sandbox._build
    monkeypatch.setattr(Sandbox, "_build", lambda *x: built.append(x) or build(*x))
    for block in 0, 1, 2, 3, 1:
        built.clear()
        name = f"bert.encoder.layer.{block}.output"
        edited = pj.after(pj.at_modules(model, name), pj.Steer(0.5))
        assert_same(edited(**ARRAYS), pj.unwrap(edited)(**ARRAYS))
    assert built == []


def test_a_parent_may_reach_into_its_blocks_and_hold_them_twice():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x):
            return self.linear(x).tanh(), x.sum()

    class Parent(torch.nn.Module):
        def __init__(self, *, is_held_twice):
            super().__init__()
            self.blocks = torch.nn.ModuleList(Block() for _ in range(7))
            self.again = self.blocks if is_held_twice else None

        def forward(self, x):
            for block in self.blocks:
                x, total = block(x)
            return self.blocks[3].linear(x) + self.blocks[5].linear.bias * total

    x = torch.ones(2, 4)
    for is_held_twice in False, True:
        parent = Parent(is_held_twice=is_held_twice)
        model = translated(parent, x)
        for body in model, pz.freeze_variables(model):
            check_call(pj.Jitted(body), parent, x)


def test_an_output_is_a_mapping_with_attributes(model, module):
    output = check_call(model, module, **INPUTS)
    assert output.logits is output["logits"] is output[0] and output.loss is None
    assert list(jax.tree.map(jnp.shape, output).items()) == [("logits", (2, 5, 50))]


def test_values_that_transformers_collects_by_hooks(module):
    inputs = INPUTS | {"output_hidden_states": True}
    check_call(pj.Jitted(translated(module.bert, **inputs)), module.bert, **inputs)


def test_a_cache_is_refused_with_the_fix():
    module = next(x for x in MAIN if x.name.startswith("OPT")).build()
    with pytest.raises(NotImplementedError, match=r"DynamicCache.*\n.*use_cache=False"):
        translated(module, INPUTS["input_ids"])


def test_blocks_are_selected_in_order():
    module = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(12)])
    selection = pj.at_modules(translated(module, torch.ones(2)), "*")
    assert [x.name for x in selection.get_sequence()] == [*map(str, range(12))]


def test_no_match_lists_near_names(model):
    with pytest.raises(ValueError, match=r"\['bert.encoder.layer.\*.attention', "):
        pj.at_modules(model, "bert.encoder.layers.*.attn")
    with pytest.raises(TypeError, match="cannot look into"):
        pj.at_modules(abs, "a")


def steered(model, block, by=1.0):
    site = pj.at_modules(model, f"bert.encoder.layer.{block}.attention.self")
    return pj.after(site, pj.Steer(jnp.full(16, by)))


def test_an_edit_compiles_one_block_and_a_move_none(model, module):
    model(**ARRAYS)
    first, *moved = (steered(model, block) for block in (1, 0, 3))
    for edited, count in zip([first, *moved], (1, 0, 0), strict=True):
        with compiles() as seen:
            edited(**ARRAYS)
        assert seen.count == count
    site = module.bert.encoder.layer[1].attention.self
    with site.register_forward_hook(lambda _, args, y: (y[0] + 2, *y[1:])):
        check_call(steered(first, 1), module, **INPUTS)


def test_an_edit_gets_the_first_entry_of_an_output(model, module):
    def shift(_, args, output):
        output.last_hidden_state = output.last_hidden_state + 1

    site = pj.at_modules(model, "bert.encoder")
    edited = pj.after(site, pj.Steer(jnp.ones(16)))
    with module.bert.encoder.register_forward_hook(shift):
        check_call(edited, module, **INPUTS)
    assert type(pj.record(site, kwargs=ARRAYS).values[0]) is pj.TorchOutput
    output = pj.TorchOutput({"b": 1, "a": 2}, fields=["none", "b", "a"])
    negated = pj.after(pz.select(pz.nn.Identity()), lambda x: -x)(output)
    assert negated.to_tuple() == (-1, 2) and negated.none is None and output.b == 1


@pytest.mark.parametrize("name", ["layer", "layer.0.attention.self.dropout"])
def test_an_edit_after_a_module_that_never_runs_is_an_error(model, name):
    with pytest.raises(ValueError, match=f"{name}' is never called"):
        pj.after(pj.at_modules(model, f"bert.encoder.{name}"), pj.Patch(0.0))


def test_a_sweep_patches_by_block_and_position(model, module):
    clean = pj.record(pj.at_modules(model, BLOCKS), kwargs=ARRAYS)
    other = text(2, 5)
    table = pj.sweep(
        pj.at_modules(model, BLOCKS),
        lambda block, where, value: pj.after(pz.select(block), pj.Patch(value, where)),
        per_site=clean.values,
        values=jnp.eye(5, dtype=bool)[..., None],
        measure=lambda output: output.logits[0, 1, 7],
        kwargs=pj.convert(other, "jax"),
    ).unwrap("site", "value")
    for block, position in [(0, 1), (2, 3), (3, 1)]:

        def patch(_, args, y, block=block, position=position):
            y[:, position] = pj.convert(clean.values[block], "torch")[:, position]

        with module.bert.encoder.layer[block].register_forward_hook(patch):
            assert_agree(table[block, position], module(**other).logits[0, 1, 7])


def test_recorded_gradients(model, module):
    seen = []
    site = module.bert.encoder.layer[2].intermediate
    with site.register_forward_hook(lambda _, args, y: seen.append(y)):
        expected = torch.autograd.grad(module(**INPUTS).logits[0, 1, 7], seen)
    found = pj.record(
        pj.at_modules(model, "bert.encoder.layer.2.intermediate"),
        kwargs=ARRAYS,
        measure=lambda output: output.logits[0, 1, 7],
    )
    assert_agree(found.gradients, expected)


def test_reuse_and_explain(model):
    reusing = pj.Jitted(model.body, reuse=True)
    steered(reusing, 3)(**ARRAYS)
    with pj.watch() as log:
        ours = steered(reusing, 3, 2.0)(**ARRAYS)
    assert log.reused == 4
    assert_agree(ours, steered(model, 3, 2.0)(**ARRAYS))
    assert "encoder.layer.3" in str(pj.explain(model, kwargs=ARRAYS))


def test_sharded_weights_and_inputs(model, module):
    mesh = jax.make_mesh((2, 2), ("rows", "units"), (jax.sharding.AxisType.Auto,) * 2)

    def put(x, *axes):
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*axes)))

    sharded = pickle.loads(pickle.dumps(model))
    for layer in pj.at_modules(sharded, f"{BLOCKS}.intermediate.dense").get_sequence():
        layer.weight.value = put(layer.weight.value, "units")
    ours = sharded(**{name: put(x, "rows") for name, x in ARRAYS.items()})
    assert len(ours.logits.devices()) == 4
    assert_agree(ours, module(**INPUTS))


def test_treescope_shows_torchs_names_as_text(model):
    assert "BertLayer(" in treescope.render_to_text(steered(model, 1))
    odd = torch.nn.ModuleDict({"<b>x": torch.nn.Tanh()})
    odd.forward = odd["<b>x"].forward
    html = treescope.render_to_html(translated(odd, torch.ones(2)), compressed=False)
    assert "&lt;b&gt;x" in html and "<b>x" not in re.sub('="[^"]*"', "", html)


def test_a_layer_in_a_childs_place(model, module):
    name = "bert.encoder.layer.1.intermediate"
    site = pj.at_modules(model, name)
    own = module.get_submodule(name)
    check_call(site.set(pj.FromTorch.from_module(own, name)), module, **INPUTS)
    with pytest.raises(
        ValueError, match="result of 'intermediate' to have the size 24"
    ):
        site.set(pz.nn.Identity())(**ARRAYS)
    with pytest.raises(ValueError, match="never called"):
        model.bert.encoder.layer(jnp.ones(2))


def test_the_numpy_backend(model, module):
    ours = pj.OnNumpy(model.body)(**pj.convert(ARRAYS, "numpy"))
    assert_agree(ours, module(**INPUTS))


@pytest.mark.slow
def test_a_pickle_opens_without_torch(model, tmp_path):
    edited = steered(model, 1)
    (tmp_path / "model").write_bytes(pickle.dumps((edited, ARRAYS, edited(**ARRAYS))))
    program = """
        import pickle, sys
        sys.modules.update(torch=None, transformers=None, sympy=None)
        model, arrays, output = pickle.load(open(sys.argv[1], "rb"))
        print(float(abs(model(**arrays).logits - output.logits).max()))
    """
    assert np.isclose(
        float(run_python(program, tmp_path / "model").stdout), 0, atol=1e-5
    )
