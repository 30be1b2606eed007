"""Keeps pickles loadable when code moves.

A pickle names each class and function by its module. New pickles name a public module, or the
package's `_pickled` for a private class, and neither ever changes.
"""

import functools
import sys
import types
from collections.abc import Mapping


def publish(module_name: str) -> None:
    """Makes new pickles name this module for all of its `__all__`. Call it at the module's end."""
    home = sys.modules[module_name]
    for name in home.__all__:
        if getattr(found := getattr(home, name), "__qualname__", None) == name:
            found.__module__ = module_name


def redirect(package: str, old_modules: str, renamed: Mapping[str, object]) -> None:
    """Lets pickles that name the package's `old_modules` find their classes by name.

    Args:
        renamed: What an old `module.name` is now, where the name alone does not find it.
    """

    def find(old_module: str, name: str) -> object:
        if found := renamed.get(f"{old_module}.{name}"):
            return found
        for home in (sys.modules[f"{package}._pickled"], sys.modules[package]):
            if name in home.__all__:
                return getattr(home, name)
        raise AttributeError(f"module '{package}.{old_module}' has no attribute {name!r}")

    for old_module in old_modules.split():
        path = f"{package}.{old_module}"
        module = sys.modules.setdefault(path, types.ModuleType(path))  # some still exist
        vars(module)["__getattr__"] = functools.partial(find, old_module)
