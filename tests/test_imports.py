"""Imports point one way, and have no side effects."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
from small_run import output_of, start_python

import jaxsync

ROOT = Path(__file__).parents[1]

#: As in docs/contributing.md. Each folder imports only from those before it.
FOLDERS = {
    "jaxsync": (
        "_gpu _core _cache _watch _conv _deep _model _norm _partition _batch _parallel _grad "
        "_wrappers _hosts _changes _loaders _storage _optimizers _step _fit"
    ),
    "torch_bridge": "_base ops _graph _record _state _capture _module _weights _verify _optim nn",
}
each_package = pytest.mark.parametrize("package", FOLDERS)


def nodes(package):
    for path in sorted((ROOT / package).rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        yield from ((module, node) for node in ast.walk(ast.parse(path.read_text())))


def imports(package):
    """Each importing module with the module that it imports, inside functions too."""
    for module, node in nodes(package):
        if isinstance(node, ast.Import):
            yield from ((module, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = node.module or module
            for name in (f"{source}.{alias.name}" for alias in node.names):
                path = ROOT.joinpath(*name.split("."))
                yield module, name if path.is_dir() or path.with_suffix(".py").exists() else source


def own_imports(package):
    return [edge for edge in imports(package) if edge[1].partition(".")[0] == package]


def folder_of(module):
    return module.partition(".")[2].partition(".")[0]


@each_package
def test_folders_import_only_from_those_before_them(package):
    order = FOLDERS[package].split()
    assert {path.parent.name for path in ROOT.glob(f"{package}/*/__init__.py")} == set(order)

    def rank(module):
        return order.index(folder_of(module)) if folder_of(module) in order else len(order)

    assert [edge for edge in own_imports(package) if rank(edge[0]) < rank(edge[1])] == []


@each_package
def test_other_folders_are_reached_through_their_init(package):
    edges = [edge for edge in own_imports(package) if folder_of(edge[0]) != folder_of(edge[1])]
    assert [e for e in edges if e[1].count(".") > 1 and folder_of(e[1]).startswith("_")] == []


@each_package
def test_modules_form_no_cycle(package):
    order = graphlib.TopologicalSorter()
    for edge in own_imports(package):
        order.add(*edge)
    assert package in order.static_order()


@each_package
def test_folders_are_small_and_say_what_they_are_for(package):
    for init in (ROOT / package).rglob("__init__.py"):
        assert ast.get_docstring(ast.parse(init.read_text())), init
        assert len(list(init.parent.glob("*.py"))) <= 18 or init.parent.name == "ops", init


def test_torch_is_reached_through_one_seam():
    users = {module for module, name in imports("jaxsync") if re.match(r"torch(_bridge)?\b", name)}
    assert users == {"jaxsync._core.torch_seam"}


def test_the_bridge_uses_only_public_names():
    names = set()
    for _, node in nodes("torch_bridge"):
        if is_attribute_of(node, "jaxsync"):
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module == "jaxsync":
            names.update(alias.name for alias in node.names)
    names |= {folder_of(name) for _, name in imports("torch_bridge") if name.startswith("jaxsync.")}
    assert "batch_norm" in names and names <= set(jaxsync.__all__)


def test_one_file_calls_pmap():
    found = [*nodes("jaxsync"), *nodes("torch_bridge")]
    users = [name for name, node in found if is_attribute_of(node, "jax") and node.attr == "pmap"]
    assert users == ["jaxsync._parallel.pmap"]


def is_attribute_of(node, name):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == name


WITHOUT_TORCH_THEN_WITH_IT = """
import sys, jax, flax.nnx, flax.linen, optax
settings = dict(jax.config.values)
sys.modules["torch"] = None
import jaxsync
try:
    import torch_bridge
except ModuleNotFoundError as error:
    print(error)
del sys.modules["torch"]
import torch_bridge
print("changed:", [name for name in settings if jax.config.values[name] != settings[name]])
jaxsync.use_cpu_devices(3)
print("devices:", jax.device_count("cpu"))
"""


def test_importing_needs_no_torch_starts_no_backend_and_changes_no_setting():
    output = output_of(start_python("-c", WITHOUT_TORCH_THEN_WITH_IT))
    assert "`torch` extra" in output
    assert "changed: []\ndevices: 3" in output
