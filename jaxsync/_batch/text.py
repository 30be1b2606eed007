"""Strings in a batch, such as file names. A list with one for each row follows the rows."""

import enum
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsync._core import is_array

_STRINGS = str, bytes, os.PathLike


def is_text(value: object) -> bool:
    if type(value) is _NoText:
        return True
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return bool(value) and all(isinstance(x, _STRINGS) or _is_encoding(x) for x in value)
    if isinstance(value, np.ndarray):
        return not is_array(value)
    return isinstance(value, _STRINGS) and not isinstance(value, enum.Enum)


def _is_encoding(item: object) -> bool:
    """A tokenizer's batch has an `Encoding` for each row, with the tokens of that row's text."""
    return type(item).__module__ == "tokenizers"


class _NoText(list[str]):
    """A list of strings without rows. A plain empty list would count as a container."""


def is_row_text(leaf: Any, rows: int) -> bool:
    is_sequence = isinstance(leaf, list | tuple) or (isinstance(leaf, np.ndarray) and leaf.ndim > 0)
    return is_sequence and is_text(leaf) and len(leaf) == rows


def text_rows(text: Any, start: int, stop: int) -> object:
    return text[start:stop] if start < stop else _NoText()


def join_text(pieces: Sequence[Any]) -> object:
    pieces = [piece for piece in pieces if len(piece)]
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return type(pieces[0])(itertools.chain(*pieces))
