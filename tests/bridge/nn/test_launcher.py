"""`python -m torch_bridge`, in real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.sweep

ROOT = Path(__file__).parents[3]


def python(folder, *arguments):
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )


SURROUNDINGS = """
import atexit, json, pickle, sys
import neighbour

class Mine: pass

atexit.register(lambda: pickle.dumps(Mine()) and print("still the main module"))
print(json.dumps([sys.argv, sys.path, __name__, __file__, __spec__, __package__]))
sys.exit(3)
"""


def test_a_script_sees_what_it_would_alone_and_is_told_if_nothing_ran_in_jax(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").touch()
    (tmp_path / "code/train.py").write_text(SURROUNDINGS)
    command = "code/train.py", "--devices", "5", "--", "-h"
    alone, launched = python(tmp_path, *command), python(tmp_path, "-m", "torch_bridge", *command)
    assert (launched.returncode, launched.stdout) == (3, alone.stdout)
    assert json.loads(alone.stdout.splitlines()[0])[0] == list(command)
    assert "nothing ran in JAX, since the script never built" in launched.stderr


CLASSIC = """
import subprocess, sys, torch
from torch import nn
from torch.nn.parallel.data_parallel import DataParallel

class WithCallback(DataParallel):
    def replicate(self, module, device_ids):
        return super().replicate(module, device_ids)

class Spawned(nn.Linear): pass
class Again(nn.Linear): pass
class Looking(nn.Linear):
    def forward(self, x):
        return super().forward(x) * x.sum().item()

def child(rank):
    nn.parallel.data_parallel(Spawned(3, 1), torch.ones(4, 3))

if __name__ == "__main__" and sys.argv[1:]:
    nn.DataParallel(Again(3, 1))(torch.ones(4, 3))
elif __name__ == "__main__":
    model = WithCallback(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
    for batch in torch.utils.data.DataLoader(torch.rand(8, 3), 4, num_workers=1):
        model(batch).sum().backward()
    torch.multiprocessing.spawn(child)
    subprocess.run([sys.executable, __file__, "again"], check=True)
    nn.DataParallel(Looking(3, 1))(batch)
"""


def test_a_script_and_its_children_run_in_jax_and_report_after_an_error(tmp_path):
    (tmp_path / "train.py").write_text(CLASSIC)
    done = python(tmp_path, "-m", "torch_bridge", "--devices", "2", "--strict", "train.py")
    before, error, after = done.stderr.partition("which `strict` forbids")
    assert done.returncode == 1 and error, done.stderr
    assert "All of Again ran in JAX, on 2 devices" in before
    assert "All of Sequential ran in JAX, on 2 devices" in after
    assert "Whole run: 2 calls in JAX; 1 compilation" in after
    assert "All of Spawned ran in JAX, on 2 devices" in after
    assert "No call of Looking ended" in after and "nothing ran" not in done.stderr


RANKS = """
import copy, sys, torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Tanh()).double()
alone, x = copy.deepcopy(net), torch.randn(6, 3).double()

if sys.argv[1] == "loop":
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
    model(x[torch.distributed.get_rank() :: 2]).square().mean().backward()
    torch.optim.SGD(net.parameters(), 1.0).step()
else:
    from lightning import LightningModule, Trainer
    from torch_bridge.nn import explain, parallelize

    class Task(LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    (task := Task()).net = net
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(parallelize(task, strict=True), torch.utils.data.DataLoader(x, 3))
    print(explain(task), file=sys.stderr)

alone(x).square().mean().backward()
torch.optim.SGD(alone.parameters(), 1.0).step()
torch.testing.assert_close(net.state_dict(), alone.state_dict())
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("command", "report"),
    [
        ("-m torch_bridge --strict train.py loop", "): All of Sequential ran in JAX, on 2 devices"),
        ("train.py lightning", "Whole run: 1 call partly in torch; 1 compilation"),
    ],
    ids=["unedited", "Lightning with parallelize"],
)
def test_ranks_under_torchrun_give_what_one_process_gives(command, report, tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    loopback = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    done = python(tmp_path, *f"{torchrun} {loopback} {command}".split())
    assert (done.returncode, done.stderr.count(report)) == (0, 2), done.stderr
