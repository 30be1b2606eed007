"""What surrounds the training step: the hosts of a run, the loop over epochs, the results of
steps, and checkpoints. It knows the model and the optimizers only as a `Learner`.
"""

from jaxsync._loaders import ResumeWarning, require_loader
from jaxsync._run.checkpoint import Checkpoints, restore, save
from jaxsync._run.history import EpochFigures, History
from jaxsync._run.hosts import HostBatch, Hosts
from jaxsync._run.interrupts import interruptible_until_donated
from jaxsync._run.learner import ArrayTypes, Json, LearnerState, Rate, Run, type_mismatches
from jaxsync._run.loop import Recipe, fit
from jaxsync._run.model_edits import ModelEdits
from jaxsync._run.scalar_log import Writer, require_writer
from jaxsync._run.step_result import (
    LAG,
    Averages,
    NonFiniteWarning,
    PendingSteps,
    StepReport,
    StepResult,
)
from jaxsync._storage import CheckpointError
