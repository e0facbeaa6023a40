"""Renders a wrapper in treescope, with its backend, regions and compilation status.

Rendering only reads the tree and the wrapper's last trace. It never traces or compiles.
"""

import dataclasses
import itertools
import re
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from treescope import formatting_util
from treescope import rendering_parts as parts

from .._base.aliases import Renderer
from .._signature.body import capture_body
from .._signature.call import ROOT
from .._trace import cache, regions
from .._trace.trace import Trace
from .._tree.flatten import BadLeafError, Mode
from .._tree.specs import is_same

_INDEXED = re.compile(r"(.*)\[(\d+)\]")


def render(
    wrapper: regions.Boundary,
    *,
    backend: str,
    last_trace: weakref.ref[Trace] | None,
    path: str | None,
    renderer: Renderer,
) -> object:
    """Renders a wrapper with a summary such as `# jax, 24 regions, compiled`."""
    # Displaying a `pz.Selection` puts marker nodes in the tree, on which the user's
    # `regions` predicate may raise. The model must still be shown.
    try:
        places = regions.choose(wrapper.body, wrapper.regions, wrappers=True)
        count = f"{len(places) or 'no'} region{'' if len(places) == 1 else 's'}"
    except Exception as error:
        places = []
        count = f"regions unknown ({type(error).__name__})"
    ready_word = "compiled" if backend == "jax" else "lowered"
    summary = f" # {backend}, {count}, {_status(wrapper, last_trace, ready_word)}"
    runs = _as_slices([ROOT + place.path for place in places])
    lines = [f"# region: {run}" for run in runs]
    return render_with(wrapper, summary, lines=lines, path=path, renderer=renderer)


def render_with(
    wrapper: Any,
    summary: str,
    *,
    lines: Sequence[str],
    path: str | None,
    renderer: Renderer,
) -> object:
    """Renders a wrapper as Penzai renders any layer, with comments added.

    `summary` goes on the first line. `lines` go above the fields, and show only when
    the node is expanded. An option that has its default is left out.
    """
    comments = [parts.comment_color(parts.text(line)) for line in lines]
    notes = [parts.fold_condition(expanded=comment) for comment in comments]
    fields = [
        field
        for field in dataclasses.fields(wrapper)
        if not is_same(getattr(wrapper, field.name), field.default)
    ]
    children = parts.build_field_children(wrapper, path, renderer, fields)
    color, pattern = formatting_util.parse_simple_color_and_pattern_spec(
        wrapper.treescope_color(), type(wrapper).__name__
    )
    return parts.build_foldable_tree_node_from_children(
        prefix=parts.render_dataclass_constructor(wrapper),
        children=[*notes, *children],
        suffix=")",
        path=path,
        background_color=color,
        background_pattern=pattern,
        first_line_annotation=parts.comment_color(parts.text(summary)),
    )


def _status(
    wrapper: regions.Boundary, last_trace: weakref.ref[Trace] | None, ready_word: str
) -> str:
    """Says whether the wrapper's last trace is still cached and still matches its body.

    `ready_word` is the word for a trace that is ready to run: "compiled" or "lowered".
    """
    if last_trace is None:
        return "not called yet"
    trace = last_trace()
    signature = trace and cache.signature_of(trace)
    if not signature:
        return f"no longer {ready_word}"
    try:
        body, _ = capture_body(wrapper.body, wrapper.regions, Mode.CALL)
        statics = body.current_snapshot(signature.traced).key
        is_current = (body.key, statics) == (signature.body, signature.body_statics)
    except (BadLeafError, RecursionError):
        is_current = False
    return ready_word if is_current else f"changed since it was {ready_word}"


def _as_slices(paths: Sequence[str]) -> Iterator[str]:
    """Yields the paths, with consecutive items of one list merged into a slice.

    For example, `.a[1]`, `.a[2]` and `.b` become `each of .a[1:3]` and `.b`.
    """

    def run_of(item: tuple[int, str]) -> Hashable:
        # Consecutive items have the same difference between index and position.
        match = _INDEXED.fullmatch(item[1])
        return (match[1], int(match[2]) - item[0]) if match else item

    for _, run in itertools.groupby(enumerate(paths), run_of):
        first, *rest = (path for _, path in run)
        stop = rest and int(rest[-1].rpartition("[")[2][:-1]) + 1
        yield f"each of {first[:-1]}:{stop}]" if rest else first
