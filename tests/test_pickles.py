"""Pickles of release 0.1.0 load and behave as they did, and new ones name public paths."""

import json
import pickle

import numpy as np
import pickle_cases
import pytest
from small_run import output_of, start_python

import jaxsync
import torch_bridge

EXPECTED = json.loads((pickle_cases.FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("name", pickle_cases.NAMES)
def test_a_released_pickle_behaves_as_it_did_and_can_be_pickled_again(name):
    found = pickle_cases.behaviour(name, pickle.loads(pickle.dumps(pickle_cases.load(name))))
    if name in pickle_cases.VALUES:
        assert found == EXPECTED[name]
    else:
        np.testing.assert_allclose(found, EXPECTED[name], rtol=1e-4, atol=1e-5)


LOAD_BEFORE_ANY_IMPORT = """
import pathlib, pickle, sys
import jax
jax.config.update("jax_num_cpu_devices", 2)
folder = pathlib.Path(sys.argv[1])
norm = pickle.loads((folder / "models/nnx_norm.pickle").read_bytes())
print(norm(jax.numpy.ones((4, 3))).shape, "torch" in sys.modules)
dropout = pickle.loads((folder / "converted/converted_dropout.pickle").read_bytes())
print(dropout(jax.numpy.ones(5)).shape)
print(len([pickle.loads(path.read_bytes()) for path in folder.rglob("*.pickle")]))
"""


def test_released_pickles_load_in_a_fresh_process():
    output = output_of(start_python("-c", LOAD_BEFORE_ANY_IMPORT, pickle_cases.FIXTURES))
    assert output.endswith(f"(4, 3) False\n(5,)\n{len(pickle_cases.NAMES)}\n")


@pytest.mark.parametrize("package", [jaxsync, jaxsync.linen, torch_bridge])
def test_new_pickles_name_the_public_module(package):
    for name in package.__all__:
        if callable(public := getattr(package, name)):
            assert pickle.dumps(public, 0).startswith(f"c{package.__name__}\n{name}\n".encode())
