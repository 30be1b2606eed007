"""Brings host arrays to the dtypes that JAX holds, which have 32 bits unless x64 is on."""

import jax
import numpy as np


def narrow(array: np.ndarray | np.generic, name: str = "An array") -> np.ndarray:
    """`array` in the dtype that JAX would hold it in. It is not copied if it has that dtype.

    Raises:
        OverflowError: An integer does not fit. JAX itself would wrap it around without a word.
    """
    array = np.asarray(array)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    if dtype.kind in "iu" and array.size:
        for value in (int(array.max()), int(array.min())):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise OverflowError(
                    f"{name} holds the {array.dtype} value {value}, which does not fit in {dtype}. "
                    'Turn on 64-bit types with `jax.config.update("jax_enable_x64", True)`.'
                )
    with np.errstate(over="ignore"):  # a float that is too large becomes infinite, as in torch
        return array.astype(dtype)
