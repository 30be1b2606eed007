"""The captured graph of torch operators, without mutation, and the JAX function that replays it."""

from torch_bridge._graph.checks import CHECKED, DIVISIONS, Range, index_range, ranges_of
from torch_bridge._graph.constants import evaluate
from torch_bridge._graph.graph import (
    CPU,
    Args,
    Call,
    Graph,
    Kwargs,
    Source,
    Value,
    as_key,
    calls_behind,
    digest,
    find_nested,
    gradient,
    map_nested,
)
from torch_bridge._graph.lowered import LoweredGraph
from torch_bridge._graph.mutation import (
    bind,
    cast,
    inverse_of,
    overwrite,
    pure_variant,
    with_defaults_for,
    written_arguments,
)
from torch_bridge._graph.shapes import SameAs, ShapeDependsOnData, infer, meta_like
from torch_bridge._graph.traced import Cell, Traced, View
