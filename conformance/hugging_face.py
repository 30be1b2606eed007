"""Models of the `transformers` library, narrow and two layers deep."""

import functools
from typing import Any

import torch
import transformers

from conformance.case import ROWS, Case, Sample, images

_ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
_WHISPER = {
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "num_mel_bins": 8,
    "max_source_positions": 10,
}
_WAV2VEC2 = {
    "conv_dim": (8, 8),
    "conv_kernel": (10, 3),
    "conv_stride": (5, 2),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "layerdrop": 0.0,
    "apply_spec_augment": False,
}


def _mask(length: int) -> torch.Tensor:
    return (torch.arange(length) < length - torch.arange(ROWS)[:, None] * (length // 4)).long()


def _tokens() -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(50, (ROWS, 9)), "attention_mask": _mask(9)}


def _sample(family: str) -> Sample:
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    pixels = {"pixel_values": images(3, 32, 32)[0]}
    recipes: dict[str, tuple[Any, dict[str, Any], dict[str, torch.Tensor]]] = {
        "BERT": ("BertForMaskedLM", _ENCODER | {"vocab_size": 50}, _tokens()),
        "GPT-2": (
            "GPT2LMHeadModel",
            {
                "n_embd": 32,
                "n_layer": 2,
                "n_head": 4,
                "vocab_size": 50,
                "bos_token_id": 0,
                "eos_token_id": 0,
            },
            _tokens(),
        ),
        "T5": (
            "T5ForConditionalGeneration",
            {
                "d_model": 32,
                "d_kv": 8,
                "d_ff": 48,
                "num_layers": 2,
                "num_heads": 4,
                "vocab_size": 50,
            },
            _tokens() | {"decoder_input_ids": torch.randint(50, (ROWS, 6))},
        ),
        "ViT": (
            "ViTForImageClassification",
            _ENCODER | {"image_size": 32, "patch_size": 8},
            pixels,
        ),
        "ResNet": (
            "ResNetForImageClassification",
            {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]},
            pixels,
        ),
        "Wav2Vec2": (
            "Wav2Vec2ForCTC",
            _ENCODER | _WAV2VEC2,
            {"input_values": images(200)[0], "attention_mask": _mask(200)},
        ),
        "Whisper": (WhisperEncoder, _WHISPER, {"input_features": images(8, 20)[0]}),
    }
    kind, options, inputs = recipes[family]
    kind = getattr(transformers, kind) if isinstance(kind, str) else kind
    note = "layer drop and SpecAugment off" if family == "Wav2Vec2" else ""
    return Sample(kind(kind.config_class(**options)), inputs, kind.__name__, note)


def cases() -> list[Case]:
    families = "BERT", "GPT-2", "T5", "ViT", "ResNet", "Wav2Vec2", "Whisper"
    return [Case("named", family, functools.partial(_sample, family)) for family in families]
