"""Random programs, each written once for JAX and torch, against plain PyTorch on the whole batch.

`make programs` runs many, counts the outcomes, and measures the work that every device repeats.
`test_random_programs.py` runs a few.
"""

import argparse
import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jax import lax
from rows.primitives import DISTRIBUTIONS

import jaxsync
import torch_bridge

TIME, WIDTH = 2, 3


class Jax:
    """What the two libraries spell differently."""

    tanh, exp, where, stack, flip, roll = (
        jnp.tanh,
        jnp.exp,
        jnp.where,
        jnp.stack,
        jnp.flip,
        jnp.roll,
    )
    cat, arange, split = jnp.concatenate, jnp.arange, jnp.split
    detach, argsort, sort = lax.stop_gradient, jnp.argsort, jnp.sort
    top_k, softmax, logsumexp = lax.top_k, jax.nn.softmax, jax.nn.logsumexp
    solve, eye, constant = jnp.linalg.solve, jnp.eye, jnp.asarray

    def put(h, index, value):
        return h.at[index].set(value)

    def segment_sum(h, labels):
        return jax.ops.segment_sum(h, labels, WIDTH)

    def with_backward(rule, h):
        function = jax.custom_vjp(lambda h: h)
        function.defvjp(lambda h: (h, None), lambda _, g: (rule(g),))
        return function(h)

    def scan(step, start, xs):
        return lax.scan(lambda carry, x: (step(carry, x),) * 2, start, xs)[1]

    def cross_entropy(logits, labels):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return (losses * (labels > 0)).sum() / (labels > 0).sum()


class Torch:
    tanh, exp, where, stack, roll = torch.tanh, torch.exp, torch.where, torch.stack, torch.roll
    cat, arange, split = torch.cat, torch.arange, torch.chunk
    detach, argsort = torch.Tensor.detach, torch.argsort
    top_k, softmax, logsumexp = torch.topk, torch.softmax, torch.logsumexp
    solve, eye = torch.linalg.solve, torch.eye

    def constant(array):
        return torch.tensor(np.array(array))

    def flip(h, axis):
        return h.flip(axis)

    def sort(h, axis):
        return h.sort(axis).values

    def put(h, index, value):
        h = h.clone()
        h[index] = value
        return h

    def segment_sum(h, labels):
        return h.new_zeros(WIDTH, *h.shape[1:]).index_add(0, labels, h)

    def with_backward(rule, h):
        class Function(torch.autograd.Function):
            forward = staticmethod(lambda ctx, h: h.clone())
            backward = staticmethod(lambda ctx, g: rule(g))

        return Function.apply(h)

    def scan(step, start, xs):
        return torch.stack([start := step(start, x) for x in xs])

    def cross_entropy(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels, ignore_index=0)


def flat(h):
    return h.reshape(len(h), -1)


def count_rows(xp, m, h, y):
    m.seen[...] += len(h)
    return h


def remember_mean(xp, m, h, y):
    m.mean[...] = 0.5 * m.mean[...] + xp.detach(h).mean((0, 1))
    return h


def two_views(xp, m, h, y):
    first, second = xp.split(xp.tanh(m.bn(xp.cat([h[:, 0], h[:, 1] * 2]))), 2)
    return xp.stack([first, second], 1)


def hardest_again(xp, m, h, y):
    chosen = xp.top_k(h[:, 0, 0], (len(h) + 1) // 2)[1]
    return h + xp.tanh(h[chosen] @ m.w[...]).mean(0)


# Each maps `h` of shape (rows, TIME, WIDTH) to the same shape. `y` has a label for each row.
PARTS = {
    "linear": lambda xp, m, h, y: xp.tanh(h @ m.w[...]),
    "attention": lambda xp, m, h, y: xp.softmax(h @ h.swapaxes(1, 2), -1) @ h,
    "batch norm": lambda xp, m, h, y: m.bn(h.swapaxes(1, 2)).swapaxes(1, 2),
    "batch norm, folded": lambda xp, m, h, y: m.bn(h.reshape(-1, WIDTH)).reshape(h.shape),
    "batch norm, time first": lambda xp, m, h, y: (
        m.bn(h.swapaxes(0, 1).reshape(-1, WIDTH)).reshape(TIME, -1, WIDTH).swapaxes(0, 1)
    ),
    "two views": two_views,
    "own label": lambda xp, m, h, y: h * h[xp.arange(len(h)), 0, y][:, None, None],
    "put at own label": lambda xp, m, h, y: xp.put(h, (xp.arange(len(h)), 1, y), 0.5),
    "table": lambda xp, m, h, y: h + m.w[...][y][:, None],
    "scan over time": lambda xp, m, h, y: xp.scan(
        lambda state, x: xp.tanh(state @ m.w[...] + x), 0 * m.w[0] + 0 * h[:, 0], h.swapaxes(0, 1)
    ).swapaxes(0, 1),
    "over the size": lambda xp, m, h, y: h / len(h) + h * (1 / len(h)),
    "size as a number": lambda xp, m, h, y: h * (len(h) / 50) + (len(h) % 3) - 1 / len(h) ** 2,
    "constant of 86": lambda xp, m, h, y: h * 86 / 100,
    "branch on the size": lambda xp, m, h, y: h.swapaxes(0, 0) * 2 if len(h) > 4 else xp.tanh(h),
    "batch norm unless alone": lambda xp, m, h, y: h + m.bn(h[:, 0])[:, None] if len(h) > 2 else h,
    "count rows": count_rows,
    "remember the mean": remember_mean,
    "clamped weight gradient": lambda xp, m, h, y: (
        h @ xp.with_backward(lambda g: g.clip(-0.01, 0.01), m.w[...])
    ),
    "gradient over the size": lambda xp, m, h, y: xp.with_backward(lambda g: g / len(g), h),
    "centred gradient": lambda xp, m, h, y: xp.with_backward(lambda g: g - g.mean(0) + 0.01, h),
    "centred": lambda xp, m, h, y: h - h.mean(0) / 2,
    "over the maximum": lambda xp, m, h, y: h / (1 + abs(h).max()),
    "position": lambda xp, m, h, y: h + xp.arange(len(h))[:, None, None] / 8,
    "first row zero": lambda xp, m, h, y: xp.put(h, 0, 0.25),
    "times the last row": lambda xp, m, h, y: h * h[-1],
    "mixup": lambda xp, m, h, y: 0.7 * h + 0.3 * xp.roll(h, 1, 0),
    "reversed": lambda xp, m, h, y: xp.flip(h, 0),
    "permuted": lambda xp, m, h, y: h[xp.argsort(h[:, 1, 1] + xp.arange(len(h)) / 1024)],
    "running sum": lambda xp, m, h, y: h.cumsum(0) / 4,
    "misfolded": lambda xp, m, h, y: h.swapaxes(0, 1).reshape(h.shape),
    "scan over rows": lambda xp, m, h, y: xp.scan(lambda a, x: xp.tanh(a + x), 0 * h[0], h),
    "attention over rows": lambda xp, m, h, y: (
        xp.softmax(flat(h) @ flat(h).T, 1) @ flat(h)
    ).reshape(h.shape),
    "class means": lambda xp, m, h, y: h - xp.segment_sum(h, y)[y] / 8,
    "hardest again": hardest_again,
    "solve in each row": lambda xp, m, h, y: xp.solve(h @ h.swapaxes(1, 2) + xp.eye(TIME), h),
    "solve over rows": lambda xp, m, h, y: xp.solve(
        flat(h) @ flat(h).T + xp.eye(len(h)), flat(h)
    ).reshape(h.shape),
    "solve by the covariance": lambda xp, m, h, y: xp.solve(
        flat(h).T @ flat(h) + xp.eye(TIME * WIDTH), flat(h).T
    ).T.reshape(h.shape),
    "solve by a weight": lambda xp, m, h, y: xp.solve(
        m.w[...] + 4 * xp.eye(WIDTH), h.swapaxes(1, 2)
    ).swapaxes(1, 2),
}


def with_noise(name, xp, m, h, y):
    """The torch program gets the numbers that plain JAX draws for the whole batch."""
    labels = jnp.asarray(y.numpy()) if xp is Torch else y
    parameters = (labels[:, None] + jnp.arange(1.0, 4)) / 6
    drawn = DISTRIBUTIONS[name](jax.random.key(5), parameters)
    return h * xp.constant(jnp.cos(flat(drawn % 7).mean(1, float)))[:, None, None]


# For JAX programs only, since torch's generator is another.
NOISE = {f"{name} noise": functools.partial(with_noise, name) for name in DISTRIBUTIONS}


def everyone(values):
    return lax.all_gather(values, "batch", tiled=True)


def masked_attention(xp, m, h, y):
    scores = jax.nn.softmax(flat(h) @ everyone(flat(h)).T, 1, where=everyone(jaxsync.batch_mask()))
    return (scores @ everyone(flat(h))).reshape(h.shape)


def offset_position(xp, m, h, y):
    own = lax.axis_index("batch") * len(h) + jnp.arange(len(h))
    return everyone(h)[own] + own[:, None, None] / 8


# JAX code that is written per device, and the part that it equals on the whole batch.
COLLECTIVES = {
    "pmean": (lambda xp, m, h, y: h - lax.pmean(h.mean(0), "batch") / 2, "centred"),
    "psum": (
        lambda xp, m, h, y: h - lax.psum(h.sum(0), "batch") / lax.psum(2 * len(h), "batch"),
        "centred",
    ),
    "batch_mean": (
        lambda xp, m, h, y: h - jax.vmap(jax.vmap(jaxsync.batch_mean, 1), 1)(h) / 2,
        "centred",
    ),
    "gathered, masked": (masked_attention, "attention over rows"),
    "gathered, by position": (offset_position, "position"),
}


def lovasz(xp, h, y):
    errors = xp.sort(h.reshape(-1) ** 2, 0)
    return errors @ (errors * 0 + 1).cumsum(0) / len(errors) ** 2


LOSSES = {
    "rows": lambda xp, h, y: h**2,
    "mean": lambda xp, h, y: xp.exp(h / 4).mean(),
    "sum": lambda xp, h, y: xp.tanh(h).sum() * (1 / len(h)),
    "maximum": lambda xp, h, y: h.max() + ((h - h.mean()) ** 2).mean(),
    "ignored labels": lambda xp, h, y: xp.cross_entropy(h[:, 0], y),
    "dice": lambda xp, h, y: 1 - 2 * (h[:, 0] * h[:, 1]).sum(0) / ((h**2).sum((0, 1)) + 1),
    "contrastive": lambda xp, h, y: xp.logsumexp(h[:, 0] @ h[:, 1].T, 1) - h[:, 0, 0] * h[:, 1, 0],
    "hard examples": lambda xp, h, y: xp.top_k(flat(h**2).sum(1), (len(h) + 2) // 3)[0].mean(),
    "lovasz": lovasz,
}


class Case(NamedTuple):
    backend: str
    parts: list
    loss: str
    devices: int
    sizes: list
    entry: str


def cases(backend):
    names = sorted(PARTS) * 2 + ([*COLLECTIVES] * 3 + [*NOISE] if backend == "flax" else [])
    return st.builds(
        Case,
        st.just(backend),
        st.lists(st.sampled_from(names), min_size=1, max_size=4),
        st.sampled_from(sorted(LOSSES)),
        st.sampled_from([4, 3, 2, 1, 5, 8]),
        st.lists(st.sampled_from([7, 8, 5, 3, 2, 1, 4, 6, 11, 12]), min_size=2, max_size=2),
        st.sampled_from(["Trainer", "DataParallel", "MultiDevicesTrainStep", "micro_batches"]),
    )


def run(xp, model, x, y):
    h = x @ model.first[...]
    for name in model.case.parts:
        per_device, plain = COLLECTIVES.get(name, (None, name))
        part = per_device if per_device and xp is Jax else (PARTS | NOISE)[plain]
        h = part(xp, model, h, y)
    return h, LOSSES[model.case.loss](xp, h, y)


def initial(seed, *shape):
    return np.random.default_rng(seed).uniform(0.3, 1, shape) * (-1) ** np.arange(shape[-1])


class FlaxProgram(nnx.Module):
    def __init__(self, case):
        self.case = case._replace(parts=tuple(case.parts), sizes=())
        self.first, self.w = (nnx.Param(jnp.array(initial(i, WIDTH, WIDTH))) for i in (0, 1))
        self.bn = jaxsync.SynchronizedBatchNorm1d(WIDTH, eps=0.1)
        self.bn.weight[...], self.bn.bias[...] = (jnp.array(initial(i, WIDTH)) for i in (2, 3))
        self.seen, self.mean = nnx.Variable(jnp.zeros(())), nnx.Variable(jnp.zeros(WIDTH))

    def __call__(self, x, y):
        return run(Jax, self, x, y)


class TorchProgram(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.first, self.w = (
            torch.nn.Parameter(torch.tensor(initial(i, WIDTH, WIDTH))) for i in (0, 1)
        )
        self.bn = torch.nn.BatchNorm1d(WIDTH, eps=0.1).double()
        self.bn.weight.data, self.bn.bias.data = (torch.tensor(initial(i, WIDTH)) for i in (2, 3))
        self.register_buffer("seen", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, x, y):
        return run(Torch, self, x, y)


def variables(tree, kind=nnx.Variable):
    flat_state = nnx.to_flat_state(nnx.state(tree, nnx.All(kind, nnx.Not(nnx.RngState))))
    return {".".join(map(str, path)): np.array(variable[...]) for path, variable in flat_state}


def plain_step(model, x, y):
    """The outputs, the loss and the gradients. The model's state moves on."""
    model.zero_grad()
    h, loss = model(torch.tensor(x), torch.tensor(y))
    loss.mean().backward()
    grads = {k: 0 * p.detach() if p.grad is None else p.grad for k, p in model.named_parameters()}
    return h.detach().numpy(), loss.mean().item(), {k: g.numpy() for k, g in grads.items()}


def mean_loss(model, batch):
    return model(*batch)[1]


def runner(case, model):
    """A function like `plain_step` through one entry point, and one that reads the model."""
    devices = range(case.devices)
    if case.entry in ("Trainer", "micro_batches"):
        # This optimizer changes nothing, and keeps the gradient as its state.
        keep = optax.GradientTransformation(
            lambda p: p, lambda g, *_: (optax.tree.zeros_like(g), g)
        )
        # Batch norm would see one part at a time, which the plain program does not.
        has_norm = any("batch norm" in name or name == "two views" for name in case.parts)
        parts = 3 if case.entry == "micro_batches" and not has_norm else 1
        trainer = jaxsync.Trainer(model, keep, mean_loss, devices=devices, micro_batches=parts)
        return (
            lambda x, y: (None, trainer.step((x, y)).loss, variables(trainer.optimizer_state)),
            lambda: trainer.model,
        )
    if case.entry == "DataParallel":
        call = jaxsync.extend.ParallelCall(lambda model, *batch: model(*batch), devices)

        def objective(model, x, y):
            h, loss = call(model, x, y)
            return loss.mean(), h

        def step(x, y):
            h = jaxsync.DataParallel(nnx.clone(model), devices)(x, y)[0]
            (loss, same), grads = nnx.value_and_grad(objective, has_aux=True)(model, x, y)
            np.testing.assert_allclose(same, h, atol=1e-12)
            return h, loss, variables(grads)

        return step, lambda: model
    stepper = jaxsync.MultiDevicesTrainStep(lambda m, b: mean_loss(m, b).mean(), devices)

    def step_by_loaders(x, y):
        cuts = np.sort(np.random.default_rng(len(x)).integers(len(x) + 1, size=case.devices - 1))
        loaders = [iter([pair]) for pair in zip(np.split(x, cuts), np.split(y, cuts), strict=True)]
        outputs, _ = stepper.step(loaders, model)
        grads = jax.tree.map(lambda *parts: sum(parts), *(output.grads for output in outputs))
        return None, outputs[0].loss, variables(grads)

    return step_by_loaders, lambda: model


def batch_of(size):
    rng = np.random.default_rng(size)
    return rng.normal(size=(size, TIME, WIDTH)), (rng.permutation(size) + 1) % WIDTH


def check(case):
    """Raises AssertionError for a wrong result, and anything else for a refusal.

    Returns the share of the multiplications that every device does in full, at the larger size.
    """
    plain = TorchProgram(case)
    ours = FlaxProgram(case) if case.backend == "flax" else torch_bridge.convert(plain)
    step, model = runner(case, ours)
    for size in case.sizes:
        x, y = batch_of(size)
        h, loss, grads = plain_step(plain, x, y)
        our_h, our_loss, our_grads = step(x, y)
        actual = {"loss": our_loss, "gradients": our_grads, "state": variables(model())}
        expected = {"loss": loss, "gradients": grads, "state": dict(plain.state_dict())}
        if our_h is not None:
            actual["output"], expected["output"] = our_h, h
        for path, value in jax.tree.leaves_with_path(
            jax.tree.map(lambda *a: np.stack(a), actual, expected)
        ):
            message = f"{jax.tree_util.keystr(path)} at {size} rows"
            np.testing.assert_allclose(*value, 1e-8, 1e-9, equal_nan=False, err_msg=message)
    call = jaxsync.extend.ParallelCall(mean_loss, range(case.devices))
    return call.repeated_share(model(), batch_of(max(case.sizes)))


def outcome_of(case, shares):
    try:
        shares.append(share := check(case))
    except Exception as error:
        print(f"{case}\n{type(error).__name__}: {str(error)[:600]}\n", flush=True)
        return "wrong" if type(error) is AssertionError else "refused"
    if share > 0.5:
        print(f"{case}\nEvery device repeats {share:.0%} of the work.\n", flush=True)
    return "right" if share < 1 else "on one device"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=250, help="for each backend")
    parser.add_argument("--backends", nargs="+", default=["flax", "torch"])
    args = parser.parse_args()
    jaxsync.use_cpu_devices(8)
    jax.config.update("jax_enable_x64", True)
    counts = collections.Counter({"right": 0, "refused": 0, "on one device": 0, "wrong": 0})
    shares = []
    for backend in args.backends:

        @settings(
            max_examples=args.programs,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(cases(backend))
        def count(case):
            counts[outcome_of(case, shares)] += 1
            if counts.total() % 25 == 0:
                print(dict(counts), flush=True)
                jax.clear_caches()

        count()
    print(", ".join(f"{number} {outcome}" for outcome, number in counts.items()))
    print(
        f"Every device repeats {np.mean(shares):.1%} of a program's multiplications on average: "
        f"some in {np.count_nonzero(shares)} programs, and at most {max(shares):.0%}."
    )
    raise SystemExit(counts["right"] < counts.total())


if __name__ == "__main__":
    main()
