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
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import CheckpointFunction

from torch_bridge._record import BranchChoices, Recorder
from torch_bridge.nn._capture import (
    Arguments,
    NotCapturable,
    StandInForward,
    call_as_trained,
    is_compiled,
)
from torch_bridge.nn._execute import DeviceSplit, Executable, saved_tensors_hooks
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
from torch_bridge.nn._part import CallContext, Declined, Part, is_in_backward

#: The attribute in which a module that was given to `parallelize` holds its router.
ROUTER = "_parallel_router"
#: Larger buffers, such as memory banks, are not copied at each call in case it fails.
MAX_RESTORED_BYTES = 64 << 20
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
    """Shared by the calls that are running through the module, in any thread."""

    users = 0

    def __call__(self, *args: object, **kwargs: object) -> object:
        scope = _scope.get()
        if scope is None or id(self.module) not in scope.call.paths:
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(scope.call.route)(self, (args, kwargs), scope)
        return scope.call.route(self, (args, kwargs), scope)


@contextlib.contextmanager
def _routed(modules: list[nn.Module]) -> Iterator[None]:
    routes: list[_Route] = []
    try:
        with _install_lock:
            for module in modules:
                own = vars(module).get("forward")
                route = own if isinstance(own, _Route) else _Route(module)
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
                    if route.own is not None:
                        attributes["forward"] = route.own


class Router:
    """What a wrapper remembers between calls. A copy or a pickle of it keeps only `strict`."""

    watched_attributes = ()
    #: Set by the launcher.
    is_always_strict = False

    def __init__(self, strict: bool = False) -> None:
        if not isinstance(strict, bool):
            raise TypeError(f"`strict` must be True or False, but is {strict!r}.")
        self.strict, self.history, self.choices = strict, History(), BranchChoices()
        self._parts: dict[str, Part] = {}
        self._steps = itertools.count()
        #: The step at which each executable that may hold spare memory last ran.
        self.last_use: dict[Executable, int] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Router, (self.strict,)

    def part_at(self, path: str) -> Part:
        known = self._parts.get(path)
        return known or self._parts.setdefault(path, Part(path, self.choices, self.history))

    def run(self, module: nn.Module, arguments: Arguments, split: DeviceSplit) -> object:
        self.history.begin(module)
        call = _Call(self, module, split, step := next(self._steps))
        for executable, last in list(self.last_use.items()):
            if step - last > _IDLE_CALLS and self.last_use.pop(executable, None) is not None:
                executable.release()
        if reason := _transformation_in_force(module):
            if not _is_wrapper(module):
                self.refuse_if_strict(module, "", reason)
            call.visits[Visit("", type(module).__name__, TORCH, reason)] += 1
            result = module(*arguments[0], **arguments[1])
        else:
            with call.running():
                result = module(*arguments[0], **arguments[1])
        self.record(module, call.visits, len(split.devices))
        return result

    def refuse_if_strict(self, module: nn.Module, path: str, reason: str) -> None:
        """For a call that uses the weights of `module` in torch."""
        if (self.strict or Router.is_always_strict) and _has_weights(module):
            title = f"`{path}`" if path else type(module).__name__
            advice = HOW_TO_PAD if reason == KEEPS_CHANGING else "Change that code."
            raise NotCapturable(
                f"{title} has weights and would run in torch, which `strict` forbids. The reason: "
                f"{reason}. {advice} Without `strict`, this part runs in torch and the others in "
                "parallel."
            )

    def record(self, module: nn.Module, visits: Counter[Visit], devices: int) -> None:
        if visits and not is_in_backward():
            self.history.begin(module)
            self.history.add(module, visits, devices)

    def explain(self, module: nn.Module) -> str:
        return self.history.report()


def router_for(module: nn.Module, strict: bool) -> Router:
    """A wrapper around a module that was given to `parallelize` continues with its router."""
    new = Router(strict)
    router = vars(module).get(ROUTER, new)
    router.strict |= strict
    return router


class _Call:
    """One call of a wrapper."""

    def __init__(self, router: Router, module: nn.Module, split: DeviceSplit, step: int) -> None:
        self._router, self._module, self._split, self._step = router, module, split, step
        self.paths = {id(module): ""}
        self.visits: Counter[Visit] = Counter()
        self._outer_hooks = saved_tensors_hooks()
        self._exits = contextlib.ExitStack()
        self._submodules: list[nn.Module] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._exits, _entered(_Scope(self)):
            self._exits.enter_context(_routed([self._module]))
            if self._module._forward_pre_hooks or self._module._forward_hooks:
                self._exits.enter_context(buffers_restored_on_error(self._module))
            yield

    def route(self, route: _Route, arguments: Arguments, scope: _Scope) -> object:
        module, path = route.module, self.paths[id(route.module)]
        forward = module.get_submodule("_orig_mod") if is_compiled(module) else route.__wrapped__
        in_torch = functools.partial(
            call_as_trained, module, forward, arguments, self._router.choices
        )
        visit = functools.partial(Visit, path, type(module).__name__)
        if path and not _has_weights(module):
            self.visits[visit(TORCH, NO_WEIGHTS)] += 1
            with _entered(None):
                return in_torch()
        if path:
            self._route_recomputation(scope)
        is_checkpointed = saved_tensors_hooks() is not None
        context = CallContext(self._split, self._step, scope.changing_parent, is_checkpointed)
        part = self._router.part_at(path)
        with _entered(None):
            outcome, signature = part.prepare(module, arguments, context)
            if not isinstance(outcome, Declined):
                self._router.last_use[outcome.executable] = self._step
                try:
                    result = outcome(signature, part.shared)
                except NotCapturable as refusal:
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
        with _entered(_Scope(self, scope.changing_parent or outcome.changing)):
            result = in_torch()
        # Glue around parts in JAX is allowed. If the input is at fault, torch has said so by now.
        if _holds_weights_itself(module) or not (path or self._has_used_jax()):
            self._router.refuse_if_strict(module, path, outcome.reason)
        return result

    def _has_used_jax(self) -> bool:
        return any(visit.place == JAX for visit in self.visits)

    def _route_submodules(self) -> None:
        if self._submodules is None:
            self._submodules = list(_submodules(self._module, "", self.paths))
            self._exits.enter_context(_routed(self._submodules))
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


def _submodules(module: nn.Module, prefix: str, paths: dict[int, str]) -> Iterator[nn.Module]:
    """Those that this wrapper may run in JAX. Each is entered in `paths`."""
    for name, child in module._modules.items():
        if child is None or id(child) in paths or _runs_itself(child):
            continue
        paths[id(child)] = prefix + name
        yield child
        yield from _submodules(child, f"{prefix}{name}.", paths)


def _runs_itself(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or _is_wrapper(module)


def _is_wrapper(module: nn.Module) -> bool:
    return "_router" in vars(module)


def _holds_weights_itself(module: nn.Module) -> bool:
    """Whether it has weights that no submodule can take to JAX."""
    tables = nn.ParameterList, nn.ParameterDict, torch.jit.ScriptModule
    children = [child for child in module.children() if _has_weights(child)]
    has_parameters = any(x is not None for x in module._parameters.values())
    return has_parameters or not children or any(isinstance(x, tables) for x in children)


def _has_weights(module: nn.Module) -> bool:
    tensors = itertools.chain(module.parameters(), module.buffers())
    # Weight norm and the like leave the weight as a plain attribute.
    return any(True for _ in tensors) or torch.is_tensor(vars(module).get("weight"))


def _is_recording() -> bool:
    return any(isinstance(mode, Recorder) for mode in _get_current_dispatch_mode_stack())


def _transformation_in_force(module: nn.Module) -> str:
    if _runs_itself(module):
        return f"it is a {type(module).__name__}"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it is called under a transformation of `torch.func`"
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or _is_recording():
        return "it is being traced"
    return ""


@contextlib.contextmanager
def buffers_restored_on_error(module: nn.Module) -> Iterator[None]:
    """Batch norm's statistics have moved by the time that a later layer rejects its input."""
    if is_in_backward():  # a checkpoint ends its recomputation with an exception
        yield
        return
    saved = [
        (owner, name, buffer, buffer.detach().clone())
        for owner in module.modules()
        for name, buffer in owner._buffers.items()
        if type(buffer) is torch.Tensor
        and buffer.layout == torch.strided
        and buffer.nbytes <= MAX_RESTORED_BYTES
    ]
    try:
        yield
    except BaseException:
        for owner, name, buffer, values in saved:
            owner._buffers[name] = buffer
            if buffer.shape != values.shape:
                buffer.data = values
            elif not (buffer.is_meta or torch.equal(buffer, values)):
                buffer.data.copy_(values)
        raise
