"""RNN, GRU and LSTM, as a scan over time whose compile time does not grow with the sequence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from torch_bridge._base import register_op
from torch_bridge.ops.matmul import wide_product
from torch_bridge.ops.random import dropout

#: `(hidden,)`, or an LSTM's `(hidden, cell)`.
State = tuple[jax.Array, ...]
#: Takes the projections of the input and of the hidden state, and the state. Returns the next.
Cell = Callable[[jax.Array, jax.Array, State], State]


class Weights(NamedTuple):
    """One direction of one layer."""

    input: jax.Array
    hidden: jax.Array
    input_bias: jax.Array | None = None
    hidden_bias: jax.Array | None = None
    projection: jax.Array | None = None


def _tanh(from_input: jax.Array, from_hidden: jax.Array, state: State) -> State:
    return (jnp.tanh(from_input + from_hidden),)


def _relu(from_input: jax.Array, from_hidden: jax.Array, state: State) -> State:
    return (jax.nn.relu(from_input + from_hidden),)


def _gru(from_input: jax.Array, from_hidden: jax.Array, state: State) -> State:
    input_reset, input_update, input_new = jnp.split(from_input, 3, axis=-1)
    hidden_reset, hidden_update, hidden_new = jnp.split(from_hidden, 3, axis=-1)
    new = jnp.tanh(input_new + jax.nn.sigmoid(input_reset + hidden_reset) * hidden_new)
    return (new + jax.nn.sigmoid(input_update + hidden_update) * (state[0] - new),)


def _lstm(from_input: jax.Array, from_hidden: jax.Array, state: State) -> State:
    write, keep, new, show = jnp.split(from_input + from_hidden, 4, axis=-1)
    cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
    return jax.nn.sigmoid(show) * jnp.tanh(cell), cell


def _linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    y = wide_product(jnp.inner, x.astype(weight.dtype), weight)
    return y if bias is None else y + bias


def _advance(cell: Cell, weights: Weights, state: State, from_input: jax.Array) -> State:
    hidden, *rest = cell(from_input, _linear(state[0], weights.hidden, weights.hidden_bias), state)
    return hidden if weights.projection is None else _linear(hidden, weights.projection), *rest


def _sweep(
    cell: Cell, weights: Weights, x: jax.Array, state: State, reverse: bool
) -> tuple[State, jax.Array]:
    def step(state: State, from_input: jax.Array) -> tuple[State, jax.Array]:
        state = _advance(cell, weights, state, from_input)
        return state, state[0]

    from_inputs = _linear(x, weights.input, weights.input_bias)  # all times in one product
    # Under shard_map a carry must vary between devices from the start, as the inputs do.
    state = tuple(part + jnp.zeros_like(from_inputs[0, :, :1]) for part in state)
    return lax.scan(step, state, from_inputs, reverse=reverse)


def _as_state(hx: jax.Array | Sequence[jax.Array]) -> State:
    return tuple(hx) if isinstance(hx, Sequence) else (hx,)


def run_layers(
    cell: Cell,
    x: jax.Array,
    hx: jax.Array | Sequence[jax.Array],
    params: Sequence[jax.Array],
    has_biases: bool,
    num_layers: int,
    dropout_p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[jax.Array, ...]:
    directions = (False, True) if bidirectional else (False,)
    each = len(params) // (num_layers * len(directions))
    x = x.swapaxes(0, 1) if batch_first else x
    finals: list[State] = []
    for layer in range(num_layers):
        outputs = []
        for reverse in directions:
            index = len(finals)
            own: list[Any] = list(params[index * each : (index + 1) * each])
            weights = Weights(*(own if has_biases else [*own[:2], None, None, *own[2:]]))
            initial = tuple(part[index] for part in _as_state(hx))
            final, output = _sweep(cell, weights, x, initial, reverse)
            finals.append(final)
            outputs.append(output)
        x = dropout(jnp.concatenate(outputs, axis=-1), dropout_p, train and layer < num_layers - 1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*finals, strict=True))


def run_cell(
    cell: Cell, x: jax.Array, hx: jax.Array | Sequence[jax.Array], *params: jax.Array
) -> jax.Array | State:
    weights = Weights(*params)
    state = _advance(cell, weights, _as_state(hx), _linear(x, weights.input, weights.input_bias))
    return state if len(state) > 1 else state[0]


for _name, _cell in {"rnn_tanh": _tanh, "rnn_relu": _relu, "gru": _gru, "lstm": _lstm}.items():
    register_op(f"aten.{_name}.input")(functools.partial(run_layers, _cell))
    register_op(f"aten.{_name}_cell")(functools.partial(run_cell, _cell))
