"""The layer that stands for one torch module."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
from penzai import pz

from .._base.aliases import Args, Kwargs, Renderer
from .._base.exports import pickled, public
from .._base.features import Feature, FeatureRole
from .._base.fields import static_field
from .._base.rendering import Member, render_module
from .._foreign.base import LINK, PENZAIS_OWN
from .interpreter import Link, run
from .limits import as_limit
from .matching import AssumptionError, MismatchError, Slots
from .program import Forward, Forwards
from .sizes import Size
from .structure import build


@public
@pz.pytree_dataclass
class TorchLayer(Feature, pz.nn.Layer):
    """One module of a model that `translate_torch` has made.

    It takes and returns what the module does, with JAX arrays for tensors. Its children
    and weights are also its attributes and items, as in `model.encoder.layer[3]`.

    Attributes:
        name: The module's dotted name in the model. A shared one has its first.
        kind: The name of the module's class.
        weights: Its own parameters and buffers. Those that train are `pz.Parameter`s,
            and the others `pz.StateVariable`s.
        children: A layer for each submodule.
        constants: The other tensors that its code reads.
        forwards: Its code.

    Examples:
        >>> model = pj.translate_torch(torch.nn.Linear(8, 3), args=(torch.ones(2, 8),))
        >>> model.kind, model.weight.label, model(jnp.ones((5, 8))).shape
        ('Linear', 'weight', (5, 3))
    """

    _feature_roles = FeatureRole.TRANSLATED

    name: str = static_field()
    kind: str = static_field()
    # JAX would sort a plain dict, and put block 10 before block 2.
    weights: collections.OrderedDict[str, Any]
    children: collections.OrderedDict[str, Any]
    constants: tuple[jax.Array, ...]
    forwards: Forwards = static_field()

    def __call__(self, /, *args: object, **kwargs: Any) -> Any:
        link: Link | None = kwargs.pop(LINK, None)
        try:
            forward, slots = choose(self.forwards, args, kwargs, link)
            run(forward.steps, self, slots)
        except MismatchError as error:
            raise ValueError(f"{self._title()} {error}") from None
        if link and link.reply is not None and link.forward == forward.digest:
            link.reply.value = tuple(slots.value_of(forward.sent))
        return build(forward.result, slots.value_of)

    def _title(self) -> str:
        title = f"The translated {self.kind}"
        return f"{title} {self.name!r}" if self.name else title

    def _check_edit(self) -> None:
        if not self.forwards.variants:
            raise ValueError(
                f"{self._title()} is never called, so an edit after it would have no "
                "effect.\nSelect the module that holds it, or those inside it."
            )

    def _steps_to_chain(self) -> list[str] | None:
        chains = _chains_in(self, steps=[])
        _, steps = max(chains, key=lambda chain: chain[0], default=(0, None))
        return steps

    def __getattr__(self, name: str) -> Any:
        # The fields are not yet set during unpickling or copying.
        for field in ("children", "weights"):
            members = vars(self).get(field, ())
            if name in members:
                return members[name]
        return object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.children, *self.weights]

    def __getitem__(self, key: int | slice | str) -> Any:
        entries = self.children | self.weights
        return entries[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.children or self.weights).values())

    def __len__(self) -> int:
        return len(self.children or self.weights)

    def __bool__(self) -> bool:
        return True

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        members = [
            Member(key, step=f".{field}[{key!r}]", value=value)
            for field in ("weights", "children")
            for key, value in getattr(self, field).items()
        ]
        return render_module(
            self.kind,
            members,
            path=path,
            subtree_renderer=subtree_renderer,
            note=self.name,
        )


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class TorchBlock(TorchLayer):
    """One of several modules of one class in a container. It is a region."""

    _feature_roles = FeatureRole.BLOCK | FeatureRole.TRANSLATED


def _chains_in(layer: TorchLayer, steps: list[str]) -> Iterator[tuple[int, list[str]]]:
    """The size and path of each dict of blocks that has only our code above it."""
    if type(layer) is not TorchLayer:
        return
    if type(layer.children) not in (dict, collections.OrderedDict):
        return
    if count := sum(type(child) is TorchBlock for child in layer.children.values()):
        yield count, [*steps, ".children"]
    for name, child in layer.children.items():
        yield from _chains_in(child, [*steps, ".children", f"[{name!r}]"])


def choose(
    forwards: Forwards, args: Args, kwargs: Kwargs, link: Link | None = None
) -> tuple[Forward, Slots]:
    """The first forward whose assumptions hold, and its slots with the arguments."""
    if not forwards.variants:
        raise MismatchError(
            "was never called on the example, so it has no code.\nCall the layer that "
            "holds it, or translate this submodule by itself."
        )
    linked = [x for x in forwards.variants if link and x.digest == link.forward]
    candidates = linked or [x for x in forwards.variants if not x.received]
    if not candidates:
        raise MismatchError(
            "needs values from its parent that are none of its arguments.\nCall the "
            "parent, and pass on all keywords in any layer that you put around it."
        )
    arguments = forwards.by_name(args, kwargs)
    errors = []
    for forward in candidates:
        unused = PENZAIS_OWN.difference(forward.arguments.keys, forwards.parameters)
        used = {name: value for name, value in arguments.items() if name not in unused}
        slots = Slots()
        try:
            slots.take_arguments(forward, used)
        except MismatchError as error:
            errors.append(error)
            continue
        if link and linked:
            slots.values.update(zip(forward.received, link.values, strict=True))
        return forward, slots
    limit = as_limit([x for x in errors if isinstance(x, AssumptionError)])
    if limit:
        raise limit
    # The forward for one row would only complain that there are more.
    counts = list(map(_fixed_sizes, candidates))
    raise errors[counts.index(min(counts))]


def _fixed_sizes(forward: Forward) -> int:
    """How many sizes a forward fixes, by its types or by its conditions."""
    sizes = [size for array_type in forward.types for size in array_type.shape]
    tests = [condition.test for condition in forward.conditions]
    constants = sum(type(size) is int for size in sizes)
    equations = sum(type(test) is Size and test.function == "==" for test in tests)
    return constants + equations
