"""One training step: the compiled update, its state on the devices, and its result."""

from jaxsync._step.averaging import ema_rates, is_averaged, require_between
from jaxsync._step.engine import Engine
from jaxsync._step.inference import Inference
from jaxsync._step.linen_model import LinenModel, LinenScope, _Definition, as_model
from jaxsync._step.phases import Phase, read_phases
from jaxsync._step.programs import TrainerPrograms
from jaxsync._step.state import StateStore
from jaxsync._step.step_result import LAG, Averages, NonFiniteWarning, StepReport, StepResult
from jaxsync._step.update import Counters, StepOptions
