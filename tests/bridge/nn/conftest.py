import re

import jax
import pytest

from torch_bridge.nn._explain import NO_WEIGHTS, TORCH
from torch_bridge.nn._routing import Router


@pytest.fixture(autouse=True)
def falls_back(monkeypatch):
    """Fails any test in which a wrapper leaves a part to torch, unless the test has said why.

    `falls_back(pattern, ...)` gives the reasons. Each must come up, and no other may. Without
    this, a test that compares a wrapper with the bare module might compare torch with torch.
    """
    calls, expected, record = [], [], Router.record

    def note(router, module, visits, *args, **kwargs):
        calls.append(visits)
        record(router, module, visits, *args, **kwargs)

    monkeypatch.setattr(Router, "record", note)
    yield lambda *patterns: expected.extend(patterns)
    reasons = {v.reason for visits in calls for v in visits if v.place == TORCH} - {NO_WEIGHTS}
    unexpected = [x for x in reasons if not any(re.search(pattern, x) for pattern in expected)]
    assert not unexpected, f"A part ran in torch: {unexpected}"
    missing = [x for x in expected if not any(re.search(x, reason) for reason in reasons)]
    assert not missing, f"No part ran in torch for these reasons: {missing}"


@pytest.fixture
def compiled():
    """The names of the wrapper's programs that XLA has compiled during the test."""
    names = []

    def note(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)
