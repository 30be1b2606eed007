"""Loaders that keep their state in many ways, and a trainer whose steps tell which rows they saw.

Each loader yields 3 batches of 4 numbers in an epoch. Only `torch_loader` needs torch.
"""

import io
import itertools
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxsync

ROWS, BATCH = 12, 4
STEPS = ROWS // BATCH


class Level(nnx.Module):
    def __init__(self):
        self.w, self.scale = nnx.Param(jnp.zeros((), np.float32)), 1.0


def signature(rows):
    """One number for a batch, which depends on its rows and their order."""
    return (rows * np.arange(1, len(rows) + 1, dtype=np.float32) ** 3).sum()


def distance(model, rows):
    rows = rows.astype(np.float32)
    return (model.scale * model.w - rows) ** 2, {"rows": signature(rows)}


def level_trainer(devices=(0,)):
    return jaxsync.Trainer(Level(), optax.sgd(0.05, momentum=0.5), distance, devices=devices)


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def in_batches(rows):
    return (np.array(rows[i : i + BATCH], np.float32) for i in range(0, ROWS, BATCH))


class Shuffling:
    """Shuffles its own rows in place, so each epoch's order builds on the one before."""

    def __init__(self, rows, generator=random):
        self.rows, self.generator = rows, generator

    def __iter__(self):
        self.generator.shuffle(self.rows)
        return in_batches(self.rows)


class ShufflingAtTheEnd(Shuffling):
    def __iter__(self):
        yield from in_batches(self.rows)
        self.generator.shuffle(self.rows)


class Counting:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return in_batches(np.random.default_rng(self.passes).permutation(ROWS))


class Keyed:
    __slots__ = ("key",)

    def __init__(self):
        self.key = jax.random.key(0)

    def __iter__(self):
        self.key, used = jax.random.split(self.key)
        return in_batches(np.array(jax.random.permutation(used, ROWS)))


class Buckets:
    def __init__(self):
        self.buckets = np.arange(ROWS).reshape(STEPS, BATCH).tolist()

    def __iter__(self):
        for rows in [self.buckets, *self.buckets]:
            random.shuffle(rows)
        return map(np.float32, self.buckets)


class Endless:
    """Takes each epoch from one stream, whose place nothing can save."""

    def __init__(self):
        self.stream = (np.random.rand(BATCH) + start for start in itertools.count())

    def __iter__(self):
        return itertools.islice(self.stream, STEPS)


class Paired:
    """Images, which may be too large to copy, and their labels."""

    def __init__(self, pixels=2):
        self.images = np.arange(ROWS, dtype=np.uint8)[:, None].repeat(pixels, 1)
        self.labels = np.arange(ROWS)

    def __iter__(self):
        order = np.random.permutation(ROWS)
        self.images, self.labels = self.images[order], self.labels[order]
        return in_batches(self.images[:, 0] / 8 + self.labels)


class Lines:
    """Reads on in a file, and nothing shows that it does."""

    def __init__(self):
        self.file = io.StringIO("\n".join(map(str, range(1000))))

    def __iter__(self):
        return (np.random.rand(BATCH) + int(self.file.readline()) for _ in range(STEPS))


GENERATOR = None


class Jittering:
    def __iter__(self):
        return map(self.augment, in_batches(range(ROWS)))

    def augment(self, rows):
        return rows + GENERATOR.random(BATCH)


def with_a_global():
    global GENERATOR
    GENERATOR = np.random.default_rng(0)
    return Jittering()


class Augmenting:
    def __iter__(self):
        for rows in in_batches(np.random.permutation(ROWS)):
            yield rows + np.random.rand(BATCH) + random.random()


class Wrapping:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (rows + 1 for rows in self.inner)


def closing_over():
    rows, generator = list(range(ROWS)), random.Random(0)

    class Loader:
        def __iter__(self):
            generator.shuffle(rows)
            return in_batches(rows)

    return Loader()


class Noisy:
    """A dataset that augments with every kind of generator."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        noise = random.random() + np.random.rand() + self.generator.random()
        return row + noise + sys.modules["torch"].rand(()).item()


def torch_loader(dataset=None, seed=None, **options):
    import torch

    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.utils.data.DataLoader(
        Noisy() if dataset is None else dataset, BATCH, generator=generator, **options
    )


#: Those whose state a checkpoint holds.
SAVED = {
    "own list": lambda: Shuffling(list(range(ROWS))),
    "own examples": lambda: Shuffling([row / 2 for row in range(ROWS)], random.Random(1)),
    "own indices": lambda: Shuffling(np.arange(ROWS), np.random.default_rng(1)),
    "at the end": lambda: ShufflingAtTheEnd(list(range(ROWS)), np.random.RandomState(1)),
    "own floats": lambda: Shuffling(np.arange(ROWS) / 2, np.random),
    "pairs": Paired,
    "counter": Counting,
    "global of a method": with_a_global,
    "jax key": Keyed,
    "buckets": Buckets,
    "augmenting": Augmenting,
    "closure": closing_over,
    "dataloader": lambda: torch_loader(shuffle=True),
    "wrapped": lambda: Wrapping(torch_loader(shuffle=True, seed=3)),
}
#: Those that are read again from the start.
HIDDEN = {
    "endless": Endless,
    "large pairs": lambda: Paired(2**19),
    "open file": Lines,
}
