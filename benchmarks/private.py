"""A whole private step (forward, backward, noise, update) against the fastest of Opacus's modes.

The non-private step in plain torch is the limit. Peak memory is what torch's allocator holds at
most during a step, weights and optimizer state included.
"""

import argparse
import copy
import logging
import re
import statistics
import sys
import timeit
import warnings

import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from private_models import GENERAL_MODELS, MODELS, OTHER_MODELS, STOCK_MODELS
from race import Contestant, duration, print_header, print_row, race
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradstep as gs
from gradstep.privacy.randomness import Stream

SETTINGS = dict(lr=1e-4, momentum=0.9)


def plain(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Contestant:
    optimizer = torch.optim.SGD(model.parameters(), **SETTINGS, fused=True)
    return _torch_loop(model, optimizer, F.cross_entropy, x, y)


def opacus(model: nn.Module, x: torch.Tensor, y: torch.Tensor, mode: str) -> Contestant:
    """With its default, non-cryptographic noise."""
    loss = nn.CrossEntropyLoss()
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), **SETTINGS, fused=True),
        criterion=loss,
        data_loader=DataLoader(TensorDataset(x, y), batch_size=len(x)),
        noise_multiplier=1,
        max_grad_norm=1,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    return _torch_loop(model, optimizer, rest[0] if mode == "ghost" else loss, x, y)


def _torch_loop(model, optimizer, loss, x, y) -> Contestant:
    def step() -> None:
        loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Contestant(step)


def ours(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Contestant:
    """Each lot holds all of `x`. Drawing it and the library's random checks are in our time."""
    privacy = gs.Privacy(examples=len(x), lot_size=len(x), clip=1, noise=1)
    optimizer = gs.SGD(model, **SETTINGS, privacy=privacy)
    lots = privacy.lots(TensorDataset(x, y), steps=10**9)

    def losses(batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    return Contestant(lambda: optimizer.minimize(losses, lot=next(lots)))


def peak_bytes(make, model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> int:
    """Over the first three steps, so that the first trials count."""
    with torch.profiler.profile(profile_memory=True) as profile:
        contestant = make(copy.deepcopy(model), x.clone(), y)
        for _ in range(3):
            contestant.run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def finalists(contestants: dict[str, Contestant]) -> dict[str, Contestant]:
    """Without those of Opacus's modes that at their best take twice as long as another."""
    modes = contestants.keys() - {"plain", "ours"}
    heat = {mode: min(timeit.repeat(contestants[mode].run, number=1, repeat=3)) for mode in modes}
    beaten = {mode for mode in modes if heat[mode] > 2 * min(heat.values())}
    return {name: each for name, each in contestants.items() if name not in beaten}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", action="store_true", help="models that nothing was tuned on")
    parser.add_argument("--general", action="store_true", help="models with no fast path")
    parser.add_argument("--stock", action="store_true", help="Hugging Face's, timm's and torch's")
    parser.add_argument("--only", default="", help="the models whose names match this pattern")
    parser.add_argument("--seconds", type=float, default=10, help="for each model")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    logging.disable(logging.WARNING)

    noise, stream = torch.zeros(4_000_000), Stream(None, "noise", 0)
    makers = {
        "torch.randn": lambda: torch.randn(len(noise), out=noise),
        "ours": lambda: stream.add_noise(noise, 1),
    }
    times = race({name: Contestant(make) for name, make in makers.items()}, seconds=2)
    print("4M noise values:", *(f"{name} {duration(time)};" for name, time in times.items()), "\n")

    titles = "model", "non-private", "Opacus's best", "gradstep", "ratio", "limit"
    print_header(*titles, "in non-private steps", "peak memory")
    ratios = []
    flags = dict(general=GENERAL_MODELS, other=OTHER_MODELS, stock=STOCK_MODELS)
    models = next((each for flag, each in flags.items() if getattr(arguments, flag)), MODELS)
    for name in filter(re.compile(arguments.only).search, models):
        torch.manual_seed(0)
        try:
            model, x = models[name]()
        except (ImportError, RuntimeError) as error:  # timm needs a torchvision that fits torch
            print(f"{name} cannot be built: {error!s:.100}", file=sys.stderr)
            continue
        y = torch.randint(10, (len(x),))
        memory = peak_bytes(ours, model, x, y) / peak_bytes(plain, model, x, y)
        contestants = {make.__name__: make(copy.deepcopy(model), x, y) for make in (plain, ours)}
        for mode in "hooks", "ew", "ghost":
            try:
                (contestant := opacus(copy.deepcopy(model), x, y, mode)).run()
                contestants[mode] = contestant
            except Exception as error:
                print(f"Opacus's mode {mode} cannot run {name}: {error!s:.100}", file=sys.stderr)
        times = race(finalists(contestants), arguments.seconds)
        limit, own = times.pop("plain"), times.pop("ours")
        peer = "none runs", "", ""
        if best := min(times, key=times.get, default=None):
            ratios.append(times[best] / own)
            time = f"{duration(times[best])} ({best})"
            peer = time, f"{ratios[-1]:.2f}x", f"{times[best] / limit:.2f}x"
        cells = duration(limit), peer[0], duration(own), *peer[1:], f"{own / limit:.2f}"
        print_row(name, *cells, f"{memory:.2f}x")
    if ratios:
        print(f"\ngeometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
