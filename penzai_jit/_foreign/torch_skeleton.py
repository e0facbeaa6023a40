"""A torch module without its weights."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._base.aliases import Args
from .._base.caches import BoundedCache
from .._base.exports import pickled
from .._base.internals import HOOK_TABLES
from .._base.sequences import are_identical
from .._signature import code
from .._signature.stamps import Sealed
from .calls import Task
from .rehearsal import twin_of
from .torch_loan import STOCK, Loan, hooks_in, is_custom, is_customised

Borrowed = tuple[Module, dict[str, Tensor]]
"""A copy of the module, and spare tensors for its parameters."""


def _tensors(module: Module, distinct: bool = True) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=distinct)
    yield from module.named_buffers(remove_duplicate=distinct)


def _copy_with(
    module: Module,
    replace: Callable[[str, Tensor], Tensor],
    shared: Iterable[object] = (),
) -> Module:
    """A deep copy with other weights. Tied ones stay tied."""
    memo: dict[int, object] = {id(x): x for x in shared}
    memo |= {
        id(x): x.detach().clone()  # `deepcopy` refuses a tensor that was computed.
        for part in module.modules()
        for x in vars(part).values()
        if isinstance(x, torch.Tensor) and not x.is_leaf
    }
    with torch.inference_mode(False):
        olds = dict(_tensors(module, distinct=False))
        for name, old in _tensors(module):
            new = replace(name, old)
            if isinstance(old, torch.nn.Parameter):
                new = torch.nn.Parameter(new, old.requires_grad)
            memo[id(old)] = new
        made = copy.deepcopy(module, memo)
        parts = dict(made.named_modules(remove_duplicate=False))
        # A part that copies itself, as a scripted one does, has ignored the memo.
        for name, x in list(_tensors(made, distinct=False)):
            if name in olds and x is not (wanted := memo[id(olds[name])]):
                owner, _, attribute = name.rpartition(".")
                setattr(parts[owner], attribute, wanted)
        return made


def _moved(value: Any, device: torch.device) -> object:
    if isinstance(value, Tensor):
        return value if isinstance(value, torch.nn.Parameter) else value.to(device)
    if type(value) in (tuple, list) and any(isinstance(x, Tensor) for x in value):
        items = [_moved(x, device) for x in value]
        return value if are_identical(items, value) else type(value)(items)
    return value


def _prepare(module: Module, training: bool, device: torch.device) -> Module:
    """Submodules keep their own modes, unless the layer's has been changed."""
    for part in module.modules():  # `Module.to` would move only weights.
        state = vars(part)
        state.update({name: _moved(x, device) for name, x in state.items()})
    return module if module.training == training else module.train(training)


def _spare_hooks(module: Module) -> None:
    """Puts a twin in the place of each hook. One that has none is left out."""
    parts = list(module.modules())

    def stand_in(hook: Callable[..., object]) -> Callable[..., object]:
        twin = twin_of(hook, parts)

        def run(*args: object) -> object:
            with contextlib.suppress(Exception):  # If that is real, the hook raises it.
                return twin(*args) if twin else None
            return None

        return run

    for table in [vars(part)[name] for part in parts for name in HOOK_TABLES]:
        table.update({key: stand_in(x) for key, x in table.items() if is_custom(x)})


@pickled
class Skeleton(Sealed):
    """A private copy with its weights on the meta device, or else a `Loan`."""

    def __init__(self, module: Module, loan: Loan | None = None) -> None:
        self.loan = loan or (Loan(module) if is_customised(module) else None)
        super().__init__(module)
        with self._as_given() as module:
            self._describe(module)

    def _as_given(self) -> contextlib.AbstractContextManager[Module]:
        if self.loan:
            return self.loan.lent(lambda _: None, is_real=False)
        return contextlib.nullcontext(self.__wrapped__)

    @property
    def identity(self) -> object:
        return self.loan or self.__wrapped__

    def __reduce__(self) -> tuple[type, Args]:
        return Skeleton, (self.__wrapped__, self.loan)

    def _describe(self, module: Module) -> None:
        self.forward = module.forward
        packages = {code.package_of(type(part).__module__) for part in module.modules()}
        self.is_stock = packages <= STOCK and not self.loan
        """Whether a trial run tells for certain if it writes to its parameters."""
        self.dtypes = {name: x.dtype for name, x in _tensors(module)}
        first = {id(x): name for name, x in _tensors(module)}
        self.owners = {name: first[id(x)] for name, x in _tensors(module, False)}
        """For each name of a weight, the name under which the layer has it."""
        self._idle: dict[tuple[bool, torch.device], list[Borrowed]] = {}
        self.tasks = BoundedCache[Hashable, Task](64)

    @classmethod
    def of(cls, module: Module, title: str) -> "Skeleton":
        for name, x in _tensors(module):
            if torch.nn.parameter.is_lazy(x) or x.is_meta:
                raise ValueError(
                    f"The weight {name!r} of {title!r} has no value yet.\nLoad the "
                    "module's weights, or call a lazy module once, before converting "
                    "it."
                )
        if is_customised(module):
            return cls(module)
        return cls(_copy_with(module, lambda _, x: torch.empty_like(x, device="meta")))

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def filled(self, weights: Mapping[str, Tensor], training: bool) -> Module:
        def fill(name: str, old: Tensor) -> Tensor:
            # Only the narrowing that JAX did is undone. A cast by the user stays.
            x = weights[name]
            was_narrowed = old.dtype.itemsize == 2 * x.dtype.itemsize >= 8
            return x.to(old.dtype) if was_narrowed else x

        device = next((x.device for x in weights.values()), torch.device("cpu"))
        with self._as_given() as given:
            hooks = [x for part in given.modules() for x in hooks_in(vars(part))]
            own = set(map(id, given.modules()))
            shared = [
                x
                for x in hooks
                if is_custom(x) and id(getattr(x, "__self__", x)) not in own
            ]
            module = _copy_with(given, fill, shared)
        if self.loan:
            self.loan.hand_over(list(module.modules()))
        return _prepare(module, training, device)

    @contextlib.contextmanager
    def borrowed(
        self, training: bool, device: torch.device, is_trial: bool = False
    ) -> Iterator[Borrowed]:
        """The module or a copy, which no other thread uses.

        `functional_call` changes a module while it runs.
        """
        prepare = functools.partial(_prepare, training=training, device=device)
        if self.loan:
            with self.loan.lent(prepare, not is_trial) as module:
                if is_trial:
                    _spare_hooks(module)
                yield module, {}  # A hook may keep a weight, so none is used again.
            return
        idle = [] if is_trial else self._idle.setdefault((training, device), [])
        try:
            pair = idle.pop()
        except IndexError:
            with torch.inference_mode(False):
                pair = prepare(copy.deepcopy(self.__wrapped__)), {}
        yield pair
        idle.append(pair)
