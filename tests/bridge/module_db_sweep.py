"""Checks every sample of every module in torch's `module_db`, in float64, training and eval.

    python tests/bridge/module_db_sweep.py [NAME ...] [--samples N] [--seconds S] [--retry]

Results are saved as they come, so a later run goes on where this one stopped. It exits with 1 if
a module runs but is wrong, or if fewer than 95% pass.
"""

import argparse
import functools
import json
import random
import sys
import time
import warnings
from pathlib import Path

import jax
import torch
from torch.utils import _pytree

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

from bridge.nn_harness import assert_matches_torch, constant

TARGET = 0.95


@functools.cache
def modules():
    """Imported late, because the import switches Hypothesis to a profile of torch's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_modules import module_db
    return {info.name.removeprefix("nn."): info for info in module_db}


def samples(name, limit=None):
    """Yields a label and a check for each sample. Dropout is off, as its values cannot agree."""
    info = modules()[name]
    for training in (True, False) if info.train_and_eval_differ else (True,):
        torch.manual_seed(0)
        made = info.module_inputs_func(
            info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
        )
        inputs = list(enumerate(made))
        shuffled = random.Random(0).sample(inputs, len(inputs))
        for index, sample in shuffled[:limit]:
            if sample.forward_input is not None:
                label = f"{'train' if training else 'eval'} {index} {sample.desc}".strip()
                yield label, lambda s=sample, t=training: _check(info, s, t)


def _check(info, sample, training):
    torch.manual_seed(0)
    options = sample.constructor_input
    module = info.module_cls(*options.args, **options.kwargs).double().train(training)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
        elif isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = 0.0
    args, kwargs = _pytree.tree_map_only(
        torch.Tensor,
        lambda x: x if x.requires_grad else constant(x),
        (sample.forward_input.args, sample.forward_input.kwargs),
    )
    if info.is_lazy:
        module(*args, **kwargs)  # its weights have no shape until it has run
    assert_matches_torch(module, *args, **kwargs)


def _outcome(check):
    try:
        check()
    except AssertionError as error:
        return "wrong: " + " ".join(str(error).split())[:300]
    except Exception as error:
        return f"raises {type(error).__name__}: " + " ".join(str(error).split())[:300]
    return "ok"


def _report(results, names):
    misses = {
        name: {label: text for label, text in results[name].items() if text != "ok"}
        for name in names
    }
    for name, missed in misses.items():
        for text, label in list({text: label for label, text in missed.items()}.items())[:3]:
            print(f"{name} ({len(missed)} of {len(results[name])} samples), {label}: {text}")
    passed = sum(not missed for missed in misses.values())
    wrong = sum(any(t.startswith("wrong") for t in missed.values()) for missed in misses.values())
    count = sum(len(results[name]) for name in names)
    print(f"{passed} of {len(names)} modules pass ({count} samples); {wrong} run but are wrong.")
    return not wrong and passed >= TARGET * len(names)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="such as Conv2d; default: all")
    parser.add_argument("--results", type=Path, default=Path(".results/module_db.json"))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--samples", type=int, help="at most this many per module and mode")
    parser.add_argument("--retry", action="store_true", help="run the missed samples again")
    options = parser.parse_args()
    if unknown := set(options.names) - set(modules()):
        parser.error(f"module_db has no {', '.join(sorted(unknown))}")
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")

    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    deadline, finished = time.monotonic() + options.seconds, []
    for name in options.names or modules():
        known = results.setdefault(name, {})
        for label, check in samples(name, options.samples):
            if time.monotonic() > deadline:
                _report(results, finished)
                sys.exit(f"Stopped in {name}. Run this again to go on.")
            if label not in known or (options.retry and known[label] != "ok"):
                known[label] = _outcome(check)
                draft = options.results.with_suffix(".tmp")
                draft.write_text(json.dumps(results, indent=1))
                draft.replace(options.results)
        finished.append(name)
        jax.clear_caches()
    sys.exit(not _report(results, finished))


if __name__ == "__main__":
    main()
