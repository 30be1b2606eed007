"""The state of schedulers and parameter groups as JSON, and back in its own types."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from jaxsync.extend import Json

_KEPT = {"kept": None}
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


def to_json(value: object) -> Json:
    """Functions and other objects are left out: the script that resumes makes them again."""
    if isinstance(value, torch.Tensor):
        return {"tensor": [value.tolist(), str(value.dtype).removeprefix("torch.")]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"array": [value.tolist(), value.dtype.name]}
    if value is None or type(value) in (bool, int, float, str):
        return value  # type: ignore[return-value]
    if isinstance(value, dict):
        items = [[to_json(key), to_json(item)] for key, item in value.items()]
        return {"Counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple | set) and type(value).__name__ in _SEQUENCES:
        return {type(value).__name__: list(map(to_json, value))}
    return _KEPT


def from_json(data: Any, present: Any = None) -> Any:
    """`present` is the value that this replaces. It supplies what `to_json` left out."""
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "tensor":
        device = getattr(present, "device", None)
        return torch.tensor(content[0], dtype=getattr(torch, content[1]), device=device)
    if kind == "array":
        return np.array(*content)[()]
    if kind in ("dict", "Counter"):
        known = present if isinstance(present, dict) else {}
        keyed = ((from_json(key), item) for key, item in content)
        items = {
            k: from_json(item, known.get(k)) for k, item in keyed if item != _KEPT or k in known
        }
        return Counter(items) if kind == "Counter" else items
    if kind in _SEQUENCES:
        known = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
        return _SEQUENCES[kind](from_json(item, known.get(i)) for i, item in enumerate(content))
    return present
