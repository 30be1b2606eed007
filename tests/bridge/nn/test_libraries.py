"""`parallelize` under the real transformers, Accelerate and Lightning, against the bare module."""

import copy
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from bridge.bridge_support import randn
from bridge.nn.wrapper_support import assert_alike, block

from torch_bridge.nn import explain, parallelize

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


def bare_and_parallel(build, program, tolerance):
    found = []
    for wrap in (lambda net: net, lambda net: parallelize(net, [0, 1], strict=True)):
        torch.manual_seed(0)
        net = wrap(build())
        found.append([program(net), dict(net.state_dict())])
    assert_alike(found[1], found[0], tolerance)
    return net


def language_model():
    import transformers

    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=11, **sizes))


@pytest.mark.parametrize("setting", ["plain", "bfloat16", "two GPUs"])
def test_transformers_trainer(setting, tmp_path):
    import transformers

    tokens = torch.randint(11, (8, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": x, "labels": x.where(x > 2, -100), "unused": 0} for x in tokens]

    def program(net):
        gpus = 2 if setting == "two GPUs" and "forward" in vars(net) else 1
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2 // gpus,
            per_device_eval_batch_size=4 // gpus,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            bf16=setting == "bfloat16",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        arguments._n_gpu = gpus
        trainer = transformers.Trainer(net, arguments, train_dataset=data, eval_dataset=data)
        losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        trainer.save_model(tmp_path / "saved")
        return torch.tensor(losses)

    net = bare_and_parallel(language_model, program, 2e-2 if setting == "bfloat16" else 1e-5)
    assert "Whole run: 6 calls in JAX;" in explain(net)
    reloaded = type(net).from_pretrained(tmp_path / "saved")
    assert "forward" not in vars(reloaded)
    assert_alike(dict(reloaded.state_dict()), dict(net.state_dict()))


def test_generate(falls_back):
    falls_back(".")

    def program(net):
        prompt = torch.tensor([[1, 2], [3, 4]])
        return net.eval().generate(prompt, max_new_tokens=3, do_sample=False, pad_token_id=0)

    net = bare_and_parallel(language_model, program, 0)
    assert "100% of its parameters ran in JAX" in explain(net)


@pytest.mark.parametrize("comes_first", [True, False])
def test_accelerate_in_bfloat16(comes_first):
    import accelerate

    accelerator, x = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), randn(6, 3).float()
    bare = block()
    net = copy.deepcopy(bare)
    net = accelerator.prepare(parallelize(net, [0, 1]) if comes_first else net)
    net = net if comes_first else parallelize(net, [0, 1])
    found = []
    for model in (accelerator.prepare(bare), net):
        average = copy.deepcopy(model)
        accelerator.backward((output := model(x)).sin().sum())
        assert average(x).dtype == torch.float32 and model[1].num_batches_tracked == 1
        found.append([output, model[1].weight.grad, accelerator.get_state_dict(model)])
    assert_alike(found[1], found[0], 5e-2)
    assert accelerator.unwrap_model(net, keep_fp32_wrapper=False)(x).dtype == torch.float32


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
@pytest.mark.parametrize("way", ["calls itself", "calls layers", "its network is given"])
def test_lightning(way, precision, tmp_path):
    import lightning
    from torchmetrics import MeanAbsoluteError

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.error = block(), MeanAbsoluteError()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            parts = {"calls itself": [self], "calls layers": self.net[:2]}.get(way, [self.net])
            output = functools.reduce(lambda x, part: part(x), parts, batch[0])
            self.log("error", self.error(output, batch[1]))
            return F.mse_loss(output, batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data = list(zip(randn(24, 3).float(), randn(24, 3, seed=1).float(), strict=True))
    loader, found = torch.utils.data.DataLoader(data, 4), []
    for is_parallel in (False, True):
        torch.manual_seed(0)
        task = Task()
        if is_parallel:
            parallelize(task.net if way == "its network is given" else task, [0, 1], strict=True)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, precision=precision, default_root_dir=tmp_path, **quiet
        )
        trainer.fit(task, loader, loader)
        trainer.save_checkpoint(path := tmp_path / "last.ckpt")
        saved = Task.load_from_checkpoint(path).state_dict()
        found.append([trainer.callback_metrics["loss"], dict(saved)])
    assert_alike(found[1], found[0], 1e-6 if precision == "64-true" else 5e-2)
    assert "Whole run: 14 calls in JAX;" in explain(task)
    assert b"torch_bridge" not in path.read_bytes()
