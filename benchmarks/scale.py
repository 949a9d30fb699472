"""Time and memory at ten times the usual size, for clip + AdamW + average in bf16.

The largest model needs 16 GB of memory, and 7 GB in the temporary folder. Linux only.
"""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from models import MODELS, Feed, mlp, parameters, transformer
from race import duration, print_header, print_row

import gradstep as gs

PAIRS = [
    {"40M": MODELS["40M"], "400M": transformer(1280, 18, 40_000)},
    {"600 tensors": MODELS["600 tensors"], "6,000 tensors": mlp(*[64] * 3001)},
]
STEADY_STEPS = 10

Costs = dict[str, tuple[float, int]]  # of each phase, its seconds and the bytes that it added


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@contextmanager
def phase(costs: Costs, name: str, repeats: int = 1) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = memory("VmRSS"), time.perf_counter()
    yield
    costs[name] = (time.perf_counter() - start) / repeats, memory("VmHWM") - before


def life_cycle(shapes: list) -> Costs:
    feed, costs = Feed(parameters(shapes, torch.bfloat16)), {}
    feed.fill_grad()
    with phase(costs, "construction"):
        optimizer = gs.AdamW(feed.weights, clip_norm=1, average=0.999)
    with phase(costs, "first step"):
        optimizer.step()
    with phase(costs, "steady step", STEADY_STEPS):
        for _ in range(STEADY_STEPS):
            optimizer.step()
    with tempfile.NamedTemporaryFile() as file:
        with phase(costs, "save"):
            torch.save(optimizer.state_dict(), file.name)
        optimizer = gs.AdamW(feed.weights, clip_norm=1, average=0.999)
        with phase(costs, "load"):  # its memory counts the mapped file too
            optimizer.load_state_dict(torch.load(file.name, mmap=True))
    return costs


def in_new_process(shapes: list) -> Costs:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(life_cycle, MODELS["30k"]).result()  # imports and compiles
        return pool.submit(life_cycle, shapes).result()


def main() -> None:
    for pair in PAIRS:
        usual, large = map(in_new_process, pair.values())
        sizes = [sum(torch.Size(shape).numel() for shape in shapes) for shapes in pair.values()]
        print(f"\n{sizes[1] / sizes[0]:.1f} times the parameters; time, and peak memory added\n")
        print_header("phase", *pair, "ratio of times")
        for name in usual:
            cells = [
                f"{duration(t)}, {added / 1e6:.0f} MB" for t, added in (usual[name], large[name])
            ]
            print_row(name, *cells, f"{large[name][0] / usual[name][0]:.1f}x")


if __name__ == "__main__":
    main()
