"""Writes the results into the documentation, below its introduction."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from conformance.case import Case
from conformance.check import ROUTES

MARKER = "<!-- `python -m conformance` writes everything below this line. -->"
_TITLES = {"named": "Named models", "torchvision": "torchvision", "timm": "timm"}
_STATUSES = ("pass", "wrong", "error", "not run")

#: The record of each case's key and route.
Results = dict[tuple[str, str], dict[str, Any]]


def write(path: Path, cases: list[Case], results: Results) -> None:
    introduction = path.read_text().partition(MARKER)[0] if path.exists() else ""
    summary = _header("Group", "Route", "Families", "Pass", "Wrong", "Error", "Not run", "Spread")
    tables = []
    for group, title in _TITLES.items():
        records = {
            case.family: [results.get((case.key, r), {"status": "not run"}) for r in ROUTES]
            for case in cases
            if case.group == group
        }
        for route, own in zip(ROUTES, zip(*records.values(), strict=True), strict=True):
            counts = Counter(record["status"] for record in own)
            figures = *(counts[status] for status in _STATUSES), sum(map(_is_spread, own))
            summary.append(_row(title, route, len(own), *figures))
        header = _header("Family", "Model", "Input", "Converted", "Repeated", "Wrapped", "Notes")
        tables += ["", f"### {title}", "", *header]
        tables += [_record_row(family, *both) for family, both in records.items()]
    path.write_text("\n".join([introduction + MARKER, "", "## Results", "", *summary, *tables, ""]))


def _is_spread(record: dict[str, Any]) -> bool:
    return record.get("repeated", 1) < 0.1 or record.get("fallback") == ""


def _record_row(family: str, converted: dict[str, Any], wrapped: dict[str, Any]) -> str:
    record = wrapped | converted
    reason = re.sub(r"\S*site-packages/", "(", " ".join(record.get("reason", "").split()))
    notes = [
        reason.partition(". ")[0].replace("|", "/"),
        record.get("note"),
        record.get("random") and "random",
        record.get("float32") and "partly float32",
        record.get("fallback") and "wrapped: " + record["fallback"].partition("\n")[0],
    ]
    return _row(
        family,
        record.get("model", ""),
        "x".join(map(str, record.get("input", []))),
        _result(converted),
        f"{record['repeated']:.0%}" if "repeated" in record else "",
        _result(wrapped),
        "; ".join(filter(None, notes)),
    )


def _result(record: dict[str, Any]) -> str:
    errors = [error for _, error in record.get("errors", {}).values()]
    return record["status"] + (f", {max(errors):.0e}" if errors else "")


def _header(*titles: str) -> list[str]:
    return [_row(*titles), "|---" * len(titles) + "|"]


def _row(*cells: Any) -> str:
    return f"| {' | '.join(map(str, cells))} |"
