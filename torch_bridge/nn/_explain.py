"""The record of where each submodule ran in one call of a wrapper."""

from collections import Counter
from typing import NamedTuple

import jax
from torch import nn

JAX, TORCH = "JAX", "torch"
NO_WEIGHTS = "it has no weights, so it is not worth a program of its own"


class Visit(NamedTuple):
    path: str
    kind: str
    place: str
    reason: str


class Explanation(str):
    """A string that a notebook or a prompt shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def repetition(share: float) -> str:
    """The remark on a part in JAX, of whose work each device does `share` in full."""
    return f"{share:.0%} of its products have no rows to divide" if share > 0.5 else ""


def headline(module: nn.Module, visits: Counter[Visit], devices: int) -> str:
    repeated = dict.fromkeys(
        f"`{visit.path}`" if visit.path else "it"
        for visit in visits
        if visit.place == JAX and visit.reason
    )
    remark = f" Every device repeated most of {', '.join(repeated)}." if repeated else ""
    is_spread = devices > 1 and jax.default_backend() != "cpu"
    if is_spread and any(visit.place == TORCH for visit in visits):
        gpu = next((x.device for x in module.parameters() if x.is_cuda), None)
        home = f"one GPU, {gpu}" if gpu else "the host's CPU"
        remark += f" What ran in torch had the whole batch on {home}."
    return _places(module, visits, devices) + remark


def _places(module: nn.Module, visits: Counter[Visit], devices: int) -> str:
    where = f"in JAX, on {devices} device{'s' * (devices != 1)}"
    name, parts = type(module).__name__, {visit.path for visit in visits if visit.place == JAX}
    if all(visit.place == JAX for visit in visits):
        return f"All of {name} ran {where}."
    if not parts:
        return f"All of {name} ran in torch, and so not in parallel."
    parts -= {visit.path for visit in visits if visit.place == TORCH}
    submodules = dict(module.named_modules())
    sizes = {id(p): p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p)}
    inside = {id(p) for path in parts if path in submodules for p in submodules[path].parameters()}
    share = 100 * sum(sizes.get(key, 0) for key in inside) // (sum(sizes.values()) or 1)
    return f"{name}'s own code ran in torch. Parts with {share}% of its parameters ran {where}."


def table(visits: Counter[Visit]) -> str:
    rows = [("Module", "Type", "Calls", "Ran in", "Why")]
    for (path, kind, place, reason), calls in visits.items():
        rows.append((path or "(top)", kind, str(calls), place, reason))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
