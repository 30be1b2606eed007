"""The compiled programs of a captured graph: its forward pass, and its backward passes.

All of them run with JAX's 64-bit types on, so that int64 and float64 stay what they are in torch.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import Primitive
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding
from torch.multiprocessing.reductions import StorageWeakRef

from jaxsync.extend import compiling, on_own_devices, worth_recycling
from torch_bridge._base import has_users_lowerings, jax_dtype
from torch_bridge._graph import LoweredGraph, Range, Value
from torch_bridge.nn._execute.division import Function, RowAxis, best_division
from torch_bridge.nn._execute.packing import Bundles, unpacked
from torch_bridge.nn._execute.peers import Axis, Peers
from torch_bridge.nn._execute.program import Arrays, Program, RecyclingProgram
from torch_bridge.nn._execute.segments import CHEAP, SegmentedProgram, axis_env
from torch_bridge.nn._execute.stages import Stages, bits, union
from torch_bridge.nn._execute.transfers import Operands, Output, Transfers, transfers_for

_executables: "weakref.WeakValueDictionary[Hashable, Executable]" = weakref.WeakValueDictionary()


class Blueprint(NamedTuple):
    """A graph, with all that decides how it is compiled."""

    #: The module's tensors, then those of the batch, then the cuts.
    inputs: list[Value]
    weights: int
    outputs: list[Value]
    #: What torch's kernels would have checked.
    checks: list[Range]
    stages: Stages
    #: The inputs that will be unchanged at the backward pass, so that it needs no copy of them.
    stable: int
    devices: tuple[jax.Device, ...]
    #: Where the batch may have its rows, the likeliest first.
    row_axes: tuple[RowAxis, ...]
    #: The peers that its batch norms add up over. With any, there is one device.
    axes: tuple[Axis, ...]


class Residuals(NamedTuple):
    """What a forward pass leaves for the backward pass."""

    computed: Arrays
    operands: Operands


@on_own_devices
def executable_for(blueprint: Blueprint) -> tuple["Executable", bool]:
    """The executable, and whether it had to be compiled. Modules with equal graphs share one."""
    inputs, weights, outputs, checks, *settings = blueprint
    graph = LoweredGraph(inputs, outputs, None if blueprint.axes else "batch", checks)
    key = graph.signature(sites=False), weights, *settings
    if (known := _executables.get(key)) is not None:
        return known, False
    made = _executables[key] = Executable(blueprint, graph, key)
    return made, True


class Executable:
    """One graph on several devices. `key` is equal only for those that compile to the same."""

    watched_attributes = ()  # the traced function reaches it, but reads nothing that changes

    def __init__(self, blueprint: Blueprint, graph: LoweredGraph, key: Hashable) -> None:
        self._key = None if has_users_lowerings() else key
        self.stages, self.weights = blueprint.stages, blueprint.weights
        self._stable, self.axes = blueprint.stable, blueprint.axes
        #: How long each of its passes took to compile.
        self.seconds: list[float] = []
        self._is_real = not any(value.dtype.is_complex for value in graph.used)
        self._trained = bits(union(self.stages.sources))
        #: Where to learn whether a check failed. On a GPU, torch's kernels do not tell the host.
        self.checked_on = _place_of_checks(blueprint.checks)

        types = list(map(_type_of, blueprint.inputs))
        trained = [x if i in self._trained else None for i, x in enumerate(types[: self.weights])]
        pairs = zip(blueprint.outputs, self.stages.sources, strict=True)
        self._outputs = Bundles([None if sources else _type_of(x) for x, sources in pairs])

        def on_whole_batch(arrays: Sequence[jax.Array]) -> tuple[Arrays, jax.Array]:
            results, checked = graph.run(arrays)
            return self._outputs.joined(results), checked.failed if checked else jnp.zeros((), bool)

        #: The share of the multiplications that every device does in full.
        self.repeated_share = 0.0
        self._apply: Function = on_whole_batch
        self._apply_unbundled: Function = on_whole_batch
        position, axis = blueprint.row_axes[0]
        if not self.axes:
            division, self.repeated_share = best_division(
                on_whole_batch,
                types,
                Bundles(trained),
                blueprint.devices,
                blueprint.row_axes,
                self._described("division"),
            )
            self._apply, self._apply_unbundled = division, division.unbundled
            position, axis = division.rows
        self.transfers = transfers_for(blueprint.devices, axis, types[position].shape[axis])
        self._types, self._shardings = types, self.transfers.shardings(types, self.weights)
        self._spares = _spares(graph, self.transfers)
        #: How many of the inputs are tensors, and not cuts.
        self.tensors = len(blueprint.inputs) - len(self.stages.cuts)
        #: For each residual, the input that it is, if it need not be computed.
        self._forwarded: list[int | None] = []
        self._linearization: Any = None
        self._operand_types = self.transfers.types(types[: self.tensors], self.weights)
        self._forward = self.compile(
            self._linearize,
            [self._operand_types],
            self._residual_sharding,
            describe=self._described("forward"),
        )
        self._backward: dict[tuple[int, ...], tuple[Program, Bundles]] = {}
        self._functions: dict[tuple[int, ...], Differentiable] = {}

    def _described(self, *program: object) -> Callable[[], object]:
        return lambda: self._key and (self._key, program)

    def compile(
        self,
        function: Callable[..., tuple[Arrays, Any]],
        operands: Sequence[object],
        sharding_of: Callable[[int, tuple[int, ...]], NamedSharding] | None,
        spares: Sequence[jax.ShapeDtypeStruct] | None = None,
        describe: Callable[[], object] = lambda: None,
    ) -> Program:
        """Takes the arguments of `RecyclingProgram`."""
        if self.axes:
            whole = self.transfers.whole
            return SegmentedProgram(function, operands, self.axes, whole, sharding_of is not None)
        devices = self.transfers.devices
        return RecyclingProgram(function, operands, sharding_of, devices, spares, describe)

    def _linearize(self, operands: Operands) -> tuple[Arrays, tuple[Arrays, jax.Array]]:
        arrays = unpacked(operands)
        cuts = [jnp.zeros(x.shape, x.dtype) for x in self._types[self.tensors :]]
        given = [*arrays, *cuts]
        if not self._trained:
            return [], self._apply(given)

        def of_trained(*trained: jax.Array) -> tuple[Arrays, jax.Array]:
            return self._apply(_with(given, self._trained, trained))

        if self._is_real:  # `jax.checkpoint` cannot keep a complex residual
            of_trained = jax.checkpoint(of_trained, policy=_is_worth_keeping, prevent_cse=False)
        trained = (given[i] for i in self._trained)
        outputs, linear, failed = jax.linearize(of_trained, *trained, has_aux=True)
        residuals, self._linearization = jax.tree.flatten(linear)
        stable = {id(arrays[i]): i for i in bits(self._stable)}
        self._forwarded = [stable.get(id(residual)) for residual in residuals]
        return [x for x in residuals if id(x) not in stable], (outputs, failed)

    def _residual_sharding(self, position: int, shape: tuple[int, ...]) -> NamedSharding:
        """The residuals of a `pmap` are the devices' own, joined along their first axis."""
        is_joined = shape[0] % len(self.transfers.devices) == 0
        return self.transfers.by_first_axis if is_joined else self.transfers.whole

    def _transpose(
        self, active: tuple[int, ...], bundles: Bundles, residuals: Residuals, cotangents: Operands
    ) -> tuple[Arrays, None]:
        """Other outputs get no cotangent at all: zero times an infinite slope would be NaN."""
        if self._linearization is None:  # the forward pass is from the cache
            self._forward.trace(jax.jit(self._linearize), [self._operand_types])
        computed, inputs = iter(residuals.computed), unpacked(residuals.operands)
        linear = self._linearization.unflatten(
            next(computed) if i is None else inputs[i] for i in self._forwarded
        )

        def of_tangents(*tangents: jax.Array) -> Arrays:
            outputs = linear(*tangents)
            return [outputs[self._outputs.index(i)] for i in active]

        primals = (self._types[i] for i in self._trained)
        gradients = jax.linear_transpose(of_tangents, *primals)(_conjugates(unpacked(cotangents)))
        by_input = dict(zip(self._trained, gradients, strict=True))
        return bundles.joined(_conjugates([by_input[i] for i in self.reached_from(active)])), None

    def reached_from(self, active: Sequence[int]) -> list[int]:
        return bits(union(self.stages.sources[i] for i in active))

    def forward(
        self,
        operands: Operands,
        places: Sequence[Output],
        is_released: Callable[[], bool] | None,
        peers: Peers | None,
    ) -> tuple[list[torch.Tensor], torch.Tensor, Residuals]:
        """The outputs, whether a check failed, and the residuals that `backward` needs.

        Once `is_released` returns true, a later call may overwrite the residuals.
        """
        computed, (outputs, failed), buffers = self._forward(operands, peers=peers)
        if is_released is not None:
            self._forward.lend(buffers, is_released)
        joined = [*self._outputs.places(places), Output(self.checked_on or places[0].device)]
        *tensors, has_failed = self.transfers.fetch([*outputs, failed], joined)
        return _parted(self._outputs, tensors, places), has_failed, Residuals(computed, operands)

    def backward(
        self,
        active: tuple[int, ...],
        residuals: Residuals,
        of_outputs: list[torch.Tensor],
        places: list[Output],
        peers: Peers | None,
    ) -> list[torch.Tensor]:
        """The gradients of the inputs that are reached from the outputs in `active`."""
        cotangents = self.transfers.send(of_outputs)
        if active not in self._backward:
            reached = self.reached_from(active)
            bundles = Bundles([self._types[i] if i < self.weights else None for i in reached])
            shardings = bundles.places([self._shardings[i] for i in reached])
            with compiling("the model's backward pass", "its forward pass is new") as seconds:
                program = self.compile(
                    functools.partial(self._transpose, active, bundles),
                    [residuals, cotangents],
                    lambda position, _: shardings[position],
                    self._spares,
                    describe=self._described("backward", active, self._forward.wiring),
                )
            self._backward[active] = program, bundles
            self.seconds += seconds
        program, bundles = self._backward[active]
        arrays, _, buffers = program(residuals, cotangents, peers=peers)
        gradients = self.transfers.fetch(arrays, bundles.places(places))
        lent = (x for i, x in enumerate(gradients) if program.is_recycled(i))
        storages = [StorageWeakRef(gradient.untyped_storage()) for gradient in lent]
        program.lend(buffers, lambda: all(storage.expired() for storage in storages))
        return _parted(bundles, gradients, places)

    def release(self) -> None:
        """Frees the memory that is kept for the next call."""
        for program in (self._forward, *(program for program, _ in self._backward.values())):
            program.release()

    def function(self, active: tuple[int, ...]) -> "Differentiable":
        """Those outputs as a function of all inputs, cuts included."""

        def outputs(*arrays: jax.Array) -> Arrays:
            results, _ = self._apply_unbundled(arrays)
            return [results[self._outputs.index(i)] for i in active]

        if active not in self._functions:
            self._functions[active] = Differentiable(outputs, self)
        return self._functions[active]


class Differentiable:
    """A function of arrays whose derivatives are such functions too. They keep no residuals."""

    def __init__(self, function: Callable[..., Arrays], executable: Executable) -> None:
        self._function, self._executable = function, executable
        self._program: Program | None = None
        self._derivatives: dict[Hashable, Differentiable] = {}
        self._used: dict[tuple[int, ...], list[bool]] = {}

    def __call__(
        self, inputs: Sequence[torch.Tensor], places: list[Output], peers: Peers | None
    ) -> list[torch.Tensor]:
        function, transfers = self._function, self._executable.transfers
        operands = transfers.send(inputs, self._executable.weights)
        if self._program is None:
            self._types = [jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for x in inputs]
            self._program = self._executable.compile(
                lambda given: (function(*unpacked(given)), None), [operands], None
            )
        return transfers.fetch(self._program(operands, peers=peers)[0], places)

    def used_by(self, active: tuple[int, ...]) -> list[bool]:
        """Which inputs those outputs depend on. Torch gives the others no gradient."""
        if active not in self._used:
            axes = axis_env(self._executable.axes)
            jaxpr = jax.make_jaxpr(self._function, axis_env=axes)(*self._types).jaxpr
            is_wanted = [i in active for i in range(len(jaxpr.outvars))]
            self._used[active] = partial_eval.dce_jaxpr(jaxpr, is_wanted)[1]
        return self._used[active]

    def vjp(self, active: tuple[int, ...], wanted: tuple[int, ...]) -> "Differentiable":
        """From the inputs and the cotangents of `active`, to the gradients of `wanted`."""
        if (active, wanted) not in self._derivatives:
            pullback = functools.partial(_pullback, self._function, active, wanted)
            self._derivatives[active, wanted] = Differentiable(pullback, self._executable)
        return self._derivatives[active, wanted]


def _spares(graph: LoweredGraph, transfers: Transfers) -> list[jax.ShapeDtypeStruct]:
    """Buffers for the cotangent of each convolution.

    XLA leaves the kernels' gradients for last, so the backward pass holds all those at once.
    """
    count = len(transfers.devices)
    products = (x for x in graph.used if x.call and "convolution" in x.call.op.__name__)
    sizes = sorted(-(-math.prod(x.shape) * x.dtype.itemsize // (4 * count)) for x in products)
    return [
        jax.ShapeDtypeStruct((sizes[i] * count,), jnp.float32, sharding=transfers.by_first_axis)
        for i in worth_recycling([4 * size for size in sizes])
    ]


def _type_of(value: Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, jax_dtype(value.dtype))


def _parted(
    bundles: Bundles, tensors: list[torch.Tensor], places: Sequence[Output]
) -> list[torch.Tensor]:
    parts = bundles.parted(tensors, torch.split_with_sizes_copy)
    return [x.to(place.device) for x, place in zip(parts, places, strict=True)]


def _place_of_checks(checks: list[Range]) -> torch.device | None:
    places = {check.x.device if check.is_asserted else torch.device("cpu") for check in checks}
    return torch.device("cpu") if len(places) > 1 else next(iter(places), None)


def _is_worth_keeping(primitive: Primitive, *operands: object, **params: Any) -> bool:
    if primitive.name == "custom_jvp_call":
        return any(eqn.primitive.name not in CHEAP for eqn in params["call_jaxpr"].eqns)
    return primitive.name not in CHEAP


def _pullback(
    function: Callable[..., Arrays],
    active: tuple[int, ...],
    wanted: tuple[int, ...],
    *arrays: jax.Array,
) -> Arrays:
    inputs, cotangents = arrays[: -len(active)], arrays[-len(active) :]

    def of_wanted(*chosen: jax.Array) -> Arrays:
        outputs = function(*_with(inputs, wanted, chosen))
        return [outputs[i] for i in active]

    _, pull = jax.vjp(of_wanted, *(inputs[i] for i in wanted))
    return _conjugates(pull(_conjugates(cotangents)))


def _with(arrays: Sequence[jax.Array], places: Sequence[int], new: Sequence[jax.Array]) -> Arrays:
    replaced = dict(zip(places, new, strict=True))
    return [replaced.get(i, array) for i, array in enumerate(arrays)]


def _conjugates(arrays: Sequence[jax.Array]) -> Arrays:
    """Torch's gradient of a complex number is the conjugate of JAX's."""
    return [array.conj() if jnp.iscomplexobj(array) else array for array in arrays]
