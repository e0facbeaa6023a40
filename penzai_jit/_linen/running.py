"""Runs a layer's module, and leads the calls of its submodules to their layers.

A layer runs in one of two ways.

- *Alone*, in an `apply` of its own on the variables that it holds. It then depends on
  nothing but its arguments, so it can be a region, and a wrapper can hold it.
- *Attached*, in its caller's `apply`, exactly as Linen would run it. That is for a call
  that needs more, such as a module that holds one of its parent's other submodules.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from penzai import pz

from .._base.aliases import Args, Kwargs
from .._base.fields import static_field
from .._base.threads import PerThread
from .._foreign.base import LINEN_LINK
from .._signature.stamps import Sealed
from .._tree.places import Place, until
from .._wrappers.wrapper import Wrapper
from . import attributes, scopes, tree
from .copies import are_alike, are_one_variable
from .scopes import Module, Names, Scope
from .tree import Definition, LinenNode, Placed
from .variables import Flat, flattened, held_in, nested, values_of

_NOT_IN_EXAMPLE = """\
{call} runs {how}, which it did not on the example. So {problem}.
Give `pj.from_linen` an example that makes the same calls as this one."""
_NO_PLACE = """\
The call creates the Linen variable {address}, for which the tree has no place.
Give `pj.from_linen` an example that creates it too."""
_WRAPPED = """\
{call} cannot run inside a wrapper of its own, because it {reason}.
Wrap a layer further out, or the whole model."""
_UNTIED = """\
The calls of {call} hold different variables for {address}. They must share one, \
because the module {reason}.
Replace the variable in all of them."""


@pz.pytree_dataclass
class Link(pz.Struct):
    """What a call's layer needs to know from its caller.

    Attributes:
        rngs: The keys that the model was given.
        path: The module's path, or () if nothing depends on that.
        expected: What the module was on the example.
        module: What it is now, unbound, if that is something else.
        attached: A function that runs a layer in the caller's `apply`, if it has to.
    """

    rngs: Any
    path: Names = static_field()
    expected: Definition = static_field()
    module: Module | None = static_field(default=None)
    attached: Sealed | None = static_field(default=None)


@dataclasses.dataclass(kw_only=True)
class _Run:
    """One `apply`.

    Attributes:
        layer: The layer that began it.
        path: The path of that layer's module.
        rngs: The keys that it was given.
        variables: What the layer and those in it hold.
        root: Linen's scope for the whole of it.
        spent: The modules that ran alone, and may have drawn keys or changed state.
    """

    layer: LinenNode
    path: Names
    rngs: Any
    variables: Flat
    root: Scope
    spent: dict[Names, Module] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def calls(self) -> dict[tuple[Names, str], list[Placed]]:
        """The calls at any depth, by the module's path and the method."""
        calls = collections.defaultdict(list)
        for placed, _ in tree.all_calls(self.layer, self.path):
            calls[placed.path, placed.site.method].append(placed)
        return dict(calls)

    def state_under(self, path: Names) -> Flat:
        if not self.layer.mutable:
            return {}
        return {
            address: held
            for address, held in self.variables.items()
            if address.collection in self.layer.mutable and address.is_under(path)
        }

    def has_history(self, path: Names) -> bool:
        """Whether a module's call may depend on its earlier ones."""
        return self.rngs is not None or bool(self.state_under(path))


class _Frame:
    """A layer that is running, and the calls that it has yet to make."""

    def __init__(self, run: _Run, layer: LinenNode, path: Names) -> None:
        self.run = run
        self.path = path
        self.calls = tree.calls_of(layer, path)
        self._waiting = collections.defaultdict[Any, list[Placed]](list)
        for placed in self.calls:
            self._waiting[placed.path, placed.site.method].append(placed)

    def next_call(self, path: Names, method: str) -> Placed | None:
        """What is to run for a call, or None if the example never made one like it."""
        if waiting := self._waiting.get((path, method)):
            return waiting.pop(0)
        others = self.run.calls.get((path, method))
        if not others:
            return None
        if not all(are_alike(others[0].node, other.node) for other in others[1:]):
            problem = "no layer stands for that call, and the others differ"
            raise _not_in_example(path, how="once more", problem=problem)
        return others[0]

    def is_replaced(self, path: Names) -> bool:
        """Whether edits have taken out all of a module's layers, and its variables."""
        calls = [placed for placed in self.calls if placed.path == path]
        return bool(calls) and all(placed.own_layer() is None for placed in calls)


_frame: PerThread[_Frame | None] = PerThread(None)
_is_intercepting = PerThread(False)


def _title(path: Names) -> str:
    return f"The Linen module {'.'.join(path)!r}"


def _not_in_example(path: Names, *, how: str, problem: str) -> ValueError:
    return ValueError(
        _NOT_IN_EXAMPLE.format(call=_title(path), how=how, problem=problem)
    )


def _cannot_resume(path: Names) -> ValueError:
    problem = "its random keys or its state would not be Linen's"
    return _not_in_example(path, how="a second time", problem=problem)


def run_alone(
    layer: LinenNode,
    module: Module,
    call: Callable[[Module], object],
    *,
    path: Names,
    rngs: Any,
) -> object:
    """Binds `module` to a layer's variables, calls it, and stores what it wrote."""
    import flax

    variables = tree.variables_of(layer, path)

    def in_scope(root: Scope) -> object:
        scope = root
        for name in path:  # Linen derives a module's keys from these names.
            scope = scope.push(name)
        bound = module.copy(parent=scope, name=path[-1] if path else module.name)
        run = _Run(layer=layer, path=path, rngs=rngs, variables=variables, root=root)
        with _frame.holding(_Frame(run, layer, path)):
            result = call(bound)
        for spent_path, spent in run.spent.items():
            if scopes.has_drawn(spent):
                raise _cannot_resume(spent_path)
        return result

    values = values_of(variables)
    apply = flax.core.apply(in_scope, mutable=list(layer.mutable))
    result, state = _intercepted(lambda: apply(nested(values), rngs=rngs))
    written = flattened(state)
    created = written.keys() - variables.keys()
    if created:
        raise ValueError(_NO_PLACE.format(address=min(created)))
    for address, value in written.items():
        if value is not values.get(address):
            variables[address].value = value
    return result


def _intercepted(function: Callable[[], Any]) -> Any:
    """The outermost layer sets the one interceptor that serves all."""
    import flax

    if _is_intercepting.value:
        return function()
    with flax.linen.intercept_methods(_intercept), _is_intercepting.holding(True):
        return function()


def _intercept(
    proceed: Callable[..., object], args: Args, kwargs: Kwargs, context: Any
) -> object:
    frame = _frame.value
    if frame is None:
        return proceed(*args, **kwargs)
    run = frame.run
    module = context.module
    method = context.method_name
    path = scopes.path_in(run.root, module)
    if path is None:
        if scopes.is_transformed(module) and (module.path, method) in run.calls:
            how = "inside a transformation"
            raise _not_in_example(module.path, how=how, problem="its layer cannot run")
        return proceed(*args, **kwargs)
    if tree.is_within(frame.path, path):  # It is one of the caller's own methods.
        return proceed(*args, **kwargs)
    is_spent = any(tree.is_within(path, spent) for spent in run.spent)
    if method == "setup":
        if not frame.is_replaced(path):
            proceed(*args, **kwargs)
        if is_spent and _has_changed_state(run, path, module):
            raise _cannot_resume(path)
        return None
    if is_spent:
        raise _cannot_resume(path)
    placed = frame.next_call(path, method)
    if placed is None:
        return proceed(*args, **kwargs)
    if reason := _why_attached(run, placed, module, (args, kwargs)):
        link = _attached_link(run, placed, proceed, reason)
        return _call_node(placed, link, args, kwargs)
    result = _call_node(placed, _link(run, placed, module, kwargs), args, kwargs)
    _take_over_state(run, path, module)
    return result


def _call_node(placed: Placed, link: Link | None, args: Args, kwargs: Kwargs) -> object:
    if link and any(tree.layers_in(placed.node)):
        kwargs = {**kwargs, LINEN_LINK: link}
    with _frame.holding(None):  # An edit may run Linen code of its own.
        return placed.node(*args, **kwargs)


def _why_attached(
    run: _Run, placed: Placed, module: Module, arguments: object
) -> str | None:
    """Words for why a call cannot run alone, or None if it can."""
    site = placed.site
    if site.is_attached or not attributes.stands_alone(module):
        return "shares a module, a variable or a traced value with its parent"
    if attributes.holds_bound(arguments):
        return "is given a bound module or a variable"
    if scopes.has_users_interceptors():
        return "runs under `intercept_methods`"
    if not run.has_history(placed.path):
        return None
    if site.is_revisited:
        return "runs several times, with random keys or state"
    if (
        any(tree.is_within(spent, placed.path) for spent in run.spent)
        or _has_changed_state(run, placed.path, module)
        or scopes.has_drawn(module)
    ):
        return "has drawn keys or changed its state before the call"
    return None


def _has_changed_state(run: _Run, path: Names, module: Module) -> bool:
    """Whether the `apply` holds values for a module that its variables do not."""
    state = values_of(run.state_under(path))
    current = _current_state(run, path, module)
    return any(value is not state.get(key) for key, value in current.items())


def _current_state(run: _Run, path: Names, module: Module) -> Flat:
    collections = module.variables if run.layer.mutable else {}
    mutable = {name: x for name, x in collections.items() if name in run.layer.mutable}
    return flattened(mutable, path)


def _link(run: _Run, placed: Placed, module: Module, kwargs: Kwargs) -> Link | None:
    """The link for a call that runs alone, or None if the layer knows all it needs."""
    site = placed.site
    known = site.definition.module
    is_known = known is not None and attributes.are_same_modules(module, known)
    may_read_name = site.reads_name or type(module) is not type(known)
    is_named = may_read_name or run.rngs is not None
    if is_known and not is_named and "rngs" not in kwargs:
        return None
    return Link(
        run.rngs,
        path=placed.path if is_named else (),
        expected=site.definition,
        module=None if is_known else module.copy(parent=None),
    )


def _take_over_state(run: _Run, path: Names, module: Module) -> None:
    """Shows the caller's `apply` what a call that ran alone has written."""
    if not run.has_history(path):
        return
    run.spent[path] = module
    current = _current_state(run, path, module)
    written = {
        address.relative_to(path): value
        for address, value in values_of(run.state_under(path)).items()
        if value is not current.get(address)
    }
    for collection, entries in nested(written).items():
        for name, value in entries.items():
            module.put_variable(collection, name, value)


def _attached_link(
    run: _Run, placed: Placed, proceed: Callable[..., object], reason: str
) -> Link:
    title = _title(placed.path)
    if _is_wrapped(placed):
        raise ValueError(_WRAPPED.format(call=title, reason=reason))

    def attached(layer: LinenNode, args: Args, kwargs: Kwargs) -> object:
        for address, held in held_in(layer.scope_data, placed.path).items():
            if not are_one_variable(held, run.variables.get(address)):
                details = {"call": title, "address": address, "reason": reason}
                raise ValueError(_UNTIED.format(**details))
        with _frame.holding(_Frame(run, layer, placed.path)):
            return proceed(*args, **kwargs)

    return Link(
        run.rngs,
        path=placed.path,
        expected=placed.site.definition,
        attached=Sealed(attached),
    )


def _is_wrapped(placed: Placed) -> bool:
    """Whether a wrapper stands between a call's caller and its layer."""
    layer = placed.own_layer()
    places = Place(placed.node, split=until(lambda node: node is layer)).walk()
    lineage = next((x.lineage() for x in places if x.node is layer), [])
    return layer is not None and any(issubclass(type(x.node), Wrapper) for x in lineage)
