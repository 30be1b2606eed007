"""Spares a torch loss that runs at every step the Python of its model.

    lam = np.random.beta(0.4, 0.4)
    logits = model(lam * x + (1 - lam) * x.flip(0))

The first time, `model(...)` runs as it is. The second time it runs under a watch of its own, and if
it only computes results and updates weights, its operator calls are kept. From then on they are
added to the loss's graph, on the new arguments. That is the very graph that `forward` would make,
so gradients, draws and checks come out the same. In any doubt `forward` runs.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import _has_any_global_hook
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import _disable_current_modes

from jaxsync.extend import Flat, unwatched
from torch_bridge._base import autocast_policy, flatten, jax_dtype
from torch_bridge._capture import TorchWatch, Trial
from torch_bridge._graph import Call, Cell, Range, Traced, Value, as_key, calls_behind, gradient
from torch_bridge._record import Recorder, autocast_state, torch_settings
from torch_bridge._state import Replica, fingerprint

_PLAIN = type(None), bool, int, float, str, torch.dtype, torch.device


class _Kept(NamedTuple):
    watch: TorchWatch
    #: The values of the weights and the arguments, and after the call those of the results too.
    before: list[Value]
    after: list[Value]
    calls: list[Call]
    ranges: dict[Range, None]
    result: Flat
    next_draw: int


@dataclass
class RepeatedCalls:
    """Stands in for `Module._call_impl`, during a run that begins on a fresh replica."""

    recorder: Recorder
    replica: Replica
    trial: Trial
    new_watch: Callable[[], TorchWatch]

    def __call__(self, original: Callable[..., Any], module: Any, /, *args: Any, **kw: Any) -> Any:
        recorder, flat = self.recorder, self.replica.flat
        run = functools.partial(original, module, *args, **kw)
        root = next((i for i in flat.roots if self.replica.modules[i] is module), None)
        if root is None or _is_intercepted():
            return run()
        with _aside():
            key, tensors = self._read((args, kw))
            if key is not None:
                known = flat.nodes[root]._origin.captures
                before = [tensor.cell.read() for tensor in tensors]
                kinds = tuple((x.sources, x.device, x.call is None) for x in before)
                name = root, self._next_draw(), key, kinds, flat.key()
                if (kept := known.get(name)) and not kept.watch.reason_to_rerun():
                    return self._repeat(kept, tensors, before)
                known[name] = False
        if key is None or kept is None:
            return run()

        with _aside():
            watch, uses = self.new_watch(), recorder.graph.uses(before)
            self.trial.is_unchanged(watch)
        earlier, recorder.ranges = recorder.ranges, {}
        try:
            with watch:
                result = run()
        finally:
            ranges, recorder.ranges = recorder.ranges, earlier | recorder.ranges
            watch.clear_caches()
        with _aside(), contextlib.suppress(ValueError):  # a result with a cycle
            # An argument that `forward` also computes for itself could not be told from that.
            is_pure = not (recorder.failure or watch.reason_to_rerun())
            if is_pure and uses == recorder.graph.uses(before) and self._read((args, kw))[0] == key:
                known[name] = self._keep(watch, tensors, before, ranges, flatten(result, "result"))
        return result

    def _read(self, arguments: object) -> tuple[Hashable, list[Traced]]:
        """All that the call depends on but its watch (None if in doubt), and its inputs."""
        leaves, _, structure = flatten(arguments, "args")
        given = [leaf for leaf in leaves if type(leaf) not in _PLAIN]
        tensors = [*self.replica.tensors, *given]
        if not (all(map(_is_bare, given)) and _are_apart(tensors) and self.trial.is_unchanged()):
            return None, tensors
        values = [tensor.cell.read() for tensor in tensors]
        # Capture looks into constants, and into the way in which a mask was made.
        if len(set(values)) < len(values) or not all(
            x.sources and not (x.call and x.dtype in (torch.bool, torch.uint8)) for x in values
        ):
            return None, tensors
        key = (
            structure,
            fingerprint([leaf if type(leaf) in _PLAIN else Traced for leaf in leaves]),
            tuple((as_key(x.meta), x.requires_grad) for x in tensors),
            (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_state()),
            (torch_settings(), jax_dtype(torch.int64), autocast_policy()),
            self.recorder.graph.checkpoints,
        )
        return key, tensors

    def _keep(
        self,
        watch: TorchWatch,
        tensors: list[Traced],
        before: list[Value],
        ranges: dict[Range, None],
        result: Flat,
    ) -> _Kept | bool:
        made = [leaf for leaf in result.leaves if type(leaf) not in _PLAIN]
        is_bare = all(_is_bare(x) and not x.requires_grad for x in made)
        if not (is_bare and _are_apart([*tensors, *made])):
            return False
        after, weights = [x.cell.read() for x in (*tensors, *made)], len(self.replica.tensors)
        wanted, inputs = [*after, *(allowed.x for allowed in ranges)], set(before)
        calls = calls_behind(wanted, inputs.__contains__)
        read = {*wanted, *(x for call in calls for x in call.inputs)} - inputs
        if (
            after[weights : len(before)] != before[weights:]
            or any(x.call is None and x.constant is None for x in read)
            or any(call.op is gradient for call in calls)
        ):
            return False
        leaves = [leaf if type(leaf) in _PLAIN else leaf.meta for leaf in result.leaves]
        result = result._replace(leaves=leaves)
        return _Kept(watch, before, after, calls, ranges, result, self._next_draw())

    def _repeat(self, kept: _Kept, tensors: list[Traced], before: list[Value]) -> Any:
        recorder = self.recorder
        twin_of = recorder.graph.repeat(kept.calls, dict(zip(kept.before, before, strict=True)))
        recorder.ranges.update({x._replace(x=twin_of(x.x)): None for x in kept.ranges})
        recorder.draws, after = itertools.count(kept.next_draw), map(twin_of, kept.after)
        for tensor, old, new in zip(tensors, before, after, strict=False):
            if new is not old:
                tensor.cell.write(new)
        return kept.result.structure.unflatten(
            x if type(x) in _PLAIN else Traced(Cell(next(after)), x) for x in kept.result.leaves
        )

    def _next_draw(self) -> int:
        number = next(self.recorder.draws)
        self.recorder.draws = itertools.count(number)
        return number


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    with unwatched(), _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def _is_intercepted() -> bool:
    """Whether a mode beside the recorder's two, or a hook, has a say in what layers do."""
    homes = [type(mode).__module__ for mode in torch.overrides._get_current_function_mode_stack()]
    modes = sum(not x.startswith("jaxsync.") for x in homes), torch._C._len_torch_dispatch_stack()
    return modes != (1, 1) or bool(_has_any_global_hook() or parametrize._cache_enabled)


def _is_bare(leaf: object) -> bool:
    return type(leaf) is Traced and vars(leaf).keys() == {"cell", "meta"}


def _are_apart(tensors: list[Traced]) -> bool:
    """Whether a write to one of them would change no other."""
    return len({tensor.cell.root() for tensor in tensors}) == len(tensors)
