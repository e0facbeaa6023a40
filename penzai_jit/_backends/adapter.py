"""The layers that run a JAX layer on another array library."""

import dataclasses
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from penzai import pz

from .._base.aliases import Args, EffectMode, Kwargs, Regions
from .._base.context import is_transformed
from .._base.errors import expect, expect_one_of
from .._base.exports import public
from .._base.fields import option
from .._base.tracebacks import hiding_frames
from .._call.steps import CALLING
from .._interop import libraries
from .._trace.executor import Executor
from .._trace.regions import with_body
from .._tree.flatten import Mode
from .._tree.places import Place, naming_cycles
from .._wrappers.facade import with_edit_advice
from .._wrappers.jitted import Jitted
from .._wrappers.wrapper import BackendWrapper, Wrapper, drive
from .computation import Target
from .executor import AdapterExecutor, ConvertedWeights

if TYPE_CHECKING:
    import torch

Tensors = list["torch.Tensor"]


class Adapter(BackendWrapper):
    """Base of the wrappers that do their arithmetic outside XLA."""

    __slots__ = ("_weights",)
    donate_state = False
    donate = "none"
    reuse = False

    def _target(self) -> Target:
        return Target(libraries.get(self._backend))

    def _converted(self) -> ConvertedWeights:
        if not hasattr(self, "_weights"):
            object.__setattr__(self, "_weights", ConvertedWeights())
        return self._weights

    def _executor(self) -> Executor:
        return AdapterExecutor(self._target(), self._converted())

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if "torch" in sys.modules:
            if tensors := _tensors_in(args, kwargs):
                return self._on_tensors(tensors, args, kwargs)
        return self._call(args, kwargs)

    def _call_method(self, name: str, args: Args, kwargs: Kwargs) -> object:
        return Adapter.__call__(self._for_method(name), *args, **kwargs)  # type: ignore[arg-type]

    def _on_tensors(self, tensors: Tensors, args: Args, kwargs: Kwargs) -> object:
        """Makes a call whose arguments hold these `tensors`."""
        raise TypeError(
            f"{type(self).__name__} was given a torch tensor.\nUse `pj.OnTorch`, or "
            'convert the argument with `pj.convert(x, "jax")`.'
        )


def _tensors_in(args: Args, kwargs: Kwargs) -> Tensors:
    tensor_class = getattr(sys.modules["torch"], "Tensor", ())
    places = Place((args, kwargs)).walk()
    return [place.node for place in places if isinstance(place.node, tensor_class)]


@public
@with_edit_advice
@pz.pytree_dataclass
class OnTorch(Adapter, pz.nn.Layer):
    """Runs a JAX layer with PyTorch's operations.

    Given JAX arrays it returns JAX arrays. Given any torch tensor it returns tensors,
    with autograd. In other ways it is like `Jitted`.

    Attributes:
        body: A pure Penzai layer, Equinox module, bound method or function.
        compile: Whether to run each region through `torch.compile`.
        device: A torch device or its name. By default that of the first tensor given,
            or else the GPU if both JAX and torch use one.
        regions: The parts that are lowered once and shared, as for `Jitted`.
        effects: As for `Jitted`.

    Examples:
        >>> pj.OnTorch(jax.nn.relu)(torch.tensor([-1, 2]))
        tensor([0, 2], dtype=torch.int32)
    """

    body: Callable[..., Any]
    compile: bool = option(False)
    device: "torch.device | str | int | None" = option(None)
    regions: Regions = option("auto")
    effects: EffectMode = option("carry")

    _backend: ClassVar[str] = "torch"

    def __post_init__(self) -> None:
        super().__post_init__()
        expect(isinstance(self.compile, bool), "compile", "True or False", self.compile)
        if self.device is not None:
            # A name compares by value, and pickles without torch.
            object.__setattr__(self, "device", str(self._target().library.device))

    def _target(self) -> Target:
        return Target(libraries.get("torch", self.device), compile=self.compile)

    @hiding_frames
    def _on_tensors(self, tensors: Tensors, args: Args, kwargs: Kwargs) -> object:
        from .pytorch.tensors import TensorExecutor

        if is_transformed():
            raise TypeError(
                "OnTorch was given a torch tensor under a JAX transformation.\n"
                'Convert the argument with `pj.convert(x, "jax")`.'
            )
        device = tensors[0].device if self.device is None else self.device
        target = Target(libraries.get("torch", device), compile=self.compile)
        executor = TensorExecutor(target, self._converted(), tensors)
        abstract_args, abstract_kwargs = executor.abstract(args, kwargs)
        prepared = self._prepare(abstract_args, abstract_kwargs, CALLING)
        return drive(
            dataclasses.replace(prepared, executor=executor, mode=Mode.ABSTRACT)
        )


@public
@with_edit_advice
@pz.pytree_dataclass
class OnNumpy(Adapter, pz.nn.Layer):
    """Runs a JAX layer with NumPy's operations, so that XLA compiles nothing.

    It takes and returns JAX arrays. Its attributes are as for `Jitted`.

    Examples:
        >>> y = pj.OnNumpy(mlp)(x)
    """

    body: Callable[..., Any]
    regions: Regions = option("auto")
    effects: EffectMode = option("carry")

    _backend: ClassVar[str] = "numpy"


@public
@with_edit_advice
@pz.pytree_dataclass
class OnCupy(Adapter, pz.nn.Layer):
    """Runs a JAX layer with CuPy's operations, on CuPy's current GPU.

    It takes and returns JAX arrays. Its attributes are as for `Jitted`.

    Examples:
        >>> on_gpu = pj.OnCupy(mlp)
    """

    body: Callable[..., Any]
    regions: Regions = option("auto")
    effects: EffectMode = option("carry")

    _backend: ClassVar[str] = "cupy"


_CLASSES = {cls._backend: cls for cls in (Jitted, OnTorch, OnNumpy, OnCupy)}


def _on_backend(bucketed: Wrapper, name: str) -> Wrapper:
    """A `Bucketed` compiles a plain body itself, so other backends need an adapter."""
    places = Place(bucketed.body).walk()
    if name == "jax" or any(isinstance(place.node, Wrapper) for place in places):
        return bucketed
    return with_body(bucketed, _CLASSES[name](bucketed.body))


@public
@naming_cycles
def swap_backend(tree: object, name: str) -> Any:
    """Returns `tree` with each of its wrappers exchanged for that of another backend.

    `regions` and `effects` carry over. A wrapper that has that backend already keeps
    all its options. The result shares its variables and arrays with `tree`.

    Args:
        tree: A wrapper, or a model with at least one in it. Any other is an error.
        name: "jax", "torch", "numpy" or "cupy".

    Examples:
        >>> assert pj.swap_backend(pj.Jitted(mlp), "numpy") == pj.OnNumpy(mlp)
    """
    expect_one_of(tuple(_CLASSES), "name", name)
    wrappers: list[Wrapper] = []

    def swap(_: Place, node: object) -> object:
        if not isinstance(node, Wrapper):
            return node
        wrappers.append(node)
        if not isinstance(node, BackendWrapper):
            return _on_backend(node, name)
        if node._backend == name:
            return node
        cls: Callable[..., BackendWrapper] = _CLASSES[name]
        v1_layers = sys.modules.get("penzai.deprecated.v1.core.layer")
        if name == "jax" and isinstance(node.body, getattr(v1_layers, "Layer", ())):
            from .._wrappers import v1_jitted

            cls = v1_jitted.Jitted
        return cls(node.body, regions=node.regions, effects=node.effects)

    swapped = Place(tree).rebuild(swap)
    if not wrappers:
        raise ValueError(
            f"The tree, a {type(tree).__name__}, holds no Jitted or adapter.\n"
            f"Wrap it: `pj.{_CLASSES[name].__name__}(model)`."
        )
    return swapped
