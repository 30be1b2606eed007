"""What surrounds the training step: the hosts of a run, the loop over epochs, the results of
steps, and checkpoints. It knows the model and the optimizers only as a `Learner`.
"""

from jaxsync._run.checkpoint import Checkpoints, restore, save
from jaxsync._run.checkpoint_store import CheckpointError
from jaxsync._run.fit import Fit, require_loader
from jaxsync._run.history import History
from jaxsync._run.hosts import HostBatch, Hosts
from jaxsync._run.interrupts import interruptible_until_donated
from jaxsync._run.learner import ArrayTypes, Json, LearnerState, Run, type_mismatches
from jaxsync._run.step_result import (
    LAG,
    Averages,
    NonFiniteWarning,
    PendingSteps,
    StepReport,
    StepResult,
)
