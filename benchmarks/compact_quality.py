"""Trains two tasks with wide and with compact state, on three seeds each."""

import argparse
import gzip
import sys
from functools import partial
from pathlib import Path

import torch
from race import print_header, print_row
from torch import nn

import gradstep as gs

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import finetune

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
TEXT, MODEL, SEEDS = Path("/usr/share/common-licenses/GPL-3"), "distilbert/distilgpt2", range(3)


def fashion(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header: int) -> torch.Tensor:
        data = gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 784) / 255, read("labels-idx1", 8).long()


def in_float32(model: nn.Module) -> None:
    """The weights stay bf16, and so do their gradients. Most CPUs are slow in bf16 products."""
    for layer in list(model.modules()):
        for name, _ in list(layer.named_parameters(recurse=False)):
            nn.utils.parametrize.register_parametrization(layer, name, _Upcast(), unsafe=True)


class _Upcast(nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def accuracy(compact: bool, seed: int, steps: int = 2400) -> str:
    torch.manual_seed(seed)
    (images, labels), (test_images, test_labels) = fashion("train"), fashion("t10k")
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    in_float32(model := nn.Sequential(*layers).bfloat16())
    optimizer = gs.AdamW(model, gs.schedules.cosine(2e-3, steps), compact=compact)
    for batch in torch.randint(len(images), (steps, 128)):
        optimizer.minimize(nn.functional.cross_entropy(model(images[batch]), labels[batch]))
    return f"{(model(test_images).argmax(1) == test_labels).float().mean():.2%}"


def held_out_loss(compact: bool, seed: int, steps: int) -> str:
    def optimizer(model: nn.Module, lr: float) -> gs.Optimizer:
        in_float32(model)
        return gs.AdamW(model, lr, compact=compact)

    tokenizer = finetune.AutoTokenizer.from_pretrained(MODEL)
    rows = finetune.as_rows(tokenizer(TEXT.read_text("utf-8"), verbose=False).input_ids)
    losses = finetune.finetune(MODEL, rows, steps, 2e-5, new_optimizer=optimizer, seed=seed)[1]
    return f"{losses[steps]:.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="of the fine-tune")
    tasks = {
        "Fashion-MNIST accuracy of an MLP": accuracy,
        "distilgpt2's held-out loss": partial(held_out_loss, steps=parser.parse_args().steps),
    }
    print_header("bf16 weights, three seeds", "wide", "compact")
    for label, task in tasks.items():
        print_row(label, *(", ".join(task(x, seed) for seed in SEEDS) for x in (False, True)))
