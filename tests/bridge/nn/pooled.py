"""The reference for peers: plain torch in one process, with each batch norm on all their values."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def side_by_side(net, batches, groups=lambda layer, peers: [peers]):
    """The output on each of `batches`, a dict of argument tuples by peer.

    Each peer has a thread. In a batch norm, each pixel of each becomes a row of one batch.
    """
    barrier, inputs, outputs = threading.Barrier(len(batches), timeout=300), {}, {}

    def pooled(peer, own, layer, x):
        inputs[peer] = x.movedim(1, -1), own
        if barrier.wait() == 0:
            for group in groups(layer, list(batches)):
                rows = [inputs[i][0].flatten(0, -2) for i in group]
                first = torch.cat(rows)[..., *[None] * (x.dim() - 2)]
                parts = _BatchNorm.forward(inputs[group[0]][1], first).split(list(map(len, rows)))
                outputs.update(
                    (i, y.reshape(inputs[i][0].shape)) for i, y in zip(group, parts, strict=True)
                )
        barrier.wait()
        return outputs[peer].movedim(-1, 1).clone(memory_format=torch.contiguous_format)

    def run(peer):
        shared = [*net.parameters(), *(net.buffers() if peer == min(batches) else ())]
        shared += [getattr(layer, "process_group", None) for layer in net.modules()]
        twin = copy.deepcopy(net, {id(x): x for x in shared})
        for own, layer in zip(twin.modules(), net.modules(), strict=True):
            if isinstance(layer, _BatchNorm) and layer.training:
                own.forward = functools.partial(pooled, peer, own, layer)
        return twin

    def call(twin, args):
        try:
            return twin(*args)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(batches)) as pool:
        results = pool.map(call, list(map(run, batches)), batches.values())
        return dict(zip(batches, results, strict=True))


class Residual(nn.Module):
    """Its two batch norms do not depend on each other, so a compiler may order them either way."""

    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), norm(3, momentum=None))
        self.side = nn.Sequential(nn.Conv2d(2, 3, 1), norm(3))
        self.head = nn.Conv2d(3, 1, 1)

    def forward(self, x):
        return self.head((self.main(x) + self.side(x)).tanh())
