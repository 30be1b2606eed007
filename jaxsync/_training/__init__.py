"""`Trainer`: the compiled step, and the state that it keeps on the devices."""

from jaxsync._training.trainer import Trainer
