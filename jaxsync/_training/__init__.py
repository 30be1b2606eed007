"""`Trainer`: the compiled step, the state that it keeps on the devices, the loop over epochs, and
checkpoints.
"""

from jaxsync._training.checkpoint import Checkpoints
from jaxsync._training.checkpoint_store import CheckpointError
from jaxsync._training.history import History
from jaxsync._training.step_result import NonFiniteWarning, StepResult
from jaxsync._training.trainer import Trainer
