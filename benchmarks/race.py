"""Times contestants in turn, so that a drift of the machine touches all of them alike."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Contestant(NamedTuple):
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # before each run, and not timed


def race(
    contestants: dict[str, Contestant],
    seconds: float,
    device: str = "cpu",
    agree: Callable[[bool], object] = bool,
) -> dict:
    """The median time of each contestant's `run`, in seconds. Ranks `agree` on another round."""
    clock = _time_cuda if device == "cuda" else _time_cpu
    for contestant in contestants.values():
        for _ in range(3):
            clock(contestant)
    times = {name: [] for name in contestants}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or agree(time.perf_counter() < deadline):
        for name, contestant in contestants.items():
            clock(contestant)  # finds the cache as its rival left it
            times[name] += [clock(contestant) for _ in range(4)]
        rounds += 1
    return {name: statistics.median(samples) for name, samples in times.items()}


def _time_cpu(contestant: Contestant) -> float:
    contestant.prepare()
    start = time.perf_counter()
    contestant.run()
    return time.perf_counter() - start


def _time_cuda(contestant: Contestant) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    contestant.prepare()
    torch.cuda.synchronize()
    start.record()
    contestant.run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 2e-3 else f"{seconds * 1e6:.0f} µs"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))
