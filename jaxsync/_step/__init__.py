"""`Trainer`: the compiled step, and the state that it keeps on the devices."""

from jaxsync._step.linen_model import LinenModel, LinenScope, _Definition
from jaxsync._step.trainer import Trainer
