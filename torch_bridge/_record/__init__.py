"""Runs torch code on tensors without values, and records the operators that it calls as a graph."""

from torch_bridge._record.batch_norm import CumulativeMomentum, is_thread_based
from torch_bridge._record.modes import recording, recording_lock
from torch_bridge._record.recorder import Recorder
from torch_bridge._record.selection_rules import SelectingRecorder
