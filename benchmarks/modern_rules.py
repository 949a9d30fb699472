"""The newer rules, bare and in fp32, each against the fastest of its peers.

Muon's peer is torch's, as it is and with its cast to bf16 taken out. SOAP renews its bases at every
tenth step, so ten steps are timed together.
"""

import argparse
import importlib.util
import statistics
import sys
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from types import ModuleType

import pytorch_optimizer
import schedulefree
import torch
from models import MODELS, OTHER_MODELS, Feed, parameters, transformer
from race import Contestant, duration, print_header, print_row, race

import gradstep as gs


def from_torch(name: str) -> dict:
    kind = getattr(torch.optim, name)
    return {"torch": partial(kind, foreach=False), "torch, foreach": partial(kind, foreach=True)}


def schedule_free(weights: list, foreach: bool) -> torch.optim.Optimizer:
    (optimizer := schedulefree.AdamWScheduleFree(weights, foreach=foreach)).train()
    return optimizer


def timm_lamb() -> type:
    """Without the rest of timm, which needs torchvision."""
    package = sys.modules["timm_optim"] = ModuleType("timm_optim")
    package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).with_name("optim"))]
    return importlib.import_module("timm_optim.lamb").Lamb


PEERS = {
    **{name: from_torch(name) for name in ("Adafactor", "NAdam", "RAdam", "Adadelta")},
    "LAMB": {
        "timm": partial(timm_lamb(), max_grad_norm=None),
        "pytorch_optimizer": partial(pytorch_optimizer.Lamb, weight_decay=0.01),
    },
    "ScheduleFreeAdamW": {
        "schedulefree": partial(schedule_free, foreach=False),
        "schedulefree, foreach": partial(schedule_free, foreach=True),
    },
    "SOAP": {"pytorch_optimizer": pytorch_optimizer.SOAP},
}
WIDTHS = {64: 8, 192: 4, 384: 2, 768: 2}  # and the layers of each
OTHER_WIDTHS = {100: 5, 280: 3, 600: 1}


def stepping(optimizer: torch.optim.Optimizer, steps: int = 1) -> Contestant:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    feeds = cycle([Feed(weights) for _ in range(2)])
    return Contestant(
        lambda: [optimizer.step() for _ in range(steps)], lambda: next(feeds).fill_grad()
    )


@contextmanager
def without_bf16():
    original, torch.Tensor.bfloat16 = torch.Tensor.bfloat16, torch.Tensor.clone
    try:
        yield
    finally:
        torch.Tensor.bfloat16 = original


def is_quick_in_bf16() -> bool:
    """Without hardware for it, torch's own Muon takes minutes for a step at the largest width."""
    products = {
        dtype: Contestant(partial(torch.mm, *torch.randn(2, 192, 192).to(dtype)))
        for dtype in (torch.float32, torch.bfloat16)
    }
    times = race(products, 1)
    print(f"A product in bf16 takes {times[torch.bfloat16] / times[torch.float32]:.1f}x as long.\n")
    return times[torch.bfloat16] < 3 * times[torch.float32]


def hidden(width: int, layers: int) -> list:
    return [shape for shape in transformer(width, layers, 1)[1:] if len(shape) == 2]


def muon(widths: dict, seconds: float) -> None:
    ratios, casts = [], is_quick_in_bf16()
    print_header("width", "torch", "gradstep", "ratio")
    for width, layers in widths.items():
        new = partial(parameters, hidden(width, layers), torch.float32)
        theirs = stepping(torch.optim.Muon(new()))
        contestants = {"gradstep": stepping(gs.Muon(new()))}
        contestants["fp32"] = theirs._replace(run=without_bf16()(theirs.run))
        contestants |= {"bf16": theirs} if casts else {}
        times = race(contestants, seconds)
        ours, best = times.pop("gradstep"), min(times.values())
        ratios.append(best / ours)
        print_row(width, duration(best), duration(ours), f"{best / ours:.2f}x")
    print(f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}x.\n")


def others(models: dict, rules: list, seconds: float) -> None:
    ratios = []
    print_header("rule", *models)
    for rule in rules:
        cells, steps = [], 10 if rule == "SOAP" else 1
        for shapes in models.values():
            if rule == "SOAP" and sum(torch.Size(shape).numel() for shape in shapes) > 10**7:
                shapes = transformer(256, 2, 30_000)  # or one race would take ten minutes
            kinds = {"gradstep": partial(gs.optimizer, rule)} | PEERS[rule]
            built = {name: kind(parameters(shapes, torch.float32)) for name, kind in kinds.items()}
            times = race({name: stepping(each, steps) for name, each in built.items()}, seconds)
            ours, best = times.pop("gradstep"), min(times.values())
            ratios.append(best / ours)
            cells.append(f"{duration(ours / steps)}, {best / ours:.2f}x")
        print_row(rule, *cells)
    print(f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}x.\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", action="store_true", help="shapes that nothing was tuned on")
    parser.add_argument("--rules", nargs="+", default=["Muon", *PEERS], choices=["Muon", *PEERS])
    parser.add_argument("--seconds", type=float, default=1, help="for each cell")
    arguments = parser.parse_args()
    if "Muon" in arguments.rules:
        muon(OTHER_WIDTHS if arguments.other else WIDTHS, arguments.seconds)
    if rules := [rule for rule in arguments.rules if rule != "Muon"]:
        others(OTHER_MODELS if arguments.other else MODELS, rules, arguments.seconds)
