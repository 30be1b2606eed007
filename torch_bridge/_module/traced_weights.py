"""A model's weights during a capture: tensors without values, and what a run does to them."""

import torch

from torch_bridge._base import CaptureError, leaves_in, reading_no_values
from torch_bridge._graph import CPU, Cell, Source, Traced, Value
from torch_bridge._record import Recorder, recording, refuse_gradient
from torch_bridge._state import OBSTACLE, Derivation, FlatModel, Replica, Weight, device_of

_COMPUTED_ONCE = (
    "A tensor of shape {shape} in the module was computed from `{path}` before `convert`. It is a "
    "constant now, so `{path}` would miss its gradient. Compute it in `forward`, or `.detach()` it."
)


def traced(value: Value) -> Traced:
    return Traced(Cell(value), torch.empty(value.shape, dtype=value.dtype, device="meta"))


class TracedWeights:
    def __init__(self, flat: FlatModel, recorder: Recorder, device: torch.device = CPU) -> None:
        self._flat, self._recorder, self._device = flat, recorder, device
        #: The graph's input for each weight.
        self.inputs = [
            Value(weight.shape, weight.dtype, _source(weight), name=weight.path, device=device)
            for weight in flat.weights
        ]
        #: The others lie inside a list or another plain value.
        self._named = {position for held in flat.positions for position in held.values()}
        self.rebuild()

    def rebuild(self) -> None:
        """Makes the replica anew, for the same inputs."""
        flat, recorder = self._flat, self._recorder
        with reading_no_values():
            self._tensors = list(map(traced, self.inputs))
        for tensor, weight in zip(self._tensors, flat.weights, strict=True):
            tensor.is_trained = weight.is_trained
        self.replica = Replica(flat, self._tensors, self._constant, self._derive, True)
        for tensor, value in zip(self._tensors, self.inputs, strict=True):
            if tensor.is_trained and (obstacle := getattr(tensor, OBSTACLE, None)):
                tensor.cell.value = refuse_gradient(recorder, value, [value], obstacle.message)
        self._initial = [(x.cell, x.cell.value, x.meta, dict(vars(x))) for x in self._tensors]

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._recorder.adopt(tensor if self._device == CPU else tensor.to(device_of(tensor)))

    def _derive(self, tensor: torch.Tensor, derivation: Derivation) -> torch.Tensor:
        if derivation.view is not None:
            with recording(self._recorder, self._device):
                return derivation.view_of(*derivation.weights)
        constant = self._recorder.adopt(tensor).cell.value
        weights = [self._recorder.adopt(weight).cell.value for weight in derivation.weights]
        reason = _COMPUTED_ONCE.format(shape=constant.shape, path=weights[0].name)
        return traced(refuse_gradient(self._recorder, constant, weights, reason))

    def take_updates(self) -> dict[int, Value]:
        """The weights' new values, by position. Puts the old ones back, ready for another run."""
        final = self._take_assigned()
        self._check_apart(final)
        values = [tensor.cell.read() for tensor in final]
        updates = {}
        for position, (tensor, weight) in enumerate(
            zip(self._tensors, self._flat.weights, strict=True)
        ):
            cell, value, meta, attributes = self._initial[position]
            if tensor.cell.value.shape != value.shape:
                raise CaptureError(f"The call resizes `{weight.path}`. Weights keep their shapes.")
            _check_same_attributes(tensor, attributes, weight.path)
            if values[position] is not value:
                if (obstacle := attributes.get(OBSTACLE)) and obstacle.forbids_writes:
                    raise CaptureError(obstacle.message)
                if position not in self._named:
                    raise CaptureError(f"The call changes `{weight.path}`. Keep it in a buffer.")
                updates[position] = values[position]
            cell.value = value
            if tensor.cell is not cell:
                tensor.become(Traced(cell, meta))
        return updates

    def _take_assigned(self) -> list[Traced]:
        """The tensor that stands for each weight now, as after `self.n = self.n + 1`."""
        replica, final = self.replica, list(self._tensors)
        for module, held, positions in zip(
            replica.modules, replica.attributes(), self._flat.positions, strict=True
        ):
            for name, position in positions.items():
                new, old = held.get(name), self._tensors[position]
                if isinstance(new, torch.Tensor) and new is not old and new.shape == old.shape:
                    final[position] = self._recorder.adopt(new)
                    tables: list[dict] = [module._parameters, module._buffers, vars(module)]
                    next(table for table in tables if name in table)[name] = old
        return final

    def _check_apart(self, final: list[Traced]) -> None:
        """In torch, a weight that is left on a parameter's memory would follow its training."""
        owners: dict[Cell, Weight] = {}
        for tensor, weight in zip(final, self._flat.weights, strict=True):
            other = owners.setdefault(tensor.cell.root(), weight)
            if other is not weight and (other.is_trained or weight.is_trained):
                raise CaptureError(
                    f"The call leaves `{weight.path}` and `{other.path}` on the same memory, which "
                    "converted weights cannot share. Assign a `.clone()`, or use `copy_`."
                )


def _check_same_attributes(tensor: Traced, before: dict[str, object], path: str) -> None:
    for name, value in vars(tensor).items():
        if name in ("cell", "meta") or value is before.get(name):
            continue
        if any(isinstance(leaf, torch.Tensor) for leaf in leaves_in(value)):
            raise CaptureError(
                f"The call stores a tensor in `{path}.{name}`, an attribute of a weight, where it "
                "would be lost. Keep it in a buffer."
            )


def _source(weight: Weight) -> Source:
    return Source.STATE | Source.PARAMETER if weight.is_trained else Source.STATE
