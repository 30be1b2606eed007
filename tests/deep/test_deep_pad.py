import dataclasses
import warnings
from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import torch_bridge.nn
from jaxsync import RecompilationWarning, Trainer, deep_pad

LADDER = np.array([16, 32, 64, 128, 192, 256, 384, 512, 768, 1024])


@given(
    shape=st.lists(st.integers(0, 40), max_size=3),
    axes=st.sets(st.integers(-3, 3), min_size=1, max_size=2),
    make=st.sampled_from([np.asarray, jnp.asarray, torch.tensor]),
)
def test_the_values_stay_and_the_rest_is_filled(shape, axes, make):
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    chosen = {axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)}
    lengths = [LADDER[n <= LADDER][0] if i in chosen else n for i, n in enumerate(shape)]
    expected = np.full(lengths, -7, np.int32)
    expected[tuple(map(slice, shape))] = values
    (padded,) = deep_pad([given := make(values)], tuple(axes), -7)
    assert type(padded) is type(given) and padded.dtype == given.dtype
    np.testing.assert_array_equal(padded, expected, strict=False)


def test_each_length_goes_to_the_next_of_the_ladder():
    lengths = [deep_pad(np.empty((0, n))).shape[1] for n in range(1025)]
    assert lengths == LADDER[np.searchsorted(LADDER, range(1025))].tolist()
    assert len(set(lengths[4:201])) == 6


@dataclasses.dataclass
class Targets:
    labels: object
    labels_mask: object


def test_the_innermost_key_gives_the_fill():
    x = torch.ones(1, 3, dtype=torch.bfloat16)
    tree = UserDict(ids=x, mask=x.bool(), targets=Targets([x], x), name="a", topic=x[0])
    padded = deep_pad(tree, fill={"labels": -100, "targets": -torch.inf})
    assert type(padded) is UserDict and list(padded) == list(tree) and tree["ids"] is x
    targets = padded["targets"]
    arrays = padded["ids"], padded["mask"], targets.labels[0], targets.labels_mask
    assert [array[0, -1].item() for array in arrays] == [0, False, -100, -torch.inf]
    assert padded["topic"] is tree["topic"] and padded["name"] == "a"


def test_gradients_pass():
    assert jax.jit(jax.grad(lambda x: deep_pad(x, fill=2).sum()))(jnp.ones((1, 3))).sum() == 3
    deep_pad(x := torch.ones(1, 3, requires_grad=True)).sum().backward()
    assert x.grad.sum() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fill": {"label": -1}}, r"names 'label', but .* only tree\['labels'\]"),
        ({"fill": -100}, r"`tree\['labels'\]` is of uint8, so it cannot be padded with -100"),
        ({"fill": 0.5}, "cannot be padded with 0.5"),
        ({"fill": {"labels": None}}, "cannot be padded with None"),
        ({"axis": 1.0}, "`axis` must be an integer"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        deep_pad({"labels": np.ones((2, 3), np.uint8)}, **options)


class Reader(torch.nn.Sequential):
    def forward(self, batch):
        return self[0](batch["input_ids"])


@pytest.mark.sweep
@pytest.mark.parametrize("in_torch", [False, True])
def test_a_tokenizers_batches_share_a_program(in_torch, compilations):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "_": 2}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")

    def loss(model, batch):
        return (model(batch.input_ids)[..., 0] * batch["attention_mask"]).sum(1)

    net = torch.nn.Embedding.from_pretrained(torch.tensor([[1.0], [10], [100]]), freeze=False)
    trainer = Trainer(net, optax.sgd(0), torch_bridge.function(loss) if in_torch else loss)
    wrapper = torch_bridge.nn.DataParallel(Reader(net), strict=True)
    for texts, mean in [(["a", "a b b", "b a"], 11), (["b", "a", "a"], 4), (["a " * 9, "a"], 5)]:
        batch = deep_pad(tokenizer(texts, padding=True, return_tensors="pt"), fill={"input_ids": 2})
        assert type(batch) is transformers.BatchEncoding and batch.tokens(1)[0] == "a"
        assert float(trainer.step(batch).loss) == pytest.approx(mean)
        assert wrapper(batch).equal(net(batch.input_ids))
    assert len(compilations) == 1
    for _ in range(20):  # it would give up, and raise, if each batch were another call to it
        wrapper(deep_pad(tokenizer(["a", "b"], return_tensors="pt")))


def test_the_warning_shows_the_line_that_ends_it(compilations):
    def evaluate(prepare):
        trainer = Trainer(nnx.Dict(w=nnx.Param(jnp.ones(()))), optax.sgd(0.1), loss, devices=[0])
        return trainer.evaluate([prepare(np.ones((2, n), np.float32)) for n in lengths])["loss"]

    def loss(model, x):
        return model.w * x.sum(1)

    lengths = 4, 20, 40, 100, 200
    with pytest.warns(RecompilationWarning, match=r"batch = jaxsync.deep_pad\(batch, axis=1\)"):
        assert evaluate(lambda x: x) == pytest.approx(np.mean(lengths))
    lengths = range(4, 201, 7)
    with warnings.catch_warnings(action="error"):
        assert evaluate(deep_pad) == pytest.approx(np.mean(lengths))
    assert len(compilations) == 5 + 6
