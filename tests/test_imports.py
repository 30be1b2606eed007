"""Imports point one way, and have no side effects."""

import ast
import graphlib
from pathlib import Path

from small_run import output_of, start_python

import jaxsync

ROOT = Path(__file__).parents[1]

#: From the top down, as in docs/contributing.md. Every other file is below them all.
LAYERS = [
    "__init__ linen _trainer _data_parallel _multi_devices _convert",
    "_fit _checkpoint _engine _position _step_result _update _hosts _live_model _workspace",
    "_apply _gather _losses _program _device_call _specialize _survey _forward _sync_check _pmap",
    "_flax_norm _linen_norm _torch_style_norm",
]


def nodes(package):
    for path in sorted((ROOT / package).rglob("*.py")):
        yield from ((path.stem, node) for node in ast.walk(ast.parse(path.read_text())))


def imports(package):
    for file, node in nodes(package):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((file, (prefix + alias.name).split(".")) for alias in node.names)


def depth(file):
    return next((i for i, layer in enumerate(LAYERS) if file in layer.split()), len(LAYERS))


def test_imports_point_down_and_form_no_cycle():
    edges = [(file, name[1]) for file, name in imports("jaxsync") if name[0] == "jaxsync"]
    assert [(file, other) for file, other in edges if depth(other) < depth(file)] == []
    order = graphlib.TopologicalSorter()
    for edge in edges:
        order.add(*edge)
    order.prepare()


def test_torch_is_reached_through_one_seam():
    users = {file for file, name in imports("jaxsync") if name[0] in ("torch", "torch_bridge")}
    assert users == {"_torch"}


def test_the_bridge_uses_only_public_names():
    names = {name[1] for _, name in imports("torch_bridge") if name[0] == "jaxsync" and name[1:]}
    names |= {node.attr for _, node in nodes("torch_bridge") if is_attribute_of(node, "jaxsync")}
    assert "batch_norm" in names and names <= set(jaxsync.__all__)


def test_one_file_calls_pmap():
    found = [*nodes("jaxsync"), *nodes("torch_bridge")]
    assert [f for f, node in found if is_attribute_of(node, "jax") and node.attr == "pmap"] == [
        "_pmap"
    ]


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
