"""Edits of a transformer that padding or a cache could mislead, and the oracle."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.models.transformer import model_parts

import penzai_jit as pj
from penzai_jit.demo._models import knock_out_head

from ..helpers import static

nmap = pz.nx.nmap


@pz.pytree_dataclass
class Edit(pz.nn.Layer):
    """A user's layer, which calls `fn(x, token_positions)`."""

    fn: Callable = static()

    def __call__(self, x, /, **side_inputs):
        return self.fn(x, side_inputs["token_positions"])


def after_block(model, layer):
    blocks = pz.select(model).at_instances_of(model_parts.TransformerBlock)
    return blocks.pick_nth_selected(0).insert_after(layer)


def after_softmax(model, layer):
    softmax = pz.select(model).at_instances_of(pz.nn.Softmax)
    return softmax.pick_nth_selected(0).insert_after(layer)


def before_softmax(model, layer):
    softmax = pz.select(model).at_instances_of(pz.nn.Softmax)
    return softmax.pick_nth_selected(0).insert_before(layer)


def stream(model, **axes):
    """Random values with the residual stream's axis."""
    axes["embedding"] = model.metadata.embedding_dim
    data = np.random.default_rng(0).normal(size=[*axes.values()]).astype(np.float32)
    return pz.nx.wrap(2 * data, *axes)


def index(x, axis):
    return pz.nx.arange(axis, x.named_shape[axis])


def hide_key(x, _):
    return x * (index(x, "kv_seq") != 2)


def renormalise(x, _):
    x = x * (index(x, "kv_seq") != 1)
    return x / x.untag("kv_seq").sum()


def by_position(x, positions):
    return x + x / (positions + 1)


def by_index(x, _):
    return x * (1 + (index(x, "seq") == 1))


def centre(x, _):
    return x - x.untag("seq").mean() / 2


def running_sum(x, _):
    return nmap(jnp.cumsum)(x.untag("seq")).tag("seq")


def largest(x, _):
    return x + x.untag("seq").max()


def along_seq(function):
    """A user's layer that gives `function` a plain array whose first axis is "seq"."""
    return Edit(lambda x, _: nmap(function)(x.untag("seq")).tag("seq"))


def from_index(start):
    return along_seq(lambda x: x.at[start:].add(3.0))


def at_length(length):
    return along_seq(lambda x: -x if len(x) == length else x)


def counting_length(start):
    return along_seq(lambda x: x * max(len(x) - start, 1))


BY_LENGTH = {"slice": from_index, "test": at_length, "count": counting_length}
"""Layers that treat each position alone at some lengths, but not from or at one."""


def mask_along(axis, *chosen):
    return pz.nx.wrap(np.isin(np.arange(3), chosen), axis)


CACHEABLE = {
    "none": lambda m: m,
    "knockout": lambda m: knock_out_head(m, 0, 0),
    "patch": lambda m: after_block(m, pj.Patch(stream(m), positions=1)),
    "prompt's value": lambda m: after_block(m, pj.Patch(stream(m, seq=3), where=0.5)),
    "steer": lambda m: after_block(m, pj.Steer(stream(m), positions=slice(2, None))),
    "mask": lambda m: after_block(m, pj.Steer(stream(m), mask_along("seq", 0, 2))),
    "project": lambda m: after_block(m, pj.Project(stream(m), positions=[0, 3])),
    "patch a key": lambda m: after_softmax(m, pj.Patch(0.0, mask_along("kv_seq", 2))),
    "patch a score": lambda m: before_softmax(
        m, pj.Patch(-1e9, mask_along("kv_seq", 1))
    ),
    "hide a key": lambda m: after_softmax(m, Edit(hide_key)),
    "by position": lambda m: after_block(m, Edit(by_position)),
}
UNCACHEABLE = {
    "renormalise": lambda m: after_softmax(m, Edit(renormalise)),
    "by index": lambda m: after_block(m, Edit(by_index)),
    "centre": lambda m: after_block(m, Edit(centre)),
    "running sum": lambda m: after_block(m, Edit(running_sum)),
    "largest": lambda m: after_block(m, Edit(largest)),
    "look ahead": lambda m: after_softmax(m, pj.Steer(0.25, positions=0)),
}
EDITS = CACHEABLE | UNCACHEABLE


def named(ids, *axes):
    return pz.nx.wrap(np.array(ids, np.int32), *axes, "seq")


def padded(rows, side="right", pad=0):
    """The tokens and the mask, along "batch" and "seq"."""
    width = max(map(len, rows))
    widths = [(0, width - len(row))[:: 1 if side == "right" else -1] for row in rows]
    pairs = list(zip(rows, widths, strict=True))
    ids = [np.pad(row, own, constant_values=pad) for row, own in pairs]
    mask = [np.pad(np.ones(len(row), int), own) for row, own in pairs]
    return named(ids, "batch"), named(mask, "batch")


def batch_of(rows):
    lengths = pz.nx.wrap(np.array([*map(len, rows)], np.int32), "batch")
    return pj.lm.Padded(padded(rows)[0], lengths)


def alone(model, row, compiled=False):
    """Penzai's own call on one text, in which none of our padding code runs."""
    plain = model_parts.TransformerLM(model.body, model.metadata)
    if compiled:
        logits = jax.jit(lambda m, x: m(x))(pz.freeze_params(plain), named(row))
    else:
        logits = plain(named(row))
    return np.asarray(logits.unwrap("seq", "vocabulary"))


def assert_rows(logits, mask, expected):
    found = np.asarray(logits.unwrap("batch", "seq", "vocabulary"))
    is_real = np.asarray(mask.unwrap("batch", "seq"), bool)
    for ours, own, theirs in zip(found, is_real, expected, strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours[own], theirs, atol=1e-3, rtol=1e-3)
