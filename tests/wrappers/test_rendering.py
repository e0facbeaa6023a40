"""What a notebook shows."""

import dataclasses
import re
import sys
import threading
from html.parser import HTMLParser

import jax
import pytest
import treescope
from penzai import pz

import penzai_jit as pj
from penzai_jit._base import progress
from penzai_jit._xla import compile as compiling

from ..helpers import (
    Accumulate,
    Apply,
    block,
    blocks,
    ones,
    run_python,
    transformer,
    values,
)

NASTY = "<img src=x onerror=alert(1)>"


def shown(value):
    with treescope.active_expansion_strategy.set_scoped(expand_all):
        return treescope.render_to_text(value)


def expand_all(part):
    treescope.layout_algorithms.expand_to_depth(part, 99)


def first_line(wrapper):
    return shown(wrapper).splitlines()[0].partition("# ")[2]


def test_a_wrapper_shows_its_backend_regions_and_state():
    model = pj.Jitted(blocks(3))
    assert first_line(model) == "jax, 3 regions, not called yet"
    assert "# region: each of .body.sublayers[0:3]" in shown(model)
    assert shown(model).count("Block(") == 3
    model(ones())
    assert first_line(model) == "jax, 3 regions, compiled"
    model.sublayers.pop()
    assert first_line(model) == "jax, 2 regions, changed since it was compiled"
    pj.lower(model, (ones(),)).compile()
    model(ones())
    pj.clear_cache()
    assert first_line(model) == "jax, 2 regions, no longer compiled"

    adapter = pj.OnNumpy(block())
    adapter(ones())
    assert first_line(adapter) == "numpy, no regions, lowered"
    assert first_line(pj.OnCupy(block())) == "cupy, no regions, not called yet"
    assert "# jax" in shown(pj.v1.Jitted(abs))


def test_copy_paths_lead_to_the_nodes():
    model = pz.nn.Sequential(
        [pj.Jitted(pz.nn.Sequential([pj.OnNumpy(transformer(2))]))]
    )
    page = treescope.render_to_html(model, compressed=False)
    paths = set(re.findall(r'data-copy=\\?"([^"\\]+)', page))
    assert ".sublayers[0].body.sublayers[0].body.body.sublayers[2]" in paths
    for path in paths:
        eval("model" + path.replace("&#x27;", "'"), {"model": model})


def test_rendering_runs_nothing_and_keeps_the_weights():
    def refuse(*_):
        raise AssertionError("The model was run.")

    model = pj.Jitted(pz.nn.Sequential([block(0), block(1), Apply(refuse)]))
    before = values(model)
    with pj.watch() as log:
        treescope.render_to_html(model)
        treescope.render_to_html(pz.select(model).at_instances_of(Apply))
    assert (log.events, pj.cache_info().misses) == ([], 0)
    assert all(a is b for a, b in zip(values(model), before, strict=True))


def as_html(report):
    return report._repr_mimebundle_(include=None, exclude=None)["text/html"]


def reports():
    state = Accumulate(pz.StateVariable(ones(), label=NASTY))
    model = pj.Jitted(Apply(lambda x, leaf, _: leaf[NASTY](x), {NASTY: state}, "a"))
    other = dataclasses.replace(
        model, body=dataclasses.replace(model.body, fixed=NASTY)
    )
    with pj.watch() as log:
        model(ones())
        explanation = pj.explain(other, (ones(),))
        other(ones())
    wrong = pj.Jitted(lambda x: {NASTY: x + isinstance(x, jax.core.Tracer)})
    return log, explanation, pj.effect_report(model), pj.verify(wrong, (ones(),))


def test_reports_are_tables_and_labels_stay_text():
    for report in reports():
        assert NASTY in repr(report)
        assert NASTY in shown(report)
        assert "<table>" in as_html(report)
        for page in (
            as_html(report),
            treescope.render_to_html(report, compressed=False),
        ):
            assert "&lt;img" in page
            assert "<img" not in page


def test_a_regions_path_stays_text():
    model = pj.Jitted(Apply(abs, {NASTY: block(0), "other": block(1)}))
    # Parsed, as treescope's copy buttons hold the path in a quoted attribute.
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(treescope.render_to_html(model, compressed=False))
    assert f"# region: .body.leaf[{NASTY!r}]" in texts
    assert "img" not in tags


def test_a_log_has_a_timeline():
    log = reports()[0]
    bars = [line.split()[0] for line in shown(log).splitlines()[2:]]
    assert len(bars) == len(log.events) == 3
    assert bars[0][0] == bars[-1][-1] == "█"
    assert as_html(log).count("margin-left") == 3
    with pj.watch() as empty:
        assert "<table>" not in as_html(empty)


@pytest.fixture
def slow_compiles(monkeypatch):
    """Each compile lasts until a bar is drawn, or is known not to be."""
    drawn, compile_job, write = (
        threading.Event(),
        compiling.Job.compile,
        sys.stderr.write,
    )

    def wait_and_compile(job):
        drawn.wait(30 if progress.is_interactive() else 0)
        return compile_job(job)

    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(compiling.Job, "compile", wait_and_compile)
    monkeypatch.setattr(sys.stderr, "write", lambda text: (drawn.set(), write(text))[1])


@pytest.mark.parametrize("is_interactive", [False, True])
def test_a_slow_compile_shows_progress_when_interactive(
    capsys, request, monkeypatch, is_interactive
):
    request.getfixturevalue("slow_compiles")
    monkeypatch.setattr(progress, "is_interactive", lambda: is_interactive)
    pj.Jitted(blocks(2))(ones())
    assert ("Compiling" in capsys.readouterr().err) == is_interactive


def test_a_quick_compile_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    monkeypatch.setattr(progress, "DELAY", 600)
    pj.Jitted(blocks(2))(ones())
    assert capsys.readouterr().err == ""


def test_a_sweep_shows_one_bar(capsys, request, monkeypatch):
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    monkeypatch.setattr(progress, "DELAY", 0)
    text = []

    def measure(y):
        while "Sweeping" not in "".join(text):
            text.append(capsys.readouterr().err)
        return pj.Jitted(jax.numpy.sum)(y)

    sites = pz.select(pj.Jitted(blocks(2))).at(lambda m: m.body.sublayers[0])
    pj.sweep(
        sites, lambda node, _: node, measure=measure, args=(ones(),), values=[1, 2]
    )
    assert "0/2" in "".join(text)
    assert "Compiling" not in "".join(text) + capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.notebook
def test_autoreload_and_redefinitions_take_effect_on_the_next_call(tmp_path):
    done = run_python(
        '''
        import itertools, os, pathlib, sys
        from IPython.core.interactiveshell import InteractiveShell

        sys.dont_write_bytecode = True
        sys.path.insert(0, sys.argv[1])
        os.environ["IPYTHONDIR"] = sys.argv[1]
        file, clock = pathlib.Path(sys.argv[1], "layers.py"), itertools.count(2e9, 10)
        shell = InteractiveShell.instance()

        def write(constant, offset, expression):
            file.write_text(f"""if True:
            import equinox as eqx
            from penzai import pz
            SCALE = {constant}
            def helper(x):
                return x + {offset}
            @pz.pytree_dataclass
            class Layer(pz.nn.Layer):
                def __call__(self, x):
                    return {expression}
            class Module(eqx.Module):
                def __call__(self, x):
                    return {expression}
            """)
            os.utime(file, (next(clock),) * 2)

        def run(cell):
            shell.run_cell(cell).raise_error()

        write(2, 1, "helper(x) * SCALE")
        run("""%load_ext autoreload
        %autoreload 2
        import jax.numpy as jnp, layers, penzai_jit as pj
        from penzai import pz
        def local(x): return x
        models = [
            pj.Jitted(pz.nn.Sequential([layers.Layer(), layers.Layer()])),
            pj.Jitted(layers.Module()),
            pj.OnNumpy(lambda x: local(layers.helper(x))),
        ]
        def show():
            x = jnp.array(1)
            found = [[int(m(x)) for _ in range(4)][-1] for m in models]
            assert found == [int(m.body(x)) for m in models], found
            print(found)
        show()""".replace("\\n        ", "\\n"))
        for version in (3, 1, "helper(x) * SCALE"), (3, 2, "helper(x) - SCALE"):
            write(*version)
            run("show()")
        run("def local(x): return -x\\nshow()")
        ''',
        tmp_path,
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith("[")]
    assert lines == ["[10, 4, 2]", "[21, 6, 2]", "[-1, 0, 3]", "[-1, 0, -3]"]


def test_a_wrapper_shows_only_the_options_that_were_set():
    assert "=" not in shown(pj.Jitted(abs)).replace("body=", "")
    text = shown(pj.Bucketed(pj.Jitted(abs, reuse=True, regions=None), sizes=(4,)))
    assert re.findall(r"(\w+)=", text) == ["body", "body", "regions", "reuse", "sizes"]
