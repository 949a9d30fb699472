"""The seam between a recipe and the trainer."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes import data, filenames
from gradstep.recipes.data.classes import listed
from gradstep.recipes.settings import Request
from gradstep.recipes.trainer import pictures
from gradstep.recipes.trainer.checkpoint import Figures, History
from gradstep.recipes.trainer.process_group import ProcessGroup

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_RECENT_STEPS = 10  # a loss has diverged if it is too high in all of them


class Task(ABC):
    """Fits a recipe's functions to the settings and the data. Each recipe has one subclass.

    The constructor reads the data and builds the model. It writes no file and does not communicate.
    """

    title: ClassVar[str]
    shown: ClassVar[tuple[str, ...]] = ()  # the figures of `step` that are plotted
    stops: Collection[int] = ()  # the steps after which the run is evaluated and saved
    optimizers: dict[str, gs.Optimizer]  # the trainer sets them, once the weights are final

    def __init__(self, settings: Any, group: ProcessGroup) -> None:
        self.settings, self.group = settings, group
        self.steps: int = settings.steps
        self.device = open_device(settings.device)
        self.sets = self.read_data()
        self.images, self.digest = self.sets[0], data.fingerprint(*self.sets)
        # The settings as the run's folder records them, and as a resumed run must repeat them.
        self.record = {"recipe": settings.recipe, **settings.written()}
        self.layout = data.Layout(self.images.shape, self.images.names)
        torch.manual_seed(self.seed)
        self.model = self.build(settings, self.layout).to(self.device, DTYPES[settings.precision])

    @abstractmethod
    def read_data(self) -> list[data.Images]:
        """Returns all sets of images that the run uses, with the training set first."""

    @staticmethod
    @abstractmethod
    def build(settings: Any, layout: data.Layout) -> nn.Module:
        """Static, like `sample`, because `gradstep sample` has no data to make a task from."""

    @abstractmethod
    def make_optimizers(self, **options: Any) -> dict[str, gs.Optimizer]:
        """`options` are the optimizers' `replicas` and `summaries`."""

    @abstractmethod
    def step(self, number: int) -> Figures:
        """One iteration on this process's part of the data. Its figures are shown at once."""

    @staticmethod
    @abstractmethod
    def sample(model: Any, layout: data.Layout, request: Request) -> list[pictures.Row]: ...

    @property
    def fingerprint(self) -> str:
        """What the run's folder holds to know its data by."""
        return self.digest

    def claim(self, run: Path, settings: Mapping[str, Any], resumes: bool) -> None:  # noqa: B027
        """Called on rank zero once the folder is locked. It may raise, to refuse the run."""

    def initialise(self) -> None:  # noqa: B027
        """Sets weights from the data, on all ranks, before a new run's first step."""

    def evaluate(self) -> Figures:
        """On the held-out images."""
        return {}

    def failure(self, history: History, results: Figures) -> str | None:
        """Why a run that took all its steps is of no use, if it is not."""
        for name, curve in history.curves.items():
            recent = curve[-max(1, min(_RECENT_STEPS, len(curve) // 2)) :]
            if not any(value < self.highest_loss(name, curve[0]) for value in recent):
                return f"it diverged, and {name} went from {curve[0]:.4g} to {curve[-1]:.4g}"
        for name, value in results.items():
            if not math.isfinite(value):
                return f"it diverged, and the held-out {name} is {value}"
        for name, optimizer in self.optimizers.items():
            report, is_fixed = optimizer.report, isinstance(self.settings.loss_scale, float)
            # A dynamic scale that is still above 1 is only finding its level.
            if report.skips > report.updates and (is_fixed or report.loss_scale <= 1):
                advice = "try a lower --loss-scale" if is_fixed else "it diverged"
                return f"most steps of {name} overflowed: {advice}"
        return None

    def highest_loss(self, name: str, first: float) -> float:
        """Past it, a figure of `step` that started at `first` has diverged."""
        return math.inf

    # Randomness. It all follows from the seed, the step and the rank, so none need be saved.

    @property
    def seed(self) -> int:
        """Of torch's generator. It is no secret, since the first weights give it away."""
        return int(self.settings.seed)

    def reseed(self, number: int) -> None:
        entropy = self.seed, number, self.group.rank
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def batch(self, number: int, images: data.Images) -> tuple[Tensor, Tensor]:
        """This rank's bytes and labels. The ranks take turns at one stream of batches."""
        number = number * self.group.size + self.group.rank
        indices = images.batch_indices(number, self.settings.batch_size, self.seed)
        return images.take(indices, self.device)

    def first_batch(self, images: data.Images) -> tuple[Tensor, Tensor]:
        """This process's share of all processes' first batches."""
        size = self.settings.batch_size * self.group.first_batches
        return images.take(images.batch_indices(self.group.rank, size, self.seed), self.device)

    # What the user sees. These suit a recipe that makes images.

    def describe(self) -> list[str]:
        """Printed before the training."""
        backend = next(iter(self.optimizers.values())).backend
        return [
            f"{self.title} in {self.settings.precision} on {self.images.describe()}, "
            f"{backend} back end",
            *self.describe_data(),
            f"Classes: {listed(self.layout.names)}",
        ]

    def describe_data(self, private: bool = False) -> list[str]:
        root = f"{self.settings.data}{os.sep}"
        origins = dict.fromkeys(images.origin.removeprefix(root) for images in self.sets)
        omissions = (
            omission.describe(private)
            for images in self.sets
            for omission in images.omissions
            if not (private and omission.is_of_images)
        )
        return [f"Read {', '.join(origins)}", *dict.fromkeys(omissions)]

    def status(self, history: History) -> str:
        """Shown in the progress bar until the next step ends."""
        curves = history.curves
        return ", ".join(f"{name}={curves[name][-1]:.3f}" for name in self.shown if name in curves)

    def preview(self) -> list[pictures.Row]:
        return self.sample(self.model, self.layout, Request())

    def draw(
        self, curves: Mapping[str, Sequence[float]], evaluations: Mapping[int, Figures]
    ) -> dict[str, bytes]:
        """PNGs by file name."""
        return {
            filenames.SAMPLES: pictures.grid(self.preview()),
            filenames.LOSSES: pictures.losses({n: curves[n] for n in self.shown if n in curves}),
        }

    def outcome(self, results: Figures) -> list[str]:
        """Printed after the training."""
        lines = [f"{name}: {self._counts(each.report)}" for name, each in self.optimizers.items()]
        if results:
            # Without classes, a flow's class loss and error rate are zeros that say nothing.
            hidden = () if self.settings.conditional else ("bits_y", "error")
            figures = (f"{k} {v:.4f}" for k, v in results.items() if not k.startswith(hidden))
            lines.append(f"Held out, with the averaged weights: {', '.join(figures)}")
        return lines

    def _counts(self, report: gs.Report) -> str:
        counts = f"updates {report.updates}, skips {report.skips}, loss scale {report.loss_scale:g}"
        return f"{counts} (most steps overflowed)" if report.skips > report.updates else counts


def open_device(name: str) -> torch.device:
    """Under torchrun, plain "cuda" is the GPU of this process's local rank."""
    try:
        device = torch.device(name)
        if device.type == "cuda":
            if device.index is None:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.zeros((), device=device)
            torch.cuda.set_device(device)
        torch.zeros((), device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"--device {name} cannot be used: {reason}") from error
    return device
