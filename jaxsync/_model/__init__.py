"""An NNX model as a flat list of arrays and back, and what a call or a user changed in it."""

from jaxsync._model.freezing import Freezing, holding_statistics
from jaxsync._model.live_model import LiveModel
from jaxsync._model.model_state import (
    ModelState,
    Parameters,
    Skeleton,
    Slot,
    fold_in_all,
    key_data,
    like_keys,
)
from jaxsync._model.nodes import (
    Assignments,
    ForeignNode,
    Path,
    as_users_see,
    assign,
    attributes,
    dotted,
    put,
    walk,
)
from jaxsync._model.outlines import Outline, outline, put_array
from jaxsync._model.precision import check_compute_dtype, computing_in_bfloat16
from jaxsync._model.traced_model import call_on_model, is_in_eval_mode
