"""A quick sample of the sweep that `make interruptions` runs."""

from signal import SIGINT, SIGKILL, SIGTERM

import pytest
from interrupted_runs import Blow, Setup, check


# Forking is quick, and these workers never touch JAX.
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.sweep
def test_one_host_with_persistent_workers(tmp_path):
    blows = [Blow(SIGTERM, hits_all=True), Blow(SIGINT, hits_all=True), Blow(SIGKILL, False)]
    check(Setup(hosts=1, loader="fork", epochs=9), blows, 0, tmp_path)


@pytest.mark.sweep
def test_sigterm_on_one_of_two_hosts(tmp_path):
    check(Setup(hosts=2, loader="own list", epochs=20), [Blow(SIGTERM, False)], 0, tmp_path)
