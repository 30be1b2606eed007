"""Writes the results into the documentation, below its introduction."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from conformance.case import Case

MARKER = "<!-- `python -m conformance` writes everything below this line. -->"
_TITLES = {"named": "Named models", "torchvision": "torchvision", "timm": "timm"}
_STATUSES = ("pass", "wrong", "error", "not run")


def write(path: Path, cases: list[Case], results: dict[str, dict[str, Any]]) -> None:
    introduction = path.read_text().partition(MARKER)[0] if path.exists() else ""
    summary = [
        "## Results",
        "",
        "| Group | Families | Pass | Wrong | Error | Not run |",
        "|---" * 6 + "|",
    ]
    tables = []
    for group, title in _TITLES.items():
        records = {
            case.family: results.get(case.key, {"status": "not run"})
            for case in cases
            if case.group == group
        }
        counts = Counter(record["status"] for record in records.values())
        summary.append(_row(title, len(records), *(counts[status] for status in _STATUSES)))
        header = _row("Family", "Model", "Input", "Result", "Largest error", "Notes")
        tables += ["", f"### {title}", "", header, "|---" * 6 + "|"]
        tables += [_record_row(family, record) for family, record in records.items()]
    path.write_text("\n".join([introduction + MARKER, "", *summary, *tables, ""]))


def _record_row(family: str, record: dict[str, Any]) -> str:
    errors = [error for _, error in record.get("errors", {}).values()]
    reason = re.sub(r"\S*site-packages/", "(", " ".join(record.get("reason", "").split()))
    notes = [
        reason.partition(". ")[0].replace("|", "/"),
        record.get("note"),
        record.get("random") and "random",
        record.get("float32") and "partly float32",
    ]
    return _row(
        family,
        record.get("model", ""),
        "x".join(map(str, record.get("input", []))),
        record["status"],
        f"{max(errors):.0e}" if errors else "",
        "; ".join(filter(None, notes)),
    )


def _row(*cells: Any) -> str:
    return f"| {' | '.join(map(str, cells))} |"
