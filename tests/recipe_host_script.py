"""What each of two processes runs in `test_recipes_on_hosts`: `script PORT RANK DIRECTORY`."""

import pickle
import sys
from pathlib import Path

import jax
from recipes import gan_batch, gan_trainer
from small_run import join_hosts

import jaxsync
import torch_bridge

#: Each host's batches. The second has none left for the last step of an epoch.
GAN = [gan_batch(3), gan_batch(2)], [gan_batch(4, 1)]
WIDTH = 4101  # wide enough to be sharded, and no multiple of the devices


def main(port, rank, directory):
    jax.config.update("jax_enable_x64", True)
    jaxsync.use_cpu_devices(2)
    join_hosts(port, rank)
    trainer = gan_trainer(width=WIDTH)
    trainer.fit(GAN[rank], 1, checkpoints=directory, progress=False)
    trainer.step(GAN[rank][0])  # which the restore undoes, in the scheduler too
    trainer.restore(directory)
    trainer.fit(GAN[rank], 2, checkpoints=directory, progress=False)
    held = [a.addressable_shards[0].data for a in jax.live_arrays() if not a.is_fully_addressable]
    report = {"parts": [array.shape for array in held if array.size > 1000]}
    report["gan"] = [torch_bridge.state_dict(m) for m in (trainer.model, trainer.ema_model)]
    report["optimizers"] = trainer.optimizer_state
    (directory / f"report {rank}").write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
