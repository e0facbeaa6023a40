"""The layer that stands for one call of a Linen module."""

from collections.abc import Callable
from typing import Any

from penzai import pz

from .._base.aliases import Args, Kwargs, Renderer
from .._base.exports import pickled
from .._base.features import FeatureRole
from .._base.rendering import Member, render_module
from .._foreign.base import LINEN_LINK
from .running import Link, run_alone
from .scopes import Module
from .tree import LinenNode, variables_of
from .variables import nested, values_of

_OPTIONS_OF_APPLY = {
    "mutable": "The collections that the example wrote are state variables. Read them "
    "with `to_variables()`.",
    "capture_intermediates": "Use `pj.record` on a selection from `pj.at_modules`.",
}
_NEEDS_PARENT = """\
This layer's Linen {kind} can only run at its own place, where its parent makes it.
Call the whole model, or pass that module to `pj.from_linen` by itself."""
_OTHER_OPTIONS = """\
A layer for a Linen {kind} was moved to the place of a {expected} with other options. \
This call gives that {expected} new options, which the moved layer would miss.
Give `pj.from_linen` an example with the same keywords and shapes as this call."""
_NOT_WRITTEN = """\
The example given to `pj.from_linen` wrote to {mutable}, so all other collections are \
constant. Give it an example that writes this one, such as a call in training mode."""


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class LinenLayer(LinenNode, pz.nn.Layer):
    """One call of a module, in a model that `from_linen` has made.

    It takes and returns what the module does, and takes `rngs=` as `apply` does. The
    layers of its submodules and its parameters are also its attributes.

    Attributes:
        definition: The module's class and options.
        method_name: The method that it calls.
        mutable: The names of the collections that the model writes.
        sites: The calls that it made on the example.
        scope_data: The variables that no layer inside it holds, or None.
        submodule_calls: A layer for each of those calls.
    """

    def __call__(self, /, *args: object, **kwargs: Any) -> Any:
        import flax

        link: Link | None = kwargs.pop(LINEN_LINK, None)
        if link is not None:
            return self._call_linked(link, args, kwargs)
        rngs = kwargs.pop("rngs", None)
        method = self.method_name
        if self.definition.is_root:
            check_keywords(kwargs)
            method = kwargs.pop("method", None) or method
        call = calling(method, args, kwargs)
        try:
            return run_alone(self, self._module(), call, path=(), rngs=rngs)
        except flax.errors.ModifyScopeVariableError as error:
            if self.definition.is_root:
                mutable = list(self.mutable) or "no collection"
                error.add_note(_NOT_WRITTEN.format(mutable=mutable))
            raise

    def _call_linked(self, link: Link, args: Args, kwargs: Kwargs) -> object:
        is_at_home = self.definition is link.expected
        if is_at_home and link.attached:
            return link.attached.__wrapped__(self, args, kwargs)
        if is_at_home and link.module is not None:
            module = link.module
        else:
            module = self._module()
            if link.module is not None and not self.definition.is_root:
                kinds = {"kind": self.kind, "expected": link.expected.kind}
                raise ValueError(_OTHER_OPTIONS.format(**kinds))
        call = calling(self.method_name, args, kwargs)
        return run_alone(self, module, call, path=link.path, rngs=link.rngs)

    def _module(self) -> Module:
        if self.definition.module is None:
            raise ValueError(_NEEDS_PARENT.format(kind=self.kind))
        return self.definition.module

    @property
    def kind(self) -> str:
        """The name of the module's class."""
        return self.definition.kind

    def to_variables(self) -> dict[str, Any]:
        """The current values of the variables, as the module's `apply` takes them."""
        return nested(values_of(variables_of(self, path=())))

    def _members(self) -> dict[str, Any]:
        # The fields are not yet set during unpickling or copying.
        parameters = getattr(vars(self).get("scope_data"), "parameters", {})
        calls = vars(self).get("submodule_calls", {})
        # While Penzai's `at` searches, an empty dict is replaced by a marker.
        members = [x for x in (parameters, calls) if isinstance(x, dict)]
        return {name: member for x in members for name, member in x.items()}

    def __getattr__(self, name: str) -> Any:
        members = {} if name.startswith("__") else self._members()
        return members[name] if name in members else object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self._members())]

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        members = [
            Member(key, step=f".submodule_calls[{key!r}]", value=layer)
            for key, layer in self.submodule_calls.items()
        ]
        if self.scope_data is not None:
            own = Member("scope_data", step=".scope_data", value=self.scope_data)
            members.insert(0, own)
        return render_module(
            self.kind, members, path=path, subtree_renderer=subtree_renderer
        )


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class LinenBlock(LinenLayer):
    """One of a module's calls to several submodules of one class. It is a region."""

    _feature_roles = FeatureRole.BLOCK | FeatureRole.RUNS_MODULE


def check_keywords(kwargs: Kwargs) -> None:
    """Refuses the options of `apply` that a tree has no use for."""
    for name, fix in _OPTIONS_OF_APPLY.items():
        if name in kwargs:
            raise TypeError(f"A model from `pj.from_linen` takes no `{name}=`.\n{fix}")


def calling(
    method: str | Callable[..., object], args: Args, kwargs: Kwargs
) -> Callable[[Module], object]:
    """A function that calls a bound module's method, given as `apply` takes it."""
    if isinstance(method, str):
        return lambda module: getattr(module, method)(*args, **kwargs)
    function = getattr(method, "__func__", method)
    return lambda module: function(module, *args, **kwargs)
