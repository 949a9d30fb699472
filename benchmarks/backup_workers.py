"""Updates a second with one slow worker of three, and what an update costs beside all-reduce."""

import argparse
import statistics
import time
from itertools import pairwise

import torch
import torch.distributed as dist
from group import launch, race_together
from models import Feed, Stack, mlp, parameters
from race import duration, print_header, print_row

import gradstep as gs

BATCH_SECONDS = 0.03, 0.03, 0.24  # each worker sleeps so long, in the place of a device's work
LARGE = mlp(*[1000] * 11)  # 10M parameters
OPTIONS = dict(clip_norm=1.0, average=0.999)
WARM_UP = 5  # updates


class Worker:
    def __init__(self) -> None:
        self.steps = {}

    def join(self, server: gs.ParameterServer, seconds: float | None) -> None:
        """With no `seconds`, the model is large and its gradients cost next to nothing."""
        model, x = Stack(128, 6), torch.randn(8, 128)
        feed = Feed(parameters(LARGE, torch.float32)) if seconds is None else None
        opt = gs.AdamW(feed.weights if feed else model, replicas=server, **OPTIONS)

        def step() -> gs.Report:
            time.sleep(seconds or 0)
            return opt.minimize(feed.loss() if feed else model(x))

        self.steps[server.name] = step

    def train(self, name: str, updates: int) -> list[float]:
        """The times at which this worker's steps ended, until the servers count `updates`."""
        times = []
        while True:
            report = self.steps[name]()
            times.append(time.perf_counter())
            if report.updates >= updates:
                return times


def race_servers(ray, servers: list, delays: tuple, updates: list[int], rounds: int) -> list[float]:
    """The median time between updates. The settings take turns, with `updates` in each round."""
    workers = [ray.remote(num_cpus=0)(Worker).remote() for _ in delays]
    gaps = {server.name: [] for server in servers}
    for server in servers:
        ray.get([w.join.remote(server, delay) for w, delay in zip(workers, delays, strict=True)])
    for turn in range(rounds + 1):
        for server, count in zip(servers, updates, strict=True):
            goal = WARM_UP + turn * count
            fast, *_ = ray.get([worker.train.remote(server.name, goal) for worker in workers])
            gaps[server.name] += [b - a for a, b in pairwise(fast)] if turn else []
    for server in servers:
        server.shutdown()
    return [statistics.median(samples) for samples in gaps.values()]


def all_reduce(seconds: float) -> None:
    steps = {}
    for name, shard in ("AllReduce", False), ("AllReduce, sharded", True):
        feed = Feed(parameters(LARGE, torch.float32))
        opt = gs.AdamW(feed.weights, replicas=gs.AllReduce(shard=shard), **OPTIONS)
        steps[name] = lambda opt=opt, feed=feed: opt.minimize(feed.loss())
    for name, seconds_taken in race_together(steps, seconds).items():
        if dist.get_rank() == 0:
            print_row(name, duration(seconds_taken))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with gs.local_ray(num_cpus=0) as ray:
        print_header("servers", "all 3 workers", "the first 2", "ratio")
        for count in 1, 2:
            servers = [gs.ParameterServer(f"{first} of 3", 3, first, count) for first in (3, 2)]
            full, backup = race_servers(ray, servers, BATCH_SECONDS, [6, 30], rounds)
            print_row(count, duration(full), duration(backup), f"{full / backup:.1f}x")
        print()
        print_header("two replicas, 10M parameters", "an update")
        servers = [gs.ParameterServer(f"{count} server(s)", 2, servers=count) for count in (1, 2)]
        times = race_servers(ray, servers, (None, None), [15, 15], rounds)
        for server, seconds in zip(servers, times, strict=True):
            print_row(f"ParameterServer, {server.name}", duration(seconds))
    launch(all_reduce, rounds)


if __name__ == "__main__":
    main()
