"""Runs a function with `psum`s on one device, as several programs with the sums between them.

XLA orders a program's collectives as suits its shapes, so peers with different shapes could wait
for each other in different layers. Here no program holds a collective. The trace is cut at each:

    x = conv(input)    sums = stats(x)  |  psum  |  y = relu(normalize(x))    z = conv(y) ...

Python runs the segments in turn, and has the peers add up between them. The order is the trace's,
whatever the shapes. Repeated blocks give equal segments, which the cache of programs compiles once.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
    new_jaxpr_eqn,
)
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding

from jaxsync.extend import compile_cached, cpu_compiler_options, worth_recycling
from torch_bridge.nn._capture import NotCapturable
from torch_bridge.nn._execute.peers import Axis
from torch_bridge.nn._execute.program import Arrays, Program, Spec

#: Their results are not kept, for the backward pass or a later segment. Those compute them again,
#: inside the loops that read them. Keeping them would double the memory.
CHEAP = {
    *("add", "sub", "mul", "div", "neg", "integer_pow", "convert_element_type", "stop_gradient"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n", "iota"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "pad"),
}
_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call"}


class _Segment(NamedTuple):
    inputs: list[Var]
    outputs: list[Var]
    #: The values that no later segment reads.
    dead: list[Var]
    #: The `psum` that comes before it, if it is not the first.
    psum: Any
    eqns: list[JaxprEqn]


def axis_env(axes: Sequence[Axis]) -> list[tuple[Hashable, int]]:
    return [(axis, len(axis.members)) for axis in axes]


class SegmentedProgram(Program):
    """Compiles `function(*operands) -> (results, others)` for the one device of `sharding`."""

    def __init__(
        self,
        function: Callable[..., tuple[Arrays, Any]],
        operands: Sequence[object],
        axes: Sequence[Axis],
        sharding: NamedSharding,
        recycles: bool,
    ) -> None:
        trace: Any = functools.partial(jax.make_jaxpr, axis_env=axis_env(axes))
        nested, types = trace(function, return_shape=True)(*operands)
        flat = trace(functools.partial(_inlined, nested))(*nested.in_avals)
        self._jaxpr: Any = _flat_jaxpr(flat)
        self._constants = jax.device_put(flat.consts, sharding)
        self._tree = jax.tree.structure(types)
        self._is_cpu = sharding.mesh.devices.flat[0].platform == "cpu"  # type: ignore[union-attr]
        results = types[0] if self._is_cpu and recycles else []
        recycled = worth_recycling([x.size * x.dtype.itemsize for x in results])
        super().__init__(recycled, [_spec(flat.out_avals[i], sharding) for i in recycled])

        self._segments: list[tuple[_Segment, list[int], jax.stages.Compiled]] = []
        for segment in _cut(self._jaxpr):
            made = set(segment.outputs)
            donated = [n for n, i in enumerate(recycled) if self._jaxpr.outvars[i] in made]
            compiled = self._compile(segment, [self._specs[n] for n in donated], sharding)
            self._segments.append((segment, donated, compiled))

    def _compile(self, segment: _Segment, donated: list[Spec], sharding: NamedSharding) -> Any:
        jaxpr = self._jaxpr.replace(
            invars=segment.inputs,
            outvars=segment.outputs,
            eqns=segment.eqns,
            effects=set(),
            debug_info=self._jaxpr.debug_info._replace(arg_names=None, result_paths=None),
        )

        def run_segment(donated: Arrays, inputs: Arrays) -> Arrays:
            return jaxpr_as_fun(ClosedJaxpr(jaxpr, ()))(*inputs)

        return compile_cached(
            run_segment,
            [donated, [_spec(x.aval, sharding) for x in segment.inputs]],
            list(sharding.device_set),
            donate_argnums=0,
            out_shardings=sharding,
            compiler_options=cpu_compiler_options() if self._is_cpu else None,
        )

    def __call__(self, *operands: object, peers: Any) -> tuple[Arrays, Any, Arrays]:
        arrays = [*self._constants, *jax.tree.leaves(operands)]
        known, free = dict(zip(self._jaxpr.invars, arrays, strict=True)), self._free_buffers()
        for (inputs, outputs, dead, psum, _), donated, compiled in self._segments:
            if psum is not None:
                known[psum.outvars[0]] = peers.sum(*psum.params["axes"], known[psum.invars[0]])
            arrays = compiled([free[n] for n in donated], [known[x] for x in inputs])
            known.update(zip(outputs, arrays, strict=True))
            for x in dead:
                del known[x]
        results, others = jax.tree.unflatten(self._tree, [known[x] for x in self._jaxpr.outvars])
        if self._is_cpu:  # the operands are torch's memory, which it may write to after this
            jax.block_until_ready((results, others))
        return results, others, [results[i] for i in self._recycled]


def _spec(aval: Any, sharding: NamedSharding) -> Spec:
    return Spec(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def _primitives_in(eqn: JaxprEqn) -> set[str]:
    """Its own name, or for a call those of all that it runs."""
    inner = (_primitives_in(one) for jaxpr in jaxprs_in_params(eqn.params) for one in jaxpr.eqns)
    return ({eqn.primitive.name} - _CALLS).union(*inner)


def _flat_jaxpr(closed: ClosedJaxpr) -> Jaxpr:
    """Takes its constants first. Each result comes from an equation, and no two from the same."""
    jaxpr = closed.jaxpr.replace(
        constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
    )
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    made = {x for eqn in jaxpr.eqns if eqn.primitive.name != "psum" for x in eqn.outvars}
    eqns, results = list(jaxpr.eqns), list(jaxpr.outvars)
    for i, x in enumerate(results):
        if isinstance(x, Literal) or x not in made:
            results[i] = Var(x.aval)
            eqns.append(new_jaxpr_eqn([x], [results[i]], jax.lax.copy_p, {}, set()))
        made.discard(results[i])
    return jaxpr.replace(eqns=eqns, outvars=results)


def _inlined(jaxpr: Any, *args: jax.Array) -> Arrays:
    """Runs the jaxpr so that each `psum` comes to lie at the top level, and takes one vector."""
    jaxpr, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(atoms: Sequence[Any]) -> Arrays:
        return [x.val if isinstance(x, Literal) else known[x] for x in atoms]

    for eqn in jaxpr.eqns:
        primitive, operands, params = eqn.primitive, read(eqn.invars), eqn.params
        if primitive.name == "psum":
            results = [jax.lax.psum(x.ravel(), params["axes"]).reshape(x.shape) for x in operands]
        elif primitive.name == "axis_index":
            (axis,) = jax.tree.leaves(params["axis_name"])
            results = [jax.numpy.int32(axis.index)]
        elif _primitives_in(eqn).isdisjoint({"psum", "axis_index"}):
            with eqn.ctx.manager:
                results = jax.tree.leaves(
                    primitive.bind(*operands, **primitive.get_bind_params(params))
                )
        elif primitive.name in _CALLS:
            results = _inlined(params.get("jaxpr") or params["call_jaxpr"], *operands)
        else:
            raise NotCapturable(f"it takes batch statistics inside a `{primitive.name}`")
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _cut(jaxpr: Jaxpr) -> list[_Segment]:
    """Goes from the last segment to the first, and so knows what the later ones need."""
    eqns = jaxpr.eqns
    is_cheap = [_primitives_in(eqn) <= CHEAP for eqn in eqns]
    bounds = [-1, *(i for i, eqn in enumerate(eqns) if eqn.primitive.name == "psum"), len(eqns)]
    segments, needed = [], set(jaxpr.outvars)
    for start, stop in reversed(list(itertools.pairwise(bounds))):
        outputs = [x for eqn in eqns[start + 1 : stop] for x in eqn.outvars if x in needed]
        wanted: dict[Any, None] = dict.fromkeys(outputs)
        own = []
        for i in reversed(range(stop)):
            if (i > start or is_cheap[i]) and not wanted.keys().isdisjoint(eqns[i].outvars):
                own.append(eqns[i])
                for x in eqns[i].outvars:
                    wanted.pop(x, None)
                wanted.update((x, None) for x in eqns[i].invars if not isinstance(x, Literal))
        psum = eqns[start] if start >= 0 else None
        read = [*wanted, *(psum.invars if psum else ())]
        dead = [x for x in dict.fromkeys(read) if x not in needed]
        segments.append(_Segment(list(wanted), outputs, dead, psum, own[::-1]))
        needed.update(read)
    return segments[::-1]
