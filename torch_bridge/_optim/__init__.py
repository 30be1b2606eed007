"""Torch's optimizers and schedulers under `jaxsync.Trainer`. The update runs in JAX, while the
user's optimizer object stays the source of its numbers, and takes its state back.
"""

from torch_bridge._optim.optimizer import TorchOptimizer
