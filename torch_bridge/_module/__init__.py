"""The converted module: `convert`, and the call that captures a graph or runs a known one."""

from torch_bridge._module.adaptor import ForwardAdaptor
from torch_bridge._module.converter import convert
from torch_bridge._module.functions import function
from torch_bridge._module.module import TorchContainer, TorchModule
from torch_bridge._module.source import SourceTwin, TrainedTwin
from torch_bridge._module.twin import Twin
