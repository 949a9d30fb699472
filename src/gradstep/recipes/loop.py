"""A run from start to finish: data, training under a progress bar, pictures."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import gradstep as gs
from gradstep.recipes import acgan, data, folder, pictures
from gradstep.recipes.settings import Settings

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
SAMPLES_PER_CLASS = 16


def train_acgan(settings: Settings, out: Path | None = None) -> acgan.ACGAN:
    """Trains an ACGAN and writes its pictures to `out`, also if the training is cut short."""
    images = data.load(settings.data)
    dtype = DTYPES[settings.precision]
    torch.manual_seed(settings.seed)
    model = acgan.ACGAN(images.shape, len(images.names)).to(dtype)
    optimizers = acgan.make_optimizers(
        model, gs.DynamicScale() if settings.loss_scale == "dynamic" else settings.loss_scale
    )
    # Last, so that bad input leaves nothing behind.
    out = folder.claim(out, "acgan", asdict(settings), [folder.SAMPLES, folder.LOSSES])

    print(
        f"ACGAN in {settings.precision} on {images.describe()}, {optimizers['D'].backend} back end",
        flush=True,
    )
    history: list[dict[str, float]] = []
    batches = islice(images.batches(acgan.BATCH_SIZE, dtype), settings.steps)
    try:
        with progress_bar(settings.steps, batches) as progress:
            for batch in progress:
                losses = acgan.train_step(model, optimizers, *batch)
                history.append(losses)
                progress.set_postfix({k: f"{v:.3f}" for k, v in losses.items()}, refresh=False)
        for player, optimizer in optimizers.items():
            print(f"{player}: {_outcome(optimizer)}")
    finally:
        samples = acgan.sample(model, SAMPLES_PER_CLASS)
        pictures.save_grid(samples, images.names, out / folder.SAMPLES)
        pictures.save_losses(history, out / folder.LOSSES)
        print(f"Wrote {out / folder.SAMPLES} and {out / folder.LOSSES} at step {len(history)}")
    return model


def progress_bar(steps: int, batches: Iterable[Any] | None = None) -> Any:
    return tqdm(batches, total=steps, unit="step", mininterval=0.5)


def _outcome(optimizer: gs.Optimizer) -> str:
    report = optimizer.report
    counts = f"updates {report.updates}, skips {report.skips}, loss scale {report.loss_scale:g}"
    if report.skips > report.updates:
        return f"{counts} (most steps overflowed: try a lower --loss-scale, or more --steps)"
    return counts
