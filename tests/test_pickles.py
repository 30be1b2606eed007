"""Pickles of each release load and behave as they did, and new ones name paths that stay."""

import io
import json
import pickle

import numpy as np
import pickle_cases
import pytest
from small_run import output_of, start_python

import jaxsync
import torch_bridge

EXPECTED = {
    (release, name): behaviour
    for release, folder in pickle_cases.RELEASES.items()
    for name, behaviour in json.loads((folder / "expected.json").read_text()).items()
}


@pytest.mark.parametrize(("release", "name"), EXPECTED)
def test_a_released_pickle_behaves_as_it_did_and_can_be_pickled_again(release, name):
    again = pickle.loads(pickle.dumps(pickle_cases.load(release, name)))
    found = pickle_cases.behaviour(name, again)
    if name in pickle_cases.VALUES:
        assert found == EXPECTED[release, name]
    else:
        np.testing.assert_allclose(found, EXPECTED[release, name], rtol=1e-4, atol=1e-5)


LOAD_BEFORE_ANY_IMPORT = """
import pathlib, pickle, sys
import jax
jax.config.update("jax_num_cpu_devices", 2)
old, new = map(pathlib.Path, sys.argv[1:])
print(pickle.loads((new / "values/step_result.pickle").read_bytes()).step)
norm = pickle.loads((old / "models/nnx_norm.pickle").read_bytes())
print(norm(jax.numpy.ones((4, 3))).shape, "torch" in sys.modules)
dropout = pickle.loads((old / "converted/converted_dropout.pickle").read_bytes())
print(dropout(jax.numpy.ones(5)).shape)
print(len([pickle.loads(path.read_bytes()) for path in old.parent.rglob("*.pickle")]))
"""


def test_released_pickles_load_in_a_fresh_process():
    folders = pickle_cases.RELEASES.values()
    output = output_of(start_python("-c", LOAD_BEFORE_ANY_IMPORT, *folders))
    assert output.endswith(f"1\n(4, 3) False\n(5,)\n{len(EXPECTED)}\n")


@pytest.mark.parametrize("package", [jaxsync, jaxsync.linen, torch_bridge, torch_bridge.nn])
def test_new_pickles_name_the_public_module(package):
    for name in package.__all__:
        if callable(public := getattr(package, name)):
            assert pickle.dumps(public, 0).startswith(f"c{package.__name__}\n{name}\n".encode())


def test_new_pickles_name_no_module_that_may_move():
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    for name in pickle_cases.NAMES:
        Noting(io.BytesIO(pickle.dumps(pickle_cases.load("a0de3e8", name)))).load()
    ours = {module for module in named if module.startswith(("jaxsync", "torch_bridge"))}
    assert {module for module in ours if "._" in module} == {
        "jaxsync._pickled",
        "torch_bridge._pickled",
    }
