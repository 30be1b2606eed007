"""A loss that runs at every step keeps the trace of its model, however many layers that has."""

import itertools

import numpy as np
import optax
import transformers

import jaxsync
from jaxsync._parallel import kept_calls


def test_a_deep_models_trace_is_kept(monkeypatch):
    replays, replay, steps = [], kept_calls._replayed, itertools.count()
    monkeypatch.setattr(kept_calls, "_replayed", lambda *a: replays.append(1) or replay(*a))
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], 4)
    config = transformers.BertConfig(num_hidden_layers=4, num_attention_heads=1, **sizes)

    def loss_fn(model, tokens):
        return model(tokens).pooler_output + next(steps) * 0

    trainer = jaxsync.Trainer(transformers.BertModel(config), optax.sgd(0.1), loss_fn, devices=[0])
    for _ in range(4):
        trainer.step(np.ones((2, 3), np.int32))
    assert len(replays) == 2
