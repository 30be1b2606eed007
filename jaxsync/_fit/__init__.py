"""What surrounds the training step: the hosts of a run, the loop over epochs, the results of
steps, and checkpoints. It knows the model and the optimizers only as a `Learner`.
"""

from jaxsync._fit.checkpoint import Checkpoints, restore, save
from jaxsync._fit.history import EpochFigures, History
from jaxsync._fit.hosts import HostBatch, Hosts
from jaxsync._fit.interrupts import interruptible_until_donated
from jaxsync._fit.learner import ArrayTypes, Json, LearnerState, Rate, Run, type_mismatches
from jaxsync._fit.loop import Recipe, fit
from jaxsync._fit.model_edits import ModelEdits
from jaxsync._fit.scalar_log import Writer, require_writer
from jaxsync._fit.step_result import (
    LAG,
    Averages,
    NonFiniteWarning,
    PendingSteps,
    StepReport,
    StepResult,
)
from jaxsync._loaders import ResumeWarning, require_loader
from jaxsync._storage import CheckpointError
