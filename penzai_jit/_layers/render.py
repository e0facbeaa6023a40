"""A wrapper in treescope. This only reads the tree and what the wrapper remembers."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from treescope import formatting_util
from treescope import rendering_parts as parts

from .._signature.call import ROOT
from .._trace import cache, regions
from .engine import never
from .wrapper import Wrapper, memory_of

_INDEXED = re.compile(r"(.*)\[(\d+)\]")


def render(wrapper: Wrapper, path: str | None, subtree_renderer: Any) -> Any:
    # A selection puts markers in the tree that it shows, and a predicate may dislike
    # them.
    try:
        sites = regions.choose(wrapper.body, wrapper.regions, wrappers=True)
        count = f"{len(sites) or 'no'} region{'' if len(sites) == 1 else 's'}"
    except Exception as error:
        sites, count = [], f"regions unknown ({type(error).__name__})"
    summary = f" # {wrapper._backend}, {count}, {_state(wrapper)}"
    notes = [
        parts.fold_condition(
            expanded=parts.comment_color(parts.text(f"# region: {run}"))
        )
        for run in _runs([ROOT + site.path for site in sites])
    ]
    fields = parts.build_field_children(
        wrapper,
        path,
        subtree_renderer,
        dataclasses.fields(wrapper),  # type: ignore[arg-type]
    )
    color, pattern = formatting_util.parse_simple_color_and_pattern_spec(
        wrapper.treescope_color(), type(wrapper).__name__
    )
    return parts.build_foldable_tree_node_from_children(
        prefix=parts.render_dataclass_constructor(wrapper),
        children=[*notes, *fields],
        suffix=")",
        path=path,
        background_color=color,
        background_pattern=pattern,
        first_line_annotation=parts.comment_color(parts.text(summary)),
    )


def _state(wrapper: Wrapper) -> str:
    memory, made = (
        memory_of(wrapper),
        "compiled" if wrapper._backend == "jax" else "lowered",
    )
    trace = memory.last_trace()
    if trace is None or not cache.holds(trace):
        return (
            f"no longer {made}" if memory.last_trace is not never else "not called yet"
        )
    body = memory.body
    snapshot = body and body.snapshot
    if body and not (
        body.is_current() and (not snapshot or snapshot.tripwire.is_intact())
    ):
        return f"changed since it was {made}"
    return made


def _runs(paths: Sequence[str]) -> list[str]:
    """Paths, with neighbours in one list joined into a slice."""
    runs: list[list[Any]] = []
    for path in paths:
        match = _INDEXED.fullmatch(path)
        stem, index = (match[1], int(match[2])) if match else (path, None)
        if runs and index is not None and runs[-1][::2] == [stem, index]:
            runs[-1][2] += 1
        else:
            runs.append([stem, index, None if index is None else index + 1])
    return [
        stem
        if start is None
        else f"{stem}[{start}]"
        if stop == start + 1
        else f"each of {stem}[{start}:{stop}]"
        for stem, start, stop in runs
    ]
