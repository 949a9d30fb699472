"""Does the ACGAN draw the class that it is asked for, and more than one picture of it?

    python benchmarks/acgan_quality.py --precision fp16 bf16 fp32 --seeds 0 1 2

The judge is a support-vector classifier that has seen only real images. Variety is the mean
distance between two samples of one class, over the same distance between real images: 1 is as
varied as the data, and 0 is one picture a class.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC
from torch import Tensor

from gradstep.recipes import acgan, data
from gradstep.recipes.loop import DTYPES, train_acgan
from gradstep.recipes.settings import Settings

PER_CLASS = 200
JUDGE_IMAGES = 10_000  # fitting an SVC takes more than quadratic time


def spread(classes: Iterable[Tensor]) -> float:
    return torch.stack([torch.pdist(x[:PER_CLASS]).mean() for x in classes]).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--precision", nargs="+", choices=DTYPES, default=[Settings.precision])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=Settings.steps)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, help="keep each run's pictures under this folder")
    options = parser.parse_args()

    images = data.load(options.data)
    real, labels = images.pixels[:JUDGE_IMAGES].flatten(1) / 255, images.labels[:JUDGE_IMAGES]
    seen, unseen, seen_labels, unseen_labels = train_test_split(
        real.numpy(), labels.numpy(), test_size=0.2, stratify=labels.numpy(), random_state=0
    )
    judge = SVC().fit(seen, seen_labels)
    classes = torch.arange(len(images.names))
    real_spread = spread(real[labels == label] for label in classes)
    print(
        f"The judge is right on {judge.score(unseen, unseen_labels):.1%} of held-out real images."
    )
    print(f"{options.steps} steps on {torch.get_num_threads()} threads.\n")

    print("| precision | seed | class asked for | worst class | variety | seconds |")
    print("|---|---|---|---|---|---|")
    for precision in options.precision:
        for seed in options.seeds:
            settings = Settings(precision, steps=options.steps, seed=seed, data=options.data)
            start = time.perf_counter()
            with (
                tempfile.TemporaryDirectory() as scratch,
                contextlib.redirect_stdout(io.StringIO()),
            ):
                model = train_acgan(settings, Path(options.out or scratch, f"{precision}-{seed}"))
            seconds = time.perf_counter() - start

            samples = acgan.sample(model, PER_CLASS).flatten(2)
            verdicts = torch.from_numpy(judge.predict(samples.flatten(0, 1).numpy()))
            agreement = (verdicts.view(-1, PER_CLASS) == classes[:, None]).float().mean(1)
            print(
                f"| {precision} | {seed} | {agreement.mean():.1%} | {agreement.min():.1%} "
                f"| {spread(samples) / real_spread:.2f} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
