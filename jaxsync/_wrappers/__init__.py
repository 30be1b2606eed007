"""The parallel call around a model that the user owns: `DataParallel`, its hooks and adaptors,
`convert_model` and `MultiDevicesTrainStep`.
"""

from jaxsync._wrappers.adaptor import ForwardAdaptor
from jaxsync._wrappers.apply import Applier, ParallelCall
from jaxsync._wrappers.callbacks import (
    REPLICATION_HOOK,
    CallbackContext,
    execute_replication_callbacks,
)
from jaxsync._wrappers.convert import (
    SynchronizedToNNX,
    _over_synchronized,
    convert_model,
    patch_sync_batchnorm,
)
from jaxsync._wrappers.data_parallel import (
    DataParallel,
    DataParallelWithCallback,
    _calling_back,
    _Ids,
    patch_replication_callback,
)
from jaxsync._wrappers.multi_devices import (
    DeviceOutput,
    MultiDeviceStepError,
    MultiDevicesTrainStep,
    Progress,
)
