"""The ways in which a torch module can fail to become a JAX function."""

from collections.abc import Iterable
from typing import NamedTuple

_WAY_OUT = (
    "\nOr keep the model as it is, and train it in PyTorch inside `torch_bridge.nn.DataParallel`, "
    "which runs such code in torch and the rest in parallel."
)


class CallSite(NamedTuple):
    """Where an operator was called."""

    module_path: str
    #: The innermost `file:line` outside torch, or "" if only torch's own layers were running.
    line: str

    def __str__(self) -> str:
        module = f"`{self.module_path}`" if self.module_path else "the top module"
        return f"{module} ({self.line})" if self.line else module


class CaptureError(RuntimeError):
    """The module does something that one fixed graph cannot, such as branching on data."""

    def __str__(self) -> str:
        text = super().__str__().replace(_WAY_OUT, "")  # it may quote another such error
        return text + _WAY_OUT


class OutOfRangeError(IndexError, RuntimeError):
    """An index or a label is out of range. Torch raises one or the other, by operator."""


class UnsupportedOpError(NotImplementedError):
    """The module calls operators that have no JAX lowering.

    `ops` maps the name of each to the paths of the modules that call it.
    """

    def __init__(self, message: str, ops: dict[str, list[str]] | None = None) -> None:
        super().__init__(message)
        self.ops = ops or {}


def unsupported(calls: Iterable[tuple[str, CallSite]], reason: str = "") -> UnsupportedOpError:
    places: dict[str, dict[CallSite, None]] = {}
    for op, place in calls:
        places.setdefault(op, {})[place] = None
    lines = []
    for op, found in places.items():
        more = f" and {len(found) - 3} more" if len(found) > 3 else ""
        lines.append(f"  {op} in {', '.join(map(str, list(found)[:3]))}{more}{reason}")
    return UnsupportedOpError(
        "These torch operators have no JAX lowering:\n" + "\n".join(lines) + "\n"
        f'Supply one for each, as in `@torch_bridge.register_op("{next(iter(places))}")`.',
        {op: list(dict.fromkeys(p.module_path for p in found)) for op, found in places.items()},
    )


def data_dependent(what: str, place: CallSite, names: list[str]) -> CaptureError:
    source = f"`{names[0]}`" if len(set(names)) == 1 else "a tensor"
    return CaptureError(
        f"In {place}, {what} depends on the values in {source}, which are not known when the graph "
        "is captured. Keep the values in tensors of a fixed shape: `torch.where(condition, a, b)` "
        "in place of `if`, a product with a mask in place of `x[mask]`, and no `.item()`."
    )
