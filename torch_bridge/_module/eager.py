"""Methods that need the weights' values, such as `save_pretrained`, run in torch itself."""

import re
from typing import Any

import jax
import torch

from jaxsync.extend import is_array
from torch_bridge._base import CaptureError, flatten_call, leaves_in, map_arrays, to_jax
from torch_bridge._module.call import call
from torch_bridge._state import (
    FlatModel,
    Node,
    Replica,
    changed_trainability,
    changes_since,
    hook_changes,
    hook_tables,
    is_being_captured,
    is_immutable,
    snapshot,
)

#: Such a method writes files, and a capture would leave them half written.
_WRITES_FILES = re.compile(r"(save|export|dump|push_to)(_.*)?")


def call_method(node: Node, method: str, /, *args: object, **kwargs: object) -> Any:
    """Captures the call if it can. One without arrays may read values too, outside any trace."""
    if is_being_captured() or any(map(is_array, flatten_call(args, kwargs).leaves)):
        return call(node, method, *args, **kwargs)
    if any(isinstance(weight.array, jax.core.Tracer) for weight in FlatModel(node).weights):
        return call(node, method, *args, **kwargs)
    refusal = None
    if not _WRITES_FILES.fullmatch(method):
        try:
            return call(node, method, *args, **kwargs)
        except CaptureError as error:
            refusal = error
    replica = Replica.with_values(node)
    before, hooks = snapshot(replica), hook_tables(replica)
    result = getattr(replica.root, method)(*args, **kwargs)
    # Savers note things in a config, which is no loss. A new number or tensor is state.
    changes = [change.value for change in changes_since(before, replica)]
    if refusal is None and any(is_array(value) or is_immutable(value) for value in changes):
        return call(node, method, *args, **kwargs)
    if refusal is not None and (
        changes or hook_changes(hooks, replica) or not _is_as_built(replica, result)
    ):
        raise refusal
    return map_arrays(to_jax, result)


def _is_as_built(replica: Replica, result: object) -> bool:
    own = {None, *replica.modules}
    return not (
        changed_trainability(replica)
        or any(not own.issuperset(module._modules.values()) for module in replica.modules)
        or any(isinstance(leaf, torch.nn.Module) for leaf in leaves_in(result))
    )
