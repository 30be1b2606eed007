"""Reads a batch: which leaves hold rows, what the others are, and the type of the whole."""

from jaxsync._batch.batch import (
    Batch,
    Shared,
    count_rows,
    flatten_batch,
    read_batch,
    require_rows,
    scatter,
    sharing_odd_arrays,
    without_marks,
    without_rows,
)
from jaxsync._batch.signature import DeviceArray, Opaque, RowArray, Signature, describe
from jaxsync._batch.text import is_row_text, is_text, join_text
