"""Where an epoch's figures go: the history, `monitor`, and a writer."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
import torch
from loader_kinds import Level, level_trainer
from matplotlib import pyplot
from small_run import Net, batches, squared_error
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from twins import cross_entropy, rows, twins

from jaxsync import Checkpoints, Summed, Trainer

LABELS = [np.array([0, 1, 1, 2]), np.array([2, 2, 0, 2])]


def counting_trainer():
    def loss_fn(model, labels):
        return (model.w - labels) ** 2, {"counts": Summed(jax.nn.one_hot(labels, 3, dtype=int))}

    return Trainer(Level(), optax.sgd(0.1), loss_fn, devices=[0, 1])


def test_what_on_epoch_adds_enters_the_history_and_can_be_monitored(tmp_path, capsys):
    def on_epoch(trainer, figures):
        figures["share"] = torch.tensor([1, 3, 2][trainer.epochs - 1] / figures["val_counts"].sum())
        return {"late": jnp.arange(2)} if trainer.epochs == 3 else None

    trainer, checkpoints = counting_trainer(), Checkpoints(tmp_path, monitor="share", mode="max")
    history = trainer.fit(LABELS, 3, val_loader=LABELS, on_epoch=on_epoch, checkpoints=checkpoints)
    assert history["share"] == [1 / 8, 3 / 8, 2 / 8] and type(history["share"][0]) is float
    np.testing.assert_equal(history["late"], [np.nan, np.nan, np.arange(2)])
    assert checkpoints.best().name == "checkpoint-000002"
    assert "share 0.375" in capsys.readouterr().err

    assert "array[3]" in repr(history)
    matplotlib.use("agg")
    assert [panel.get_ylabel() for panel in history.plot()] == ["loss", "share"]
    pyplot.close("all")


def test_arrays_are_saved_in_the_history_and_in_the_middle_of_an_epoch(tmp_path):
    counting_trainer().fit(LABELS, 2, checkpoints=tmp_path, on_step=lambda _, r: r.step == 3)
    history = counting_trainer().fit(LABELS, 2, checkpoints=tmp_path)
    assert [counts.tolist() for counts in history["counts"]] == [[2, 2, 4]] * 2


def test_an_array_cannot_be_monitored_and_text_is_no_figure(tmp_path):
    with (
        pytest.warns(UserWarning, match="added 'note', a str"),
        pytest.raises(ValueError, match=r"'counts'.*one number are \['loss'\]"),
    ):
        counting_trainer().fit(
            LABELS,
            5,
            on_epoch=lambda _, figures: figures.update(note="fine"),
            checkpoints=Checkpoints(tmp_path, monitor="counts", mode="max"),
        )
    assert (tmp_path / "checkpoint-000001").exists()


def test_tensorboard_gets_losses_metrics_and_learning_rates(tmp_path):
    def loss_fn(model, batch):
        metrics = {"label": batch[1], "labels": Summed(jax.nn.one_hot(batch[1], 3))}
        return cross_entropy(model, batch), metrics

    net, _ = twins("torch")
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    trainer = Trainer(net, optimizer, loss_fn, scheduler=scheduler, devices=[0, 1])
    loader, losses = [rows(6, seed) for seed in range(3)], []
    with SummaryWriter(tmp_path) as writer:
        history = trainer.fit(
            loader,
            2,
            val_loader=loader[:1],
            on_step=lambda _, result: losses.append(float(result.loss)),
            on_epoch=lambda trainer, _: {"miou": trainer.epochs},
            writer=writer,
        )
        events = EventAccumulator(str(tmp_path)).Reload()  # before the writer is closed
    expected = {
        "loss": dict(enumerate(losses, 1)),
        "label": {step + 1: loader[step % 3][1].mean() for step in range(6)},
        "lr": {step: 0.5**step for step in range(1, 7)},
        **{f"epoch_{n}": dict(zip((3, 6), history[n], strict=True)) for n in ("loss", "label")},
        **{
            n: dict(zip((3, 6), history[n], strict=True)) for n in ("val_loss", "val_label", "miou")
        },
    }
    assert set(events.Tags()["scalars"]) == set(expected)
    for name, values in expected.items():
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(values)


class Recording:
    def __init__(self):
        self.scalars = []

    def add_scalar(self, *scalar):
        self.scalars.append(scalar)


def test_a_writer_does_not_make_the_step_wait():
    def slow(model, x):
        matrix = jnp.eye(128) * jax.lax.stop_gradient(model.w1[0, 0])
        spun = jax.lax.fori_loop(0, 1000, lambda _, a: jnp.tanh(a @ a), matrix)
        return squared_error(model, x)[0] + spun.sum()

    def on_step(_, result):
        results.append(result)
        ready.append(results[max(len(results) - 2, 0)].loss.is_ready())

    writer, results, ready = Recording(), [], []
    optimizer = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.4, 0.1, 3))
    Trainer(Net(), optimizer, slow, devices=[0, 1]).fit(
        batches(4, 4, 4), writer=writer, on_step=on_step
    )
    assert not ready[2]
    rates = [value for name, value, _ in writer.scalars if name == "lr"]
    assert rates == pytest.approx([0.4, 0.3, 0.2])


def test_a_bad_writer_is_refused_before_any_step():
    trainer = level_trainer()
    with pytest.raises(TypeError, match=r"`writer` must have a method `add_scalar.*is a str"):
        trainer.fit([np.ones(4)], writer="runs/first")
    assert trainer.steps == 0
