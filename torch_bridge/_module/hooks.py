"""Runs a torch module's replication hook for its converted counterpart."""

from typing import Any

import torch

from torch_bridge._base import to_jax
from torch_bridge._state import (
    Node,
    Replica,
    changes_since,
    check_same_submodules,
    snapshot,
)

HOOK = "__data_parallel_replicate__"


def run_hook(node: Node, ctx: Any, copy_id: int) -> None:
    """The hook gets a throwaway torch module. What it sets there is then set on `node`."""
    replica = Replica.with_values(node)
    before = snapshot(replica)
    getattr(replica.root, HOOK)(ctx, copy_id)
    check_same_submodules(replica)
    for number, name, value in changes_since(before, replica):
        if isinstance(value, torch.Tensor):
            value = to_jax(value, f"`{name}`")
        setattr(replica.flat.nodes[number], name, value)
