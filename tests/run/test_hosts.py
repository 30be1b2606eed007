"""Two real processes of two CPU devices each, on loopback, against one on the whole batch."""

import contextlib
import itertools
import json
import socket

import host_script
import numpy as np
import pytest
from host_script import TRAIN, VALIDATION
from small_run import new_trainer, output_of, start_python
from twins import assert_close


@contextlib.contextmanager
def two_hosts(job, directory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        hosts = []
        for rank in (0, 1):
            hosts.append(start_python(host_script.__file__, port, rank, job, directory))
            stack.enter_context(hosts[-1])
            stack.callback(hosts[-1].kill)
        yield hosts


def joined(loaders):
    return [
        np.concatenate(parts)
        for parts in itertools.zip_longest(*loaders, fillvalue=np.zeros((0, 4)))
    ]


@pytest.mark.usefixtures("x64")
@pytest.mark.sweep
def test_a_run_that_loses_a_host_fails_then_resumes_and_equals_one_process(tmp_path):
    with two_hosts("start", tmp_path) as (survivor, victim):
        lines = list(itertools.takewhile("waiting\n".__ne__, victim.stdout))
        assert "Traceback" not in (output := "".join(lines)), output
        victim.kill()
        survivor.communicate(timeout=400)
        assert survivor.returncode != 0

    with two_hosts("resume", tmp_path) as hosts:
        outputs = list(map(output_of, hosts))
    assert [output.count("epoch 2/2") for output in outputs] == [1, 0]
    assert len(list(tmp_path.glob("checkpoint-*"))) in (2, 3)  # the last two, and the best

    trainer = new_trainer([0])
    history = trainer.fit(joined(TRAIN), 2, val_loader=joined(VALIDATION))
    loss = trainer.step(TRAIN[0][0]).loss
    _, mixing_loss = host_script.mixing_run(joined(TRAIN), [0])
    in_steps = host_script.run_in_steps(joined(TRAIN), joined(VALIDATION), tmp_path / "one", [0])
    for rank in (0, 1):
        report = json.loads((tmp_path / f"report {rank}.json").read_text())
        assert report["steps"] in ([4, 5, 6], [5, 6])  # the fourth may not have been written yet
        assert list(report["history"]) == list(history)
        assert_close(list(report["history"].values()), list(history.values()))
        assert ["Process 1 failed to read", "a bad disk"][rank] in report["loader error"]
        assert (
            "float64[4], but process 1 has `batch` with rows of float64[5]" in report["shape error"]
        )
        assert ["Process 1 failed in `fit`", "a typo"][rank] in report["callback error"]
        assert_close(report["mixing loss"], mixing_loss, 1e-6)  # the weights are float32
        assert "['scale']` is `Shared`, but has another value" in report["shared error"]
        assert_close(list(report["in steps"].values()), list(in_steps.values()))
        assert "Index 7 is out of bounds" in report["label error"]
        assert report["steps run ahead"]
        assert report["exit status"] == 143  # also without checkpoints
        assert report["miou"] == [0.5] and ("miou" in report["written"]) == (rank == 0)
        assert_close(report["loss"], loss)
        for theirs, ours in zip(report["weights"], host_script.weights(trainer), strict=True):
            assert_close(theirs, ours)
        assert_close(report["predictions"], trainer.predict(VALIDATION[rank]))
