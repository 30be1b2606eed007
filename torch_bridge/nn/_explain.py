"""Where each submodule ran: in the latest call of a wrapper, and in the whole run."""

import logging
import weakref
from collections import Counter
from typing import ClassVar, NamedTuple

import jax
from torch import nn

JAX, TORCH = "JAX", "torch"
NO_WEIGHTS = "it has no weights, so it is not worth a program of its own"
KEEPS_CHANGING = "its input shapes or attributes keep changing"
HOW_TO_PAD = (
    "If lengths vary, add `batch = jaxsync.deep_pad(batch, axis=1)` before the call, with "
    '`fill={"labels": -100}` for labels. Pass a number that changes as a tensor.'
)


class Visit(NamedTuple):
    path: str
    kind: str
    place: str
    reason: str


class Explanation(str):
    """A string that a notebook or a prompt shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


class History:
    """The calls of one wrapper. It holds no tensors, so it may outlive the wrapper."""

    #: The launcher puts a dict here, which gains each history with the name of its model.
    of_process: ClassVar["dict[History, str] | None"] = None

    def __init__(self) -> None:
        #: For each compiled graph, the seconds that each of its passes took to compile.
        self.compilations: list[list[float]] = []
        self.latest, self.total = Counter[Visit](), Counter[Visit]()
        self.headline = self.total_headline = ""
        self._calls: Counter[str] = Counter()
        self._told: set[bool] = set()

    def begin(self, module: nn.Module) -> None:
        _histories[module] = self
        if History.of_process is not None:
            History.of_process[self] = type(module).__name__

    def add(self, module: nn.Module, visits: Counter[Visit], devices: int) -> None:
        """Counts a call. The logger tells of the first fallback, and of the first for changes."""
        is_new = visits.keys() != self.latest.keys()
        self.latest, self.total = visits.copy(), self.total + visits
        if is_new:
            self.headline = _headline(module, visits, devices)
            self.total_headline = _headline(module, self.total, devices)
        places = {visit.place for visit in visits}
        self._calls["partly in torch" if len(places) > 1 else f"in {places.pop()}"] += 1
        reasons = [visit.reason for visit in visits if visit.reason not in ("", NO_WEIGHTS)]
        if reasons and (is_changing := KEEPS_CHANGING in reasons) not in self._told:
            self._told |= {False, is_changing}
            logging.getLogger("jaxsync").warning(
                "%s The reason: %s. `torch_bridge.nn.explain(model)` lists each part.",
                *(self.headline, KEEPS_CHANGING if is_changing else reasons[0]),
            )

    def report(self, whole_run: bool = False) -> Explanation:
        """A headline and a table, of the latest call or of all, and the run's totals."""
        if not self.latest:
            return Explanation("The model has not run yet. Call it once, then ask again.")
        calls = ", ".join(f"{_count(n, 'call')} {place}" for place, n in self._calls.items())
        compilations = _count(len(self.compilations), "compilation")
        totals = f"Whole run: {calls}; {compilations}, {sum(map(sum, self.compilations)):.1f} s."
        if whole_run:
            return Explanation(f"{self.total_headline}\n{_table(self.total)}\n{totals}")
        return Explanation(f"{self.headline}\n{_table(self.latest)}\n{totals}")


#: By the module that was called.
_histories: "weakref.WeakKeyDictionary[nn.Module, History]" = weakref.WeakKeyDictionary()


def explain(module: nn.Module) -> str:
    """Says which submodules ran in JAX in the latest call, which in torch, and why.

    The last line covers the whole run: its calls by where they ran, and its compilations with
    their seconds. A submodule that ran in JAX did so with all that it contains.

    Args:
        module: A wrapper, the module inside one, a module given to `parallelize`, or any model
            that contains such modules.
    """
    if not issubclass(type(module), nn.Module):
        raise TypeError(f"`explain` takes a `torch.nn.Module`, but got a {type(module).__name__}.")
    found = dict.fromkeys(_histories[one] for one in module.modules() if one in _histories)
    return Explanation(
        "\n\n".join(history.report() for history in found)
        or f"{type(module).__name__} has not run in JAX. Wrap it in `DataParallel` or give it to "
        "`parallelize`, call it once, then ask again."
    )


def repetition(share: float) -> str:
    """The remark on a part in JAX, of whose work each device does `share` in full."""
    return f"{share:.0%} of its products have no rows to divide" if share > 0.5 else ""


def _headline(module: nn.Module, visits: Counter[Visit], devices: int) -> str:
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
    if any(visit.reason == KEEPS_CHANGING for visit in visits):
        remark += f" {HOW_TO_PAD}"
    return _places(module, visits, devices) + remark


def _places(module: nn.Module, visits: Counter[Visit], devices: int) -> str:
    where = f"in JAX, on {_count(devices, 'device')}"
    name, parts = type(module).__name__, {visit.path for visit in visits if visit.place == JAX}
    if all(visit.place == JAX for visit in visits):
        return f"All of {name} ran {where}."
    if not parts:
        return f"All of {name} ran in torch, and so not in parallel."
    if "" in parts:
        return f"{name} ran {where}, but not in every call."
    parts -= {visit.path for visit in visits if visit.place == TORCH}
    submodules = dict(module.named_modules())
    sizes = {id(p): p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p)}
    inside = {id(p) for path in parts if path in submodules for p in submodules[path].parameters()}
    share = 100 * sum(sizes.get(key, 0) for key in inside) // (sum(sizes.values()) or 1)
    return f"{name}'s own code ran in torch. Parts with {share}% of its parameters ran {where}."


def _table(visits: Counter[Visit]) -> str:
    rows = [("Module", "Type", "Calls", "Ran in", "Why")]
    for (path, kind, place, reason), calls in visits.items():
        rows.append((path or "(top)", kind, str(calls), place, reason))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
