"""Keeps pickles loadable when code moves.

A pickle names each class and function by its module. New pickles name the public module, which
never changes. Those of release 0.1.0 name private modules that are gone, and the table below says
where their contents are now.
"""

import functools
import pkgutil
import sys
import types

#: The modules of 0.1.0 that defined public names. Those are looked up in the package.
_HELD_PUBLIC_NAMES = {
    "jaxsync": """_adaptor _batch_norm _callbacks _checkpoint _checkpoint_store _collectives _conv
        _convert _data_parallel _deep _deep_to _devices _flax_norm _history _losses _moments
        _multi_devices _program _recompilation _step_result _torch_style_norm _trainer""",
    "torch_bridge": """_adaptor _autocast _checkpoint_files _convert _errors _load _module
        _registry _state_dict _verify""",
}
#: Every other name that a pickle of 0.1.0 may hold, and its place now.
_MOVED = {
    "jaxsync._apply.Applier": "jaxsync._wrappers.apply.Applier",
    "jaxsync._convert.SynchronizedToNNX": "jaxsync._wrappers.convert.SynchronizedToNNX",
    "jaxsync._convert._over_synchronized": "jaxsync._wrappers.convert._over_synchronized",
    "jaxsync._data_parallel._Ids": "jaxsync._wrappers.data_parallel._Ids",
    "jaxsync._data_parallel._calling_back": "jaxsync._wrappers.data_parallel._calling_back",
    "jaxsync._linen_norm.SyncBatchNorm": "jaxsync.linen.SyncBatchNorm",
    "jaxsync._losses.Mean": "jaxsync._parallel.Mean",
    "jaxsync._mixins._blank": "jaxsync._core.mixins._blank",
    "jaxsync._update.Report": "jaxsync._run.StepReport",
    "torch_bridge._copying.Wrapper": "torch_bridge._state.CallThrough",
    "torch_bridge._load.IncompatibleKeys": "torch_bridge._weights.load.IncompatibleKeys",
    "torch_bridge._module.TorchContainer": "torch_bridge._module.module.TorchContainer",
    "torch_bridge._node.Boxed": "torch_bridge._state.node.Boxed",
    "torch_bridge._node.Buffer": "torch_bridge._state.Buffer",
    "torch_bridge._node.Frozen": "torch_bridge._state.Frozen",
    "torch_bridge._node.Origin": "torch_bridge._state.Origin",
    "torch_bridge._report.Difference": "torch_bridge._verify.report.Difference",
    "torch_bridge._report.Report": "torch_bridge._verify.report.VerificationReport",
}


def publish(module_name: str) -> None:
    """Makes new pickles name the public module `module_name`, and old ones find what they name.

    Call it at the end of that module.
    """
    public = sys.modules[module_name]
    for name in public.__all__:
        if getattr(found := getattr(public, name), "__qualname__", None) == name:
            found.__module__ = module_name
    old_modules = {f"{module_name}.{x}" for x in _HELD_PUBLIC_NAMES.get(module_name, "").split()}
    old_modules |= {path.rpartition(".")[0] for path in _MOVED if path.split(".")[0] == module_name}
    for old_name in old_modules:
        old = sys.modules.setdefault(old_name, types.ModuleType(old_name))  # some are folders now
        vars(old)["__getattr__"] = functools.partial(_find, old_name, public)


def _find(old_module: str, public: types.ModuleType, name: str) -> object:
    if path := _MOVED.get(f"{old_module}.{name}"):
        return pkgutil.resolve_name(path)
    if name in public.__all__:
        return getattr(public, name)
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")
