"""A snapshot sees every change and undoes it, and a watch knows when code must run again."""

import collections
import contextvars
import cProfile
import ctypes
import dataclasses
import datetime
import enum
import functools
import itertools
import logging
import math
import os
import random
import sys
import threading
import time
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsync.extend import LRU, MISSING, Snapshot, Watch, depends_on, fingerprint, unwatched

FACTOR = 1.0
RNG = np.random.default_rng(0)
options = types.ModuleType("options")
options.weight, options.stream = 1.0, iter([])


@dataclasses.dataclass(slots=True, weakref_slot=True)
class Slotted:
    factor: float = 1.0


class Dataset:
    def __getitem__(self, index):
        return self.augment()

    def augment(self):
        return [RNG.random() for _ in range(2)]


def closure():
    count = 0

    def step():
        nonlocal count
        count += 1

    return step


def with_class_attribute():
    return type("Derived", (type("Base", (), {"factor": 1.0}),), {})()


EDITS = {
    "list": (lambda: [1, [2]], lambda x: x[1].append(3)),
    "key": (lambda: {"a": None}, lambda x: x.update(b=x.pop("a"))),
    "order": (lambda: collections.OrderedDict(a=0, b=0), lambda x: x.move_to_end("a")),
    "type of a number": (lambda: [1], lambda x: x.__setitem__(0, 1.0)),
    "move": (lambda: [[1], []], lambda x: x[1].append(x[0].pop())),
    "set": (lambda: {1, 2}, lambda x: x.add(3)),
    "deque": (lambda: collections.deque([1, 2], 2), lambda x: x.append(3)),
    "counter": (collections.Counter, lambda x: x.update("a")),
    "new attribute": (types.SimpleNamespace, lambda x: setattr(x, "a", 1)),
    "thread's attribute": (threading.local, lambda x: setattr(x, "a", 1)),
    "slot": (Slotted, lambda x: delattr(x, "factor")),
    "closure": (closure, lambda x: x()),
    "default": (lambda: lambda x=[]: x, lambda x: x().append(1)),
    "partial": (lambda: functools.partial(max, key=[]), lambda x: x.keywords["key"].append(1)),
    "bound builtin": (lambda: [1].pop, lambda x: x()),
    "proxy": (lambda: types.MappingProxyType({"a": []}), lambda x: x["a"].append(1)),
    "array": (lambda: np.zeros(200_000, np.float32), lambda x: x.put(77_777, 1)),
    "masked array": (lambda: [np.ma.masked, np.ma.zeros(2)], lambda x: x[1].data.fill(1)),
    "tensor": (lambda: torch.zeros(9, 9, dtype=torch.bfloat16).T, lambda x: x.data[3, 4].add_(1)),
    "torch module": (lambda: torch.nn.BatchNorm1d(2), lambda x: x(torch.eye(2))),
    "flax module": (lambda: nnx.Rngs(0), lambda x: x()),
    "python generator": (lambda: random.Random(0), lambda x: x.gauss()),
    "numpy generator": (lambda: np.random.default_rng(0), lambda x: x.random()),
    "old numpy generator": (lambda: np.random.RandomState(0).rand, lambda x: x()),
    "torch generator": (torch.Generator, lambda x: torch.rand((), generator=x)),
    "jitted closure": (lambda: jax.jit(closure()), lambda x: x.__wrapped__()),
    "member of an enum": (lambda: enum.Enum("Kind", {"A": []}).A, lambda x: x.value.append(1)),
    "default of a context variable": (
        lambda: contextvars.ContextVar("", default=[]),  # noqa: B039
        lambda x: x.get().append(1),
    ),
    "jitted `__call__`": (
        lambda: type("Loss", (), {"__call__": jax.jit(closure())})(),
        lambda x: type(x).__call__.__wrapped__(),
    ),
    "base class": (with_class_attribute, lambda x: setattr(type(x).__base__, "factor", 2.0)),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_change_is_seen_undone_and_made_again(name):
    make, edit = EDITS[name]
    snapshot = Snapshot({"x": (value := make())})
    assert (snapshot.gap, snapshot.changed()) == (None, None)
    edit(value)
    assert (path := snapshot.changed()).startswith("x")
    redo = snapshot.undo()
    assert snapshot.changed() is None
    redo()
    assert snapshot.changed() == path


def test_what_is_held_indirectly_is_seen():
    config, variable = Slotted(), contextvars.ContextVar("variable")
    cached = functools.cache(Slotted)
    for root, edit in [
        (weakref.ref(config), lambda: setattr(config, "factor", 2.0)),
        (weakref.proxy(config), lambda: setattr(config, "factor", 3.0)),
        ((cached, cached())[0], lambda: setattr(cached(), "factor", 2.0)),
        (variable, lambda: variable.set(1)),
    ]:
        snapshot = Snapshot({"x": root})
        edit()
        assert snapshot.changed()


def test_a_dead_proxy_is_harmless():
    snapshot = Snapshot({"x": [weakref.proxy(Slotted())] * 40})
    assert (snapshot.gap, snapshot.changed()) == (None, None)


trees = st.recursive(
    st.sampled_from([0, 1, 1.0, 0.0, -0.0, True, None, "a", math.nan]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(trees, trees)
def test_fingerprints_and_undo_agree_with_repr(old, new):
    assert (fingerprint(old) == fingerprint(new)) == (repr(old) == repr(new))
    holder = [old]
    snapshot, text = Snapshot({"x": holder}), repr(old)
    if isinstance(old, list | dict):
        old.clear()
    holder[0] = new
    snapshot.undo()
    assert repr(holder[0]) == text


def test_a_fingerprint_knows_what_is_shared_and_takes_substitutes():
    shared = []
    assert fingerprint([shared, shared]) != fingerprint([[], []])
    assert fingerprint(np.zeros(2)) == fingerprint(np.zeros(2)) != fingerprint(np.ones(2))
    assert fingerprint(jnp.zeros(2)) != fingerprint(jnp.ones(2))

    def shape(value):
        return getattr(value, "shape", None)

    assert fingerprint([np.zeros(2)], shape) == fingerprint([np.ones(2)], shape)


@pytest.mark.parametrize(
    ("value", "gap"),
    [
        (iter([]), "is a list_iterator"),
        ([torch.nn.UninitializedParameter()] * 40, "is a list"),
        (itertools.count(), "is a count"),
        (random.SystemRandom(), "is a SystemRandom"),
        ([torch.zeros(1)] * 2000, "is too large to compare"),
        (np.empty(10**8, np.uint8), "is too large to compare"),
    ],
)
def test_what_cannot_be_compared_is_a_gap(value, gap):
    assert Snapshot({"x": {"a": value}}).gap == f"`x['a']` {gap}"


def test_places_have_paths_and_can_be_assigned():
    loader = types.SimpleNamespace(dataset=Dataset(), order=[3, 4])
    places = {p.path: p for p in Snapshot({"loader": loader}, follows_code=True).places()}
    assert places["loader.dataset.<RNG>"].value is RNG
    places["loader.order[1]"].assign(5)
    places["loader.dataset"].assign(MISSING)
    assert vars(loader) == {"order": [3, 5]}


def reason_after(function):
    with Watch({"f": function}) as watch:
        function()
    return watch.reason_to_rerun()


SCHEDULE, LOG = optax.linear_schedule(0, 1, 10), logging.getLogger("watched")


@pytest.mark.parametrize(
    "function",
    [
        lambda: math.sqrt(FACTOR) * options.weight,
        lambda: np.random.default_rng(0).random(),
        lambda: jax.make_jaxpr(lambda x: jax.nn.log_softmax(x) * SCHEDULE(3))(jnp.ones(2)),
        lambda: dataclasses.asdict(Slotted()),
        lambda: os.getenv("HOME"),
        lambda: "torch" in sys.modules and sys.modules.get("torch"),
        lambda: torch.ones(2).sum().item(),
    ],
)
def test_pure_code_need_not_run_again(function):
    assert reason_after(function) is None


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda: time.time(), "calls `time.time`"),
        (lambda: datetime.datetime.now(), "calls `datetime.now`"),
        (lambda: np.random.default_rng().random(), "calls `random.getrandbits`"),
        (lambda: os.path.exists("."), "calls `genericpath.exists`"),
        (lambda: np.loadtxt(["1"]), "loadtxt"),
        (lambda: print(end=""), "calls `print`"),
        (lambda: LOG.error("step"), "calls `logging.error`"),
        (lambda: sys.modules[__name__].FACTOR, "modules` is a dict"),
        (lambda: globals()["FACTOR"], "calls `globals`"),
        (lambda: next(options.stream, None), "<options>.stream` is a list_iterator"),
        (lambda: getattr(options, "weig" + "ht".lower()), "<options>.stream` is a list_iterator"),
        (lambda: np.random.beta(1, 1), "changes `numpy's random generator`"),
        (lambda: torch.rand(()), "changes `torch's random generator`"),
        (lambda: Dataset()[0], "changes `Dataset.augment.<RNG>`"),
    ],
)
def test_other_code_runs_again(function, reason):
    assert reason in reason_after(function)


def test_a_watch_sees_globals_imports_the_environment_and_inner_watches(monkeypatch):
    def imports():
        from options import weight

        return weight

    def nests():
        inner.reason_to_rerun()

    monkeypatch.setitem(sys.modules, "options", options)
    with Watch({}) as inner:
        (lambda: FACTOR)()
    for function, edit in [
        (nests, lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0)),
        (imports, lambda: monkeypatch.setattr(options, "weight", 2.0)),
        (lambda: os.getenv("A_WEIGHT"), lambda: monkeypatch.setenv("A_WEIGHT", "2")),
        (lambda: depends_on("dtype", lambda: options.weight), monkeypatch.undo),
    ]:
        with Watch({}) as watch:
            function()
        assert watch.reason_to_rerun() is None
        edit()
        assert "has changed" in watch.reason_to_rerun()


READS = {
    "operator": lambda x: 2 * x,
    "index": lambda x: x[0, 0],
    "truth": lambda x: bool(x[0, 0] > 0),
    "numpy": np.asarray,
    "jax": jnp.asarray,
    "list": lambda x: torch.cat(tensors=[torch.ones(1, 2), x]),
    "alias": lambda x: torch.nn.Parameter(x).sum(),
    "shape": lambda x: x.shape,
}


@pytest.mark.parametrize("read", READS)
def test_only_the_tensors_that_code_reads_are_compared(read):
    held = types.SimpleNamespace(read=torch.ones(2, 2), rest=[torch.ones(2), torch.empty(2**24)])
    with Watch({"held": held}) as watch:
        READS[read](held.read)
    held.rest[0].add_(1)
    assert watch.reason_to_rerun() is None
    held.read.data.add_(1)
    assert watch.reason_to_rerun() == "`held.read` has changed"


def test_a_tensors_attributes_and_writes_are_seen_and_an_outer_watch_sees_its_own_reads():
    x = torch.ones(2)
    with Watch({}) as outer:
        with Watch({"x": x}) as inner:
            getattr(x, "gain", 1)
        x.add_(1)
    assert (inner.reason_to_rerun(), outer.reason_to_rerun()) == (None, "it changes `x`")
    outer.undo()
    x.gain = 2
    assert x.tolist() == [1, 1] and inner.reason_to_rerun() == "`x['gain']` has changed"


def test_cprofile_goes_on_after_a_watch_and_another_c_profiler_is_a_gap():
    with cProfile.Profile() as profile:
        assert reason_after(lambda: FACTOR) is None
        closure()
    assert closure.__code__ in [entry.code for entry in profile.getstats()]

    kinds = ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p
    function, state = ctypes.PYFUNCTYPE(*kinds)(lambda *_: 0), object()
    ctypes.pythonapi.PyEval_SetProfile(function, ctypes.py_object(state))
    try:
        reason, left = reason_after(lambda: FACTOR), sys.getprofile()
    finally:
        sys.setprofile(None)
    assert (reason, left) == ("a profiler is running", state)


def test_a_draw_by_another_thread_is_not_the_codes_own():
    thread = threading.Thread(target=np.random.rand)
    with Watch({}) as watch, unwatched():
        thread.start()
        thread.join()
    assert watch.reason_to_rerun() is None


def test_the_cache_drops_what_was_used_longest_ago():
    dropped = []
    cache = LRU(2, lambda: dropped.append(True))
    cache["a"], cache["b"] = 1, 2
    cache.get("a")
    cache["c"] = 3
    assert (list(cache), dropped) == (["a", "c"], [True])
