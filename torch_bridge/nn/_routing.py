"""Sends each submodule's call to JAX if it can be captured, and else runs its code in torch.

While a wrapper's call lasts, `forward` is replaced on the module. If that runs in torch, it is
replaced on all submodules too, so the first one on each path that can be captured is the largest.
Hooks run around `forward`, and so see real tensors whichever way it goes.
"""

import contextlib
import contextvars
import functools
import inspect
import itertools
import operator
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from torch_bridge._record import BranchChoices
from torch_bridge.nn._capture import (
    Arguments,
    NotCapturable,
    StandInForward,
    Subclassed,
    call_as_trained,
    is_compiled,
)
from torch_bridge.nn._execute import (
    DeviceSplit,
    Executable,
    Peers,
    saved_tensors_hooks,
    with_ranks,
)
from torch_bridge.nn._explain import (
    HOW_TO_PAD,
    JAX,
    KEEPS_CHANGING,
    NO_WEIGHTS,
    TORCH,
    History,
    Visit,
    repetition,
)
from torch_bridge.nn._modules import (
    buffers_restored_on_error,
    has_weights,
    holds_weights_itself,
    is_wrapper,
    routable_submodules,
    runs_itself,
)
from torch_bridge.nn._part import (
    CallContext,
    Declined,
    Part,
    agreed,
    is_in_backward,
    is_recording,
    transformation_in_force,
)

#: The attribute in which a module that was given to `parallelize` holds its router.
ROUTER = "_parallel_router"
#: A program that has not run for this many calls gives up the memory that it keeps for the next.
_IDLE_CALLS = 4

_OUR_FAULT = (
    "Torch runs this call of `{}`, so the fault lies in torch_bridge, or in a lowering given to "
    "`register_op`. Until it is mended, `torch.nn.DataParallel` runs the same script."
)

_install_lock = threading.Lock()


class _Scope(NamedTuple):
    call: "_Call"
    changing_parent: int | None = None


#: None where calls go straight to torch.
_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("scope", default=None)


@contextlib.contextmanager
def _entered(scope: _Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


class _Route(StandInForward):
    """Shared by the calls that are running through the module, in any thread.

    Args:
        running: A stand-in for `forward` that has been called already. Whatever has been wrapped
            around it has been too, and must not run twice.
    """

    users = 0

    def __init__(self, module: nn.Module, running: StandInForward | None) -> None:
        self.module, self.replaced = module, vars(module).get("forward")
        self.own = running.own if running else self.replaced

    def __reduce__(self) -> tuple[object, ...]:
        """A copy that is made during a call gets the `forward` that this one has replaced."""
        if self.replaced is None:
            return getattr, (self.module, "forward")
        return operator.getitem, ([self.replaced], 0)

    def __call__(self, *args: object, **kwargs: object) -> object:
        scope = _scope.get()
        if scope is None or id(self.module) not in scope.call.paths:
            return (self.replaced or self.__wrapped__)(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(scope.call.route)(self, (args, kwargs), scope)
        return scope.call.route(self, (args, kwargs), scope)


@contextlib.contextmanager
def _routed(modules: list[nn.Module], running: StandInForward | None = None) -> Iterator[None]:
    routes: list[_Route] = []
    try:
        with _install_lock:
            for module in modules:
                own = vars(module).get("forward")
                route = own if isinstance(own, _Route) else _Route(module, running)
                vars(module)["forward"] = route
                route.users += 1
                routes.append(route)
        yield
    finally:
        with _install_lock:
            for route in routes:
                route.users -= 1
                attributes = route.module.__dict__
                if not route.users and attributes.get("forward") is route:
                    del attributes["forward"]
                    if route.replaced is not None:
                        attributes["forward"] = route.replaced


def is_routed(module: nn.Module) -> bool:
    """Whether a call or a capture around this one already decides where the module runs."""
    return ((scope := _scope.get()) and id(module) in scope.call.paths) or is_recording()


class Router:
    """What a wrapper remembers between calls. A copy or a pickle of it keeps only its arguments."""

    watched_attributes = ()
    #: What the launcher's `--strict` and `--devices` set.
    is_always_strict, default_ids = False, list[int]()

    def __init__(self, strict: bool = False, device_ids: Sequence[int] = ()) -> None:
        if not isinstance(strict, bool):
            raise TypeError(f"`strict` must be True or False, but is {strict!r}.")
        self.strict, self.history, self.choices = strict, History(), BranchChoices()
        #: Those that were given to `parallelize`.
        self.device_ids = list(device_ids)
        self._parts: dict[tuple[str, int], Part] = {}
        self._steps = itertools.count()
        #: For each kind of call, whether an argument has proved to have an entry for each replica.
        self.by_replica: dict[frozenset[Hashable], bool] = {}
        #: The step at which each executable that may hold spare memory last ran.
        self.last_use: dict[Executable, int] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Router, (self.strict, self.device_ids)

    def part_at(self, path: str, peer: int) -> Part:
        known = self._parts.get((path, peer))
        return known or self._parts.setdefault((path, peer), Part(path, self.choices, self.history))

    def run(
        self,
        module: nn.Module,
        arguments: Arguments,
        split: DeviceSplit,
        method: Callable[..., object] | None = None,
        visits: Counter[Visit] | None = None,
    ) -> object:
        """Calls the module, or else `method`: one of its own, or a stand-in for its `forward`.

        If the module is one of several copies, the caller collects its `visits` and records them.
        """
        self.history.begin(module)
        if not split.peers:  # a wrapper within one that has peers shares them
            outer = (scope := _scope.get()) and scope.call.split
            split = (
                outer._replace(dim=split.dim)
                if outer and outer.peers
                else with_ranks(split, module)
            )
        call = _Call(self, module, split)
        kind = type(module).__name__
        if reason := f"it is a {kind}" if runs_itself(module) else transformation_in_force():
            if not is_wrapper(module):
                self.refuse_if_strict(module, "", reason)
                if split.peers and split.peers.share_statistics_in(module):
                    raise NotCapturable(f"Batch norm cannot be synchronized, since {reason}.")
            call.visits[Visit("", kind, TORCH, reason)] += 1
            function = method.__wrapped__ if isinstance(method, StandInForward) else method
            result = (function or module)(*arguments[0], **arguments[1])
        else:
            result = call.run(arguments, method)
        if visits is None:
            self.record(
                module, call.visits, len(split.peers.axis.members if split.peers else split.devices)
            )
        else:
            visits += call.visits
        return result

    def next_step(self, peers: Peers | None) -> int:
        """Each copy's call is a step of its own."""
        step, idle = next(self._steps), _IDLE_CALLS * (len(peers.axis.members) if peers else 1)
        for executable, last in list(self.last_use.items()):
            if step - last > idle and self.last_use.pop(executable, None) is not None:
                executable.release()
        return step

    def refuse_if_strict(self, module: nn.Module, path: str, reason: str) -> None:
        """For a call that uses the weights of `module` in torch."""
        if (self.strict or Router.is_always_strict) and has_weights(module):
            title = f"`{path}`" if path else type(module).__name__
            advice = HOW_TO_PAD if reason == KEEPS_CHANGING else "Change that code."
            raise NotCapturable(
                f"{title} has weights and would run in torch, which `strict` forbids. The reason: "
                f"{reason}. {advice} Without `strict`, this part runs in torch and the others in "
                "parallel."
            )

    def record(self, module: nn.Module, visits: Counter[Visit], devices: int) -> None:
        if visits and not is_in_backward():
            self.history.begin(module)  # copies have begun it under their own identities
            self.history.add(module, visits, devices)


def router_for(module: nn.Module, strict: bool) -> Router:
    """A wrapper around a module that was given to `parallelize` continues with its router."""
    inner = [vars(one)[ROUTER] for one in module.modules() if ROUTER in vars(one)]
    router = vars(module).get(ROUTER, new := Router(strict))
    router.strict = new.strict or any(one.strict for one in inner)
    return router


class _Call:
    """One call of a wrapper."""

    def __init__(self, router: Router, module: nn.Module, split: DeviceSplit) -> None:
        self._router, self._module, self.split = router, module, split
        self._step = router.next_step(split.peers)
        self.paths = {id(module): ""}
        self.visits: Counter[Visit] = Counter()
        self._outer_hooks = saved_tensors_hooks()
        self._exits = contextlib.ExitStack()
        self._submodules: list[nn.Module] | None = None

    def run(self, arguments: Arguments, method: Callable[..., object] | None) -> object:
        module, running = self._module, method if isinstance(method, StandInForward) else None
        with self._exits, _entered(_Scope(self)):
            self._exits.enter_context(_routed([module], running))
            if method and not running:  # it may take hours, so an error must not undo its work
                self._route_submodules(restores_buffers=False)
            elif module._forward_pre_hooks or module._forward_hooks:
                self._exits.enter_context(buffers_restored_on_error(module))
            return (module.forward if running else method or module)(*arguments[0], **arguments[1])

    def route(self, route: _Route, arguments: Arguments, scope: _Scope) -> object:
        module, path = route.module, self.paths[id(route.module)]

        def in_torch() -> object:  # `forward` is looked up late, since peers may replace it
            forward = (
                module.get_submodule("_orig_mod") if is_compiled(module) else route.__wrapped__
            )
            return call_as_trained(module, forward, arguments, self._router.choices)

        visit = functools.partial(Visit, path, type(module).__name__)
        peers = self.split.peers
        is_shared = peers is not None and peers.share_statistics_in(module)
        if path and not (is_shared or has_weights(module)):
            self.visits[visit(TORCH, NO_WEIGHTS)] += 1
            with _entered(None):
                return in_torch()
        if path:
            self._route_recomputation(scope)
        elif self.visits:  # a method such as `generate` calls the module again
            self._step = self._router.next_step(peers)
        is_checkpointed = saved_tensors_hooks() is not None
        context = CallContext(self.split, self._step, scope.changing_parent, is_checkpointed)
        part = self._router.part_at(path, peers.axis.own if peers else 0)
        with _entered(None):
            outcome, signature = part.prepare(module, given := Subclassed(arguments), context)
            if peers and is_shared:
                outcome = agreed(peers, path, outcome, self._step)
            elif not isinstance(outcome, Declined) and outcome.executable.axes:
                outcome = Declined("it calls batch norm without a layer of its own")
            if not isinstance(outcome, Declined):
                self._router.last_use[outcome.executable] = self._step
                try:
                    result = given.restored(outcome(signature, part.shared, peers))
                except NotCapturable as refusal:
                    if outcome.executable.axes:  # the peers have gone on
                        raise RuntimeError(f"In {type(module).__name__}, {refusal}.") from None
                    reason = str(refusal)
                else:
                    self.visits[visit(JAX, repetition(outcome.executable.repeated_share))] += 1
                    return result
                self.visits[visit(TORCH, reason)] += 1
                with buffers_restored_on_error(module):
                    result = in_torch()  # which raises first, if the input is at fault
                    self._router.refuse_if_strict(module, path, reason)
                    return result
            if outcome.fault is not None:
                with buffers_restored_on_error(module):
                    in_torch()  # if the input is at fault, torch says so in its own words
                    outcome.fault.add_note(_OUR_FAULT.format(path or type(module).__name__))
                    raise outcome.fault
        self.visits[visit(TORCH, outcome.reason)] += 1
        self._route_submodules()
        synchronized = peers.synchronizing(module, path) if peers else contextlib.nullcontext()
        with _entered(_Scope(self, scope.changing_parent or outcome.changing)), synchronized:
            result = in_torch()
        if peers and is_shared and not path:  # a peer may wait in a layer that this one skipped
            peers.vote("the end of `forward`", 0)
        # Glue around parts in JAX is allowed. If the input is at fault, torch has said so by now.
        if holds_weights_itself(module) or not (path or any(x.place == JAX for x in self.visits)):
            self._router.refuse_if_strict(module, path, outcome.reason)
        return result

    def _route_submodules(self, restores_buffers: bool = True) -> None:
        if self._submodules is None:
            self._submodules = list(routable_submodules(self._module, "", self.paths))
            self._exits.enter_context(_routed(self._submodules))
            if restores_buffers:
                self._exits.enter_context(buffers_restored_on_error(self._module))

    def _route_recomputation(self, scope: _Scope) -> None:
        """Code under `torch.utils.checkpoint` runs again after this call, and must do the same."""
        hooks = saved_tensors_hooks()
        if hooks is not None and hooks != self._outer_hooks and inspect.isfunction(hooks[0]):
            self._wrap(
                inspect.getclosurevars(hooks[0]).nonlocals.get("frame"), "recompute_fn", scope
            )
        frame: types.FrameType | None = None if torch.is_grad_enabled() else sys._getframe(1)
        while frame is not None and frame.f_code is not Router.run.__code__:
            if frame.f_code is CheckpointFunction.forward.__code__:
                self._wrap(frame.f_locals["ctx"], "run_function", scope)
            frame = frame.f_back

    def _wrap(self, holder: object, name: str, scope: _Scope) -> None:
        function = getattr(holder, name, None)
        if function is not None and not isinstance(function, _Rerouted):
            setattr(holder, name, _Rerouted(function, self._submodules or [], scope))


class _Rerouted(NamedTuple):
    function: Callable[..., object]
    modules: list[nn.Module]
    scope: _Scope

    def __call__(self, *args: object) -> object:
        with _routed(self.modules), _entered(self.scope):
            return self.function(*args)
