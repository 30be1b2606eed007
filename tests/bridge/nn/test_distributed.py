"""`DistributedDataParallel` under real `torchrun`, on loopback. The ranks' script has the cases."""

from pathlib import Path

import pytest
from bridge.nn.torchrun import torchrun

pytestmark = pytest.mark.sweep

SCRIPT = Path(__file__).parent / "rank_script.py"
ON_TWO_RANKS = """
    unequal_rows_and_image_sizes one_value_per_rank torchs_own_layer a_rank_without_rows
    one_rank_falls_back frozen_batch_norm activation_checkpoints no_sync unused_parameters
    gradient_penalty two_wrappers join evaluation_on_one_rank autocast detector
    ranks_in_different_layers data_parallel_in_a_process_group saving
    torchs_options an_error_reaches_all_and_they_can_go_on work_after_the_others_have_gone
"""
ON_THREE_RANKS = ["a_subgroup", "groups_of_layers", "join", "resuming"]


def test_ranks_give_what_one_process_gives(tmp_path):
    for ranks, cases in ((2, ON_TWO_RANKS.split()), (3, ON_THREE_RANKS)):
        output, code = torchrun(ranks, SCRIPT, *cases, FOLDER=str(tmp_path))
        assert code == 0, output
        assert all(f"rank {i} passed {case}" in output for i in range(ranks) for case in cases)


@pytest.mark.parametrize(("case", "rank"), [("raises", 1), ("dies", 0), ("exits", 0)])
def test_a_rank_that_ends_does_not_leave_the_other_waiting(case, rank):
    output, code = torchrun(2, SCRIPT, case, FAILING=str(rank))
    assert code != 0 and "passed" not in output, output
    expected = {"raises": "ZeroDivisionError", "dies": "SIGKILL", "exits": "rank 1 was told"}
    assert expected[case] in output, output
