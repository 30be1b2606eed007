"""`parallelize` and `python -m torch_bridge`, on GPUs."""

import pytest
import torch
from gpu.support import GPUS, assert_like_the_bare_module, mlp, needs_two_gpus, output_of
from torch import nn

from torch_bridge.nn import explain, parallelize, patch_replication_callback


def step(model):
    output = model(torch.randn(7, 3).cuda())
    output.square().mean().backward()
    return [output]


def patched(net):
    patch_replication_callback(wrapper := nn.DataParallel(net))
    return wrapper


@pytest.mark.parametrize(
    "wrap", [parallelize, lambda net: nn.DataParallel(parallelize(net)), patched]
)
def test_the_whole_batch_runs_on_all_gpus(wrap):
    model = assert_like_the_bare_module(mlp(), step, wrap)
    assert explain(model).startswith(f"All of Sequential ran in JAX, on {GPUS} device")
    assert "Whole run: 1 call in JAX" in explain(model)


class Noise(torch.Tensor):
    def to(self, *args, **kwargs):
        raise AssertionError("Torch's wrapper never calls this.")


def test_a_subclass_of_tensor_comes_back():
    output = parallelize(mlp().cuda())(torch.randn(7, 3).as_subclass(Noise))
    assert type(output) is Noise and output.is_cuda


@needs_two_gpus
def test_transformers_trainer_wraps_it_for_several_gpus(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2)
    net = parallelize(transformers.GPT2LMHeadModel(config), strict=True)
    data = [dict.fromkeys(["input_ids", "labels"], torch.arange(6))] * GPUS
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=1, max_steps=2, save_strategy="no", report_to=[]
    )
    transformers.Trainer(net, arguments, train_dataset=data).train()
    assert f"on {GPUS} devices" in explain(net) and "2 calls in JAX" in explain(net)


SCRIPT = """
import torch
from torch import nn

assert not torch.cuda.is_initialized()
model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
if torch.cuda.device_count() > 1:
    model = nn.DataParallel(model)
model.cuda()(torch.randn(5, 3)).sum().backward()
"""


@needs_two_gpus
def test_an_unedited_script(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    output = output_of("-m", "torch_bridge", "--devices", 2, "--strict", script, gpus=3)
    assert "torch_bridge: All of Sequential ran in JAX, on 2 devices" in output
