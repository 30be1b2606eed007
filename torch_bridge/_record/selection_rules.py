"""What each operator does to a selection by mask. Any operator without a rule is refused.

Take `(x[m] - 1).softmax(1).mean()`, where `x` has 4 rows and `m` selects two. `x[m]` keeps all 4
rows, with a filler in the other two. The subtraction is elementwise, and the softmax mixes entries
only within a row, so both run on the 4 rows and hand the mask on. The mean reduces the selected
axis: it sums with zeros in the filler's place, and divides by the number of entries selected.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_bridge._graph import (
    DIVISIONS,
    Args,
    Kwargs,
    Range,
    Traced,
    bind,
    find_nested,
    map_nested,
)
from torch_bridge._record.operators import is_composite, is_view
from torch_bridge._record.recorder import Recorder
from torch_bridge._record.selection import Mask, Selection, with_filler
from torch_bridge.ops import MEAN, NONE, batch_sum

aten = torch.ops.aten


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Elementwise, though torch does not tag them so.
_ELEMENTWISE = _names("""
    _to_copy alias detach clone copy fill zero where masked_fill broadcast_tensors expand_as
    type_as dropout native_dropout hardswish hardsigmoid hardtanh relu6 log_sigmoid floor_divide
    zeros_like ones_like full_like empty_like rand_like randn_like bernoulli rsub isin isclose
""")
#: These mix entries only along their `dim` or `dims`.
_ALONG_DIMS = _names("""
    sum nansum mean prod amax amin aminmax max min argmax argmin any all count_nonzero logsumexp
    var std var_mean std_mean norm linalg_vector_norm median nanmedian _softmax _log_softmax cumsum
    cumprod sort topk select slice unbind split split_with_sizes index_select flip gather scatter
    scatter_add cat
""")
#: These mix the first argument's entries only along its last axis.
_ALONG_LAST_AXIS = _names("linear mm mv matmul")
#: What an entry that is not selected must hold for a reduction to ignore it.
_NEUTRAL = {
    **dict.fromkeys(["sum", "nansum", "any", "count_nonzero"], 0.0),
    **dict.fromkeys(["prod", "all"], 1.0),
    **dict.fromkeys(["amax", "max", "logsumexp"], -math.inf),
    **dict.fromkeys(["amin", "min"], math.inf),
}


class SelectingRecorder(Recorder):
    """A recorder that also takes `x[mask]`, as long as it ends in a reduction."""

    def dispatch(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        selections = list(find_nested(Selection, (args, kwargs)))
        if not selections and not _selects(op, args):
            return super().dispatch(op, args, kwargs)
        with self:
            if _selects(op, args):
                return self._select(op, *args)
            if op._schema.is_mutable:
                return self._write_to_selection(op, args, kwargs, selections[0])
            result = _SelectionCall(self, op, args, kwargs, selections).run()
            if result is NotImplemented and is_composite(op):
                result = op.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise selections[0].refusal(f"{op} is applied to it in {self.locate()}")
        return result

    def _select(self, op: OpOverload, x: Traced, where: Any) -> Selection:
        if op is aten.masked_select.default:
            x, where = torch.broadcast_tensors(x, where)
            where = [where]
        axis, mask = _only_mask(where) or (0, where[0])
        if x.shape[axis : axis + mask.dim()] != mask.shape:
            raise IndexError(
                f"A mask of shape {tuple(mask.shape)} does not fit a tensor of shape "
                f"{tuple(x.shape)} at axis {axis}."
            )
        if isinstance(x, Selection) or isinstance(mask, Selection):
            x, mask = _select_again(x, mask, axis)
        padded = x.reshape(*x.shape[:axis], mask.numel(), *x.shape[axis + mask.dim() :])
        return with_filler(padded, Mask.of(mask, self.locate()), axis)

    def _write_to_selection(
        self, op: OpOverload, args: Args, kwargs: Kwargs, first: Selection
    ) -> Tensor:
        """`x[mask] = values` and `selection += values`."""
        target = args[0]
        name = op.overloadpacket.__name__
        if name == "index_put_" and not isinstance(target, Selection):
            return target.copy_(_put(self, first, **bind(op, args, kwargs)))
        pure = getattr(aten, name.removesuffix("_"), None) if name.endswith("_") else None
        if pure is None or torch.Tag.inplace_view in op.tags or not isinstance(target, Selection):
            raise first.refusal(f"{op} writes it in {self.locate()}")
        target.padded.copy_(pure(*args, **kwargs).padded)
        return target


def _only_mask(indices: Sequence[Traced | None]) -> tuple[int, Traced] | None:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and given[0][1].dtype in (torch.bool, torch.uint8) else None


def _selects(op: OpOverload, args: Args) -> bool:
    """Whether this call selects by a mask that is not a constant."""
    if op is aten.masked_select.default:
        mask = args[1]
    elif op is aten.index.Tensor and (found := _only_mask(args[1])):
        mask = found[1]
    else:
        return False
    return isinstance(mask, Selection) or bool(mask.cell.read().sources)


def _select_again(x: Traced, mask: Traced, axis: int) -> tuple[Any, Any]:
    """`x[mask]`, where both are selections already, is one selection by the two masks."""
    if not (
        isinstance(x, Selection)
        and isinstance(mask, Selection)
        and x.mask.lines_up_with(mask.mask)
        and x.axis == axis + mask.axis
    ):
        raise next(find_nested(Selection, [x, mask])).refusal("another mask selects from it")
    return x.padded, mask.filled(False)


def _put(
    recorder: Recorder,
    first: Selection,
    self: Tensor,
    indices: Sequence[Traced | None],
    values: Tensor,
    accumulate: bool,
) -> Tensor:
    if (found := _only_mask(indices)) is None or isinstance(found[1], Selection):
        raise first.refusal(f"it is used as an index or stored by one in {recorder.locate()}")
    old = aten.index(self, indices)
    new = old + values if accumulate else aten.copy(old, values)
    axis, mask = found
    flags = mask.bool().reshape(*mask.shape, *[1] * (self.dim() - axis - mask.dim()))
    return torch.where(flags, new.padded.reshape(self.shape), self)


class _SelectionCall:
    """One call of an operator with selections among its arguments."""

    def __init__(
        self,
        recorder: Recorder,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        selections: list[Selection],
    ) -> None:
        self.recorder, self.op, self.args, self.selections = recorder, op, args, selections
        self.name, self.given = op.overloadpacket.__name__, bind(op, args, kwargs)
        self.x = selections[0]
        self.rank = self.x.meta.dim()

    def run(self) -> Any:
        """The result, or `NotImplemented`."""
        name, x = self.name, self.x
        if name.startswith("new_"):
            return self._on_padded()
        if name == "cat" and self._dims() == {x.axis}:
            return self._concatenate()
        if not all(x.mask.lines_up_with(other.mask) for other in self.selections):
            raise x.refusal("it meets a selection by another mask")
        if name in ("batch_sum", "batch_mean"):
            return _reduce_losses(x, is_mean=name == "batch_mean")
        if "reduction" in self.given:
            return self._loss()
        is_extreme_of_two = name in ("max", "min") and "other" in self.given
        if torch.Tag.pointwise in self.op.tags or name in _ELEMENTWISE or is_extreme_of_two:
            return self._elementwise()
        if name in _ALONG_DIMS:
            return self._reduce() if x.axis in self._dims() else self._along_other_axes()
        if name in ("view", "_unsafe_view", "reshape", "_reshape_alias", "view_as", "reshape_as"):
            if (reshaped := self._reshape()) is NotImplemented:
                raise x.refusal("it is reshaped in a way that depends on that size")
            return reshaped
        axis = self._axis_in_result() if len(self.selections) == 1 else None
        return NotImplemented if axis is None else self._selected(self._on_padded(), axis)

    def _on_padded(self, /, **changed: object) -> Any:
        return self.op(**map_nested(Selection, lambda x: x.padded, self.given | changed))

    def _selected(self, results: Any, axis: int) -> Any:
        wrap: Callable[..., Selection] = Selection if is_view(self.op) else with_filler
        return map_nested(Traced, lambda padded: wrap(padded, self.x.mask, axis), results)

    def _plain_tensors(self) -> list[Traced]:
        return [x for x in find_nested(Traced, self.given) if not isinstance(x, Selection)]

    def _dims(self) -> set[int]:
        dims = self.given.get("dim", self.given.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or range(self.rank)
        return {dim % self.rank for dim in dims}

    def _elementwise(self, **changed: object) -> Any:
        from_end = self.x.axis - self.rank
        plain = [] if self.name == "isin" and self.args[0] is self.x else self._plain_tensors()
        if any(x.axis - x.dim() != from_end for x in self.selections) or any(
            x.dim() >= -from_end and x.size(from_end) != 1 and x.stride(from_end) for x in plain
        ):
            raise self.x.refusal(f"{self.op} combines it with a tensor of another length")
        if self.name in ("type_as", "isin") and self.args[0] is not self.x:
            return self._on_padded() if self.name == "type_as" else NotImplemented
        divisor = self.given.get("other") if self.name in DIVISIONS else None
        changed |= {"other": divisor.filled(1)} if isinstance(divisor, Selection) else {}
        results = self._on_padded(**changed)
        return self._selected(results, next(find_nested(Traced, results)).dim() + from_end)

    def _along_other_axes(self) -> Any:
        axis = self.x.axis
        is_lookup = self.name == "index_select" and self.args[0] is self.x
        if any(x.axis != axis for x in self.selections) or (
            (self._plain_tensors() or self.name == "index_select")
            and not (is_lookup and len(self.selections) == 1)
        ):
            return NotImplemented
        results = self._on_padded()
        if next(find_nested(Traced, results)).dim() < self.rank:
            axis -= sum(dim < axis for dim in self._dims())
        return self._selected(results, axis)

    def _axis_in_result(self) -> int | None:
        """For an operator that only moves the selected axis, or that works on later axes."""
        name, given, axis = self.name, self.given, self.x.axis
        is_first = self.args[0] is self.x
        if name == "permute":
            return [dim % self.rank for dim in given["dims"]].index(axis)
        if name in ("t", "transpose"):
            first, second = given.get("dim0", 0) % self.rank, given.get("dim1", 1) % self.rank
            return {first: second, second: first}.get(axis, axis)
        if name == "unsqueeze":
            return axis + (given["dim"] % (self.rank + 1) <= axis)
        if name == "squeeze" and self.x.meta.size(axis) != 1:
            return axis - sum(dim < axis and self.x.meta.size(dim) == 1 for dim in self._dims())
        if name == "expand" and given["size"][axis - self.rank] in (-1, self.x.meta.size(axis)):
            return axis + len(given["size"]) - self.rank
        if name in _ALONG_LAST_AXIS and is_first and self.args[1].dim() <= 2:
            return axis if axis < self.rank - 1 else None
        if name == "native_layer_norm" and is_first:
            return axis if axis < self.rank - len(given["normalized_shape"]) else None
        if name == "one_hot" or (name == "embedding" and not is_first):
            return axis
        if name == "index" and not is_first and len(given["indices"]) == 1:  # `weights[labels]`
            return axis
        return None

    def _reshape(self) -> Any:
        x, size = self.x, self.args[1]
        if self.args[0] is not x or x.axis:
            return NotImplemented
        if isinstance(size, Tensor):
            if not isinstance(size, Selection) or size.axis:
                return NotImplemented
            size = size.meta.shape
        # The length is unknown to the caller, so a size that stands for it is -1 or comes from us.
        if not size or -1 in size[1:] or (size[0] != -1 and math.prod(size) != x.meta.numel()):
            return NotImplemented
        padded = x.padded.reshape(size)
        if (mask := x.mask.regrouped(len(padded))) is None:
            return NotImplemented
        return Selection(padded, mask, 0)  # type: ignore[arg-type]

    def _concatenate(self) -> Any:
        parts = self.given["tensors"]
        if any(x.axis != self.x.axis for x in self.selections):
            return NotImplemented
        flags = [
            x.mask.flags if isinstance(x, Selection) else x.new_ones(x.size(self.x.axis)).bool()
            for x in parts
        ]
        mask = Mask.of(torch.cat(flags), self.x.mask.site)  # type: ignore[arg-type]
        return Selection(self._on_padded(), mask, self.x.axis)

    def _loss(self) -> Any:
        """The losses of all candidates, reduced over those that are selected."""
        name, given = self.name, self.given
        has_classes = name.startswith(("cross_entropy", "nll_loss", "multi_margin"))
        if has_classes or name in ("multilabel_margin_loss", "cosine_embedding_loss"):
            plain = [x for x in self._plain_tensors() if x is not given.get("weight")]
            if plain or self.rank < 2 or any(x.axis for x in self.selections):
                return NotImplemented
            if "ignore_index" in given and not given["target"].is_floating_point():
                target = given["target"]
                ignored = target.padded.long().masked_fill(~target.flags, given["ignore_index"])
                result = self._on_padded(target=ignored)
                return self._selected(result, 0) if given["reduction"] == NONE else result
            losses = self._selected(self._on_padded(reduction=NONE), 0)
        elif "ctc" in name:
            return NotImplemented
        else:
            losses = self._elementwise(reduction=NONE)
        if given["reduction"] == NONE:
            return losses
        return _reduce_losses(losses, is_mean=given["reduction"] == MEAN)

    def _reduce(self) -> Any:
        """A reduction over the selected axis, and perhaps others."""
        name, given, x = self.name, self.given, self.x
        dims, keepdim = sorted(self._dims()), given.get("keepdim", False)
        if len(self.selections) > 1 or x is not self.args[0]:
            return NotImplemented
        if name in _NEUTRAL and len(self.op._schema.returns) == 1:
            result = self._on_padded(self=x.filled(_nearest(_NEUTRAL[name], x.dtype)))
            if name in ("amax", "amin", "max", "min"):
                message = f"{name}(): the mask selects nothing, so there is no {name[-3:]}imum"
                is_any = x.mask.flags.any().cell.read()  # type: ignore[attr-defined]
                self.recorder.require(Range(is_any, 1, 1, message, RuntimeError))
            return result
        if name in ("norm", "linalg_vector_norm"):
            order = given.get("ord", given.get("p"))
            if order is None or (not isinstance(order, str) and order >= 0):
                return self._on_padded(self=x.filled(0))
        if name in ("median", "nanmedian") and "dim" not in given and x.is_floating_point():
            median = x.filled(math.nan).nanmedian()
            return (
                median.where(~x.filled(0).isnan().any(), math.nan) if name == "median" else median
            )
        if name != "mean" and "correction" not in given:
            return NotImplemented
        count = x.mask.flags.sum() * math.prod(x.meta.size(dim) for dim in dims if dim != x.axis)
        dtype = given.get("dtype") or x.dtype
        wide = x.filled(0).to(torch.promote_types(dtype, torch.float32))
        mean = wide.sum(dims, keepdim=True) / count
        results = [mean if keepdim else mean.squeeze(dims)]
        if name != "mean":
            correction = 1 if given["correction"] is None else given["correction"]
            spread = torch.linalg.vector_norm((wide - mean) * x.flags, 2, dims, keepdim)
            spread = spread / (count.to(spread.dtype) - correction).clamp(min=0).sqrt()
            results.insert(0, spread if name.startswith("std") else spread.square())
        results = [result.to(dtype) for result in results]
        return tuple(results) if name.endswith("_mean") else results[0]


def _reduce_losses(losses: Selection, is_mean: bool) -> Tensor:
    wide = torch.promote_types(losses.dtype, torch.float32)
    total = batch_sum(losses.filled(0).to(wide))
    if is_mean:
        total = total / batch_sum(losses.flags.expand(losses.meta.shape).to(wide))
    return total.to(losses.dtype)


def _nearest(value: float, dtype: torch.dtype) -> bool | float:
    if dtype == torch.bool:
        return value > 0
    if dtype.is_floating_point or dtype.is_complex:
        return value
    limits = torch.iinfo(dtype)
    return int(min(max(value, limits.min), limits.max))
