"""The first step of a new process, cold and with kernels on disk, and the memory that steps add."""

import os
import resource
import subprocess
import sys
import tempfile
import time

import torch
from models import MODELS, Feed, mlp, parameters
from race import print_header, print_row

import gradstep as gs

SHAPES = MODELS | {"6000 tensors": mlp(*[16] * 3001)}


def first_step(model: str) -> float:
    """Building the optimizer, importing Numba and compiling all count."""
    feed = Feed(parameters(SHAPES[model], torch.float16))
    start = time.perf_counter()
    gs.AdamW(feed.weights, clip_norm=1, average=0.999).minimize(feed.loss())
    return time.perf_counter() - start


def bytes_per_parameter(model: str) -> float:
    """The growth of the peak, once the weights, the gradients and the kernels are there."""
    first_step("30k")
    feed = Feed(parameters(SHAPES[model], torch.float16))
    feed.gradients()
    with open("/proc/self/statm") as statm:
        before = int(statm.read().split()[1]) * resource.getpagesize()
    optimizer = gs.AdamW(feed.weights, clip_norm=1, average=0.999)
    for _ in range(3):
        optimizer.minimize(feed.loss())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (peak - before) / sum(weight.numel() for weight in feed.weights)


def in_new_process(function: str, model: str, cache: str) -> float:
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    command = [sys.executable, __file__, function, model]
    return float(subprocess.check_output(command, env=environment))


def main() -> None:
    print_header("model, in fp16", "cold", "cached")
    for model in SHAPES:
        with tempfile.TemporaryDirectory() as cache:
            times = [in_new_process("first_step", model, cache) for _ in range(4)]
            print_row(model, f"{times[0]:.2f} s", f"{sorted(times[1:])[1]:.2f} s")
    with tempfile.TemporaryDirectory() as cache:
        added = in_new_process("bytes_per_parameter", "40M", cache)
    print(f"\npeak memory added: {added:.2f} bytes a parameter; state, master and average are 16")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(globals()[sys.argv[1]](sys.argv[2]))
    else:
        main()
