"""Whatever plain data changes into, a fresh copy of it becomes the same, by way of a manifest."""

import copy
import types

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsync._changes import Values
from jaxsync._storage.manifest import read_manifest, write_manifest

KEYS = st.sampled_from(["a", "b.c", "d[0]", 1, (1, 2)])
LEAVES = st.one_of(
    st.sampled_from([None, True, 1, 1.0, 2.5, float("nan"), "text", b"bytes", np.float32(0.1)]),
    st.permutations(range(3)),
    st.builds(np.array, st.permutations(range(3)), st.sampled_from([np.int32, np.float64])),
)
DATA = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(KEYS, inner, max_size=3),
    ),
    max_leaves=6,
)


def changed(old, new):
    """`old` with the contents of `new`, edited in place as far as that goes."""
    if type(old) is type(new) is dict:
        entries = {key: changed(old.get(key), value) for key, value in new.items()}
        old.clear()
        old.update(entries)
    elif type(old) is type(new) is list:
        old[:] = [*map(changed, old, new), *new[len(old) :]]
    elif type(old) is type(new) is np.ndarray and old.dtype == new.dtype:
        old[...] = new
    else:
        return new
    return old


def shown(value):
    if isinstance(value, dict):
        return {key: shown(item) for key, item in value.items()}
    return (type(value), [*map(shown, value)]) if type(value) in (list, tuple) else repr(value)


@settings(max_examples=150)
@given(old=st.dictionaries(KEYS, DATA), new=st.dictionaries(KEYS, DATA))
def test_changes_carry_over_to_a_fresh_copy(old, new, tmp_path):
    config, fresh = (types.SimpleNamespace(options=copy.deepcopy(old)) for _ in range(2))
    before = Values({"config": config})
    changed(config.options, copy.deepcopy(new))
    after = Values({"config": config})
    write_manifest(tmp_path, after.store(after.changes_since(before)))
    assert Values({"config": fresh}).restore(read_manifest(tmp_path).content) == []
    assert shown(fresh.options) == shown(new)
