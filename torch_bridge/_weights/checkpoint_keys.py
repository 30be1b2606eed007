"""Finds a model's weights inside a checkpoint, and pairs their keys with the model's."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge._weights.checkpoint_files import CheckpointError

MAX_DEPTH = 16
MAX_LISTED = 8

#: None for extra state, which may be anything.
Shapes = Mapping[str, tuple[int, ...] | None]

_ARRAYS = (torch.Tensor, jax.Array, np.ndarray, np.generic)
_WRAPPER_NAMES = ("module", "_orig_mod", "model")
_AVERAGED = re.compile(r"(?i:(?<![a-z])(ema|swa|avg|averaged?)(?![a-z]))|(?<=[a-z])(EMA|Ema)")
# Each takes one spelling of a key to another that means the same.
_RESPELLINGS = [
    (re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module)\."), ""),
    (re.compile(r"^(model\.)+"), ""),
    (re.compile(r"parametrizations\.(\w+)\.original0$"), r"\1_g"),
    (re.compile(r"parametrizations\.(\w+)\.original1$"), r"\1_v"),
    (re.compile(r"LayerNorm\.gamma$"), "LayerNorm.weight"),
    (re.compile(r"LayerNorm\.beta$"), "LayerNorm.bias"),
]


@dataclass(frozen=True)
class ExpectedKeys:
    """The keys and shapes that a model can load."""

    shapes: Shapes
    #: Keys that are neither needed nor unexpected.
    ignored: Collection[str]
    #: A last try for a key that matches nothing. None makes it one to ignore.
    translate: Callable[[str], str | None]

    def __contains__(self, key: str) -> bool:
        return key in self.shapes or key in self.ignored

    @cached_property
    def spellings(self) -> dict[str, list[str]]:
        return _by_plain_spelling([*self.shapes, *self.ignored])


@dataclass(frozen=True)
class Match:
    """One state dict in a checkpoint, paired with a model."""

    #: Where it lies, written as indexing: `['trainer']['model']`.
    place: str
    #: Its arrays that the model has a key for, under the model's keys.
    weights: dict[str, Any]
    #: Its other arrays, which a load hook may still know what to do with.
    unexpected: dict[str, Any]
    #: The versions that torch noted for its modules, by their `plain_spelling` with a dot after it.
    metadata: dict[str, Any]


def find_weights(checkpoint: object, wanted: ExpectedKeys, origin: str) -> Match:
    """The state dict in `checkpoint` that fits best, if at all. Errors call the file `origin`."""
    shapes = wanted.shapes
    matches = [_match(place, mapping, wanted) for place, mapping in _state_dicts(checkpoint)]
    if not matches:
        raise CheckpointError(
            f"{origin} holds no state dict: no mapping from names to tensors within {MAX_DEPTH} "
            "levels of nesting. Save `model.state_dict()`, not the module or a bare tensor."
        )
    paired = [match for match in matches if match.weights]
    if not paired:
        return max(matches, key=lambda match: len(match.unexpected))

    def merit(match: Match) -> tuple[int, bool, int, int]:
        fitting = sum(fits(array, shapes[key]) for key, array in match.weights.items())
        is_original = not _AVERAGED.search(match.place)
        return fitting, is_original, len(match.weights), -len(match.unexpected)

    best_merit = max(map(merit, paired))
    best, *rivals = (match for match in paired if merit(match) == best_merit)
    if rivals:
        raise CheckpointError(
            f"{origin} is ambiguous: the candidates {best.place or 'at its top level'} and "
            f"{rivals[0].place} fit the model equally well. Pass the one you want, such as "
            f"`torch.load(path, weights_only=True){rivals[0].place}`."
        )
    return best


def fits(array: Any, shape: tuple[int, ...] | None) -> bool:
    # Like torch, take one value for a scalar: early releases had no 0-d tensors.
    return shape is None or tuple(array.shape) == shape or (tuple(array.shape), shape) == ((1,), ())


def _state_dicts(checkpoint: object) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields each mapping that has arrays, with its place."""
    visits: Counter[int] = Counter()

    def walk(node: Any, place: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        visits[id(node)] += 1
        # Two visits show that a shared state dict is ambiguous; more could take exponential time.
        if id(node) in parents or visits[id(node)] > 2 or len(parents) > MAX_DEPTH:
            return
        items = list(node.items() if isinstance(node, Mapping) else enumerate(node))
        if any(_is_state(key, value) for key, value in items):
            yield place, node
        for key, child in items:
            if isinstance(child, Mapping | list | tuple):
                yield from walk(child, f"{place}[{key!r}]", (*parents, id(node)))

    if isinstance(checkpoint, Mapping | list | tuple):
        yield from walk(checkpoint, "", ())


def _is_state(key: object, value: object) -> bool:
    """An epoch number beside the weights is none, and so is not unexpected."""
    return isinstance(key, str) and (isinstance(value, _ARRAYS) or key.endswith("_extra_state"))


def _match(place: str, mapping: Mapping[str, Any], wanted: ExpectedKeys) -> Match:
    """Linear in `mapping`, not in the model: an optimizer's state is many small mappings."""
    arrays = {key: value for key, value in mapping.items() if _is_state(key, value)}
    # One prefix for all comes first, because a model's own keys can start with "model." too.
    prefix = _common_prefix(arrays, wanted.shapes)
    exact = (key for key in arrays if key.startswith(prefix) and key[len(prefix) :] in wanted)
    spare = dict(arrays)
    found = {key[len(prefix) :]: spare.pop(key) for key in exact}

    for spelling, keys in _by_plain_spelling(spare).items():
        names = [name for name in wanted.spellings.get(spelling, ()) if name not in found]
        if len(keys) == len(names) == 1:
            found[names[0]] = spare.pop(keys[0])

    unexpected = {}
    for key, array in spare.items():
        if (name := wanted.translate(key.removeprefix(prefix))) is None:
            continue
        if name in wanted and name not in found:
            found[name] = array
        else:
            unexpected[key.removeprefix(prefix)] = array
    metadata = getattr(mapping, "_metadata", {})
    versions = {plain_spelling(f"{path}." if path else ""): x for path, x in metadata.items()}
    weights = {name: found[name] for name in found if name in wanted.shapes}
    return Match(place, weights, unexpected, versions)


def _common_prefix(keys: Collection[str], shapes: Shapes) -> str:
    """The run of wrapper names that leaves the most keys of the model; the shortest on a tie."""
    hits = Counter({"": 0})
    for key in keys:
        parts = key.split(".", MAX_DEPTH)
        for count, part in enumerate(parts):
            prefix = "".join(f"{name}." for name in parts[:count])
            hits[prefix] += key.removeprefix(prefix) in shapes
            if part not in _WRAPPER_NAMES:
                break

    def merit(prefix: str) -> tuple[int, int]:
        """If no key matches, as before a load hook renames them, all that they share goes."""
        is_shared = not hits[prefix] and all(key.startswith(prefix) for key in keys)
        return hits[prefix], prefix.count(".") * (1 if is_shared else -1)

    best, *others = sorted(hits, key=merit, reverse=True)
    if others and merit(others[0]) == merit(best):
        rival = others[0]
        # Two prefixes may also divide one state dict between them.
        if any(best + key in keys and rival + key in keys for key in shapes):
            raise CheckpointError(
                f"The checkpoint is ambiguous: its keys under {best!r} and under {rival!r} fit "
                f"the model equally well. Choose with `rename={{'': {best[:-1]!r}}}`."
            )
    return best


def _by_plain_spelling(keys: Collection[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(plain_spelling(key), []).append(key)
    return groups


def plain_spelling(key: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        key = pattern.sub(replacement, key)
    return key


def list_keys(keys: Collection[str]) -> str:
    shown = ", ".join(repr(key) for key in list(keys)[:MAX_LISTED]) or "no keys"
    return shown if len(keys) <= MAX_LISTED else f"{shown} and {len(keys) - MAX_LISTED} more"


def rename_hint(missing: Collection[str], unexpected: Collection[str]) -> str:
    """Suggests the `rename` that would pair these keys, if one prefix is all that parts them."""

    def prefixes(long: Collection[str], short: set[str]) -> Counter[str]:
        cuts = ((key, dot.start()) for key in long for dot in re.finditer(r"\.", key))
        return Counter(key[:at] for key, at in cuts if key[at + 1 :] in short)

    for prefix, _ in prefixes(unexpected, set(missing)).most_common(1):
        return f"If the model is the checkpoint's {prefix!r}, pass `rename={{'': {prefix!r}}}`."
    for prefix, _ in prefixes(missing, set(unexpected)).most_common(1):
        return f"If the checkpoint is the model's {prefix!r}, pass `rename={{{prefix!r}: ''}}`."
    return "If only the names differ, pass `rename={model_name: checkpoint_name}`."
