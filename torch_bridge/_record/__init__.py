"""Runs torch code on tensors without values, and records the operators that it calls as a graph."""

from torch_bridge._record.autograd import CustomBackward, refuse_gradient
from torch_bridge._record.batch_norm import CumulativeMomentum
from torch_bridge._record.batch_norm import batch_norm as jax_batch_norm
from torch_bridge._record.mixed_precision import autocast_state
from torch_bridge._record.modes import LayerSettings, recording, torch_settings
from torch_bridge._record.on_cpu import OnCpu, without_gpus, without_process_groups
from torch_bridge._record.operators import is_fill, is_random
from torch_bridge._record.patches import patched, recording_lock
from torch_bridge._record.recorder import KEPT, KEPT_MESSAGE, Recorder, is_our_fault
from torch_bridge._record.selection import Selection
from torch_bridge._record.selection_rules import SelectingRecorder
from torch_bridge._record.thread_based import (
    BranchChoices,
    is_thread_based,
    summing_with,
    thread_based_layers_as_trained,
)
