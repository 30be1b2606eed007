"""What the bridge takes from torch's insides is listed, is there, and is put back."""

import ast
import inspect
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from bridge.bridge_support import Lambda

import torch_bridge
from torch_bridge._record.patches import PATCHES, PRIVATE_NAMES

LISTED = [*PATCHES, *PRIVATE_NAMES.split()]


def test_the_installed_torch_has_every_name():
    found = {name: pkgutil.resolve_name(name) for name in LISTED}
    assert all(callable(found[name]) for name in PATCHES)


def names_from_torch(path):
    tree, imported = ast.parse(path.read_text()), {"torch": "torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == "torch":
            imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
    yield from imported.values()
    for node in ast.walk(tree):
        root, _, rest = ast.unparse(node).partition(".") if type(node) is ast.Attribute else "..."
        if root in imported and rest.replace(".", "").isidentifier():
            yield f"{imported[root]}.{rest}"


def test_every_private_name_is_listed():
    files = Path(torch_bridge.__file__).parent.rglob("*.py")
    used = {name for path in files for name in names_from_torch(path)}
    private = {x for x in used if "._" in x.replace(".__", "") and not x.startswith("torch.ops.")}
    assert "torch._ops.OpOverload" in private
    assert {
        x for x in private if not any(y.startswith(x) or x.startswith(y) for y in LISTED)
    } == set()


def what_a_thread_sees():
    return torch.compiler.is_compiling(), torch.cuda.FloatTensor, torch.cuda.device


def stored():
    parts = (name.rpartition(".") for name in PATCHES)
    return [inspect.getattr_static(pkgutil.resolve_name(a), b) for a, _, b in parts], type(
        torch.cuda
    )


def test_other_threads_see_no_patch_and_none_outlasts_a_capture():
    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            raise LookupError(
                what_a_thread_sees(),
                pool.submit(what_a_thread_sees).result(),
                torch.compiler.is_compiling,
            )

    usual, before = what_a_thread_sees(), stored()
    with pytest.raises(LookupError) as raised:
        torch_bridge.convert(Lambda(forward))(torch.ones(1))
    here, elsewhere, kept = raised.value.args
    assert here[0] and elsewhere == usual
    assert stored() == before and not kept()
