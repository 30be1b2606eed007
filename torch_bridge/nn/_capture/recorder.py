"""The bridge's recorder, extended to what a caller in torch can observe.

Random numbers are not drawn in JAX. Each draw becomes an input of the graph, which torch fills
before the program runs, with the operator and the strides that the bare module would use. So the
values are the bare module's, and so is the generator's state afterwards.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from torch_bridge._graph import (
    CHECKED,
    Args,
    Call,
    Cell,
    Kwargs,
    SameAs,
    Source,
    Traced,
    Value,
    bind,
    evaluate,
    find_nested,
    map_nested,
    meta_like,
)
from torch_bridge._record import CustomBackward, SelectingRecorder, Selection, is_fill, is_random
from torch_bridge.nn._capture.checks import check_batch_norm, check_operands, on_zeros
from torch_bridge.nn._capture.signature import NotCapturable, Signature
from torch_bridge.ops.attention import seeded_attention

aten = torch.ops.aten
Operator = torch._ops.OpOverload

_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_KEEP_LAYOUT = {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded}


class Draw(NamedTuple):
    value: Value
    #: Draws it in torch, on the given device.
    sample: Callable[[torch.device], torch.Tensor]


class ViewStep(NamedTuple):
    """How a view was made of its parent."""

    op: Operator
    args: Args
    kwargs: Kwargs
    result: int
    has_gradient: bool

    def of(self, parent: torch.Tensor) -> torch.Tensor:
        # The real tensor's strides may rule out a view that the recorded ones allowed.
        op = aten.reshape.default if self.op is aten.view.default else self.op
        with torch.set_grad_enabled(self.has_gradient):
            views = op(parent, *self.args, **self.kwargs)
        return views if isinstance(views, torch.Tensor) else views[self.result]


class _Input(Traced):
    #: What `requires_grad` was when the call began.
    required_grad = False

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise NotCapturable("it reads a tensor's `.grad`")


class PartRecorder(SelectingRecorder):
    """Records one module's `forward`, in which each tensor of `signature` is an input.

    Args:
        arguments: The positions of the call's arguments among the signature's tensors.
    """

    draws_on_host = False

    def __init__(self, signature: Signature, arguments: range) -> None:
        super().__init__()
        self._positions_by_id, self.arguments = signature.positions, arguments
        #: The graph's inputs, by their positions among the signature's tensors.
        self.inputs: dict[int, Value] = {}
        self.views: dict[Cell, ViewStep] = {}
        #: The strides of each tensor that a view was made of.
        self.parents: dict[Cell, torch.Tensor] = {}
        self.calls_without_gradient: set[Call | None] = set()

    def forget_tensors(self) -> None:
        """The next twin gets tensors of its own."""
        self.traced: dict[int, Traced] = {}
        self.input_cells: dict[Cell, int] = {}
        self.random_draws: list[Draw] = []

    def adopt(self, tensor: torch.Tensor) -> Traced:
        if isinstance(tensor, _Input) and tensor.requires_grad != tensor.required_grad:
            self.failure = NotCapturable("it sets `requires_grad` on a parameter or an input")
        if (position := self._positions_by_id.get(id(tensor))) is None:
            return super().adopt(tensor)
        if position not in self.inputs:
            self.require_plain(tensor)
            source = Source.ARGUMENT if position in self.arguments else Source.STATE
            source |= Source.PARAMETER if tensor.requires_grad else 0
            self.inputs[position] = Value(
                tuple(tensor.shape), tensor.dtype, source, device=tensor.device
            )
        if position not in self.traced:
            with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
                traced = _Input(Cell(self.inputs[position]), meta_like(tensor))
                self.traced[position] = traced.requires_grad_(tensor.requires_grad)  # type: ignore[assignment]
            self.input_cells[traced.cell], traced.required_grad = position, tensor.requires_grad
            if isinstance(tensor, torch.nn.Parameter):
                traced._is_param = True  # type: ignore[attr-defined]
        return self.traced[position]

    def concrete(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        is_input = id(tensor) in self._positions_by_id
        return super().concrete(self.adopt(tensor) if is_input else tensor, what)

    def apply(self, function: Any, args: Args, like: Any) -> Any:
        if isinstance(function, CustomBackward):
            # Its `backward` is Python too, and may read state or be differentiated again.
            self.failure = NotCapturable(f"{self.locate()} applies a `torch.autograd.Function`")
        if function.__name__ == "batch_norm":
            check_batch_norm(*args[:5])
        values = super().apply(function, args, like)
        if not torch.is_grad_enabled():
            self.calls_without_gradient.update(value.call for value in find_nested(Value, values))
        return values

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        check_operands(op, args, kwargs)
        if is_random(op, args, kwargs):
            for selection in find_nested(Selection, args):
                raise selection.refusal(f"{op} draws a number for each of its entries")
            return self._random(op, args, kwargs)
        if op.overloadpacket.__name__ in CHECKED and op.namespace == "aten":
            self._refuse_sparse(bind(op, args, kwargs))
        results = super().dispatch(op, args, kwargs)
        for index, result in enumerate(find_nested(Traced, results)):
            view = None if isinstance(result, Selection) else result.cell.view
            parent = args[0] if args and not isinstance(args[0], Selection) else None
            is_own = view is not None and isinstance(parent, Traced) and view.parent is parent.cell
            if is_own and result.cell not in self.views:
                self.views[result.cell] = ViewStep(
                    op, args[1:], kwargs, index, torch.is_grad_enabled()
                )
                self.parents.setdefault(args[0].cell, args[0].meta)
        return results

    def _infer(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Strides decide the order of dropout's draws. Meta kernels may lose channels-last ones."""
        metas = super()._infer(op, args, kwargs)
        is_plain = op.is_view or isinstance(metas, SameAs) or not _KEEP_LAYOUT.isdisjoint(op.tags)
        if (
            not is_plain
            and op.namespace == "aten"
            and any(map(_is_channels_last, find_nested(Traced, args)))
        ):
            with contextlib.suppress(RuntimeError):  # which may be the fault of the zeros
                return map_nested(torch.Tensor, meta_like, on_zeros(op, args, kwargs))
        return metas

    def _refuse_sparse(self, given: Kwargs) -> None:
        if torch.is_grad_enabled() and (given.get("sparse") or given.get("sparse_grad")):
            raise NotCapturable(f"{self.locate()} has sparse gradients")

    def _random(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        given = bind(op, args, kwargs)
        if given.get("generator") is not None:
            raise NotCapturable(f"{self.locate()} draws from a `torch.Generator` of its own")
        if op in (aten.dropout.default, aten.feature_dropout.default):
            return self._dropout(op, given["input"], given["p"])
        if op in _RECURRENT:
            return self._layer_by_layer(op, given)
        if op is aten.scaled_dot_product_attention.default:
            return self._attention(given)
        if op._schema.is_mutable and not is_fill(op):
            return super().dispatch(op, args, kwargs)  # comes back as the operator's pure variant
        first, rest = (args[:1], args[1:]) if is_fill(op) else ((), args)
        values = [x.cell.read() for x in find_nested(Traced, (rest, kwargs))]
        if any(value.sources for value in values):
            with self:  # any decomposition but the operator's own kernel would draw other numbers
                results = op.decompose(*args, **kwargs)
            if results is NotImplemented:
                raise NotCapturable(f"in {self.locate()}, the odds of {op} depend on a tensor")
            return results
        constants = map_nested(Traced, lambda x: evaluate(x.cell.read()), (rest, kwargs))
        sample = functools.partial(_sample, op, [x.meta for x in first], *constants)
        if op._schema.is_mutable:
            self.write(args[0], self._noise(args[0].meta, args[0].device, sample).cell.read())
            return args[0]
        result = self._record(op, args, kwargs)
        if not isinstance(result, Traced):
            raise NotCapturable(f"{self.locate()} calls {op}")
        self.random_draws.append(Draw(result.cell.read(), sample))
        return result

    def _noise(
        self,
        like: torch.Tensor,
        device: torch.device,
        sample: Callable[[torch.device], torch.Tensor],
    ) -> Traced:
        value = self.graph.placeholder(("draw", next(self.draws)), like, Source.RANDOM, device)
        self.random_draws.append(Draw(value, sample))
        return Traced(Cell(value), meta_like(like))

    def _dropout(self, op: Operator, x: Traced, p: float) -> torch.Tensor:
        like = torch.empty_like(x.meta)
        if op is aten.feature_dropout.default:
            like = like.new_empty(*x.shape[:2], *[1] * (x.dim() - 2))
        kept = self._noise(like.bool(), x.device, functools.partial(_kept, op, like, p))
        with self:
            return x * (kept.to(x.dtype) / ((1 - p) or 1))

    def _attention(self, given: Kwargs) -> torch.Tensor:
        """With dropout. On a CPU this is torch's own kernel, and draws the same mask.

        No mask can equal that of torch's fused kernel on a GPU, so there it draws only a seed.
        """
        if (device := given["query"].cell.read().device).type == "cuda":
            like = torch.empty((), dtype=torch.int64, device="meta")
            seed = self._noise(like, device, lambda gpu: torch.randint(2**62, (), device=gpu))
            return self._seeded_attention(seed, given)
        mask = given["attn_mask"]
        with self:
            if mask is not None and mask.dtype == torch.bool:
                mask = torch.where(mask, 0.0, -torch.inf).to(given["query"])
        names = "query", "key", "value"
        args = *(given[name] for name in names), mask, given["dropout_p"], given["is_causal"]
        options = {name: given[name] for name in ("scale", "enable_gqa")}
        with self:
            return aten._scaled_dot_product_attention_math.default.decompose(*args, **options)[0]

    def _seeded_attention(self, seed: Traced, given: Kwargs) -> Traced:
        with self:  # without dropout, for the result's shape and strides
            like = aten.scaled_dot_product_attention.default(**given | {"dropout_p": 0.0}).meta
        operands = map_nested(Traced, lambda x: x.cell.read(), {"seed": seed, **given})
        is_constant = not torch.is_grad_enabled()
        value = self.graph.call(
            seeded_attention, (), operands, like, self.locate(), stops_gradient=is_constant
        )
        return Traced(Cell(value), like)

    def _layer_by_layer(self, op: Operator, given: Kwargs) -> tuple[torch.Tensor, ...]:
        """A stack of recurrent layers, with the dropout between them in the open."""
        layers, both, params = given["num_layers"], given["bidirectional"], given["params"]
        size, directions, is_lstm = len(params) // layers, 1 + both, op is aten.lstm.input
        states = []
        with self:
            x = given["input"].transpose(0, 1) if given["batch_first"] else given["input"]
            for i in range(layers):
                if i:
                    x = torch.dropout(x.contiguous(), given["dropout"], True)
                rows = slice(i * directions, (i + 1) * directions)
                hidden = [h[rows] for h in given["hx"]] if is_lstm else given["hx"][rows]
                weights = params[i * size : (i + 1) * size]
                x, *state = op(x, hidden, weights, given["has_biases"], 1, 0.0, True, both, False)
                states.append(state)
            x = x.transpose(0, 1) if given["batch_first"] else x
            return x, *(torch.cat(parts) for parts in zip(*states, strict=True))


def ancestry(cell: Cell) -> list[Cell]:
    """The cell, its parent if it is a view, and so on."""
    cells = [cell]
    while (view := cells[-1].view) is not None:
        cells.append(view.parent)
    return cells


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.dim() > 3 and x.stride(1) == 1 and not x.is_contiguous()


def _sample(
    op: Operator, templates: list[torch.Tensor], args: Args, kwargs: Kwargs, device: torch.device
) -> torch.Tensor:
    blanks = [torch.empty_like(template, device=device) for template in templates]
    if "device" in kwargs:
        kwargs = kwargs | {"device": device}
    return op(*blanks, *map_nested(torch.Tensor, lambda x: x.to(device), args), **kwargs)


def _kept(op: Operator, like: torch.Tensor, p: float, device: torch.device) -> torch.Tensor:
    return op(torch.ones_like(like, device=device), p, True).bool()
