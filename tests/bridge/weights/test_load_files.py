"""Checkpoint files as people save them. Each loads exactly, or leaves the model as it was."""

import argparse
import collections
import datetime
import gzip
import json
import os
import pathlib
import sys
import types
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from torch_bridge import CheckpointError, convert, load_state_dict, state_dict

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n"
INDEX = "model.safetensors.index.json"
WRITERS = {
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


@pytest.fixture
def weights():
    torch.manual_seed(0)
    state = network().state_dict()
    return {key: (9 * torch.rand(x.shape) + 1).to(x.dtype) for key, x in state.items()}


def check_loads(source, weights):
    model = convert(network())
    assert load_state_dict(model, source) == ([], [])
    torch.testing.assert_close(state_dict(model), weights, rtol=0, atol=0)


def check_refused(source, message, error=CheckpointError):
    net = network()
    model = convert(net)
    with pytest.raises(error, match=message):
        load_state_dict(model, source, strict=False)
    torch.testing.assert_close(state_dict(model), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("writer", WRITERS)
def test_the_content_decides_the_format(tmp_path, weights, writer):
    suffixes = ["pt", "PTH", "pth.tar", "bin", "Ckpt", "safetensors", "SafeTensors", ""]
    for number, suffix in enumerate(suffixes):
        WRITERS[writer](weights, path := tmp_path / f"poids é {number}.{suffix}")
        check_loads(path if number % 2 else str(path), weights)


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_saved_from_cuda(tmp_path, weights, writer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        WRITERS[writer](weights, tmp_path / "gpu.pt")
    assert b"cuda:3" in (tmp_path / "gpu.pt").read_bytes()
    check_loads(tmp_path / "gpu.pt", weights)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(tmp_path, weights, writer, dtype):
    saved = {key: x.to(dtype) if x.is_floating_point() else x for key, x in weights.items()}
    WRITERS[writer](saved, tmp_path / "a.pt")
    check_loads(tmp_path / "a.pt", {key: x.to(weights[key].dtype) for key, x in saved.items()})


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_what_training_scripts_save_beside_the_weights(tmp_path, weights, writer):
    net = network()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.rand(2, 3)).sum().backward()
    optimizer.step()
    checkpoint = {
        "epoch": 3,
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs"), steps=range(3)),
        "best": np.float64(0.9),
        "rng": (torch.get_rng_state(), np.random.get_state()),
        "log": collections.defaultdict(list, loss=[1.0]),
        "when": datetime.datetime(2024, 1, 2),
        "version": torch.__version__,
        "net_G": weights,
    }
    WRITERS[writer](checkpoint, tmp_path / "last.ckpt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        allowed = set(torch.serialization.get_safe_globals())
        check_loads(tmp_path / "last.ckpt", weights)
        assert set(torch.serialization.get_safe_globals()) == allowed


def test_weights_inside_a_third_partys_dictionary(tmp_path, weights, monkeypatch):
    module = types.ModuleType("easydict")
    module.EasyDict = type("EasyDict", (dict,), {"__module__": "easydict"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "easydict", module)
        torch.save(module.EasyDict(state_dict=weights), tmp_path / "a.pt")
    check_loads(tmp_path / "a.pt", weights)


def test_the_file_can_change_after_loading(tmp_path, weights):
    safetensors.torch.save_file(weights, path := tmp_path / "a.safetensors")
    load_state_dict(model := convert(network()), path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    torch.testing.assert_close(state_dict(model), weights, rtol=0, atol=0)


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=30)
@given(fraction=st.floats(0.002, 0.9999))
def test_a_file_cut_anywhere(tmp_path, weights, writer, fraction):
    WRITERS[writer](weights, path := tmp_path / "cut.pt")
    os.truncate(path, max(1, int(path.stat().st_size * fraction)))
    check_refused(path, r"cut\.pt.*truncated")


def test_a_damaged_tensor(tmp_path, weights):
    torch.save(weights, path := tmp_path / "a.pt")
    good = weights["1.bias"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(good, good[::-1]))
    check_refused(path, "is corrupt.*CRC")


def test_a_file_saved_without_checksums(tmp_path, weights):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weights, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    check_loads(tmp_path / "a.pt", weights)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (gzip.compress(b"weights", mtime=1), "gzip or tar"),
        (b"Entry not found", "starts with b'Entry not found'"),
    ],
)
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_files_that_are_not_weights(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    check_refused(tmp_path / name, f"{name}.*{message}")


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_a_pickled_module(tmp_path, writer):
    WRITERS[writer](network(), tmp_path / "whole.pt")
    check_refused(tmp_path / "whole.pt", r"pickled `torch.*Sequential`.*model\.state_dict\(\)")


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_code_in_a_file_never_runs(tmp_path, weights, writer, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    WRITERS[writer]({"model": weights, "extra": MakesAFolder()}, tmp_path / "a.pt")
    check_refused(tmp_path / "a.pt", "mkdir`.*could run code")
    assert not (tmp_path / "ran").exists()


def test_other_things_that_torch_saves(tmp_path, weights):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "script.pt")
    check_refused(tmp_path / "script.pt", "TorchScript archive")
    torch.save(weights, tmp_path / "new.pt", pickle_protocol=4)
    check_refused(tmp_path / "new.pt", "pickle protocol 4")
    torch.save(torch.ones(1), tmp_path / "tensor.pt")
    check_refused(tmp_path / "tensor.pt", "holds no state dict")
    check_refused(tmp_path / "absent.pt", "absent.pt", FileNotFoundError)


def write_shards(folder, weights, writer="safetensors", index=INDEX):
    folder.mkdir(exist_ok=True)
    weight_map = {key: f"part-{key[0]}.{writer}" for key in weights}
    for name in set(weight_map.values()):
        WRITERS[writer]({k: x for k, x in weights.items() if weight_map[k] == name}, folder / name)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return folder / index


@pytest.mark.parametrize(
    ("writer", "index"),
    [("safetensors", INDEX), ("zip", "pytorch_model.bin.index.json"), ("zip", "Unet.INDEX.JSON")],
)
def test_shards(tmp_path, weights, writer, index):
    (tmp_path / "config.json").write_text("{}")
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    check_loads(write_shards(tmp_path, weights, writer, index), weights)
    check_loads(tmp_path, weights)


def test_shards_in_a_hub_cache_are_links(tmp_path, weights):
    write_shards(tmp_path / "blobs", weights)
    (tmp_path / "snapshot").mkdir()
    for blob in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / blob.name).symlink_to(f"../blobs/{blob.name}")
    check_loads(tmp_path / "snapshot", weights)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(tmp_path, weights, encoding):
    index = write_shards(tmp_path, weights)
    text = index.read_text().replace('"part', r'".\\part')
    index.write_text(text, encoding, newline="\r\n")
    check_loads(tmp_path, weights)


@pytest.mark.parametrize("escape", ["../", "..\\", "a/../../", "{}/", "C:"])
def test_a_shard_outside_the_folder(tmp_path, weights, escape):
    write_shards(tmp_path, weights)
    index = write_shards(tmp_path / "inner", weights)
    quoted = json.dumps(escape.format(tmp_path))[:-1]
    index.write_text(index.read_text().replace('"part-1', f"{quoted}part-1"))
    check_refused(index, "part-1.*leaves the index's folder")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: LFS_POINTER.decode(), "Git LFS pointer"),
        (lambda text: text[:-9], "not a valid JSON.*line"),
        (lambda text: "[" * 100_000, "not a valid JSON"),
        (lambda text: "[]", 'needs a "weight_map"'),
        (lambda text: text.replace('"1.bias"', '"0.bias"'), "'0.bias' is given twice"),
        (lambda text: text.replace('"part-1.safetensors"', "null"), "in None"),
        (lambda text: text.replace("part-1", "part-2"), "'part-2.safetensors', which is missing"),
        (lambda text: text.replace("part-1", "part-0"), "'1.weight' in part-0.*does not hold"),
    ],
)
def test_a_bad_index(tmp_path, weights, edit, message):
    index = write_shards(tmp_path, weights)
    index.write_text(edit(index.read_text()))
    check_refused(tmp_path, message)


def test_a_bad_last_shard(tmp_path, weights):
    write_shards(tmp_path, weights)
    (tmp_path / "part-1.safetensors").write_bytes(LFS_POINTER)
    check_refused(tmp_path, r"part-1\.safetensors is a Git LFS pointer")


def test_choosing_in_a_folder(tmp_path, weights):
    check_refused(tmp_path, "holds no checkpoint")
    torch.save(weights, tmp_path / "best.PTH")
    (tmp_path / "._best.PTH").write_bytes(b"macOS")
    check_loads(tmp_path, weights)
    torch.save(weights, tmp_path / "last.pth")
    check_refused(tmp_path, "best.PTH and last.pth")
    doubled = {key: 2 * x for key, x in weights.items()}
    safetensors.torch.save_file(doubled, tmp_path / "model.safetensors")
    check_loads(tmp_path, doubled)
