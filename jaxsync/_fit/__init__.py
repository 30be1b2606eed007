"""`Trainer`, and what it builds around the step: the loop over epochs, checkpoints and resuming."""

from jaxsync._fit.checkpoint import Checkpoints, stored_weights
from jaxsync._fit.history import History
from jaxsync._fit.trainer import Trainer
