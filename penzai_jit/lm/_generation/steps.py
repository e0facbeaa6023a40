"""`lm.generate_steps`."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.toolshed.save_intermediates import SaveIntermediate

from ..._base.exports import pickled
from ..._base.tracebacks import hiding_frames
from ..._edits.positions import KV_SEQ, SEQ
from ..._tools.after import with_layers
from ..._tree.named import to_numpy
from .._model.layers import public
from .._model.tokens import nested
from .._sites.activations import joined, site_names
from .._sites.layout import Blocks, Layout, request_for, reusable
from .._text.spelling import Spelling, TextStream
from .._text.tokenizer import Tokenizer, check_tokenizer
from .._user_layers.cache_checks import UncacheableError
from .generate import Generation, Prompt, Stop
from .sampling import Sampler


@pickled
@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One new token of each row. Its arrays have one entry along "seq".

    Attributes:
        tokens: The new tokens.
        logits: The logits from which they were chosen.
        activations: By the name of each site, its value at the position that gave
            those logits. Along "kv_seq" it is as long as the longest text so far.
        text: What the text gained in this step, or a list of that for a batch. A
            character that spans tokens comes whole with its last one, and a row that
            has stopped gains "". It is None unless `generate_steps` has a `tokenizer`.
    """

    tokens: NamedArray
    logits: NamedArray
    activations: dict[str, NamedArray]
    text: Any = None


@public
@hiding_frames
def generate_steps(
    model: pz.nn.Layer,
    prompt: Prompt,
    /,
    *,
    max_new_tokens: int,
    sites: str | Iterable[str] = (),
    block: Blocks = None,
    tokenizer: Tokenizer | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    key: jax.Array | None = None,
    stop: Stop = (),
) -> Iterator[Step]:
    """Yields the tokens of `generate` as they are made, with logits and activations.

    Nothing runs until the next step is asked for, so you can stop at any time. The
    model's state variables can be read and set between steps.

    Args:
        model: As for `generate`, like all the arguments but these three.
        sites: Names from [the table of sites](activations.md#sites).
        block: As for `activations`.
        tokenizer: The model's, which gives each step its `text`.

    Examples:
        >>> prompt = tokenizer.encode("One, two, three,")
        >>> steps = pj.lm.generate_steps(gpt2, prompt, max_new_tokens=9, sites="z")
        >>> first = next(steps)
        >>> tokenizer.decode(first.tokens), first.activations["z"].named_shape["block"]
        (' four', 6)
    """
    run = Generation(
        model,
        prompt,
        count=max_new_tokens,
        sampler=Sampler.checked(temperature, top_k=top_k, top_p=top_p, key=key),
        stop=stop,
    )
    names = site_names(sites) if isinstance(sites, str) or sites else []
    probes = _Probes(run, names, reusable(block))
    streams = []
    if tokenizer is not None:
        check_tokenizer(tokenizer)
        spelling = Spelling(tokenizer.inner)
        streams = [TextStream(spelling, row.tolist()) for row in run.prompts]
    return _steps(run, probes, streams)


def _steps(
    run: Generation, probes: "_Probes", streams: list[TextStream]
) -> Iterator[Step]:
    run.start(probes.transformer)
    with contextlib.closing(run):  # The caller may stop at any step.
        while not run.is_over():
            yield _step(run, probes, streams)
    run.saved.join()


@hiding_frames
def _step(run: Generation, probes: "_Probes", streams: list[TextStream]) -> Step:
    try:
        with run.saved.protected():
            logits = run.step(probes)
    except UncacheableError as error:
        run.give_up_cache(error)
        with run.saved.protected():
            logits = run.step(probes)
    shape = {**run.axes, SEQ: 1, "vocabulary": logits.shape[1]}
    return Step(
        tokens=run.new_tokens(run.done - 1),
        logits=_named(logits, shape),
        activations=probes.taken(),
        text=_gained_text(run, streams) if streams else None,
    )


def _gained_text(run: Generation, streams: list[TextStream]) -> object:
    texts = [
        stream.gain(run.new_ids(row, run.done - 1), is_last=not run.is_open[row])
        for row, stream in enumerate(streams)
    ]
    return nested(texts, run.axes)


def _named(data: jax.Array | np.ndarray, shape: dict[str, int]) -> NamedArray:
    array = jax.device_put(data.reshape([*shape.values()]))
    return NamedArray(collections.OrderedDict(shape), array)


class _Probes:
    """Gathers each row's values at some sites, from the calls that a decoder makes."""

    def __init__(self, run: Generation, names: list[str], block: Blocks) -> None:
        self._rows = run.axes
        self._stacked: set[str] = set()
        self._variables: dict[str, list[pz.StateVariable[object]]] = {}
        self._values: dict[str, NamedArray] = {}
        self.transformer = run.transformer
        if names:
            layout = Layout(run.transformer, request_for(names, block))
            self._stacked = {x for x in names if layout.has_block_axis(x, block)}
            layers = {}
            for name in dict.fromkeys(names):
                self._variables[name] = []
                for place in layout.values(name, block):
                    variable = pz.StateVariable(None, label=f"step {place.path}")
                    self._variables[name].append(variable)
                    layers[place.route] = SaveIntermediate(variable)
            self.transformer = with_layers(layout.model, layers)

    def after_call(self, last: np.ndarray | None, longest: int) -> None:
        """Keeps each row's values at the position that gave its logits."""
        for name, variables in self._variables.items():
            values = [var.value for var in variables]
            for var in variables:  # Or else the next call would have another signature.
                var.value = None
            if last is not None:
                whole = joined(name, values, stacks=name in self._stacked, on_host=True)
                self._values[name] = self._at(whole, last, longest)

    def _at(self, x: NamedArray, last: np.ndarray, longest: int) -> NamedArray:
        others = {
            axis: size
            for axis, size in x.named_shape.items()
            if axis not in (*self._rows, SEQ)
        }
        data = to_numpy(x, *self._rows, SEQ, *others)
        data = data.reshape(len(last), -1, *others.values())
        data = data[np.arange(len(last)), last]
        if KV_SEQ in others:
            others[KV_SEQ] = longest
        data = data[(slice(None), *map(slice, others.values()))]
        return _named(data, {**self._rows, SEQ: 1, **others})

    def taken(self) -> dict[str, NamedArray]:
        values = self._values
        self._values = {}
        return values
