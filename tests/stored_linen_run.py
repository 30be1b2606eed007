"""A Linen run whose checkpoint is in `fixtures/format_2_linen`.

It was written by running this file with the code of commit a0de3e8, whose optimizer got an
`nnx.State`. The names of its arrays are those that could come out otherwise for a plain dict.
"""

import json
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxsync

LINEN_FIXTURE = Path(__file__).parent / "fixtures" / "format_2_linen"
X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        boxed = nn.with_partitioning(nn.initializers.ones, (None, None))
        x = nn.Dense(2, kernel_init=boxed, use_bias=False)(x) * self.param("value", nn.ones, (2,))
        return nn.BatchNorm(not train)(x) + x


def linen_trainer():
    module = Net().bind(Net().init(jax.random.key(0), X))
    optimizer = optax.chain(optax.scale_by_sm3(), optax.adam(0.1))  # which has a list of moments
    return jaxsync.Trainer(module, optimizer, lambda m, x: (m(x) - 1) ** 2, ema=0.5, devices=[0])


def after_a_step(trainer):
    trainer.step(X)
    arrays = jax.tree.leaves([trainer.model.variables, trainer.ema_model.variables])
    return np.concatenate([array.ravel() for array in arrays]).tolist()


if __name__ == "__main__":
    (trainer := linen_trainer()).fit([X, X], checkpoints=sys.argv[1])
    Path(sys.argv[1], "expected.json").write_text(json.dumps(after_a_step(trainer)))
