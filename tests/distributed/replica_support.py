"""What the tests of replicas have in common."""

import copy
import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradstep as gs
from gradstep.distributed import ranks
from gradstep.distributed.all_reduce import buckets, heap
from gradstep.distributed.channel import Channel
from gradstep.privacy import accounting

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "trajectories.json").read_text())
TWO_REPLICA_RUNS = [run for run in RECORDED["cases"] if run["ranks"] == 2]

GLOO = {"shared_memory": False}  # the route of GPUs, and of several machines
_MODES = {"shared": {}, "shared shard": {"shard": True}, "gloo": GLOO}
_MODES["gloo shard"] = GLOO | {"shard": True}
every_mode = pytest.mark.parametrize("mode", _MODES.values(), ids=list(_MODES))
both_routes = pytest.mark.parametrize("route", [{}, GLOO], ids=["shared", "gloo"])


def run_seeded(test, arguments):
    """With small buckets, so that the tests' small models have several, and overlap."""
    torch.manual_seed(0)
    ranks._channels.clear()  # or an earlier test's would carry this one's small messages
    with (
        mock.patch.object(buckets, "BUCKET_SIZE", 16),
        mock.patch.object(heap, "SMALL", 10),
        mock.patch.object(accounting, "_GRID", 1e-2),  # epsilon is coarser, and much quicker
    ):
        test(**arguments)


def with_twin(model, kind=gs.AdamW, *, replicas, **options):
    """An optimizer among replicas, and a copy of its model with an optimizer that trains alone."""
    opt = kind(model, replicas=replicas, **options)
    twin = copy.deepcopy(model)
    return opt, twin, kind(twin, **options)


def assert_ranks_agree(*values):
    """Bit for bit."""
    flat = torch.cat([torch.as_tensor(x).detach().double().flatten() for x in values])
    everyone = [torch.empty_like(flat) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, flat)
    assert all(torch.equal(flat, theirs) for theirs in everyone)


@contextmanager
def collectives():
    """Yields a list that gets the number of elements given to each collective."""
    sizes = []

    def spy(name, position):
        def call(*args, original=getattr(dist, name), **kwargs):  # noqa: B008
            sizes.append(args[position].numel())
            return original(*args, **kwargs)

        return mock.patch.object(dist, name, call)

    def send(self, message, *file, original=Channel.send):
        sizes.append(len(message) // 8)
        original(self, message, *file)

    small = mock.patch.object(Channel, "send", send)
    with spy("all_reduce", 0), spy("broadcast", 0), spy("all_to_all_single", 1), small:
        yield sizes


class Recorded(nn.Module):
    """The weights of the recorded runs. Its loss has the gradient that it is given."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(RECORDED["w0"]))

    def forward(self, gradient):
        return (self.w * torch.tensor(gradient)).sum()

    def assert_follows(self, run, opt, losses_of):
        for gradients, expected in zip(RECORDED["rank_grads"], run["weights"], strict=True):
            opt.minimize(losses_of(gradients))
            torch.testing.assert_close(self.w.detach(), torch.tensor(expected), rtol=0, atol=1e-6)
        if "average" in run:
            with opt.averaged():
                average = torch.tensor(run["average"])
                torch.testing.assert_close(self.w.detach(), average, rtol=0, atol=1e-6)


def gan():
    disc = nn.Sequential(nn.Linear(4, 50), nn.Tanh(), nn.Linear(50, 1))
    return nn.ModuleDict({"gen": nn.Linear(3, 4), "disc": disc})
