"""What a trainer asks of an optimizer, and Optax's transformations in that form. Torch's
optimizers take the same form in `torch_bridge`.
"""

from jaxsync._optimizers.clipping import clipped, norm_of
from jaxsync._optimizers.interface import (
    Arrays,
    ArrayTypes,
    Fitted,
    Gradients,
    Json,
    ModelVariable,
    Objective,
    Optimizer,
    Rate,
    StateArray,
    UpdateRule,
    stored_form,
)
from jaxsync._optimizers.optax_optimizer import OptaxOptimizer
from jaxsync._optimizers.optax_rule import OptaxRule
