"""Finds the transformer inside its wrappers, and runs other code as those would."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

from penzai.models.transformer.model_parts import TransformerLM

from ..._tree.places import Place, until
from ..._wrappers.bucketed import Bucketed
from ..._wrappers.jitted import Jitted
from ..._wrappers.wrapper import Wrapper
from .language_model import LanguageModel


def opened(model: object) -> tuple[Wrapper | None, Any]:
    """The innermost wrapper around a transformer, and that."""
    wrapper, body = None, model
    while isinstance(body, (Wrapper, Bucketed)):
        wrapper, body = body if isinstance(body, Wrapper) else wrapper, body.body
    if not isinstance(body, TransformerLM):
        _refuse(body)
    return wrapper, body


def transformer_in(model: object) -> Place:
    """The place of a model's one transformer, whatever is around that."""
    places = Place(model, split=until(_is_transformer)).walk()
    if len(found := [x for x in places if _is_transformer(x.node)]) != 1:
        _refuse(model)
    return found[0]


def _is_transformer(node: object) -> bool:
    return issubclass(type(node), TransformerLM)


def _refuse(model: object) -> NoReturn:
    raise TypeError(
        f"model must be a Penzai TransformerLM, wrapped or not, but it is a "
        f"{type(model).__name__}.\nPass the model without a cache, and make edits "
        "inside it."
    )


def taking_padded(model: Any) -> Any:
    """Penzai's own class takes no `Padded`, so this gives ours in its place."""
    if type(old := (place := transformer_in(model)).node) is TransformerLM:
        return place.root_with(LanguageModel(old.body, old.metadata))
    return model


def wrapped_like(wrapper: Any, body: Callable[..., Any]) -> Any:
    """Wraps a body for the same backend. It donates nothing."""
    if wrapper is None:
        return Jitted(body)
    if wrapper._backend != "jax":
        return dataclasses.replace(wrapper, body=body)
    regions = None if wrapper.regions is None else "auto"
    return Jitted(body, regions=regions, reuse=wrapper.reuse)
