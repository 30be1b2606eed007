"""Captures one call of a live torch module as a graph, or says why only torch can run it."""

from torch_bridge.nn._capture.arguments import Arguments, with_names_replaced
from torch_bridge.nn._capture.live import Captured, LiveTrial, call_as_trained
from torch_bridge.nn._capture.recorder import ViewStep, ancestry
from torch_bridge.nn._capture.signature import (
    NotCapturable,
    Signature,
    StandInForward,
    is_bystander,
    is_compiled,
    own_attributes,
)
from torch_bridge.nn._capture.subclasses import Ancestors, Subclassed
