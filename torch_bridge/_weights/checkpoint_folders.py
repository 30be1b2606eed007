"""Finds the checkpoint at a path: one file, a folder, or shards listed in an index."""

import json
import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from torch_bridge._weights.checkpoint_files import CheckpointError, read_file

MAX_INDEX_BYTES = 100 * 2**20

# In the order that Hugging Face tries them.
_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".pth.tar", ".bin", ".ckpt")


def read_checkpoint(path: Path) -> object:
    """Returns what the checkpoint holds. Shards come back as one mapping."""
    if path.is_dir():
        path = _find_in_folder(path)
    return _read_shards(path) if path.suffix.lower() == ".json" else read_file(path)


def _find_in_folder(folder: Path) -> Path:
    # Hidden files include the "._name" companions that macOS leaves on shared drives.
    files = sorted(p for p in folder.iterdir() if not p.is_dir() and not p.name.startswith("."))
    choices = (
        *([p for p in files if p.name.lower() == name] for name in _STANDARD_NAMES),
        [p for p in files if p.name.lower().endswith(".index.json")],
        [p for p in files if p.name.lower().endswith(_WEIGHT_SUFFIXES)],
    )
    found = next(filter(None, choices), None)
    if found is None:
        raise CheckpointError(
            f"{folder} holds no checkpoint: no file ends in .index.json, "
            f"{', '.join(_WEIGHT_SUFFIXES)}. Pass the file's own path."
        )
    if len(found) > 1:
        raise CheckpointError(
            f"{folder} holds {len(found)} checkpoints, among them {found[0].name} and "
            f"{found[1].name}. Pass the path of one. If they are shards, their index is missing."
        )
    return found[0]


def _read_shards(index: Path) -> dict[str, object]:
    keys_by_shard: dict[str, list[str]] = {}
    for key, name in _read_weight_map(index).items():
        keys_by_shard.setdefault(name, []).append(key)
    paths = {name: _shard_path(index, name) for name in keys_by_shard}

    weights = {}
    for name, keys in keys_by_shard.items():
        shard = read_file(paths[name])
        for key in keys:
            if not isinstance(shard, Mapping) or key not in shard:
                raise CheckpointError(
                    f"{index} places {key!r} in {name}, which does not hold it. "
                    "The index and the shards must come from the same save."
                )
            weights[key] = shard[key]
    return weights


def _read_weight_map(index: Path) -> dict[str, str]:
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise CheckpointError(
            f"{index} is larger than {MAX_INDEX_BYTES >> 20} MiB, the limit for a shard index."
        )
    content = index.read_bytes()
    if not content.strip():
        raise CheckpointError(f"{index} is empty. Copy or download it again.")
    if content.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{index} is a Git LFS pointer. Fetch it with `git lfs pull`.")
    try:
        # Given bytes, `json` detects UTF-16 and byte-order marks.
        parsed = json.loads(content, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{index} is not a valid JSON shard index: {error}. Correct it there (JSON allows no "
            "comments or trailing commas), or download it again."
        ) from error

    weight_map = parsed.get("weight_map") if isinstance(parsed, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(
            f'{index} is not a shard index: it needs a "weight_map" from keys to file names. '
            "Pass the weights file or its folder."
        )
    for key, name in weight_map.items():
        if not isinstance(name, str):
            raise CheckpointError(f"{index} places {key!r} in {name!r}, which is not a file name.")
    return weight_map


def _without_conflicts(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries: dict[str, object] = {}
    for key, value in pairs:
        if key in entries and entries[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        entries[key] = value
    return entries


def _shard_path(index: Path, name: str) -> Path:
    # Judged by the name alone, since the Hugging Face cache links every file to another folder.
    # The Windows rules take both kinds of slash, and drives.
    relative = PureWindowsPath(name)
    if relative.anchor or ".." in relative.parts:
        raise CheckpointError(
            f"{index} names the shard {name!r}, whose path leaves the index's folder. "
            "Put the shard beside the index and give its bare name."
        )
    path = index.parent.joinpath(*relative.parts)
    if not os.path.isfile(path):
        raise CheckpointError(
            f"{index} names the shard {name!r}, which is missing. Copy or download it too."
        )
    return path
