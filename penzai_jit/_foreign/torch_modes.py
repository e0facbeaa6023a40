"""Puts a torch module in the mode that its layer has, for the length of a call.

`train` usually only sets flags. But a class may override it, as a low-rank adapter does
to merge itself into its weight. That must happen to the layer's current weights, and
must not last: the layer keeps them as they are in the mode that it was converted in.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from .._interop.libraries.torch import signed
from .._signature import code
from .._tree.patches import has_same_items
from .torch_borrowing import STOCK

T = TypeVar("T")

Weights = dict[str, Tensor]
WithWeights = Callable[[Callable[[Module], T], Weights], T]
"""Calls a function of a module while that has some weights, and updates their dict."""

_UNMERGES = """\
The module was converted in eval mode, and its `train()` changes the weight {!r}, as \
it does to take out a merged adapter. Training would then update the adapter and not \
its merged copy, so the two would cancel.
Call `.train()` on the module before converting it. That layer can be switched to \
`training=False` and back."""
_RESTRUCTURES = """\
Switching the module's mode adds, removes or reshapes the weight {!r}, so the layer's \
weights no longer fit it.
Call `.train()` or `.eval()` on the module before converting it, and keep that mode."""
_WRITTEN_TWICE = """\
Both `forward` and the switch of the module's mode change the weight {!r}, so the \
layer cannot keep its new value.
Call `.train()` or `.eval()` on the module before converting it, and keep that mode."""


def are_equal(a: Tensor, b: object) -> bool:
    """Whether `b` is a tensor with the values of `a`, NaNs included."""
    if not isinstance(b, Tensor) or a.shape != b.shape:
        return False
    b = signed(b.detach())
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def set_mode(module: Module, *, training: bool) -> None:
    """Some adapters merge in `eval`, which `train(False)` does not call."""
    if training:
        module.train(True)
    else:
        module.eval()


def has_custom_switch(module: Module) -> bool:
    """Whether code other than torch's and transformers' runs to switch its mode."""
    methods = [getattr(x, name) for x in module.modules() for name in ("train", "eval")]
    packages = {code.package_of(getattr(x, "__module__", None)) for x in methods}
    return not packages <= STOCK


@contextlib.contextmanager
def in_mode(module: Module, *, training: bool) -> Iterator[None]:
    """Submodules keep their own modes, unless the layer's has been changed."""
    if module.training == training:
        yield
        return
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.train(training)
        yield
    finally:
        module.train(not training)
        for part, mode in modes:
            part.training = mode


class _Attribute(NamedTuple):
    """What an attribute of a module's part held at some time."""

    value: object
    items: Any  # A copy of it if it is a list or a dict, or else None.

    def is_in(self, state: Mapping[str, object], name: str) -> bool:
        if name not in state or state[name] is not self.value:
            return False
        return self.items is None or has_same_items(self.items, self.value)

    def put_back(self, state: dict[str, object], name: str) -> None:
        state[name] = self.value
        if isinstance(self.value, list):
            self.value[:] = self.items
        elif isinstance(self.value, dict):
            self.value.clear()
            self.value.update(self.items)


def _attributes_of(part: Module) -> dict[str, _Attribute]:
    return {
        name: _Attribute(x, copy.copy(x) if isinstance(x, (list, dict)) else None)
        for name, x in vars(part).items()
    }


def _shapes_in(module: Module) -> set[tuple[str, torch.Size]]:
    weights = [*module.named_parameters(), *module.named_buffers()]
    return {(name, x.shape) for name, x in weights}


class ModeSwitch:
    """One visit of a module with a custom `train` to its other mode."""

    def __init__(self, module: Module, with_weights: WithWeights) -> None:
        self._training = not module.training
        self._with_weights = with_weights
        self._parameter_names = dict(module.named_parameters()).keys()
        self._parts = list(module.modules())
        self._before = list(map(_attributes_of, self._parts))
        # For each part, the names of the attributes that a switch has changed.
        self._changed = [set[str]() for _ in self._parts]
        self.computed: list[tuple[Module, str, Tensor]] = []
        """The attributes that the switch has computed from weights with gradients."""

    def run(self, function: Callable[[Module], T], weights: Weights) -> T:
        """Calls a function of the module in its other mode, and updates `weights`."""
        with self._switched(weights) as switched:
            changed = [
                name for name in weights if not are_equal(weights[name], switched[name])
            ]
            used = weights.copy()
            for name in changed:
                # As in torch, the changed weight's gradient is the parameter's.
                used[name] = weights[name].clone()
                used[name].data.copy_(switched[name].detach())
            result = self._with_weights(function, used)
            for name in changed:
                if not are_equal(switched[name], used.pop(name)):
                    raise ValueError(_WRITTEN_TWICE.format(name))
        weights.update(used)
        return result

    def refuse_unmerging(self, weights: Weights) -> None:
        """An adapter may still be zero, so this tries weights that are not."""
        others = {
            name: x.detach().abs() + 1 if x.is_floating_point() else x
            for name, x in weights.items()
        }
        with self._switched(others) as switched:
            for name, x in others.items():
                if not are_equal(x, switched[name]):
                    raise ValueError(_UNMERGES.format(name))

    @contextlib.contextmanager
    def _switched(self, weights: Weights) -> Iterator[Weights]:
        """Switches the module on copies of the weights, which it yields."""
        copies = {}
        for name, x in weights.items():
            copies[name] = x.detach().clone()
            if name in self._parameter_names:  # `self.weight += ...` insists on this.
                copies[name] = torch.nn.Parameter(copies[name], x.requires_grad)
        try:
            self._with_weights(self._switch, copies)
            yield copies
            switch_back = functools.partial(self._set_mode, training=not self._training)
            self._with_weights(switch_back, copies)
        finally:
            self._undo()  # `train` need not be the inverse of `eval`.

    def _switch(self, module: Module) -> None:
        shapes = _shapes_in(module)
        self._set_mode(module, self._training)
        if differences := shapes ^ _shapes_in(module):
            name, _ = min(differences)
            raise ValueError(_RESTRUCTURES.format(name))
        for part, names in zip(self._parts, self._changed, strict=True):
            for name in names:
                value = vars(part).get(name)
                if isinstance(value, Tensor) and not value.is_leaf:
                    self.computed.append((part, name, value))

    def _set_mode(self, module: Module, training: bool) -> None:
        """Sets the mode, and notes which attributes that changes."""
        states = list(map(_attributes_of, self._parts))
        try:
            set_mode(module, training=training)
        finally:
            triples = zip(self._parts, states, self._changed, strict=True)
            for part, state, names in triples:
                names.update(vars(part).keys() - state.keys())
                for name, attribute in state.items():
                    if not attribute.is_in(vars(part), name):
                        names.add(name)

    def _undo(self) -> None:
        triples = zip(self._parts, self._before, self._changed, strict=True)
        for part, state, names in triples:
            for name in names:
                if name in state:
                    state[name].put_back(vars(part), name)
                else:
                    vars(part).pop(name, None)
