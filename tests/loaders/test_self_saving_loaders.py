"""torchdata's and Grain's loaders are asked for their state, and read nothing again."""

import grain
import numpy as np
import pytest
import torch
from loader_kinds import level_trainer, seed_everything
from torchdata.stateful_dataloader import StatefulDataLoader

from jaxsync import Checkpoints

pytestmark = pytest.mark.filterwarnings(
    "ignore:'set_vital' is deprecated", "ignore:.*fork", "ignore:This DataLoader will create"
)

ROWS, STEPS = 24, 6
READS = torch.zeros((), dtype=int).share_memory_()  # which workers add to as well


class Rows:
    def __init__(self, noise=lambda: 0):
        self.noise = noise

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        globals()["READS"].add_(1)  # out of sight, or it would be saved as the loader's state
        return np.float32(row + self.noise())

    def __repr__(self):
        return "Rows()"


def grain_dataset():
    rows = grain.MapDataset.source(Rows()).seed(0).shuffle()
    noisy = rows.random_map(lambda row, generator: row + generator.random())
    return noisy.to_iter_dataset(grain.ReadOptions(0, 0)).batch(4)


def grain_loader():
    return grain.DataLoader(
        data_source=Rows(),
        sampler=grain.samplers.IndexSampler(ROWS, shuffle=True, seed=0, num_epochs=1),
        operations=[grain.transforms.Batch(4)],
        read_options=grain.ReadOptions(0, 0),
    )


def stateful(noise=lambda: 0, **options):
    return StatefulDataLoader(Rows(noise), 4, shuffle=True, **options)


WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}
LOADERS = {
    "grain dataset": grain_dataset,
    "grain loader": grain_loader,
    "torchdata": lambda: stateful(np.random.default_rng(0).random),
    "torchdata with a worker": lambda: stateful(**WORKER),
}


@pytest.fixture(scope="module")
def run():
    """One trainer serves all runs, so that the step is compiled once."""
    trainer = level_trainer()

    def fit(build, directory, epochs, stop=None, seed=0):
        def on_step(_, result):
            seen.append(float(result.metrics["rows"]))
            np.random.rand()
            return result.step == stop

        if not (start := directory.parent / "start").exists():
            level_trainer().save(start)
        trainer.restore(directory if directory.exists() else start)
        seed_everything(seed)
        seen, loader = [], build()
        READS.zero_()
        trainer.fit(loader, epochs, on_step=on_step, checkpoints=Checkpoints(directory))
        return seen

    return fit


@pytest.mark.parametrize("kind", LOADERS)
def test_no_row_is_read_again(run, kind, tmp_path):
    build, cut = LOADERS[kind], tmp_path / "cut"
    whole = run(build, tmp_path / "whole", 3)
    seen = run(build, cut, 1)
    seen += run(build, cut, 3, stop=2 * STEPS - 2, seed=1)  # from between two epochs
    assert READS <= ROWS
    seen += run(build, cut, 3, seed=2)
    assert (seen, READS) == (whole, ROWS + 2 * 4)


def test_an_iterator_of_grain_goes_on_where_it_was(run, tmp_path):
    whole = run(lambda: iter(grain_dataset()), tmp_path / "whole", 1)
    seen = run(lambda: iter(grain_dataset()), tmp_path / "cut", 1, stop=4)
    assert (seen + run(lambda: iter(grain_dataset()), tmp_path / "cut", 1), READS) == (whole, 8)


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_what_a_loader_leaves_out_of_its_state_is_noticed(run, tmp_path, persistent_workers):
    def build():  # torchdata does not save its workers' generators
        return stateful(lambda: torch.rand(()), persistent_workers=persistent_workers, **WORKER)

    whole = run(build, tmp_path / "whole", 3)
    seen = run(build, tmp_path / "cut", 3, stop=STEPS + 3)
    assert seen + run(build, tmp_path / "cut", 3, seed=1) == whole
