"""A torch module without its weights."""

import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from .._base.aliases import Args
from .._base.context import is_x64_enabled
from .._base.errors import TURN_ON_X64
from .._base.exports import pickled
from .._base.internals import HOOK_TABLES, MODULE_CALL
from .._signature import code, reach
from .code import ForeignCode
from .outputs import is_sparse
from .torch_attributes import move_tensors, tensors_visiting
from .torch_borrowing import STOCK, Loan, copy_memo, custom_code, is_custom, named_by
from .torch_modes import ModeSwitch, has_custom_switch, in_mode, set_mode

T = TypeVar("T")

_AUTOGRAD = frozenset({"autograd", "backward", "grad", "register_hook", "retain_grad"})


def _tensors(module: Module, *, distinct: bool = True) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=distinct)
    yield from module.named_buffers(remove_duplicate=distinct)


def _on_meta(_: str, x: Tensor) -> Tensor:
    return torch.empty_like(x, device="meta")


def _copy_with(module: Module, replace: Callable[[str, Tensor], Tensor]) -> Module:
    """A deep copy with other weights. Tied ones stay tied, and hooks are shared."""
    part_ids = set(map(id, module.modules()))
    tables = [vars(part)[name] for part in module.modules() for name in HOOK_TABLES]
    hooks = [x for table in tables for x in table.values() if is_custom(x)]
    shared = [x for x in hooks if id(getattr(x, "__self__", x)) not in part_ids]
    memo = copy_memo(module.modules(), shared)
    with torch.inference_mode(False):
        olds = dict(_tensors(module, distinct=False))
        for name, old in _tensors(module):
            new = replace(name, old)
            if isinstance(old, torch.nn.Parameter):
                new = torch.nn.Parameter(new, old.requires_grad)
            memo[id(old)] = new
        copied = copy.deepcopy(module, memo)
        parts = dict(copied.named_modules(remove_duplicate=False))
        # A part that copies itself, as a scripted one does, has ignored the memo.
        for name, x in list(_tensors(copied, distinct=False)):
            if name not in olds:
                continue
            wanted = memo[id(olds[name])]
            if x is not wanted:
                owner, _, attribute = name.rpartition(".")
                setattr(parts[owner], attribute, wanted)
        return copied


def _uses_autograd(module: Module) -> bool:
    """Whether its code, or a function that this names, may ask for a gradient."""
    classes = {cls for part in module.modules() for cls in type(part).__mro__}
    user_classes = [
        cls for cls in classes if code.package_of(cls.__module__) not in STOCK
    ]
    members = [member for cls in user_classes for member in vars(cls).values()]
    for attached in custom_code(module):
        members += [attached, *reach.references(attached).callees]
    functions = [x for x in members if isinstance(x, types.FunctionType)]
    helpers = [
        x for f in functions for x in named_by(f) if type(x) is types.FunctionType
    ]
    names = (reach.names_used_by(function) for function in functions + helpers)
    return not all(map(_AUTOGRAD.isdisjoint, names))


def check_weight(x: Tensor, what: str) -> None:
    if torch.nn.parameter.is_lazy(x) or x.is_meta:
        raise ValueError(
            f"{what} has no value yet.\nLoad the module's weights, or call a lazy "
            "module once, before converting it."
        )
    if is_sparse(x):
        raise TypeError(
            f"{what} is sparse, but weights must be dense.\nCall `.to_dense()` on "
            "it. If it is a constant, keep it in a plain attribute of the module."
        )
    if x.dtype in (torch.float64, torch.complex128) and not is_x64_enabled():
        raise TypeError(
            f"{what} is a {x.dtype}, which JAX would round while 64-bit mode is off.\n"
            f"Turn it on with {TURN_ON_X64}, or call `.float()` on the module."
        )


class _Holder(Module):
    """Lets `functional_call` run any function while a module has other weights."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.held = module

    def __call__(self, function: Callable[[Module], T]) -> T:
        return function(self.held)


@pickled
class Skeleton(ForeignCode):
    """A private copy of a module, with its weights on the meta device.

    If the user has attached code to the module, it is the module itself, which `loan`
    borrows for each call.

    Every call of a layer runs this one module, so its plain attributes carry over.
    """

    def __init__(self, module: Module, loan: Loan | None = None) -> None:
        super().__init__(module)
        if loan is None and custom_code(module):
            loan = Loan(module)
        self.loan = loan
        self._lock = threading.RLock()
        self._holder = _Holder(module)
        self._device: torch.device | None = None  # Where its plain tensors are.
        self.spare: list[dict[str, Tensor]] = []
        """Memory for copies of the parameters, as new memory is ten times slower."""
        self.carried: list[tuple[Module, str, Tensor]] = []
        """The attributes that the last call has set to a part of its autograd graph."""
        with self.borrowed() as module:
            self.forward = module.forward
            packages = {code.package_of(type(x).__module__) for x in module.modules()}
            self.is_stock = packages <= STOCK and not self.loan
            """Whether it has no code of the user's, so that a trial run is harmless."""
            self.uses_autograd = _uses_autograd(module)
            self._has_custom_switch = has_custom_switch(module)
            self._is_known_to_train = False  # Whether `train()` leaves weights alone.
            self.dtypes = {name: x.dtype for name, x in _tensors(module)}
            self.frozen = {
                name for name, x in module.named_parameters() if not x.requires_grad
            }
            first = {id(x): name for name, x in _tensors(module)}
            every = _tensors(module, distinct=False)
            self._owners = {name: first[id(x)] for name, x in every}
            """For each name of a weight, the name under which the layer has it."""

    @classmethod
    def of(cls, module: Module, title: str) -> "Skeleton":
        for name, x in _tensors(module):
            check_weight(x, f"The weight {name!r} of {title!r}")
        return cls(module if custom_code(module) else _copy_with(module, _on_meta))

    @property
    def identity(self) -> object:
        return self

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Module]:
        """The module, which no other thread uses meanwhile."""
        borrowing = (
            self.loan.borrowed()
            if self.loan
            else contextlib.nullcontext(self.__wrapped__)
        )
        with self._lock, borrowing as module:
            yield module

    def _with_weights(self, replace: Callable[[str, Tensor], Tensor]) -> Module:
        """A buffer that a call has added is none of the layer's, and is copied."""
        with self.borrowed() as module:
            return _copy_with(
                module,
                lambda name, x: replace(name, x) if name in self.dtypes else x.clone(),
            )

    def __deepcopy__(self, memo: object) -> "Skeleton":
        if self.loan:
            return Skeleton(self.__wrapped__, self.loan.fork())
        return Skeleton(self._with_weights(_on_meta))

    def __reduce__(self) -> tuple[type, Args]:
        """The user's module is stored, with its old weights, only if code needs it."""
        module = self._with_weights(_on_meta)
        if self.loan and self.loan.is_reached_from(module):
            return Skeleton, (self.__wrapped__, self.loan)
        return Skeleton, (module,)

    def for_trial(self) -> "Skeleton":
        """A copy that runs none of the user's hooks, nor torch's global ones."""
        other = copy.deepcopy(self)
        with other.borrowed() as module:
            for part in module.modules():
                tables = [vars(part)[name] for name in HOOK_TABLES]
                for table in tables:
                    for key in [key for key, x in table.items() if is_custom(x)]:
                        del table[key]
                if not any(tables):
                    vars(part)[MODULE_CALL] = part.forward
        return other

    def filled(self, weights: Mapping[str, Tensor], *, training: bool) -> Module:
        """A new module that holds these weights, in this mode."""

        def fill(name: str, old: Tensor) -> Tensor:
            # Only the narrowing that JAX did is undone. A cast by the user stays.
            x = weights[name]
            old_size = old.dtype.itemsize
            was_narrowed = old_size >= 8 and old_size == 2 * x.dtype.itemsize
            return x.to(old.dtype) if was_narrowed else x

        module = self._with_weights(fill)
        if self.loan:
            self.loan.hand_over(list(module.modules()))
        device = next((x.device for x in weights.values()), torch.device("cpu"))
        move_tensors(module, device)
        if module.training != training:
            set_mode(module, training=training)
        return module

    def run(
        self,
        function: Callable[[Module], T],
        weights: dict[str, Tensor],
        *,
        training: bool,
        device: torch.device,
    ) -> T:
        """Calls a function of the module with these weights, and updates the dict."""
        with_weights = functools.partial(self._call_with_weights, device=device)
        with self.borrowed() as module:
            if device != self._device and not self.loan:
                move_tensors(module, device)
                self._device = device
            if module.training == training or not self._has_custom_switch:
                with in_mode(module, training=training):
                    return with_weights(function, weights)
            if training and not self._is_known_to_train:
                ModeSwitch(module, with_weights).refuse_unmerging(weights)
                self._is_known_to_train = True
            switch = ModeSwitch(module, with_weights)

            def run_switched(module: Module) -> T:
                self.carried += switch.computed  # No gradient can pass through those.
                return function(module)

            return switch.run(run_switched, weights)

    def _call_with_weights(
        self,
        function: Callable[[Module], T],
        weights: dict[str, Tensor],
        device: torch.device,
    ) -> T:
        """Calls a function of the borrowed module, and updates the dict."""
        held = {f"held.{name}": weights[owner] for name, owner in self._owners.items()}
        substitution = (
            self.loan.substituting(weights) if self.loan else contextlib.nullcontext()
        )
        parts = self.loan.parts if self.loan else ()

        def run(module: Module) -> T:
            with tensors_visiting(parts, device), substitution:
                return function(module)

        result = torch.func.functional_call(
            self._holder, held, (run,), tie_weights=False
        )
        for name, owner in self._owners.items():
            if name == owner:
                weights[name] = held[f"held.{name}"]
        return result
