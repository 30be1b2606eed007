"""What a converted module stores, and the throwaway torch modules that are built from it."""

from jaxsync.extend import is_immutable
from torch_bridge._state.copying import (
    DERIVED,
    HOOK,
    CallThrough,
    Copier,
    Identity,
    copy_module,
    fingerprint,
    named_weights,
)
from torch_bridge._state.deferred import (
    Deferred,
    LoadingTable,
    NoValues,
    as_tensor,
    deferred_class,
    holds,
    loaded,
    undeferred,
    without_loading,
)
from torch_bridge._state.node import (
    MODULE_INTERNALS,
    Boxed,
    Node,
    Origin,
    contents,
    join,
    rebuilt_in_grad_mode,
    walk,
)
from torch_bridge._state.replica import (
    GPU,
    FlatModel,
    Replica,
    Weight,
    argument_dtype,
    captured_replica,
    device_of,
    is_being_captured,
)
from torch_bridge._state.sharing import DERIVATION, OBSTACLE, Derivation, Obstacle, Ties, tie_key
from torch_bridge._state.variables import Buffer, Frozen, Param, set_trainable
