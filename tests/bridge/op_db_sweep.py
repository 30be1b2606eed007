"""Checks the bridge against every operator in torch's own test database.

    python tests/bridge/op_db_sweep.py [--dtypes float64 int64] [--only PATTERN] [--seconds 600]

Results are appended to a file, so a run resumes where the last one stopped.
"""

import argparse
import collections
import functools
import itertools
import json
import re
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import jax
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from bridge.op_harness import Call, differences, in_float64, run_in_jax, run_in_torch

import torch_bridge

#: float64 and complex128 run with JAX's 64-bit types on, and the others with them off.
DTYPES = ("float64", "int64", "float32", "bool", "complex128", "bfloat16")
STATUSES = ("equal", "partly refused", "refused", "crashed", "wrong")

_UNINITIALIZED = re.compile(r"(new_)?empty.*|resize_|resize_as_")
#: Torch does not define which of several equal values these pick, so they get distinct ones.
_BREAK_TIES_FREELY = {"kthvalue", "topk", "median", "nanmedian"}
#: Their samples are too long to be free of ties in bfloat16, and any tie may get the gradient.
_UNSTABLE_SORTS = {"mode", "msort"}
#: Torch's own gradient fails torch's finite-difference test, so only values are compared.
_FAULTY_GRADIENT = {"as_strided_scatter"}


def _without_signs(result):
    return [part.abs() for part in result]


#: Results that are defined only up to a choice, reduced to what is not a choice.
_INVARIANTS = {
    "native_layer_norm": lambda r: [part.to(r[0].dtype) for part in r],  # Dtypes vary by device.
    "mode": lambda result: result.values,
    "linalg.eigh": _without_signs,
    "linalg.svd": lambda r: _without_signs(_thin(r.U, r.S, r.Vh.mT)),
    "svd": lambda r: _without_signs(_thin(*r)),
}


def _thin(u, s, v):
    return u[..., : s.shape[-1]], s, v[..., : s.shape[-1]]


@functools.cache
def operators():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.full_name: op for op in op_db}


def _unseeded():
    """Stops the database from reseeding torch inside a call, which hides that it is random."""
    return mock.patch(
        "torch.testing._internal.common_methods_invocations.wrapper_set_seed",
        lambda op, *args, **kwargs: op(*args, **kwargs),
    )


def _cases(op, dtype, count):
    """Up to `count` calls, spread over the operator's samples, with what torch gives.

    The first is also made in place, and with every optional argument at its default.
    """
    invariant = _INVARIANTS.get(op.name, lambda result: result)

    def function(x, args, kwargs):
        if op.gradcheck_wrapper.__name__ == "gradcheck_wrapper_hermitian_input":
            x = (x + x.mH) / 2  # Off such matrices, the gradient has no meaning.
        return invariant(op.op(x, *args, **kwargs))

    def in_place(x, args, kwargs):
        return op.inplace_variant(x.clone(), *args, **kwargs)

    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 500))
    # The golden ratio does not fall into step with the nested loops that make the samples.
    order = sorted(range(len(samples)), key=lambda i: (i + 1) * 0.6180339887 % 1)
    cases = []
    for number in order:
        sample = samples[number]
        if op.name in _BREAK_TIES_FREELY and dtype in (torch.int64, torch.bfloat16):
            count_up = torch.randperm(sample.input.numel()) - sample.input.numel() // 2
            sample.input = count_up.reshape(sample.input.shape).to(dtype)
        args, kwargs = tuple(sample.args), sample.kwargs
        if not (case := _case(op, dtype, function, (sample.input, args, kwargs))):
            continue
        cases.append((number, *case))
        if len(cases) == count:
            break
    for number, *_ in cases[:1]:
        # Torch drops an argument that equals its default, so leaving it out is the same call.
        x, args, kwargs = samples[number].input, tuple(samples[number].args), samples[number].kwargs
        tensors = tuple(itertools.takewhile(torch.is_tensor, args))
        variants = [(function, tensors, {})] if kwargs or len(tensors) < len(args) else []
        if op.inplace_variant and torch.is_tensor(x) and op.name not in _INVARIANTS:
            variants += [(in_place, args, kwargs), *((in_place, *x[1:]) for x in variants)]
        for variant, *arguments in variants:
            if case := _case(op, dtype, variant, (x, *arguments), (Exception,)):
                cases.append((f"{number}, {variant.__name__} with {len(arguments[0])} args", *case))
    return cases


def _case(op, dtype, function, args, failures=(RuntimeError,)):
    """The call and what torch gives, or None for sparse inputs and a call that torch refuses."""
    try:
        call = Call(function, args)
        state = torch.get_rng_state()
        outputs = call.run(call.tensors)
    except failures:
        return None
    is_random = not torch.equal(state, torch.get_rng_state())
    call.has_values = not (is_random or _UNINITIALIZED.fullmatch(op.name))
    call.has_gradients = op.name not in _FAULTY_GRADIENT and (
        dtype != torch.bfloat16 or op.name not in _UNSTABLE_SORTS
    )
    if outputs and all(x.layout == torch.strided for x in call.tensors + outputs):
        return call, run_in_torch(call)
    return None


def _is_refusal(error):
    if isinstance(error, torch_bridge.UnsupportedOpError | torch_bridge.CaptureError):
        return True
    return bool(re.search("JAX has no dtype for|does not fit.*jax_enable_x64", str(error)))


def _check(cases):
    """A status and a reason for each case. They run together unless one of them raises."""
    numbers, calls, expected = zip(*cases, strict=True)
    try:
        results = run_in_jax(calls, expected)
    except Exception as error:
        if len(cases) > 1:
            return [outcome for case in cases for outcome in _check([case])]
        status = "refused" if _is_refusal(error) else "crashed"
        return [(status, f"sample {numbers[0]}: {type(error).__name__}: {str(error)[:400]}")]
    return [_judge(*case, result) for case, result in zip(cases, results, strict=True)]


def _judge(number, call, expected, result):
    faults = differences(call, expected, *result)
    if faults and not jax.config.jax_enable_x64:
        reference, torchs_errors = in_float64(call, expected)
        faults = differences(call, reference, *result, torchs_errors)
    return "wrong" if faults else "equal", f"sample {number}: {'; '.join(faults)}"


def check_operator(name, dtype_name, samples):
    """The operator's status and the reason for it, or None if torch has no dense sample."""
    op, dtype = operators()[name], getattr(torch, dtype_name)
    if dtype not in op.supported_dtypes("cpu") or name.startswith("jiterator"):  # CUDA only
        return None
    with (
        warnings.catch_warnings(),
        _unseeded(),
        jax.enable_x64(dtype_name in ("float64", "complex128")),
    ):
        warnings.simplefilter("ignore")
        cases = _cases(op, dtype, samples)
        if not cases:
            return None
        outcomes = _check(cases)
    status, reason = max(outcomes, key=lambda outcome: STATUSES.index(outcome[0]))
    if status == "refused" and any(other == "equal" for other, _ in outcomes):
        status = "partly refused"
    return status, "" if status == "equal" else reason


def _load(path):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return {(row["dtype"], row["name"]): row for row in rows}


def _summarize(results):
    print("| dtype | operators |", " | ".join(STATUSES), "|")
    for dtype in DTYPES:
        counts = collections.Counter(r["status"] for r in results.values() if r["dtype"] == dtype)
        row = [counts[status] for status in STATUSES]
        print(f"| {dtype} | {sum(row)} |", " | ".join(map(str, row)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--only", default=".*", help="a regular expression for operator names")
    parser.add_argument("--samples", type=int, default=4, help="samples per operator and dtype")
    parser.add_argument("--redo", nargs="+", default=[], choices=STATUSES, help="run these again")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--results", type=Path, default=Path(".results/op_db.jsonl"))
    options = parser.parse_args()

    deadline = time.monotonic() + options.seconds
    torch.set_num_threads(1)
    results = _load(options.results)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    pending = [
        (dtype, name)
        for dtype in options.dtypes
        for name in operators()
        if re.fullmatch(options.only, name)
        and ((dtype, name) not in results or results[dtype, name]["status"] in options.redo)
    ]
    while pending and time.monotonic() < deadline:
        dtype, name = pending.pop(0)
        status, reason = check_operator(name, dtype, options.samples) or ("no sample", "")
        results[dtype, name] = {"dtype": dtype, "name": name, "status": status, "reason": reason}
        with options.results.open("a") as file:
            print(json.dumps(results[dtype, name]), file=file)
        if reason:
            print(f"{name} ({dtype}) {status}, {' '.join(reason.split())}", flush=True)
    _summarize(results)
    if pending:
        print(f"{len(pending)} checks are left; run again to continue.")
    return any(row["status"] in ("crashed", "wrong") for row in results.values())


if __name__ == "__main__":
    sys.exit(main())
