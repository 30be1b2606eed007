"""Compiles a captured call, runs it on the devices, and joins its results to torch's autograd."""

from torch_bridge.nn._execute.autograd import saved_tensors_hooks
from torch_bridge.nn._execute.devices import (
    DeviceLike,
    device_id,
    device_ids_of,
    jax_devices,
    require_jax_on_gpus,
    shares_gpus,
)
from torch_bridge.nn._execute.executable import Executable
from torch_bridge.nn._execute.peers import Peers
from torch_bridge.nn._execute.ranks import Ranks, rank_group, require_one_rank, with_ranks
from torch_bridge.nn._execute.replay import DeviceSplit, Replay
from torch_bridge.nn._execute.threads import Threads, in_threads
from torch_bridge.nn._execute.transfers import SharedWeights
