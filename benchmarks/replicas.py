"""A whole step on two ranks: forward, backward, reduce, clip, AdamW and average.

The peers are DDP with fused AdamW, and the same under ZeroRedundancyOptimizer, where the average
is sharded too.
"""

import argparse
from collections.abc import Callable
from itertools import product

import torch
import torch.distributed as dist
from group import launch, race_together
from models import Fed, Stack
from race import duration, print_header, print_row
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gradstep as gs

CLIP, DECAY = 1.0, 0.999
# Width, layers, and examples on each rank.
MODELS = {"42M": (2048, 10, 8), "600 tensors": (64, 300, 8)}
MODES = {"default": {}, "sharded": {"shard": True}, "Gloo only": {"shared_memory": False}}
PASSES = {"real": Stack, "stand-in": Fed}  # a stand-in only writes the gradients
OTHER_MODELS = {"10M, batch 64": (777, 17, 64), "1.5M": (200, 37, 16), "20k": (70, 4, 32)}


def ours(model: nn.Module, x: torch.Tensor, **mode: bool) -> tuple[Callable, gs.Optimizer]:
    # In a group of its own, Gloo carries the small messages too, as it does between machines.
    group = dist.new_group() if "shared_memory" in mode else None
    opt = gs.AdamW(model, clip_norm=CLIP, average=DECAY, replicas=gs.AllReduce(group, **mode))
    return lambda: opt.minimize(model(x)), opt


def peer(model: nn.Module, x: torch.Tensor, shard: bool) -> Callable:
    weights = own = list(model.parameters())
    if shard:
        opt = ZeroRedundancyOptimizer(
            weights, torch.optim.AdamW, parameters_as_bucket_view=True, fused=True
        )
        own = opt.optim.param_groups[0]["params"]
    else:
        opt = torch.optim.AdamW(weights, fused=True)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    averages = [weight.detach().clone() for weight in own]

    def step() -> None:
        wrapped(x).backward()
        nn.utils.clip_grad_norm_(weights, CLIP, foreach=True)
        opt.step()
        opt.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(averages, own, 1 - DECAY)

    return step


def compare(models: dict, seconds: float) -> None:
    """Each of our times is followed by how many times faster it is than the better peer."""
    if dist.get_rank() == 0:
        print_header("model", "passes", "DDP", "DDP + ZeRO", *MODES, "sharded state")
    for (name, (width, layers, batch)), (passes, kind) in product(models.items(), PASSES.items()):
        x, optimizers = torch.randn(batch, width), {}
        steps = {f"peer {shard}": peer(kind(width, layers), x, shard) for shard in (False, True)}
        for title, mode in MODES.items():
            steps[title], optimizers[title] = ours(kind(width, layers), x, **mode)
        ddp, zero, *own = race_together(steps, seconds).values()
        assert not any(opt.report.skips for opt in optimizers.values())
        if dist.get_rank() == 0:
            cells = [f"{duration(time)} ({min(ddp, zero) / time:.2f}x)" for time in own]
            share = state_bytes(optimizers["sharded"]) / state_bytes(optimizers["default"])
            print_row(name, passes, duration(ddp), duration(zero), *cells, f"{share:.1%}")


def state_bytes(opt: gs.Optimizer) -> int:
    return sum(tensor.nbytes for entry in opt.state.values() for tensor in entry.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", action="store_true", help="shapes that nothing was tuned on")
    parser.add_argument("--seconds", type=float, default=6, help="for each model")
    arguments = parser.parse_args()
    launch(compare, OTHER_MODELS if arguments.other else MODELS, arguments.seconds)
