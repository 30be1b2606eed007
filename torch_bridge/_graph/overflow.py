"""Warns where int64 arithmetic may leave the 32 bits that JAX gives it without x64.

Compiled code cannot raise, so the graph is checked beforehand, by bounding the magnitude of each
integer. Outside any trace the bounds start from the actual inputs. Inside one the inputs are
unknown, and are taken to be ids or labels of up to `_ASSUMED`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch

from jaxsync.extend import warn_user
from torch_bridge._graph.graph import Call, Value, calls_behind, find_nested

_LIMIT = 2.0**31
_ASSUMED = 2.0**16

_SUMS = {"add", "sub", "rsub"}
_PRODUCTS = {"mul", "lcm"}
_TOTALS = {"sum", "cumsum", "nansum"}
_CONTRACTIONS = {"mm", "bmm", "mv", "dot", "matmul", "linear"}
_SHIFTS = {"__lshift__", "bitwise_left_shift"}
_GROWING = {*_SUMS, *_PRODUCTS, *_TOTALS, *_CONTRACTIONS, *_SHIFTS}
_GROWING |= {"pow", "prod", "cumprod", "_to_copy"}
#: Through these, a float's bound is followed to where it is cast to an integer.
_FLOAT_STEPS = {*_SUMS, "mul", "div", "_to_copy", "floor", "ceil", "round", "trunc", "abs", "neg"}
_POSITIONS = {"argmax", "argmin", "argsort", "count_nonzero", "searchsorted", "bucketize"}


class _Bound(NamedTuple):
    size: float
    is_assumed: bool = False


class OverflowCheck:
    def __init__(self, calls: Sequence[Call], inputs: Sequence[Value]) -> None:
        self._inputs = inputs
        self._watched = {
            call
            for call in calls
            if _name(call) in _GROWING and getattr(call.results, "dtype", None) == torch.int64
        }
        given = set(inputs)
        self._calls = calls_behind(
            [call.results for call in self._watched], lambda x: x in given or _is_opaque(x)
        )
        self._read = {x for call in self._calls for x in call.inputs}

    def run(self, arrays: Sequence[jax.Array | None]) -> None:
        """Warns once."""
        if not self._calls or jax.enable_x64.value:
            return
        bounds = {
            value: _measured(array)
            for value, array in zip(self._inputs, arrays, strict=True)
            if value in self._read and array is not None and not isinstance(array, jax.core.Tracer)
        }
        for call in self._calls:
            bound = _result_bound(call, bounds)
            if call in self._watched and bound.size >= _LIMIT:
                self._calls = []
                assuming = f", for inputs up to {_ASSUMED:,.0f}" if bound.is_assumed else ""
                warn_user(
                    f"{call.origin} in {call.place} may reach {bound.size:.3g}{assuming}. Torch "
                    "computes that in int64, but JAX wraps around beyond 2.1e+09. Turn on 64-bit "
                    'types with `jax.config.update("jax_enable_x64", True)`.',
                    RuntimeWarning,
                )
                return
            for value in find_nested(Value, call.results):
                bounds[value] = bound._replace(size=min(bound.size, _largest(value.dtype)))


def _name(call: Call) -> str:
    return call.op.__name__.partition(".")[0]


def _is_opaque(value: Value) -> bool:
    """Whether the value's bound does not follow from what it is computed of."""
    if value.call is None or value.dtype == torch.bool:
        return True
    is_view = getattr(value.call.op, "is_view", False)
    return value.dtype.is_floating_point and not (is_view or _name(value.call) in _FLOAT_STEPS)


def _largest(dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return 1
    return math.inf if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max


def _measured(array: jax.Array) -> _Bound:
    sizes = np.abs(np.asarray(array).astype(np.complex128 if array.dtype.kind == "c" else float))
    return _Bound(float(sizes.max(initial=0, where=np.isfinite(sizes))))


def _bound(operand: object, bounds: Mapping[Value, _Bound]) -> _Bound:
    if not isinstance(operand, Value):
        return _Bound(abs(operand) if isinstance(operand, int | float) else 0)
    if operand in bounds:
        return bounds[operand]
    if operand.constant is not None:
        return _Bound(
            float(operand.constant.double().abs().max()) if operand.constant.numel() else 0
        )
    largest = _largest(operand.dtype)
    if largest == math.inf:
        return _Bound(1, True)
    return _Bound(largest) if largest < _ASSUMED else _Bound(_ASSUMED, True)


def _result_bound(call: Call, bounds: Mapping[Value, _Bound]) -> _Bound:
    name, args = _name(call), call.args
    first, second = (_bound(x, bounds) for x in (*args, None, None)[:2])
    is_assumed = first.is_assumed or second.is_assumed
    if name in _SUMS:
        return _Bound(first.size + second.size * abs(call.kwargs.get("alpha", 1)), is_assumed)
    if name in _PRODUCTS | _CONTRACTIONS:
        if first.is_assumed and second.is_assumed and args[0] is not args[1]:
            return max(first, second)  # one of two unknown factors is nearly always a mask
        terms = args[0].shape[-1] if name in _CONTRACTIONS and not is_assumed else 1
        return _Bound(first.size * second.size * terms, is_assumed)
    if name in _SHIFTS | {"pow"}:
        if second.is_assumed:
            return _Bound(first.size, True)
        power = _power(2 if name in _SHIFTS else first.size, second.size)
        return _Bound(power * (first.size if name in _SHIFTS else 1), is_assumed)
    if name in _TOTALS | {"prod", "cumprod"}:
        shape, result = args[0].shape, call.results.shape
        count = math.prod(shape) // max(math.prod(result), 1)
        count = shape[args[1]] if name.startswith("cum") and shape else count
        if first.is_assumed:
            return first
        return _Bound(first.size * count if name in _TOTALS else _power(first.size, count))
    if name in ("remainder", "fmod", "bitwise_and", "__and__"):
        return min(first, second)
    if name in ("div", "floor_divide") and isinstance(args[1], int | float) and args[1]:
        return first._replace(size=first.size / second.size)
    if name in ("__rshift__", "bitwise_right_shift") and isinstance(args[1], int):
        return first._replace(size=first.size / 2 ** args[1])
    if name in ("clamp", "hardtanh") and len(args) == 3 and None not in args[1:]:
        return min(first, max(second, _bound(args[2], bounds)))
    if name in ("arange", "randint", "randperm"):
        return max(first, second)
    if name in ("full", "full_like", "fill", "scalar_tensor"):
        return first if name == "scalar_tensor" else second
    if name.startswith(("ones", "zeros", "new_ones", "new_zeros", "one_hot", "sign")):
        return _Bound(1)
    if name in ("index", "index_select", "gather", "embedding", "_to_copy", "div", "floor_divide"):
        return first
    if name in _POSITIONS or (call.inputs and _is_float_beside_indices(call)):
        return _Bound(max(call.inputs[0].shape, default=1))
    return max((_bound(value, bounds) for value in call.inputs), default=_Bound(1))


def _is_float_beside_indices(call: Call) -> bool:
    return call.inputs[0].dtype.is_floating_point and not isinstance(call.results, Value)


def _power(base: float, exponent: float) -> float:
    return 2 ** min(math.log2(base) * exponent, 1000) if base > 1 else 1
