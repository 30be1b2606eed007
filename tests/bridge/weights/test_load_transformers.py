"""Folders written by transformers, whose keys are not always those of its models."""

import pytest
import torch
import transformers

from torch_bridge import CheckpointError, convert, load_state_dict, state_dict


def vit():
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=32,
    )
    return transformers.ViTForImageClassification(config)


def gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=2, n_positions=4)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("build", [vit, gpt2])
def test_a_sharded_folder(tmp_path, build):
    saved, model = build(), convert(build())
    saved.save_pretrained(tmp_path, max_shard_size="1KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert load_state_dict(model, tmp_path) == ([], [])
    torch.testing.assert_close(state_dict(model), saved.state_dict(), rtol=0, atol=0)


def test_the_base_models_weights_with_an_obsolete_buffer():
    saved, model = gpt2(), convert(gpt2())
    weights = saved.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    assert load_state_dict(model, weights) == ([], [])
    torch.testing.assert_close(state_dict(model), saved.state_dict(), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match=r"Unexpected keys: 'h\.1\.ln_1\.bias'"):
        load_state_dict(model, weights | {"h.1.ln_1.bias": torch.ones(4)})
