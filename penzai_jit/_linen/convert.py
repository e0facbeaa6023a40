"""`pj.from_linen`."""

import collections
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from .._base.aliases import Args
from .._base.errors import expect
from .._base.exports import public
from .._signature import code, frameworks
from .example import Example, SeenCall
from .layer import LinenBlock, LinenLayer, calling, check_keywords
from .scopes import Module, Names
from .tree import CallSite, is_within, route_between
from .variables import Address, Flat, as_penzais, as_scope_data, flattened


@public
def from_linen(
    module: Module,
    variables: Mapping[str, Any],
    /,
    *,
    args: Args = (),
    kwargs: Mapping[str, Any] | None = None,
) -> LinenLayer:
    """Returns a Flax Linen module as a tree, with a layer for each submodule's call.

    The tree is called with the module's own arguments, and takes `rngs=` and `method=`
    as `apply` does. Its parameters are `pz.Parameter`s, and a collection that the
    example writes becomes `pz.StateVariable`s. Repeated submodules are regions.
    `to_variables()` gives the current values in Linen's form.

    Args:
        module: The Linen module.
        variables: Its variables, as `apply` takes them.
        args: The positional arguments of an example call, which is only traced.
        kwargs: Its keyword arguments. It needs no `rngs`.

    Examples:
        >>> import flax.linen as nn
        >>> net = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(3)])
        >>> rows = jnp.ones((2, 4))
        >>> variables = net.init(jax.random.key(0), rows)
        >>> model = pj.Jitted(pj.from_linen(net, variables, args=(rows,)))
        >>> pj.record(pj.at_modules(model, "layers_0"), args=(rows,)).values[0].shape
        (2, 8)
    """
    importlib.import_module("flax.linen")
    if not frameworks.is_linen_module(module):
        raise TypeError(
            f"pj.from_linen needs a Linen module, not a {type(module).__name__}.\nPass "
            "an instance, as in `pj.from_linen(Model(), variables, args=(x,))`."
        )
    _check_variables(variables)
    expect(type(args) in (tuple, list), "args", "a tuple", type(args))
    kwargs = dict(kwargs or {})
    check_keywords(kwargs)
    rngs = kwargs.pop("rngs", None)
    method = _method_name(module, kwargs.pop("method", None))
    unbound = module.copy(parent=None, name=module.name)
    call = calling(method, args, kwargs)
    example = Example(unbound, variables, call, method=method, rngs=rngs)
    layer, _ = _Builder(example, variables).layer_for(example.root, LinenLayer)
    return layer


def _check_variables(variables: object) -> None:
    is_nest = isinstance(variables, Mapping) and all(
        isinstance(collection, Mapping) for collection in variables.values()
    )
    if not is_nest:
        raise TypeError(
            "pj.from_linen needs the variables as a dict of collections.\nPass what "
            '`module.init` returned, or `{"params": params}`.'
        )


def _method_name(module: Module, method: str | Callable[..., object] | None) -> str:
    if method is None or isinstance(method, str):
        return method or "__call__"
    name = getattr(method, "__name__", "")
    if getattr(type(module), name, None) is not getattr(method, "__func__", method):
        raise TypeError(
            f"The example's `method` is no method of {type(module).__name__}.\nPass "
            'the name of one, as in `kwargs={"method": "encode"}`.'
        )
    return name


class _Builder:
    """Makes the layers for an example's calls, and hands out the variables."""

    def __init__(self, example: Example, variables: Mapping[str, Any]) -> None:
        self._mutable = tuple(dict.fromkeys(x.collection for x in example.written))
        self._variables: dict[Names, Flat] = collections.defaultdict(dict)
        """The variables at any depth below each path."""
        values = dict.fromkeys(example.written) | flattened(variables)
        for address, value in values.items():
            is_written = address.collection in self._mutable
            held = as_penzais(address, value, is_written=is_written)
            for end in range(len(address.names)):
                self._variables[address.names[:end]][address] = held
        self._call_counts = collections.Counter(
            call.path[:end]
            for call in example.root.walk()
            for end in range(len(call.path) + 1)
        )
        """How many calls go to each module, or to one inside it."""
        self._site_tables: dict[object, tuple[CallSite, ...]] = {}

    def layer_for(
        self, call: SeenCall, cls: type[LinenLayer]
    ) -> tuple[LinenLayer, set[Address]]:
        """A call's layer, and the variables that it holds at any depth."""
        sites = self._sites_of(call)
        class_counts = collections.Counter(inner.cls for inner in call.calls)
        layers = collections.OrderedDict[str, Any]()
        held_inside: set[Address] = set()
        for site, inner in zip(sites, call.calls, strict=True):
            is_repeated = class_counts[inner.cls] > 1
            is_block = is_repeated and _is_sizeable(inner) and not site.is_attached
            inner_class = LinenBlock if is_block else LinenLayer
            layers[site.key], held = self.layer_for(inner, inner_class)
            held_inside |= held
        below = self._variables[call.path]
        own = {
            address.relative_to(call.path): variable
            for address, variable in below.items()
            if address not in held_inside
        }
        layer = cls(
            definition=call.definition,
            method_name=call.method,
            mutable=self._mutable,
            sites=sites,
            scope_data=as_scope_data(own, self._mutable),
            submodule_calls=layers,
        )
        return layer, held_inside | below.keys()

    def _sites_of(self, call: SeenCall) -> tuple[CallSite, ...]:
        """Equal blocks get the very same tuple, and so share their snapshots."""
        repeats = collections.Counter[str]()
        sites = []
        for inner in call.calls:
            route = route_between(call.path, inner.path)
            name = "/".join(route)
            if inner.method != "__call__":
                name += f".{inner.method}"
            repeats[name] += 1
            own_calls = [is_within(x.path, inner.path) for x in inner.walk()]
            is_attached = inner.is_attached or inner.curiosity.reads_parent
            site = CallSite(
                key=name if repeats[name] == 1 else f"{name}#{repeats[name]}",
                route=route,
                method=inner.method,
                definition=inner.definition,
                is_attached=is_attached or not all(own_calls),
                is_revisited=self._call_counts[inner.path] > sum(own_calls),
                reads_name=inner.curiosity.reads_name,
            )
            sites.append(site)
        table = tuple(sites)
        return self._site_tables.setdefault(table, table)


def _is_sizeable(call: SeenCall) -> bool:
    """One of Flax's own basic layers is not worth a dispatch."""
    return bool(call.calls) or code.package_of(call.cls.__module__) != "flax"
