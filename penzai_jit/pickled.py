"""The classes that pickles name through this module: results, and private classes.

These names stay for as long as pickles must open. Nothing here is meant to be called.
"""

import importlib
import sys

_MODULES = {
    "Access": "._translate.program",
    "Activations": ".lm._sites.activations",
    "AfterLayer": "._edits.after",
    "ArrayType": "._translate.program",
    "Before": "._edits.after",
    "Blueprint": "._foreign.torch_layer",
    "CacheInfo": "._trace.cache",
    "CallSite": "._linen.tree",
    "CausalConvolution": ".lm._model.convolution",
    "Condition": "._translate.program",
    "Container": "._translate.structure",
    "CustomGradient": "._translate.program",
    "Decay": ".lm._model.delta_net",
    "Definition": "._linen.tree",
    "DeltaRule": ".lm._model.delta_net",
    "Edges": ".lm._circuits.edges",
    "EffectReport": "._tools.effects.report",
    "Entry": "._tools.effects.report",
    "EquinoxModule": "._foreign.equinox_layer",
    "Event": "._base.events",
    "Explanation": "._tools.explain",
    "Forward": "._translate.program",
    "Forwards": "._translate.program",
    "HeadAxes": ".lm._sites.heads",
    "Held": "._edits.held",
    "HeldRMSStandardize": ".lm._model.standardizers",
    "HeldStandardize": ".lm._model.standardizers",
    "HiddenKey": "._edits.after",
    "HostFunction": "._foreign.numpy_layer",
    "JaxModule": "._backends.pytorch.module",
    "LinenBlock": "._linen.layer",
    "LinenLayer": "._linen.layer",
    "Loan": "._foreign.torch_borrowing",
    "Log": "._base.events",
    "ModuleCall": "._translate.program",
    "NnxModule": "._foreign.nnx_layer",
    "OperationCall": "._translate.program",
    "PathSelection": "._tree.selection",
    "PieceRun": "._base.events",
    "Pick": ".lm._sharing",
    "Positions": "._edits.positions",
    "Programs": "._backends.pytorch.module",
    "Ranked": ".lm._sites.leaders",
    "Recall": ".lm._sharing",
    "Recording": "._tools.record.record",
    "Redirected": "._foreign.torch_borrowing",
    "ResultSite": ".lm._sites.layers",
    "ScaleSite": ".lm._sites.layers",
    "SharingSequential": ".lm._sharing",
    "SiteSelection": ".lm._sites.selection",
    "Size": "._translate.sizes",
    "Skeleton": "._foreign.torch_skeleton",
    "Slot": "._tree.templates",
    "SoftmaxWithSinks": ".lm._model.sinks",
    "Spliced": ".lm._dictionaries.spliced",
    "Step": ".lm._generation.steps",
    "TopActivations": ".lm._sites.top_tokens",
    "Store": ".lm._sharing",
    "TorchBlock": "._translate.layer",
    "Transcoded": ".lm._dictionaries.spliced",
    "Ungained": ".lm._dictionaries.spliced",
    "Verification": "._tools.verify",
    "WeightGroup": "._backends.pytorch.module",
    "WithInitialStates": "._tools.effects.built_in",
    "WithNamedKeywords": "._edits.after",
    "extended": "._edits.after",
    "record_of": "._translate.structure",
}

# Release 0.1.0 pickled these classes, and the public functions, by private paths.
_OLD_NAMES = {"_Group": "WeightGroup", "_Programs": "Programs"}
_OLD_MODULES = """
    _backends.adapters _backends.convert _backends.export _backends.registry
    _backends.torch_module _backends.weights _capture _capture.effects _config _effects
    _effects.report _effects.select _events _foreign.from_numpy _foreign.skeleton
    _inspect _inspect.explain _inspect.lower _inspect.verify _program _program.cache
    _program.disk _sweep _sweep.sweep _wrapper
"""
for _name in _OLD_MODULES.split():
    sys.modules[f"{__package__}.{_name}"] = sys.modules[__name__]


def __getattr__(name: str) -> object:
    name = _OLD_NAMES.get(name, name)
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name], __package__), name)
    package = sys.modules[__package__]
    if name in package.__all__:
        return getattr(package, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
