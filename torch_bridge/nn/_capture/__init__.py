"""Captures one call of a live torch module as a graph, or says why only torch can run it."""

from torch_bridge.nn._capture.journal import MISSING, Binding, is_same
from torch_bridge.nn._capture.recorder import REASONS, ViewStep, ancestry
from torch_bridge.nn._capture.signature import (
    CallKey,
    NotCapturable,
    StandInForward,
    is_compiled,
    own_attributes,
)
from torch_bridge.nn._capture.trial import (
    Arguments,
    Trial,
    TrialResult,
    call_as_trained,
)
