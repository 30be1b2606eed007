"""A captured call: feeds its executable, and does with the results what `forward` did."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import torch
from torch import Tensor, nn

from torch_bridge._base import jax_dtype
from torch_bridge._graph import Cell, Traced, Value, calls_behind, overwrite
from torch_bridge.nn._capture import (
    Captured,
    LiveTrial,
    NotCapturable,
    Signature,
    ViewStep,
    ancestry,
)
from torch_bridge.nn._execute.autograd import ForwardPass
from torch_bridge.nn._execute.division import likely_row_axes
from torch_bridge.nn._execute.executable import Blueprint, executable_for
from torch_bridge.nn._execute.peers import Peers, synchronize
from torch_bridge.nn._execute.stages import GradientFlow, union
from torch_bridge.nn._execute.transfers import Output, SharedWeights


class DeviceSplit(NamedTuple):
    """How the wrapper's batch is shared out."""

    devices: tuple[jax.Device, ...]
    dim: int
    #: 0 if the wrapper's arguments do not show it.
    rows: int
    #: Those that share batch statistics with the one device, if each has a batch of its own.
    peers: Peers | None = None


class _Result(NamedTuple):
    """A tensor that the call returns or stores: an input or an output, or a view of one."""

    is_input: bool
    number: int
    views: tuple[ViewStep, ...]


class _Write(NamedTuple):
    position: int
    output: int
    has_gradient: bool


class Replay:
    def __init__(self, trial: LiveTrial, outcome: Captured, split: DeviceSplit, path: str) -> None:
        self._recorder, tensors = trial.recorder, trial.signature.tensors
        self._arguments, self._draws = trial.recorder.arguments, trial.recorder.random_draws
        self._rebound, self._path = outcome.rebound, path
        self._structure, self._assigned = outcome.returned.structure, outcome.assigned
        values: list[Value] = []
        self._outputs: list[Output] = []
        self._leaves = self._describe_results(outcome.returned.leaves, values)
        first_write = len(values)
        values += outcome.written.values()
        self._outputs += [Output(tensors[position].device, None) for position in outcome.written]

        # Positions past the signature's tensors are the draws.
        given = self._recorder.inputs | dict(
            enumerate((d.value for d in self._draws), len(tensors))
        )
        checks = list(self._recorder.ranges)
        wanted = [*values, *(allowed.x for allowed in checks)]
        calls = calls_behind(wanted, set(given.values()).__contains__)
        used = dict.fromkeys([*(value for call in calls for value in call.inputs), *wanted])
        positions = {value: position for position, value in given.items()}
        order = [positions[value] for value in used if value in positions]
        batch = [p for p in order if p in self._arguments or p >= len(tensors)]
        weights = [p for p in order if p not in set(batch)]
        self._order = [*weights, *sorted(batch)]
        inputs = [given[position] for position in self._order]
        shapes = {i: inputs[i].shape for i in range(len(weights), len(inputs))}
        if not (axes := likely_row_axes(shapes, split.dim, split.rows)):
            raise NotCapturable("it computes nothing from a batch")
        real = {i: tensors[p] for i, p in enumerate(self._order) if p < len(tensors)}
        _require_plain([*real.values(), *(tensors[position] for position in outcome.written)])

        can_record = not torch.is_inference_mode_enabled()
        trained = union(1 << i for i, x in real.items() if x.requires_grad and can_record)
        flow = GradientFlow(inputs, trained, values, self._recorder.calls_without_gradient)
        self._writes = [
            _Write(position, output, _has_gradient(tensors[position], given[position], new, flow))
            for output, (position, new) in enumerate(outcome.written.items(), first_write)
        ]
        for write in self._writes:
            if not write.has_gradient:
                flow.detach_output(write.output)
        stages, handles = flow.cut()
        names = {id(p): f"`{name}`" for name, p in trial.signature.root.named_parameters(path)}
        self._live = {
            i: names.get(id(x), "a parameter")
            for i, x in real.items()
            if isinstance(x, nn.Parameter) and self._order[i] not in outcome.written
        }
        copied = union(1 << i for i in range(len(weights), len(inputs)) if i not in self._live)
        stable = copied | (union(stages.reads) & union(1 << i for i in self._live))
        synchronized = synchronize(calls, split.peers, trial, path) if split.peers else []
        sums = [
            (x.place.module_path, x.inputs[0].dtype, flow.sources[x.inputs[0]] > 0)
            for x in synchronized
        ]
        #: Equal among peers that make the same sums, in the forward and the backward pass.
        self.digest = zlib.crc32(repr(sums and (sums, [x.outputs for x in stages.stages])).encode())
        blueprint = Blueprint(
            *([*inputs, *handles], len(weights), values, checks, stages, stable, split.devices),
            axes,
            tuple(sorted({call.op.axis for call in synchronized})),
        )
        self.executable, self.is_new = executable_for(blueprint)
        del self._recorder

    def _describe_results(self, leaves: list[object], values: list[Value]) -> list[object]:
        """Tensors that share memory in torch, with each other or with an input, do so here."""
        recorder = self._recorder
        metas = {leaf.cell: leaf.meta for leaf in leaves if isinstance(leaf, Traced)}
        sharing = Counter(ancestry(cell)[-1] for cell in metas)
        outputs: dict[Cell, int] = {}
        replaced = {recorder.traced[position].cell for position in self._rebound}

        def describe(leaf: Traced) -> _Result:
            *views, base = ancestry(leaf.cell)
            if base not in recorder.input_cells and sharing[base] == 1:
                views, base = [], leaf.cell
            if leaf.cell in replaced or not all(view in recorder.views for view in views):
                raise NotCapturable("its results share memory in a way that cannot be repeated")
            steps = tuple(recorder.views[view] for view in reversed(views))
            if base in recorder.input_cells:
                return _Result(True, recorder.input_cells[base], steps)
            if leaf.requires_grad:
                raise NotCapturable("it returns a new leaf tensor that requires a gradient")
            if base not in outputs:
                outputs[base] = len(values)
                values.append(base.read())
                layout = torch.empty_like(metas[base] if base in metas else recorder.parents[base])
                self._outputs.append(Output(base.read().device, layout.stride()))
            return _Result(False, outputs[base], steps)

        known = {leaf.cell: describe(leaf) for leaf in leaves if isinstance(leaf, Traced)}
        return [known[leaf.cell] if isinstance(leaf, Traced) else leaf for leaf in leaves]

    def __call__(self, signature: Signature, shared: SharedWeights, peers: Peers | None) -> object:
        """Raises `NotCapturable`, with nothing changed, if this one call has to run in torch."""
        tensors, peers = signature.tensors, peers if self.executable.axes else None
        self._require_separate(tensors)
        generator = torch.get_rng_state() if self._draws else None
        given = [*tensors, *(draw.sample(draw.value.device) for draw in self._draws)]
        inputs = [given[position] for position in self._order]
        try:
            forward = ForwardPass(self.executable, inputs, self._live, self._outputs, shared, peers)
        except NotCapturable:
            if generator is not None:  # torch will draw again
                torch.set_rng_state(generator)
            raise
        with torch.no_grad():
            for position, output, _ in (w for w in self._writes if not w.has_gradient):
                target = tensors[position]
                if position in self._rebound:
                    target.data = forward.results[output]
                elif position in self._arguments:
                    target.copy_(forward.results[output])
                else:  # as in batch norm's own kernel, this does not count as a new version
                    target.data.copy_(forward.results[output])
        outputs = forward.with_gradients(f"`{self._path}`")
        with torch.enable_grad():
            for position, output, _ in (w for w in self._writes if w.has_gradient):
                tensors[position].copy_(outputs[output])
        made: dict[int, Tensor] = {}
        for leaf in self._leaves:
            if isinstance(leaf, _Result) and id(leaf) not in made:
                made[id(leaf)] = (tensors if leaf.is_input else outputs)[leaf.number]
                for view in leaf.views:
                    made[id(leaf)] = view.of(made[id(leaf)])
        result, values = self._structure.unflatten(made.get(id(x), x) for x in self._leaves)
        for (number, name), value in zip(self._assigned, values, strict=True):
            setattr(signature.modules[number], name, value)
        return result

    def _require_separate(self, tensors: Sequence[Tensor]) -> None:
        """The graph takes its inputs to be unrelated, which matters once it writes to one."""
        if not self._writes:
            return
        by_storage = defaultdict(list)
        for tensor in tensors:
            by_storage[tensor.untyped_storage().data_ptr()].append(tensor)
        for write in self._writes:
            target = tensors[write.position]
            others = by_storage[target.untyped_storage().data_ptr()]
            if any(other is not target and _may_overlap(other, target) for other in others):
                raise NotCapturable("it writes to a tensor that shares memory with another")


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _require_plain(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if tensor.device.type not in ("cpu", "cuda"):
            raise NotCapturable(f"it has a tensor on the device {tensor.device}")
        jax_dtype(tensor.dtype)


def _has_gradient(tensor: Tensor, old: Value, new: Value, flow: GradientFlow) -> bool:
    """Whether autograd sees this write. Refuses one whose effect only torch knows."""
    origin = new
    while origin.call is not None and origin.call.op is overwrite:
        origin = origin.call.inputs[0]
    if origin is not old and flow.sources[new]:
        if tensor.requires_grad and tensor.is_leaf:
            raise NotCapturable("it changes a parameter in place")
        return True
    if old in flow.saved or (new in flow.saved and not tensor.requires_grad):
        # Torch's backward pass reads such a tensor as it is by then, after any later calls too.
        raise NotCapturable("it overwrites a tensor that its backward pass needs")
    return False
