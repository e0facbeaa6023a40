"""The same notebook cells, written for us and for transformers with hooks.

Each cell starts from a text, as a user's first line does, and ends with a NumPy array.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from penzai import pz

import penzai_jit as pj

from .models import NamedArray

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array")

OURS = "penzai_jit"
HOOKS = "transformers with hooks"


def _squashed(x: Array) -> Array:
    """A user's own edit, which both libraries can run."""
    return x / (1 + x * x)


def _direction(width: int, strength: float) -> np.ndarray:
    return (strength * np.cos(np.arange(width))).astype(np.float32)


class Ours:
    """The cells, on a model that `wrap` has compiled."""

    def __init__(self, name: str, wrap: Callable[[pz.nn.Layer], pz.nn.Layer]) -> None:
        self.model = wrap(pj.lm.load(name))
        self._encode = pj.lm.load_tokenizer(name).encode
        metadata = self.model.metadata
        self._width = metadata.embedding_dim
        head_axes = {**metadata.common_head_axes, **metadata.query_only_head_axes}
        self._head_count = int(np.prod([*head_axes.values()]))

    def _last_logits(self, model: pz.nn.Layer, text: str) -> np.ndarray:
        return pj.to_numpy(model(self._encode(text)), "seq", "vocabulary")[-1]

    def _edited(self, site: str, block: int, edit: pz.nn.Layer) -> pz.nn.Layer:
        return pj.lm.at(self.model, site, block).insert_after(edit)

    def _steered(self, block: int, strength: float) -> pz.nn.Layer:
        vector = pz.nx.wrap(_direction(self._width, strength), "embedding")
        return self._edited("resid_post", block, pj.Steer(vector))

    def predict(self, text: str) -> np.ndarray:
        return self._last_logits(self.model, text)

    def knock_out(self, text: str, block: int, head: int) -> np.ndarray:
        is_head = pz.nx.arange("heads", self._head_count) == head
        edited = self._edited("z", block, pj.Patch(0.0, where=is_head))
        return self._last_logits(edited, text)

    def apply_to_z(
        self, text: str, block: int, function: Callable[[Array], Array] = _squashed
    ) -> np.ndarray:
        edited = self._edited("z", block, pz.nn.Elementwise(function))
        return self._last_logits(edited, text)

    def drop_mlp(self, text: str, block: int) -> np.ndarray:
        return self._last_logits(self._edited("mlp_out", block, pj.Patch(0.0)), text)

    def steer(self, text: str, block: int, strength: float) -> np.ndarray:
        return self._last_logits(self._steered(block, strength), text)

    def read_z(self, text: str, block: int) -> np.ndarray:
        values = pj.lm.activations(self.model, self._encode(text), "z", block=block)
        z = pj.to_numpy(values["z"], "seq", "heads", "projection")
        return z.reshape(len(z), -1)

    def lens(self, text: str) -> np.ndarray:
        values = pj.lm.activations(self.model, self._encode(text), "resid_post")
        logits = pj.lm.unembed(self.model, values["resid_post"])
        return pj.to_numpy(logits, "block", "seq", "vocabulary")

    def loss(self, text: str) -> np.ndarray:
        return pj.to_numpy(pj.lm.loss(self.model, self._encode(text)))

    def gradient(self, text: str, block: int, token: int) -> np.ndarray:
        def logit(logits: NamedArray) -> NamedArray:
            return logits[{"seq": -1, "vocabulary": token}]

        values = pj.lm.activations(
            self.model, self._encode(text), "resid_post", block=block, measure=logit
        )
        assert values.gradients is not None
        return pj.to_numpy(values.gradients["resid_post"], "seq", "embedding")

    def generate(self, text: str, count: int, block: int | None = None) -> np.ndarray:
        model = self.model if block is None else self._steered(block, strength=0.5)
        tokens = pj.lm.generate(model, self._encode(text), max_new_tokens=count)
        return pj.to_numpy(tokens)


class Hooks:
    """The cells, on eager PyTorch. The edits need a model like Llama."""

    def __init__(self, name: str) -> None:
        import torch
        import transformers

        self._torch = torch
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        model.generation_config.eos_token_id = None
        self.model = model.requires_grad_(requires_grad=False)
        base = model.base_model
        is_gpt2 = model.config.model_type == "gpt2"
        self._blocks = base.h if is_gpt2 else base.layers
        self._final_norm = base.ln_f if is_gpt2 else base.norm

    def _ids(self, text: str) -> torch.Tensor:
        return self._tokenizer(text, return_tensors="pt").input_ids

    def predict(self, text: str) -> np.ndarray:
        with self._torch.inference_mode():
            return self.model(self._ids(text), use_cache=False).logits[0, -1].numpy()

    def _on_z(
        self, block: int, hook: Callable[[torch.Tensor], torch.Tensor | None]
    ) -> contextlib.AbstractContextManager[object]:
        projection = self._blocks[block].self_attn.o_proj
        return projection.register_forward_pre_hook(lambda _, args: hook(args[0]))

    @contextlib.contextmanager
    def _steering(self, block: int | None, strength: float) -> Iterator[None]:
        vector = self._torch.tensor(_direction(self.model.config.hidden_size, strength))
        with contextlib.ExitStack() as hooks:
            if block is not None:
                add_hook = self._blocks[block].register_forward_hook
                hooks.enter_context(add_hook(lambda _, __, stream: stream + vector))
            yield

    def knock_out(self, text: str, block: int, head: int) -> np.ndarray:
        size = self.model.config.head_dim
        mask = self._torch.ones(self.model.config.hidden_size)
        mask[head * size : (head + 1) * size] = 0
        with self._on_z(block, lambda z: z * mask):
            return self.predict(text)

    def apply_to_z(
        self, text: str, block: int, function: Callable[[Array], Array] = _squashed
    ) -> np.ndarray:
        with self._on_z(block, function):
            return self.predict(text)

    def drop_mlp(self, text: str, block: int) -> np.ndarray:
        mlp = self._blocks[block].mlp
        with mlp.register_forward_hook(lambda _, __, added: added * 0):
            return self.predict(text)

    def steer(self, text: str, block: int, strength: float) -> np.ndarray:
        with self._steering(block, strength):
            return self.predict(text)

    def read_z(self, text: str, block: int) -> np.ndarray:
        seen: list[torch.Tensor] = []
        with self._on_z(block, seen.append):
            self.predict(text)
        return seen[0][0].numpy()

    def lens(self, text: str) -> np.ndarray:
        streams: list[torch.Tensor] = []
        with contextlib.ExitStack() as hooks, self._torch.inference_mode():
            for block in self._blocks:
                hook = block.register_forward_hook(
                    lambda *args: streams.append(args[2])
                )
                hooks.enter_context(hook)
            self.model.base_model(self._ids(text), use_cache=False)
            return self.model.lm_head(
                self._final_norm(self._torch.cat(streams))
            ).numpy()

    def loss(self, text: str) -> np.ndarray:
        ids = self._ids(text)
        with self._torch.inference_mode():
            return self.model(ids, labels=ids, use_cache=False).loss.numpy()

    def gradient(self, text: str, block: int, token: int) -> np.ndarray:
        streams: list[torch.Tensor] = []

        def keep(_: object, __: object, stream: torch.Tensor) -> None:
            streams.append(stream.requires_grad_())

        with self._blocks[block].register_forward_hook(keep):
            logits = self.model(self._ids(text), use_cache=False).logits
        (slope,) = self._torch.autograd.grad(logits[0, -1, token], streams)
        return slope[0].numpy()

    def generate(self, text: str, count: int, block: int | None = None) -> np.ndarray:
        ids = self._ids(text)
        with self._steering(block, strength=0.5):
            tokens = self.model.generate(
                ids,
                attention_mask=self._torch.ones_like(ids),
                max_new_tokens=count,
                do_sample=False,
            )
        return tokens[0, -count:].numpy()
