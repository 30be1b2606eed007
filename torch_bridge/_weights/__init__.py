"""Moves weights between torch's state dicts and checkpoint files, and converted or Flax models."""

from torch_bridge._weights.checkpoint_files import CheckpointError
from torch_bridge._weights.export import state_dict
from torch_bridge._weights.load import IncompatibleKeys, load_state_dict
