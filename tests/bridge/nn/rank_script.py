"""What each rank of `test_distributed.py` runs. Arguments name the cases."""

import contextlib
import copy
import os
import signal
import sys
import time
from pathlib import Path

import jax
import pytest
import torch
import torch.distributed as dist
from bridge.bridge_support import Lambda, randn, randomized
from bridge.nn.pooled import Residual, side_by_side
from bridge.nn.wrapper_support import assert_alike, in_jax, weighted_sum
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_bridge.nn import DataParallel, DistributedDataParallel
from torch_bridge.nn._execute import rank_group

RANK = int(os.environ["RANK"])
SIZES = (3, 2, 4, 4), (1, 2, 3, 5), (2, 2, 1, 2)


def batches(seed=0, ranks=None, sizes=SIZES):
    ranks = range(dist.get_world_size()) if ranks is None else ranks
    return {rank: (randn(*sizes[rank], seed=10 * seed + rank) + rank,) for rank in ranks}


def twins(build, **options):
    torch.manual_seed(0)
    net = randomized(build())
    torch.manual_seed(0)
    return DistributedDataParallel(randomized(build()), **options), net


def assert_trained_alike(model, net):
    for one in (model, net):
        torch.optim.SGD(one.parameters(), 0.1, weight_decay=0.1).step()
    gradients = [[p.grad for p in one.parameters()] for one in (model, net)]
    assert_alike(*gradients)
    assert_alike(dict(model.module.state_dict()), dict(net.state_dict()))
    model.zero_grad(), net.zero_grad()


def pass_over(model, net, given, loss=lambda output, rank: weighted_sum(output), **options):
    """One forward and backward pass of both."""
    expected = side_by_side(net, given, **options)
    total = sum(loss(output, rank) for rank, output in expected.items())
    (total / model.process_group.size()).backward()
    if RANK in given:
        output = model(*given[RANK])
        assert_alike(output, expected[RANK])
        loss(output, RANK).backward()


def train(build, given=batches, wrapper=None, **options):
    model, net = twins(build, **wrapper or {})
    for step in range(2):
        pass_over(model, net, given(step), **options)
        assert_trained_alike(model, net)
    return model


def unequal_rows_and_image_sizes():
    model = train(Residual)
    assert in_jax(model) == ["(top)"] and "on 2 devices" in model.explain()
    assert "2 calls in JAX; 1 compilation" in model.explain()
    assert jax.process_count() == 2 and jax.process_index() == RANK


def one_value_per_rank():
    def build():
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3, affine=False, eps=0.1))

    assert in_jax(train(build, lambda step: batches(step, sizes=[(1, 2)] * 2))) == ["(top)"]


def torchs_own_layer():
    assert in_jax(train(lambda: Residual(nn.SyncBatchNorm))) == ["(top)"]


def a_rank_without_rows():
    model = train(
        lambda: Residual(nn.SyncBatchNorm),
        lambda step: batches(step, sizes=[SIZES[0], (0, 2, 4, 4)]),
    )
    assert "side.1" not in in_jax(model)


class Peeking(Residual):
    def forward(self, x):
        return super().forward(x + 0 * x.sum().item() if len(x) == 1 else x)


def one_rank_falls_back():
    model = train(Peeking)
    assert in_jax(model) == ["main", "side", "head"]
    assert ("another rank" in model.explain()) == (RANK == 0)


def an_error_reaches_all_and_they_can_go_on():
    model, net = twins(Residual, strict=True)
    for shape, error in [((0, 2, 4, 4), "`strict` forbids"), ((2, 5, 4, 4), "channels")]:
        with pytest.raises(RuntimeError, match=error if RANK else "one has failed"):
            model(*batches(sizes=[SIZES[0], shape])[RANK])
    pass_over(model, net, batches())
    assert_trained_alike(model, net)


def frozen_batch_norm():
    def build():
        net = Residual()
        net.side.eval().requires_grad_(False)
        return net

    assert in_jax(train(build)) == ["(top)"]


class Checkpointed(Residual):
    def __init__(self, is_reentrant):
        super().__init__(lambda channels, **_: nn.BatchNorm2d(channels, track_running_stats=False))
        self.is_reentrant = is_reentrant

    def forward(self, x):
        if "forward" in vars(self.main[1]) and "forward" not in vars(self):  # the reference
            return super().forward(x)
        y = checkpoint(self.main, x.requires_grad_(), use_reentrant=self.is_reentrant)
        return self.head((y + self.side(x)).tanh())


def activation_checkpoints():
    for is_reentrant in (False, True):
        assert in_jax(train(lambda r=is_reentrant: Checkpointed(r))) == ["main", "side", "head"]


def no_sync():
    model, net = twins(Residual)
    with model.no_sync():
        pass_over(model, net, batches(0))
    pass_over(model, net, batches(1))
    assert_trained_alike(model, net)


def unused_parameters():
    """No rank uses `head`, and only the first one's loss uses `side`."""

    def build():
        net = Residual()
        return Lambda(lambda self, x: (self.main(x), self.side(x)), **dict(net.named_children()))

    def loss(outputs, rank):
        return weighted_sum(outputs[: 2 - rank])

    model = train(build, wrapper={"find_unused_parameters": True}, loss=loss)
    assert in_jax(model) == ["(top)"]


def gradient_penalty():
    model, net = twins(Residual)
    given = {rank: (x.requires_grad_(),) for rank, (x,) in batches().items()}
    total = sum(y.square().sum() for y in side_by_side(net, given).values())
    slopes = torch.autograd.grad(total, [x for (x,) in given.values()], create_graph=True)
    (sum(slope.square().sum() for slope in slopes) / 2 + total / 2).backward()
    total = model(*given[RANK]).square().sum()
    (slope,) = torch.autograd.grad(total, given[RANK], create_graph=True)
    (slope.square().sum() + total).backward()
    assert_trained_alike(model, net)


def two_wrappers():
    def critic():
        return nn.Sequential(nn.BatchNorm2d(1), nn.Conv2d(1, 1, 1))

    (first, first_net), (second, second_net) = twins(Residual), twins(critic)
    expected = side_by_side(nn.Sequential(first_net, second_net), given := batches())
    (sum(map(weighted_sum, expected.values())) / 2).backward()
    weighted_sum(second(first(*given[RANK]))).backward()
    assert_trained_alike(first, first_net)
    assert_trained_alike(second, second_net)


def join():
    """The first rank, which has JAX's service, runs out of batches first."""
    model, net = twins(Residual)
    steps = [batches(step, range(step, dist.get_world_size())) for step in range(RANK + 1)]
    with model.join():
        for given in steps:
            pass_over(model, net, given)
            assert_trained_alike(model, net)
    assert in_jax(model) == ["(top)"]
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, dict(net.state_dict()))
    assert_alike(dict(model.module.state_dict()), states[-1])


def evaluation_on_one_rank():
    """Torch's class would broadcast the buffers, for which all ranks must come."""
    model, net = twins(Residual)
    pass_over(model, net, batches())
    assert_trained_alike(model, net)
    if RANK == 0:
        x = randn(2, 2, 3, 3)
        with torch.no_grad():
            assert_alike(model.eval()(x), net.eval()(x))
            assert_alike(copy.deepcopy(model)(x), net(x))
        assert in_jax(model) == ["(top)"]
    pass_over(model.train(), net.train(), batches(1))
    assert_trained_alike(model, net)


def autocast():
    net = randomized(Residual()).float()
    model = DistributedDataParallel(copy.deepcopy(net))
    given = {rank: (x.float(),) for rank, (x,) in batches().items()}
    with torch.autocast("cpu", torch.bfloat16):
        output = model(*given[RANK])
    output.sum().backward()
    assert output.dtype == torch.bfloat16 and in_jax(model) == ["(top)"]
    assert_alike(output.float(), side_by_side(net, given)[RANK], tolerance=0.05)


def detector():
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    def build():
        backbone = nn.Sequential(nn.Conv2d(3, 4, 3, 8), nn.BatchNorm2d(4), nn.ReLU())
        backbone.out_channels = 4
        anchors = AnchorGenerator(((16,),), ((1.0,),))
        net = RetinaNet(backbone, 2, 32, 64, anchor_generator=anchors)
        net.head.classification_head.conv = net.head.regression_head.conv = nn.Identity()
        return net

    def given(step):
        box = {"boxes": torch.tensor([[2.0, 3, 20, 19]]).double(), "labels": torch.tensor([1])}
        images = [randn(3, 32, 32, seed=step + i) for i in range(2)], [randn(3, 32, 64, seed=step)]
        return {rank: (own, [box] * len(own)) for rank, own in enumerate(images)}

    assert "backbone" in in_jax(train(build, given))


def ranks_in_different_layers():
    def forward(self, x):
        return self.side(x) if x.sum().item() and RANK else self.main(x)

    model, _ = twins(lambda: Lambda(forward, **dict(Residual().named_children())))
    with pytest.raises(RuntimeError, match="must call the same batch norms"):
        model(*batches()[RANK])

    def both(self, x):
        return [self.main(x + 0 * x.sum().item()), self.side(x)][RANK]

    model, _ = twins(lambda: Lambda(both, **dict(Residual().named_children())))
    with pytest.raises(RuntimeError, match=r"backward pass of `(main|side)`.*elsewhere"):
        model(*batches()[RANK]).sum().backward()


def torchs_options():
    for options in ({"static_graph": True}, {"gradient_as_bucket_view": True}):
        assert in_jax(train(Residual, wrapper=options)) == ["(top)"]
    with pytest.raises(RuntimeError, match="TorchScript cannot"):
        DistributedDataParallel(torch.jit.script(nn.BatchNorm1d(2)))(torch.ones(2, 2))


def data_parallel_in_a_process_group():
    net = randomized(Residual(nn.SyncBatchNorm))
    model = DataParallel(copy.deepcopy(net), [0])
    assert_alike(model(*batches()[RANK]), side_by_side(net, batches())[RANK])
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        DataParallel(net, [0, 1])(*batches()[RANK])
    plain, (x,) = randomized(Residual()), batches()[RANK]
    assert_alike(DataParallel(copy.deepcopy(plain), [0])(x), plain(x))


def saving():
    model = train(Residual)
    if RANK == 0:
        torch.save(model.state_dict(), Path(os.environ["FOLDER"], "model.pt"))


def resuming():
    """On another number of ranks."""
    model, net = twins(Residual)
    model.load_state_dict(torch.load(Path(os.environ["FOLDER"], "model.pt")))
    for step in range(2):
        given = batches(step, range(2))
        (sum(map(weighted_sum, side_by_side(net, given).values())) / 2).backward()
        torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1).step()
        net.zero_grad()
    pass_over(model, net, batches(2))
    assert_trained_alike(model, net)


def a_subgroup():
    """It starts JAX for its own ranks. So in later cases, JAX cannot reach all of them."""
    group = dist.new_group([1, 2])
    if RANK:
        model = train(Residual, lambda step: batches(step, [1, 2]), {"process_group": group})
        assert in_jax(model) == ["(top)"] and jax.process_count() == 2
    else:
        jax.numpy.ones(1)


def groups_of_layers():
    groups = [[0, 1], [2]]
    own, _ = dist.new_subgroups_by_enumeration(groups)

    def build():
        net = Residual()
        net.side[1] = nn.SyncBatchNorm(3, track_running_stats=False, process_group=own)
        return net

    def groups_of(layer, ranks):
        return groups if isinstance(layer, nn.SyncBatchNorm) else [ranks]

    model = train(build, groups=groups_of)
    assert in_jax(model) == ["(top)"] and rank_group(model.process_group, model)._devices is None


def work_after_the_others_have_gone():
    """The first rank, with JAX's service, exits while the others still need JAX."""
    model, net = twins(Residual)
    if RANK:
        while jax.distributed.is_initialized():
            time.sleep(0.1)
        x = randn(2, 2, 2, 2)
        assert_alike(model.module.eval()(x), DataParallel(net.eval(), [0])(x))


def failing(how):
    model, _ = twins(Residual)
    model(*batches()[RANK]).sum().backward()
    output = model(*batches()[RANK])
    if int(os.environ["FAILING"]) == RANK:
        how()
    with contextlib.suppress(Exception):
        output.sum().backward()
        return
    print(f"rank {RANK} was told", flush=True)
    sys.exit(1)


def exits():
    failing(sys.exit)


def dies():
    failing(lambda: os.kill(os.getpid(), signal.SIGKILL))


def raises():
    failing(lambda: 1 / 0)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    dist.init_process_group("gloo")
    for case in sys.argv[1:]:
        globals()[case]()
        print(f"rank {RANK} passed {case}", flush=True)
