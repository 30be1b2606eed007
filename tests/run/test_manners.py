"""How the library behaves in a notebook, a terminal and a log file."""

import io
import sys

import matplotlib
import pandas
import pytest
from matplotlib import pyplot
from small_run import Net, batches, new_trainer

import jaxsync


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_progress_is_one_bar_or_a_line_for_each_epoch(place, monkeypatch):
    stream = Terminal() if place == "terminal" else io.StringIO()
    monkeypatch.setattr(sys, "stdout" if place == "notebook" else "stderr", stream)
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    new_trainer([0]).fit(batches(4, 4, 4), 2)
    text = stream.getvalue()
    assert "epoch 2/2" in text
    assert (text.count("\n"), "\r" in text) == ((2, False) if place == "log" else (1, True))


def test_a_history_prints_plots_and_goes_into_pandas():
    history = jaxsync.History(loss=[2.0, 1.0], val_loss=[3.0, 2.5], accuracy=[0.5, 0.75])
    assert repr(history).splitlines()[2].split() == ["2", "1", "2.5", "0.75"]
    assert pandas.DataFrame(history).loc[1, "val_loss"] == 2.5
    matplotlib.use("agg")
    panels = history.plot()
    pyplot.close("all")
    assert [(p.get_ylabel(), len(p.lines)) for p in panels] == [("loss", 2), ("accuracy", 1)]
    assert list(panels[0].lines[1].get_ydata()) == [3.0, 2.5]


def test_reprs_say_what_matters():
    assert repr(new_trainer([0, 1])) == (
        "Trainer(35 trained values on 2 cpu device(s), 0 steps, 0 epochs)"
    )
    text = repr(jaxsync.DataParallel(Net(), [0, 1]))
    assert text.startswith("DataParallel(device_ids=[0, 1], dim=0,") and "Net" in text


def test_the_device_count_can_be_repeated_but_not_changed():
    new_trainer()
    jaxsync.use_cpu_devices(8)
    with pytest.raises(RuntimeError, match=r"already started with 8 .* cannot have 3\. Restart"):
        jaxsync.use_cpu_devices(3)
    with pytest.raises(ValueError, match="positive int, but is 0"):
        jaxsync.use_cpu_devices(0)
