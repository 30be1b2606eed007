"""What a loss may return, and its gradient inside a parallel call, whole or in micro-batches."""

from jaxsync._grad.differentiation import differentiate_part, gradients, replaced
from jaxsync._grad.losses import (
    Figures,
    LossFn,
    Mean,
    Sum,
    Summed,
    Weighted,
    evaluate_figures,
    own_figures,
    terms_of,
    with_named_terms,
)
