"""`effect_report`, `handlers_around`, `handlers_inside` and `enclose_handlers`."""

import jax
import pytest
import treescope
from penzai import pz as pz2
from penzai.deprecated.v1 import pz

import penzai_jit as pj

from ..effects import Log, Noise, ask, numbers, tell
from ..helpers import Accumulate, Apply, assert_same

Jitted = pj.v1.Jitted


@pytest.fixture
def model():
    inside = pz.de.WithConstantSideInputs.handling(ask("k"), {"k": numbers()}, "inputs")
    body = pz.nn.Sequential(
        [Noise(), Jitted(pz.nn.Sequential([inside, Noise(), tell("t")]))]
    )
    keys = pz.de.WithFrozenRandomState.handling(
        body, jax.random.key(0), handler_id="keys"
    )
    return pz.de.CollectingSideOutputs.handling(keys, handler_id="outputs")


def test_the_report(model):
    tree = {"model": model, "loose": [Jitted(Log()), ask("unknown")]}
    with pj.watch() as log:
        report = pj.effect_report(tree)
    assert (log.calls, log.events) == (0, [])
    wrapper = "['model'].body.body.sublayers[1]"
    assert [
        (e.effect.__name__, e.kind, e.tag, e.handler, e.status, e.crosses)
        for e in report
    ] == [
        ("LogEffect", "reference", None, "log_3fa1", "broken", ()),
        ("SideInputEffect", "request", "unknown", None, "unhandled", ()),
        ("RandomEffect", "reference", None, "keys", "contained", ()),
        ("SideInputEffect", "reference", "k", "inputs", "contained", ()),
        ("RandomEffect", "reference", None, "keys", "crossing", (wrapper,)),
        ("SideOutputEffect", "reference", "t", "outputs", "crossing", (wrapper,)),
    ]
    for entry in report:
        assert (
            eval("tree" + entry.path, {"tree": tree}).effect_protocol() is entry.effect
        )
    lines = str(report).splitlines()
    assert lines[0] == "Effects: 1 broken, 1 unhandled, 2 crossing, 2 contained"
    assert lines[5].endswith(f"crossing Jitted at {wrapper}")
    assert "connect_effects" in lines[-3]
    assert "2 contained. If broken," in report._repr_mimebundle_()["text/html"]
    assert str(pj.effect_report(Jitted(abs))) == "Effects: none"


def test_a_report_made_while_a_handler_runs():
    reports = []

    @pz.pytree_dataclass
    class Spy(pz.Layer):
        body: object

        def __call__(self, x):
            reports.append(pj.effect_report(self.body))

    pz.de.CollectingSideOutputs.handling(
        Spy([tell(1), Jitted(tell(2))]), handler_id="h"
    )(0)
    assert [(e.kind, e.tag, e.handler, e.status) for e in reports[0]] == [
        ("implementation", 1, "h", "contained"),
        ("implementation", 2, "h", "crossing"),
    ]


def test_the_report_of_a_v2_model():
    stream = pz2.RandomStream.from_base_key(jax.random.key(0), "dropout")
    counters = [Accumulate(pz2.StateVariable(0, label=f"c{i}")) for i in range(3)]
    inner = pz2.nn.Sequential([*counters[:2], Apply(abs, stream)])
    report = pj.effect_report(pz2.nn.Sequential([pj.Jitted(inner), counters[2]]))
    assert [(e.kind, e.tag, e.region, e.crosses) for e in report] == [
        ("state variable", "c0", ".sublayers[0].body.sublayers[0]", (".sublayers[0]",)),
        ("state variable", "c1", ".sublayers[0].body.sublayers[1]", (".sublayers[0]",)),
        (
            "random stream",
            "dropout",
            ".sublayers[0].body.sublayers[2]",
            (".sublayers[0]",),
        ),
    ]


def test_a_long_report_prints_short_and_renders_whole_with_tags_as_text():
    report = pj.effect_report([tell(f"<script>{i}") for i in range(100)])
    assert len(report) == 100
    assert len(str(report).splitlines()) < 26
    assert "<script>99" in treescope.render_to_text(report)
    html = treescope.render_to_html(report, compressed=False)
    assert "&lt;script&gt;99" in html.replace("&amp;", "&")
    assert "<script>99" not in html


def ids(selection):
    assert isinstance(selection, pz.Selection)
    return [handler.handler_id for handler in selection.get_sequence()]


def test_selecting_handlers(model):
    assert ids(pj.handlers_around(model)) == ["outputs"]
    assert ids(pj.handlers_around(model.body)) == ["keys"]
    assert ids(pj.handlers_around(model, effect=pz.de.RandomEffect)) == ["keys"]
    assert ids(pj.handlers_around(model, effect=pz.de.SideInputEffect)) == []
    assert ids(pj.handlers_inside(model)) == ["inputs"]
    assert ids(pj.handlers_inside(model, effect=pz.de.SideInputEffect[int])) == [
        "inputs"
    ]
    assert ids(pj.handlers_inside(model, effect=pz.de.RandomEffect)) == []
    for effect in ("random", pz.de.RandomRequest):
        with pytest.raises(TypeError, match=r"pz\.de\.RandomEffect"):
            pj.handlers_around(model, effect=effect)

    wrapped = pj.handlers_around(model, effect=pz.de.RandomEffect).apply(Jitted)
    assert isinstance(wrapped.body, Jitted)
    assert_same(wrapped(numbers())[0], model(numbers())[0])


def test_one_handler_object_in_two_places():
    handler = pz.de.WithRandomKeyFromArg.handling(Noise())
    selection = pj.handlers_inside([handler, Jitted(handler)])
    assert list(map(jax.tree_util.keystr, selection.selected_by_path)) == ["[1].body"]


def test_enclosing(model):
    untouched = Jitted(pz.nn.Identity())
    enclosed, same = pj.enclose_handlers([model, untouched])
    assert same is untouched
    assert isinstance(enclosed, Jitted)
    assert pz.select(enclosed.body).at_instances_of(Jitted).is_empty()
    assert {entry.status for entry in pj.effect_report(enclosed)} == {"contained"}
    assert_same(enclosed(numbers()), pj.unwrap(model)(numbers()))
    assert ids(pj.handlers_around(model)) == ["outputs"]


def test_enclosing_stops_at_the_handlers_it_needs():
    keys = pz.de.WithFrozenRandomState.handling(Jitted(Noise()), jax.random.key(0))
    model = pz.de.CollectingSideOutputs.handling(pz.nn.Sequential([keys, tell()]))
    enclosed = pj.enclose_handlers(model)
    assert isinstance(enclosed.body.sublayers[0].body.body, Noise)
    assert isinstance(pj.enclose_handlers(Jitted(keys)).body.body, Noise)
    broken = Jitted(Log())
    assert pj.enclose_handlers(broken) is broken
