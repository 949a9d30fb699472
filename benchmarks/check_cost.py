"""The share of a private run's time that goes to trials, the first ones included.

A trial's time leaves out the probe of the graph, which the batch would need in any case.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from private_models import MODELS, OTHER_MODELS
from race import duration, print_header, print_row
from torch.utils.data import TensorDataset

import gradstep as gs
from gradstep.privacy.checks.trial import Trial
from gradstep.privacy.per_example import batch_layout
from gradstep.privacy.per_example.probe import probe
from gradstep.step.suspension import suspension


def timed_trials() -> list[float]:
    """From now on, the list gets the length of each trial."""
    seconds, enter, leave = [], Trial.__enter__, Trial.__exit__

    def start(trial):
        seconds.append(-time.perf_counter())
        return enter(trial)

    def stop(trial, *error):
        leave(trial, *error)
        seconds[-1] += time.perf_counter()

    def probing(graph):
        started, found = time.perf_counter(), probe(graph)
        if suspension.active:
            seconds[-1] -= time.perf_counter() - started
        return found

    Trial.__enter__, Trial.__exit__, batch_layout.probe = start, stop, probing
    return seconds


def run(build, steps: int) -> float:
    model, x = build()
    data = TensorDataset(torch.cat([x] * 20), torch.randint(10, (20 * len(x),)))
    privacy = gs.Privacy(len(data), lot_size=len(x), clip=1, noise=1)
    optimizer = gs.SGD(model, lr=1e-3, momentum=0.9, privacy=privacy)
    started = time.perf_counter()
    for lot in privacy.lots(data, steps):
        optimizer.minimize(lambda b: F.cross_entropy(model(b[0]), b[1], reduction="none"), lot=lot)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps, trials = parser.parse_args().steps, timed_trials()
    print_header("model", "a step", "trials", "their share of the run")
    for name in "MLP", "small CNN", "deep narrow MLP", "narrow transformer":
        run(build := (MODELS | OTHER_MODELS)[name], 1)  # compiles the kernels
        trials.clear()
        seconds = run(build, steps)
        print_row(name, duration(seconds / steps), len(trials), f"{sum(trials) / seconds:.1%}")
