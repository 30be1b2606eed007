"""The private names that a pickle can hold. Pickles name them here, wherever they are defined.

A name stays here for good, also when its class is renamed.
"""

from jaxsync._core import _blank, publish
from jaxsync._grad import Mean, Sum
from jaxsync._step import LinenModel, LinenScope, StepReport, _Definition
from jaxsync._wrappers import Applier, SynchronizedToNNX, _calling_back, _Ids, _over_synchronized
from jaxsync.linen import SyncBatchNorm

__all__ = [
    "Applier",
    "LinenModel",
    "LinenScope",
    "Mean",
    "StepReport",
    "Sum",
    "SynchronizedToNNX",
    "_Definition",
    "_Ids",
    "_blank",
    "_calling_back",
    "_over_synchronized",
]

#: The private modules that pickles of earlier releases name.
OLD_MODULES = """
    _adaptor _apply _batch_norm _callbacks _checkpoint _checkpoint_store _collectives _conv _convert
    _data_parallel _deep _deep_to _devices _flax_norm _history _linen_norm _losses _mixins _moments
    _multi_devices _program _recompilation _step_result _torch_style_norm _trainer _update
    _core.mixins _parallel.losses _run _run.step_result _training _training.linen_model
    _wrappers.apply _wrappers.convert _wrappers.data_parallel
"""
RENAMED = {
    "_linen_norm.SyncBatchNorm": SyncBatchNorm,
    "_program.RowMixingWarning": UserWarning,
    "_update.Report": StepReport,
}

publish(__name__)
