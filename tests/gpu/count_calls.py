"""Counts what a warm step asks of the stand-in GPUs, under our wrapper and under torch's."""

import argparse
import json

import torch
from gpu.stand_in.counters import COUNTERS, counting
from torch import nn

import torch_bridge

ROWS = 16


def dense(depth):
    blocks = ([nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)] for _ in range(depth))
    return nn.Sequential(*(layer for block in blocks for layer in block)), torch.ones(ROWS, 8)


def text():
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    return nn.Sequential(nn.Embedding(9, 64), layer), torch.ones(ROWS, 32, dtype=torch.int64)


def resnet50():
    import torchvision

    return torchvision.models.resnet50(), torch.ones(ROWS, 3, 64, 64)


MODELS = {"small": lambda: dense(1), "deep": lambda: dense(8), "text": text, "resnet50": resnet50}


def warm_step(wrapper, net, x):
    model, x = wrapper(net.cuda()), x.cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        with counting() as counts, torch.autocast("cuda", torch.bfloat16):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    assert "ran in torch" not in str(getattr(model, "explain", str)())
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    wrappers = {"ours": torch_bridge.nn.DataParallel, "torch": nn.DataParallel}
    results = {
        model: {name: warm_step(wrapper, *MODELS[model]()) for name, wrapper in wrappers.items()}
        for model in options.models
    }
    if options.json:
        return print(json.dumps(results))
    for model, by_wrapper in results.items():
        for name, counts in by_wrapper.items():
            print(f"{model}, {name}:", ", ".join(f"{counts[c]:,} {c}" for c in COUNTERS))


if __name__ == "__main__":
    main()
