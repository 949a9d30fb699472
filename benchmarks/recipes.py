"""Trains a recipe, then says where the time went and how good the result is.

    OMP_NUM_THREADS=1 python benchmarks/recipes.py sagan --data FOLDER --steps 5000

It takes the options of `gradstep train`. Times are the main thread's CPU time, plus the waits for
the disk, so that other work on the machine does not count.

A GAN's judge is a support-vector classifier that has seen only real images. Variety is the mean
distance between two samples of one class, over the same distance between real images: 1 is as
varied as the data, and 0 is one picture a class. Joint Glow's baseline answers every image with
the mean of the training set's partners.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC
from torch import Tensor

from gradstep.privacy.lots import Fetcher
from gradstep.recipes import cli
from gradstep.recipes.settings import RECIPES, Request
from gradstep.recipes.trainer import sampling
from gradstep.recipes.trainer.loop import TASKS, Trainer

PER_CLASS = 200
JUDGE_IMAGES = 10_000  # fitting an SVC takes more than quadratic time
OVERHEADS = "reading", "logging", "saving"


class Profile:
    """Charges each moment to the innermost of the methods that it watches."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.runs: list[Trainer] = []
        self._phases, self._since = ["set-up"], 0.0

    def watch(self, owner: Any, name: str, phase: str) -> None:
        if (method := getattr(owner, name, None)) is None:
            return

        def watched(*args: Any) -> Any:
            self._charge()
            self._phases.append(phase)
            if isinstance(args[0], Trainer):
                self.runs = [args[0]]
            try:
                return method(*args)
            finally:
                self._charge()
                self._phases.pop()

        setattr(owner, name, watched)

    def waiting(self, function: Callable[[int], None]) -> Callable[[int], None]:
        def timed(descriptor: int) -> None:
            start = time.perf_counter()
            function(descriptor)
            self.seconds[self._phases[-1]] += time.perf_counter() - start

        return timed

    def _charge(self) -> None:
        before, self._since = self._since, time.thread_time()
        self.seconds[self._phases[-1]] += self._since - before


def train_and_profile(arguments: list[str]) -> Trainer:
    profile, task = Profile(), TASKS[arguments[0]]
    for phase, methods in {
        "training": [(task, "step")],
        "evaluating": [(task, "evaluate")],
        "reading": [(task, "read_data"), (task, "batch"), (Fetcher, "__getitem__")],
        "logging": [(Trainer, "iterate"), (Trainer, "finish"), (Trainer, "_draw")],
        "saving": [(Trainer, "_save")],
    }.items():
        for owner, name in methods:
            profile.watch(owner, name, phase)
    os.fsync = profile.waiting(os.fsync)
    if cli.main(["train", *arguments]) or not profile.runs:
        sys.exit("There is no new run to measure.")

    total = profile.seconds.total()
    shares = ", ".join(f"{name} {part / total:.1%}" for name, part in profile.seconds.most_common())
    overhead = sum(profile.seconds[name] for name in OVERHEADS) / total
    print(f"\n{total:.0f} s on {torch.get_num_threads()} threads: {shares}")
    print(f"Reading, logging and saving together: {overhead:.1%}")
    return profile.runs[0]


def spread(classes: Iterable[Tensor]) -> float:
    return torch.stack([torch.pdist(x[:PER_CLASS]).mean() for x in classes]).mean().item()


def judge_samples(run: Trainer) -> None:
    images = run.task.images
    real, labels = images.pixels[:JUDGE_IMAGES].flatten(1) / 255, images.labels[:JUDGE_IMAGES]
    seen, unseen, seen_labels, unseen_labels = train_test_split(
        real.numpy(), labels.numpy(), test_size=0.2, stratify=labels.numpy(), random_state=0
    )
    judge = SVC().fit(seen, seen_labels)
    print(f"The judge is right on {judge.score(unseen, unseen_labels):.1%} of unseen real images")

    request = Request(classes=tuple(images.names), count=PER_CLASS)
    samples = [row.flatten(1) for _, row in sampling.draw(sampling.read(run.folder), request)]
    agreement = [(judge.predict(row.numpy()) == label).mean() for label, row in enumerate(samples)]
    variety = spread(samples) / spread(real[labels == label] for label in range(len(samples)))
    print(
        f"Class asked for {sum(agreement) / len(agreement):.1%}, "
        f"worst class {min(agreement):.1%}, variety {variety:.2f}"
    )


def print_baseline(task: Any) -> None:
    mean = task.pairs.b.pixels.float().mean(0)
    error = ((task.held_out.b.pixels - mean) / 255).square().mean()
    print(f"The baseline's translation error is {error:.4f}")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in RECIPES:
        sys.exit(__doc__)
    finished = train_and_profile(sys.argv[1:])
    if sys.argv[1] in ("acgan", "sagan"):
        judge_samples(finished)
    elif sys.argv[1] == "joint-glow":
        print_baseline(finished.task)
