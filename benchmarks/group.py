"""Ranks on loopback, with one thread each."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from race import Contestant, race

import gradstep as gs


def launch(function: Callable, *arguments: object, ranks: int = 2) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        torch.multiprocessing.spawn(_main, (ranks, rendezvous, function, arguments), ranks)


def race_together(steps: dict[str, Callable], seconds: float) -> dict:
    """Each step starts on all ranks at once, and counts until the last is done."""
    contestants = {
        name: Contestant(lambda step=step: (step(), dist.barrier()), dist.barrier)
        for name, step in steps.items()
    }
    return race(contestants, seconds, agree=gs.all_sum)


def _main(rank: int, ranks: int, rendezvous: str, function: Callable, arguments: tuple) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
    function(*arguments)
    dist.barrier()
    os._exit(0)  # tearing down a group that DDP still holds can hang
