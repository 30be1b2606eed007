"""Reads one checkpoint file, known by its content, without running any code from it."""

import pickle
import re
import threading
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import jaxsync


class CheckpointError(jaxsync.CheckpointError, ValueError, RuntimeError):
    """A checkpoint cannot be read, or does not fit the model. Nothing was loaded.

    It is also a `jaxsync.CheckpointError`, a `ValueError`, and a `RuntimeError`, which is what
    PyTorch raises for keys that do not fit.
    """


class Skipped:
    """Stands in for a value that is saved beside the weights, and keeps nothing of it."""

    __slots__ = ()

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainDict:
    """Stands in for a subclass of `dict`, which may hold the weights."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


# Training scripts save these beside the weights, and `weights_only` alone refuses the file.
_SKIPPED_NAMES = {
    "argparse": "Namespace",
    "builtins": "dict float frozenset int list range slice",
    "collections": "deque",
    "datetime": "date datetime timedelta timezone",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "pathlib": "Path PosixPath WindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath",
    "pytorch_lightning.callbacks.model_checkpoint": "ModelCheckpoint",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
}
_DICT_NAMES = (
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
_STAND_INS: list[Any] = [
    *((_PlainDict, name) for name in _DICT_NAMES),
    *(
        (Skipped, f"{module}.{name}")
        for module, names in _SKIPPED_NAMES.items()
        for name in names.split()
    ),
]
# Torch keeps its allowed names in one set for the whole process.
_stand_ins_lock = threading.Lock()

_DOWNLOAD_AGAIN = "Copy or download it again."
_SAVE_AGAIN = (
    "If you trust the file, open it with `torch.load(path, weights_only=False)` "
    "and pass the state dict in it."
)


def read_file(path: Path) -> object:
    """Returns what a safetensors or `torch.save` file holds, with its tensors on the CPU."""
    with path.open("rb") as file:
        head = file.read(512)
    # Safetensors starts with the 64-bit length of a small JSON header.
    if head[4:9] == b"\0\0\0\0{":
        return _read_safetensors(path)
    if head.startswith(b"PK\x03\x04"):
        _check_checksums(path)
        return _read_torch(path)
    if head.startswith(pickle.PROTO):
        return _read_torch(path)
    raise CheckpointError(f"{path} {_describe_other_file(head)}")


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated or corrupt ({error}). {_DOWNLOAD_AGAIN}"
        ) from error


def _check_checksums(path: Path) -> None:
    """Torch writes a checksum for each tensor, but loads a damaged one without looking at it."""
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # zero if torch was told not to compute them
                    with archive.open(entry) as record:
                        while record.read(2**20):
                            pass
    except Exception as error:
        # Whether anything else about the archive is wrong is for torch's own reader to say.
        if "Bad CRC-32" in str(error):
            raise CheckpointError(f"{path} is corrupt ({error}). {_DOWNLOAD_AGAIN}") from error


def _read_torch(path: Path) -> object:
    with (
        path.open("rb") as file,
        _stand_ins_lock,
        torch.serialization.safe_globals(_STAND_INS),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle can fail with nearly any type.
            raise CheckpointError(f"{path} {_describe_failure(error)}") from error


def _describe_failure(error: Exception) -> str:
    message = str(error)
    if "TorchScript" in message:
        return (
            "is a TorchScript archive, which holds code. "
            "If you trust the file, pass `torch.jit.load(path).state_dict()`."
        )
    if isinstance(error, pickle.UnpicklingError):
        # A file cut inside a name also reads as an unknown name, so both causes are given.
        if name := re.search(r"GLOBAL (\S+)", message):
            return (
                f"holds a pickled `{name[1]}`, and unpickling that could run code. A whole module "
                "saved with `torch.save(model)` is such a file: save `model.state_dict()` instead. "
                f"{_SAVE_AGAIN} If it should hold only weights, it is truncated or corrupt."
            )
        if "Unsupported operand 149" in message:
            return (
                "uses pickle protocol 4 or later, which torch cannot read without the risk of "
                f"running code. {_SAVE_AGAIN}"
            )
    reason = message.partition("\n")[0].partition(". ")[0] or type(error).__name__
    return f"is truncated or corrupt, or not from `torch.save` ({reason}). {_DOWNLOAD_AGAIN}"


def _describe_other_file(head: bytes) -> str:
    if not head:
        return f"is empty. {_DOWNLOAD_AGAIN}"
    if b"git-lfs" in head:
        return "is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`."
    if re.search(rb"(?i)<!doctype html|<html", head):
        return "is a web page, not the weights. Download the raw file."
    if head.startswith(b"\x1f\x8b") or head[257:262] == b"ustar":
        return (
            "is a gzip or tar archive. Unpack it and pass the checkpoint inside. It may also be in "
            "the tar format of torch's first releases, which cannot be read without the risk of "
            f"running code. {_SAVE_AGAIN}"
        )
    if len(head) < 9:
        return f"is truncated: it has only {len(head)} bytes. {_DOWNLOAD_AGAIN}"
    return f"is neither a `torch.save` nor a safetensors file: it starts with {head[:16]!r}."
