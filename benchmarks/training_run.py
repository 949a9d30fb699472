"""A whole run of examples/gpt.py: what do Muon's optimizers reach in half of AdamW's time?

torch's fused AdamW takes a fixed number of steps. The others follow the same schedule by the clock,
and stop at half of its time. Each one's learning rate is the best of a grid of powers of two, found
with seed 0 by walking until both neighbours are worse. The other seeds then use that rate.
"""

import argparse
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from compact import bytes_each
from modern_rules import is_quick_in_bf16, without_bf16
from race import print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import gpt

STEPS, SEEDS = 600, 3
SIZES = {"0.2M": (64, 3), "0.7M": (128, 3)}  # width and layers
FIRST_RATES = {"AdamW": 2**-7, "torch's Muon": 2**-5, "gradstep": 2**-5}


def python_source() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text("utf-8") for file in files)


def bible() -> str:
    """The King James version, from Debian's bible-kjv."""
    return subprocess.check_output(["bible", "-l80", "gen1:1-rev22:21"], text=True)


TEXTS = {"Python source": python_source, "the Bible": bible}


class Result(NamedTuple):
    loss: float
    seconds: float
    steps: int
    bytes: float


def torchs(model: torch.nn.Module, with_muon: bool) -> tuple[list, Callable]:
    """Float32 weights, which on a CPU are torch's fastest and take as much as mixed precision."""
    hidden = list(model.blocks.parameters()) if with_muon else []
    rest = [p for p in model.parameters() if p not in set(hidden)]
    optimizers = [torch.optim.AdamW(rest, fused=True, **gpt.SETTINGS)]
    if hidden:
        decay = gpt.SETTINGS["weight_decay"]
        optimizers.append(torch.optim.Muon(hidden, 1, decay, adjust_lr_fn="match_rms_adamw"))

    def step(loss: torch.Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return optimizers, step


def ours(model: torch.nn.Module) -> tuple[list, Callable]:
    optimizer = gpt.new_optimizer(model.to(torch.bfloat16), 0)
    return [optimizer], optimizer.minimize


CONTESTANTS = {
    "AdamW": partial(torchs, with_muon=False),
    "torch's Muon": partial(torchs, with_muon=True),
    "gradstep": ours,
}


def run(name: str, data: tuple, size: tuple, seed: int, seconds: float | None, lr: float) -> Result:
    """The clock runs from building the optimizer to its last step."""
    torch.manual_seed(seed)
    model, (rows, held_out) = gpt.GPT(*size), data
    start, steps = time.perf_counter(), 0
    optimizers, step = CONTESTANTS[name](model)
    while True:
        elapsed = time.perf_counter() - start
        done = (
            (steps + 0.5) / STEPS if seconds is None else elapsed / seconds * (1 + 1 / (steps + 1))
        )
        if done >= 1:
            break
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["lr"] = lr * gpt.rate(done)
        step(model.loss(gpt.draw(rows)))
        steps += 1
    shares = [sum(p.numel() for g in x.param_groups for p in g["params"]) for x in optimizers]
    with torch.no_grad():
        loss = model.loss(held_out).item()
    result = Result(loss, elapsed, steps, statistics.fmean(map(bytes_each, optimizers), shares))
    print(name, size, f"seed {seed}, rate {lr:g}:", result, file=sys.stderr, flush=True)
    return result


def tune(trial: Callable[[float], Result], rate: float) -> tuple[float, Result]:
    found: dict[float, Result] = {}
    while new := [each for each in (rate, rate / 2, rate * 2) if each not in found]:
        found |= {each: trial(each) for each in new}
        rate = min(found, key=lambda each: found[each].loss)
    return rate, found[rate]


def compare(label: str, data: tuple, size: tuple) -> None:
    rates, results = {}, {name: [] for name in CONTESTANTS}
    for seed in range(SEEDS):
        for name in CONTESTANTS:
            seconds = None if name == "AdamW" else results["AdamW"][seed].seconds / 2
            trial = partial(run, name, data, size, seed, seconds)
            rates[name], result = (
                (rates[name], trial(rates[name])) if seed else tune(trial, FIRST_RATES[name])
            )
            results[name].append(result)
    for name, runs in results.items():
        losses, times, steps, sizes = zip(*runs, strict=True)
        print_row(
            label,
            name,
            f"1/{1 / rates[name]:.0f}",
            f"{statistics.median(steps):.0f}",
            f"{statistics.median(times):.1f} s",
            ", ".join(f"{loss:.3f}" for loss in losses),
            f"{sizes[0]:.1f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--texts", nargs="+", default=list(TEXTS), choices=TEXTS)
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
    arguments = parser.parse_args()
    with nullcontext() if is_quick_in_bf16() else without_bf16():
        print_header("text, size", "optimizer", "rate", "steps", "time", "held-out losses", "bytes")
        for text in arguments.texts:
            data = gpt.split(TEXTS[text]())
            for name in CONTESTANTS:  # so that no one's time includes loading its code
                run(name, data, SIZES["0.2M"], 0, 1, 0.01)
            for size in arguments.sizes:
                compare(f"{text}, {size}", data, SIZES[size])


if __name__ == "__main__":
    main()
