"""Finds the transformer inside its wrappers."""

from typing import NoReturn

from penzai import pz
from penzai.models.transformer.model_parts import TransformerLM

from ..._tree.places import Place, until
from ..._wrappers.access import wrappers_around
from ..._wrappers.wrapper import BackendWrapper
from .language_model import LanguageModel


def opened(model: object) -> tuple[BackendWrapper | None, TransformerLM]:
    """The innermost `Jitted` or adapter around a transformer, and that transformer."""
    wrappers = wrappers_around(model)
    body = wrappers[-1].body if wrappers else model
    backends = [x for x in wrappers if isinstance(x, BackendWrapper)]
    wrapper = backends[-1] if backends else None
    if not isinstance(body, TransformerLM):
        _refuse(body)
    return wrapper, body


def transformer_in(model: object) -> Place:
    """The place of a model's one transformer, whatever is around that."""
    places = Place(model, split=until(_is_transformer)).walk()
    transformers = [place for place in places if _is_transformer(place.node)]
    if len(transformers) != 1:
        _refuse(model)
    return transformers[0]


def _is_transformer(node: object) -> bool:
    return issubclass(type(node), TransformerLM)


def _refuse(model: object) -> NoReturn:
    raise TypeError(
        f"model must be a Penzai TransformerLM, wrapped or not, but it is a "
        f"{type(model).__name__}.\nPass the model without a cache, and make edits "
        "inside it."
    )


def taking_padded(model: pz.nn.Layer) -> pz.nn.Layer:
    """Penzai's own class takes no `Padded`, so this gives ours in its place."""
    place = transformer_in(model)
    transformer = place.node
    if type(transformer) is TransformerLM:
        return place.root_with(LanguageModel(transformer.body, transformer.metadata))
    return model
