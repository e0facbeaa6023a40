"""The reason for a trace names the edit that was made."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

import penzai_jit as pj

from ..helpers import Apply, import_nnx, ones, tokens, transformer, vector
from ..signature.test_staleness import Plain


def at_block(model, index):
    return pz.select(model).at_instances_of(TransformerBlock).pick_nth_selected(index)


def reasons(jitted, *args):
    with pj.watch() as log:
        jitted(*args)
    return [event.reason for event in log.events if event.kind == "trace"]


@pytest.mark.costly
@pytest.mark.parametrize("index", [0, 1, 3])
def test_a_block_that_is_removed_or_put_back(index):
    model = pj.Jitted(transformer(4))
    shorter = at_block(model, index).remove_from_parent()
    change = f".body.body.sublayers[{index + 1}]: TransformerBlock"
    model(tokens())
    assert reasons(shorter, tokens())[-1] == f"{change} removed"
    pj.clear_cache()
    shorter(tokens())
    assert reasons(model, tokens())[-1] == f"{change} inserted"


def test_another_activation_after_other_edits():
    def with_activation(function):
        site = at_block(model, 1).at_instances_of(pz.nn.Elementwise)
        return site.set(pz.nn.Elementwise(function))

    model = pj.Jitted(transformer(4))
    model(tokens()), at_block(model, 1).remove_from_parent()(tokens())
    for function, change in [
        (jax.nn.relu, "silu -> relu"),
        (jax.nn.gelu, "relu -> gelu"),
    ]:
        found = reasons(with_activation(function), tokens())
        assert found[0] == found[1]
        assert found[0].startswith(".body.body.sublayers[2].")
        assert found[0].endswith(f".fn: {change}")

    mlp = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))
    pj.Jitted(mlp)(ones())
    edited = pj.Jitted(eqx.tree_at(lambda m: m.activation, mlp, jax.nn.gelu))
    assert reasons(edited, ones()) == [".body.activation: relu -> gelu"]


def test_a_call_after_a_recording():
    model = pj.Jitted(transformer(3))
    model(tokens())
    for _ in range(9):
        pj.record(at_block(model, 1).at_instances_of(pz.nn.Softmax), args=(tokens(7),))
    assert pj.explain(model, (tokens(7),)).reasons == ("argument axis seq: 5 -> 7",)
    softmax = at_block(model, 2).at_instances_of(pz.nn.Softmax)
    found = reasons(softmax.insert_after(pz.nn.ConstantRescale(2.0)), tokens(7))
    assert "ConstantRescale inserted" in found[0]
    assert not any("Tap" in reason for reason in found)


def test_edits_to_an_nnx_module():
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self):
            self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
            self.scale = 2

        def __call__(self, x):
            return self.drop(x) * self.scale

    net = Net()
    jitted = pj.Jitted(net)
    jitted(ones())
    net.scale = 3
    assert reasons(jitted, ones()) == [".body.scale: 2 -> 3"]
    net.eval()
    assert reasons(jitted, ones()) == [".body.drop.deterministic: False -> True"]
    net.extra = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    assert reasons(jitted, ones()) == [".body.extra: Linear inserted"]


def test_other_classes_are_not_a_change_of_their_methods():
    pj.Jitted(pz.nn.Sequential([pz.nn.Identity()]))(vector())
    found = reasons(pj.Jitted(pz.nn.Sequential([pz.nn.Softmax("x")])), vector())
    assert found == [".body.sublayers[0]: Identity -> Softmax"]


class Scaler(Plain):
    def scale(self, x):
        return x * self.k * len(vars(self))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda box: setattr(box, "k", 3), ".body.__self__.k: 2 -> 3"),
        (
            lambda box: setattr(box, "more", [1]),
            ".body.__self__.more: a list of 1 inserted",
        ),
    ],
)
def test_a_change_to_a_methods_object(change, reason):
    box = Scaler(2)
    jitted = pj.Jitted(box.scale)
    jitted(ones())
    change(box)
    assert reasons(jitted, ones()) == [reason]


def test_a_method_that_is_replaced(monkeypatch):
    jitted = pj.Jitted(pz.nn.ConstantRescale(2))
    jitted(vector())
    monkeypatch.setattr(pz.nn.ConstantRescale, "__call__", lambda self, x: x)
    (reason,) = reasons(jitted, vector())
    assert reason.startswith("the method ConstantRescale.__call__: ")


def test_an_error_blames_the_layer_that_raised_it():
    crop = Apply(lambda x, *_: x[{"embedding": slice(8)}])
    feed_forward = at_block(pj.Jitted(transformer(3)), 1).at(
        lambda block: block.sublayers[1].delta.sublayers[1]
    )
    model = feed_forward.insert_before(crop)
    with pytest.raises(pz.chk.StructureMismatchError) as caught:
        model(tokens())
    (note,) = [x for x in caught.value.__notes__ if x.startswith("Raised in")]
    path = note.removeprefix("Raised in the layer at ")
    assert path.startswith(".body.body.sublayers[2].sublayers[1].delta.sublayers[2]")
    assert isinstance(eval(f"model{path}"), pz.nn.Linear)


def test_an_error_in_a_layer_that_stands_in_two_places():
    failing = Apply(lambda x, *_: x @ jnp.ones((4, 5)))
    model = pz.nn.Sequential([failing, pz.nn.Residual(failing)])
    with pytest.raises(TypeError) as caught:
        pj.Jitted(model)(ones())
    assert "Raised in the layer at .body.sublayers[1].delta" in caught.value.__notes__


def test_jaxs_error_names_the_input():
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"argument\['b'\]"):
        pj.Jitted(lambda x: bool(x["b"][0]))({"a": ones(), "b": ones()})
