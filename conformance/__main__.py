"""`python -m conformance` checks each model that has no result yet, then writes the table."""

import argparse
import gc
import json
import os
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import jax

from conformance import QUICK_COMPILE, hand_written, hugging_face, table, zoos
from conformance.check import DEVICES, check

ROOT = Path(__file__).parent.parent


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression, such as timm/resnet")
    parser.add_argument("--again", choices=["misses", "all"], help="repeat earlier results too")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start none after this")
    parser.add_argument("--results", type=Path, default=ROOT / ".results" / "conformance.jsonl")
    parser.add_argument("--table", type=Path, default=ROOT / "docs" / "conformance.md")
    parser.add_argument("--traceback", action="store_true", help="show where each error arose")
    options = parser.parse_args()
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILE)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", len(DEVICES))
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.freeze()
    gc.disable()  # tracing makes millions of objects; one collection for each model is enough

    cases = [*hand_written.cases(), *hugging_face.cases(), *zoos.cases()]
    chosen = [case for case in cases if re.search(options.only, case.key)]
    if not chosen:
        parser.error(f"--only {options.only!r} matches no family. They look like {cases[-1].key}.")
    results, began = read(options.results), time.monotonic()
    for case in chosen:
        status = results.get(case.key, {}).get("status")
        if status and options.again != "all" and (status == "pass" or not options.again):
            continue
        if (start := time.monotonic()) - began > options.seconds:
            break
        # If this model takes the process down with it, the next run carries on after it.
        append(options.results, {"key": case.key, "status": "error", "reason": "Did not finish."})
        record = {"key": case.key} | check(case)
        if (error := record.pop("error", None)) and options.traceback:
            traceback.print_exception(error)
        record["seconds"] = round(time.monotonic() - start)
        append(options.results, record)
        print(
            f"{case.key}: {record['status']} in {record['seconds']} s",
            record.get("reason", ""),
            flush=True,
        )
        del error
        jax.clear_caches()
        gc.collect()

    results = read(options.results)
    table.write(options.table, cases, results)
    return int(any(results.get(case.key, {}).get("status") == "wrong" for case in chosen))


def read(path: Path) -> dict[str, dict[str, Any]]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["key"]: record for record in map(json.loads, lines)}


def append(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


if __name__ == "__main__":
    sys.exit(main())
