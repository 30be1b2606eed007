"""What a loss may return, and its gradient inside a parallel call, whole or in micro-batches."""

from jaxsync._grad.differentiation import differentiate, gradients, replaced
from jaxsync._grad.losses import (
    LossFn,
    Mean,
    Metrics,
    Sum,
    Summed,
    Weighted,
    evaluate_metrics,
    partial_metrics,
    take_checks,
    terms_of,
    with_named_terms,
)
