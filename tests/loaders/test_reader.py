"""A reader that is moved to a saved bookmark reads on as a plain loop over the loader does."""

import os
import pickle
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loader_kinds import (
    HIDDEN,
    ROWS,
    SAVED,
    STEPS,
    Shuffling,
    seed_everything,
    torch_loader,
)

from jaxsync import ResumeWarning
from jaxsync._loaders import Bookmark, Reader, seek
from jaxsync._storage.manifest import read_manifest, write_manifest
from jaxsync._watch import global_generators

EPOCHS = 4


def plain_loop(loader, val_loader=()):
    rows = []
    for _ in range(EPOCHS):
        rows += [batch.tolist() for batch in loader]
        list(val_loader)
    return rows


def read(loader, steps=None, mark=None, val_loader=()):
    """That many batches, or all that are left, and then the bookmark as a checkpoint returns it."""
    reader, rows = Reader(loader, val_loader, global_generators(), asks_loader=True), []
    with reader.opened():
        seek(reader, mark) if mark else reader.begin(0)
        for epoch in range(mark.epochs[-1].number if mark else 0, EPOCHS):
            for batch in reader.batches():
                rows.append(batch.tolist())
                reader.count_step()
                if len(rows) == steps and reader.read_ahead():
                    return rows, through_a_file(reader.bookmark(epoch))
            reader.finish()
            list(val_loader)
            reader.begin(epoch + 1)
            if len(rows) == steps:
                if epoch % 2:  # as in a run that has more epochs to go
                    reader.read_ahead()
                return rows, through_a_file(reader.bookmark(epoch + 1))
    return rows, None


def through_a_file(mark):
    with tempfile.TemporaryDirectory() as directory:
        write_manifest(Path(directory), mark.to_json())
        return Bookmark.from_json(read_manifest(Path(directory)).content)


def in_pieces(build, cuts, build_val=tuple):
    """Every piece after the first has new loaders, and finds the global generators elsewhere."""
    rows, mark = [], None
    for piece, cut in enumerate([*sorted(cuts), None]):
        seed_everything(piece)
        more, mark = read(build(), cut and cut - len(rows), mark, build_val())
        rows += more
    return rows


@pytest.mark.parametrize("kind", SAVED | HIDDEN)
@settings(max_examples=8)
@given(cuts=st.sets(st.integers(1, EPOCHS * STEPS - 1), min_size=1, max_size=4))
def test_a_new_loader_reads_on_from_any_batch(kind, cuts):
    build = (SAVED | HIDDEN)[kind]
    seed_everything()
    expected = plain_loop(build())
    assert in_pieces(build, cuts) == expected


@pytest.mark.parametrize("kind", SAVED)
def test_a_used_loader_goes_back_without_reading_earlier_epochs(kind, caplog):
    seed_everything()
    loader = SAVED[kind]()
    _, mark = read(loader, 7)
    rest, _ = read(loader, mark=mark)
    assert not caplog.text
    assert read(loader, mark=mark)[0] == rest
    seed_everything()
    assert rest == plain_loop(SAVED[kind]())[7:]


@pytest.mark.parametrize("cut", range(1, EPOCHS * STEPS))
def test_state_that_nothing_shows_is_noticed_at_any_batch(cut, caplog):
    seed_everything()
    expected = plain_loop(HIDDEN["open file"]())
    assert in_pieces(HIDDEN["open file"], [cut]) == expected
    assert ("since the loader holds unsaved state" in caplog.text) == (cut > STEPS)


def test_reading_earlier_epochs_again_is_explained(caplog):
    in_pieces(HIDDEN["endless"], [7])
    assert "Reading 2 earlier epoch(s) again to resume, since `loader.stream`" in caplog.text


@pytest.mark.parametrize("steps", [1, 4])
def test_labels_are_never_parted_from_their_images(steps):
    _, mark = read(loader := HIDDEN["large pairs"](), steps)
    with pytest.warns(ResumeWarning, match="gives other batches now"):
        read(loader, mark=mark)
    assert (loader.images[:, 0] == loader.labels).all()


@pytest.mark.parametrize("rows", [list(range(ROWS)), [row / 2 for row in range(ROWS)]])
def test_other_data_is_reported_and_left_as_it_is(rows):
    _, mark = read(Shuffling(rows), STEPS)
    other = Shuffling([row + 100 for row in rows])
    with pytest.warns(ResumeWarning, match="`loader.rows` holds other data"):
        read(other, mark=mark)
    assert min(other.rows) == 100


class Rebatching:
    def __iter__(self):
        self.batches = [np.random.rand(2**15) for _ in range(STEPS)]
        return (batch[:4] for batch in self.batches)


def test_data_stays_out_of_a_bookmark():
    _, mark = read(Rebatching(), 7)
    assert mark.hidden and len(pickle.dumps(mark)) < 2**17


def test_an_order_that_nothing_can_repeat_is_reported():
    _, mark = read(Shuffling(list(range(ROWS)), random.SystemRandom()), 2)
    with pytest.warns(ResumeWarning, match="will not see the rows"):
        read(Shuffling(list(range(ROWS)), random.SystemRandom()), mark=mark)


class Told:
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch


class ToldBatches(Told):
    def __iter__(self):
        return iter([[self.epoch]])


class ToldStream(Told, torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([self.epoch])


class ToldRows(Told):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return self.epoch


# Forking is quick, and these workers never touch JAX.
PERSISTENT = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
with_forks = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
DataLoader = torch.utils.data.DataLoader

TOLD = {
    "batch sampler": lambda: DataLoader(range(EPOCHS), batch_sampler=ToldBatches()),
    "iterable dataset": lambda: DataLoader(ToldStream()),
    "inner dataset": lambda: DataLoader(torch.utils.data.ConcatDataset([ToldRows()])),
    "in persistent workers": lambda: DataLoader(ToldStream(), **PERSISTENT | {"num_workers": 1}),
}


@with_forks
@pytest.mark.parametrize("kind", TOLD)
def test_set_epoch_is_called(kind):
    assert read(TOLD[kind]())[0] == [[epoch] for epoch in range(EPOCHS)]


@with_forks
@pytest.mark.parametrize("cuts", [[1, 5], [3, 6, 10]])
def test_persistent_workers_go_on_with_their_own_random_state(cuts, caplog):
    def build():
        return torch_loader(shuffle=True, **PERSISTENT)

    seed_everything()
    expected = plain_loop(build(), build())
    assert in_pieces(build, cuts, build) == expected
    assert not caplog.text


class Stream(torch.utils.data.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.rand(ROWS) + self.passes)


@with_forks
def test_an_iterable_dataset_in_persistent_workers():
    def build():
        return torch_loader(Stream(), **PERSISTENT | {"num_workers": 1})

    seed_everything()
    expected = plain_loop(build())
    assert in_pieces(build, [2, 7]) == expected


@with_forks
def test_a_look_at_one_batch_keeps_the_order_and_needs_no_second_reading(caplog):
    def build():
        loader = torch_loader(range(ROWS), shuffle=True, **PERSISTENT)
        next(iter(loader))
        return loader

    seed_everything()
    expected = plain_loop(build())
    assert in_pieces(build, [7]) == expected
    assert not caplog.text


class ProcessIds(ToldRows):
    set_epoch = None

    def __getitem__(self, _):
        return os.getpid()


@with_forks
def test_workers_stay_persistent_and_the_loader_stays_as_it_was():
    loader = DataLoader(ProcessIds(), **PERSISTENT)
    before = loader.collate_fn, loader.worker_init_fn, loader.batch_sampler
    rows, _ = read(loader)
    assert rows == [next(iter(loader)).tolist()] * EPOCHS
    assert (loader.collate_fn, loader.worker_init_fn, loader.batch_sampler) == before
