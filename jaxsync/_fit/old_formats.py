"""Brings the manifests of earlier formats up to the present one."""

from typing import Any

from jaxsync._changes import Change
from jaxsync._storage import Manifest

#: The generators that format 1 knew by number.
_GENERATORS = {
    "loader 0": "loader.generator",
    "loader 1": "loader.sampler.generator",
    "loader 2": "loader.batch_sampler.sampler.generator",
}
_CHANGES = {
    "filled": Change.GROWN,
    "edited": Change.ALTERED,
    "assigned": Change.ALTERED | Change.ASSIGNED,
    "hidden": Change.ALTERED,
}
_LOST = "filled", "hidden"


def upgraded(manifest: Manifest) -> dict[str, Any]:
    content = manifest.content
    if manifest.format > 2:
        return content
    position = content["position"]
    if manifest.format == 1:
        position = _position_of_format_1(position, content["counters"]["steps"])
    else:
        position |= {"bookmarks": [x and _bookmark_of_format_2(x) for x in position["bookmarks"]]}
    edits = {f"model.{path}": [*x, False] for path, x in content.get("model_edits", {}).items()}
    python = [{"values": edits, "generators": {}}]
    return {"extras": {}} | content | {"position": position, "python": python}


def _position_of_format_1(old: dict[str, Any], steps: int) -> dict[str, Any]:
    batches = 0 if old["epoch_start"] is None else steps - old["epoch_start"]
    number = max(map(len, old["history"].values()), default=0)
    states = [
        {_GENERATORS.get(n, n): x for n, x in own.items()} for own in old["shuffling"] or [{}]
    ]
    return {
        "history": old["history"],
        "batches": batches,
        "averages": old["averages"] if batches else None,
        "early_stop": None,
        "started_from": None,
        "bookmarks": [
            {"epochs": [{"number": number, "generators": x}], "batches": batches} for x in states
        ],
    }


def _bookmark_of_format_2(old: dict[str, Any]) -> dict[str, Any]:
    habits, epochs = old["habits"], [*old["earlier"], old["epoch"]]
    changes = {who: {p: _CHANGES[x] for p, x in habits[who].items()} for who in habits}
    for epoch in epochs:
        del epoch["checksums"]  # of samples, which are not taken any more
        for path, stored in epoch["values"].items():
            stored.append(all(own.get(path) != "assigned" for own in habits.values()))
    for path, (form, *_) in old["epoch"]["values"].items():
        for own in (own for own in changes.values() if form == "order" and path in own):
            own[path] ^= Change.ALTERED | Change.REORDERED
    lost = {p: ["object", x, False] for p, x in habits["by_callbacks"].items() if x in _LOST}
    old["epoch"]["values"] |= lost
    hidden = [path for path, x in habits["by_loader"].items() if x in _LOST and old["earlier"]]
    kept = ("kind", "lengths", "batches", "before_read", "after_step")
    hidden = hidden or ["loader"] * bool(old["earlier"])
    return {name: old[name] for name in kept} | changes | {"epochs": epochs, "hidden": hidden}
