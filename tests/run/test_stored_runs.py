"""Checkpoints of earlier releases go on as the run that wrote them would have."""

import json
import shutil

import numpy as np
import pytest
from stored_runs import FIXTURES, RUNS, STOPS, fit


# Forking is quick, and these workers never touch JAX.
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_ends_as_it_would_have(name, tmp_path):
    shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    whole = json.loads((tmp_path / "expected.json").read_text())
    rows = fit(name, tmp_path, seed=1, stop=STOPS[name] + 2)["rows"]  # and saved in today's format
    rest = fit(name, tmp_path, seed=2)
    later = {step: rows for step, rows in whole["rows"].items() if int(step) > STOPS[name]}
    assert rows | rest["rows"] == pytest.approx(later, rel=1e-6)
    for figure in ("losses", "averages"):
        np.testing.assert_allclose(rest[figure], whole[figure], rtol=1e-4, atol=1e-5)
