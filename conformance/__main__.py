"""`python -m conformance` checks each model that has no result yet, then writes the table."""

import argparse
import itertools
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from conformance import QUICK_COMPILE, table
from conformance.check import ROUTES
from conformance.worker import all_cases, check_apart

ROOT = Path(__file__).parent.parent


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression, such as timm/resnet")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--again", choices=["misses", "all"], help="repeat earlier results too")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start none after this")
    parser.add_argument("--results", type=Path, default=ROOT / ".results" / "conformance.jsonl")
    parser.add_argument("--table", type=Path, default=ROOT / "docs" / "conformance.md")
    parser.add_argument("--traceback", action="store_true", help="show where each error arose")
    options = parser.parse_args()
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILE)

    cases = all_cases()
    chosen = [case for case in cases if re.search(options.only, case.key)]
    if not chosen:
        parser.error(f"--only {options.only!r} matches no family. They look like {cases[-1].key}.")
    results, began = read(options.results), time.monotonic()
    for route, case in itertools.product(options.routes, chosen):
        status = results.get((case.key, route), {}).get("status")
        if status and options.again != "all" and (status == "pass" or not options.again):
            continue
        if (start := time.monotonic()) - began > options.seconds:
            break
        record = {"key": case.key, "route": route} | check_apart(case.key, route, options.traceback)
        record["seconds"] = round(time.monotonic() - start)
        append(options.results, record)
        print(
            f"{case.key} ({route}): {record['status']} in {record['seconds']} s",
            record.get("reason", ""),
            flush=True,
        )

    results = read(options.results)
    table.write(options.table, cases, results)
    keys = {case.key for case in chosen}
    return int(any(r["status"] == "wrong" for r in results.values() if r["key"] in keys))


def read(path: Path) -> table.Results:
    lines = path.read_text().splitlines() if path.exists() else []
    return {(record["key"], record["route"]): record for record in map(json.loads, lines)}


def append(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


if __name__ == "__main__":
    sys.exit(main())
