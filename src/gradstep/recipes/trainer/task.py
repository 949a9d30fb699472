"""The seam between a recipe and the trainer."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes import data, filenames
from gradstep.recipes.settings import Request
from gradstep.recipes.trainer import pictures
from gradstep.recipes.trainer.checkpoint import Figures, History
from gradstep.recipes.trainer.process_group import ProcessGroup

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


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
        self.images, self.fingerprint = self.read_data()
        # The settings as the run's folder records them, and as a resumed run must repeat them.
        self.record = {"recipe": settings.recipe, **settings.written()}
        self.layout = data.Layout(self.images.shape, self.images.names)
        torch.manual_seed(self.seed)
        self.model = self.build(settings, self.layout).to(self.device, DTYPES[settings.precision])

    @abstractmethod
    def read_data(self) -> tuple[data.Images, str]:
        """Returns the training set, and the fingerprint by which a resumed run knows its data."""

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

    def initialise(self) -> None:  # noqa: B027
        """Sets weights from the data, on all ranks, before a new run's first step."""

    def evaluate(self) -> Figures:
        """On the held-out images."""
        return {}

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

    # What the user sees. These suit a recipe that makes images.

    def describe(self) -> str:
        """Printed before the training."""
        backend = next(iter(self.optimizers.values())).backend
        return (
            f"{self.title} in {self.settings.precision} on {self.images.describe()}, "
            f"{backend} back end"
        )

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

    def outcome(self, results: Figures) -> str:
        """Printed after the training."""
        lines = [f"{name}: {self._counts(each.report)}" for name, each in self.optimizers.items()]
        if results:
            # Without classes, a flow's class loss and error rate are zeros that say nothing.
            hidden = () if self.settings.conditional else ("bits_y", "error")
            figures = (f"{k} {v:.4f}" for k, v in results.items() if not k.startswith(hidden))
            lines.append(f"Held out, with the averaged weights: {', '.join(figures)}")
        return "\n".join(lines)

    def _counts(self, report: gs.Report) -> str:
        counts = f"updates {report.updates}, skips {report.skips}, loss scale {report.loss_scale:g}"
        if report.skips <= report.updates:
            return counts
        advice = "a dynamic scale takes a few steps to find its level"
        if report.loss_scale <= 1:
            advice = "the training has diverged"
        elif isinstance(self.settings.loss_scale, float):
            advice = "try a lower --loss-scale"
        return f"{counts} (most steps overflowed: {advice})"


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
