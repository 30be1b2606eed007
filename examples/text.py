"""Fine-tunes a pretrained MiniLM on texts of many lengths, with few compilations.

    python examples/text.py

It learns which package of Python's standard library a docstring is from. The tokenizer pads each
batch to its longest text, and `deep_pad` goes on to one of a few lengths. Run it twice: the second
run loads its programs from the cache. Downloads about 90 MB from the Hugging Face hub.
"""

import argparse
import ast
import random
import sysconfig
import time
from pathlib import Path
from typing import Any

import optax
import torch
import transformers
from torch.utils.data import DataLoader

import jaxsync

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = "asyncio", "email", "logging", "unittest"
TEXTS_PER_PACKAGE = 100


def docstrings(package: str) -> list[str]:
    """The first paragraph of each."""
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    found = (ast.get_docstring(n) for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef))
    return sorted({text.split("\n\n")[0] for text in found if text})


def loss_fn(model: Any, batch: Any) -> Any:
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return losses, {"accuracy": logits.argmax(-1) == batch["labels"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    jaxsync.use_cpu_devices(2)
    random.seed(0)
    torch.manual_seed(0)

    examples = [
        (text, label)
        for label, package in enumerate(PACKAGES)
        for text in random.sample(docstrings(package), TEXTS_PER_PACKAGE)
    ]
    random.shuffle(examples)
    held_out = len(examples) // 5
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    lengths = {"the tokenizer": set(), "deep_pad": set()}

    def collate(rows: list[tuple[str, int]]) -> transformers.BatchEncoding:
        texts, labels = map(list, zip(*rows, strict=True))
        batch = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        padded = jaxsync.deep_pad(batch, fill={"input_ids": tokenizer.pad_token_id})
        lengths["the tokenizer"].add(batch["input_ids"].shape[1])
        lengths["deep_pad"].add(padded["input_ids"].shape[1])
        return padded

    net = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(PACKAGES)
    )
    start = time.perf_counter()
    trainer = jaxsync.Trainer(net.train(), torch.optim.AdamW(net.parameters(), 1e-4), loss_fn)
    trainer.fit(
        DataLoader(examples[held_out:], 16, shuffle=True, collate_fn=collate),
        args.epochs,
        val_loader=DataLoader(examples[:held_out], 16, collate_fn=collate),
    )
    for name, found in lengths.items():
        print(f"Lengths after {name}: {sorted(found)}")
    print(f"{time.perf_counter() - start:.0f} s, with any compilation")


if __name__ == "__main__":
    main()
