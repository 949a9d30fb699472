"""What the four recipes that make images share: shuffled batches, losses and a grid of samples."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes import data, filenames, pictures
from gradstep.recipes.pictures import Row
from gradstep.recipes.run.checkpoint import Figures, History
from gradstep.recipes.run.team import Team
from gradstep.recipes.settings import GenerativeSettings, Request
from gradstep.recipes.tasks.task import M, Task

S = TypeVar("S", bound=GenerativeSettings)

_MOST_CLASSES = 40  # in one picture, unless they are named
_AT_ONCE = 64


class GenerativeTask(Task[S, M]):
    title: ClassVar[str]
    shown: ClassVar[tuple[str, ...]]  # the figures in the progress bar and the plot

    def __init__(self, settings: S, team: Team) -> None:
        self.steps, self.seed = settings.steps, settings.seed
        super().__init__(settings, team)

    def read_data(self) -> data.Images:
        return data.load(self.settings.data, self.settings.size)

    def data_sets(self) -> Sequence[data.Images]:
        """All that was read."""
        return [self.images]

    def make_optimizers(
        self, replicas: Any, summaries: gs.TensorBoard | None
    ) -> dict[str, gs.Optimizer]:
        scale = self.settings.loss_scale
        loss_scale = gs.DynamicScale() if scale == "dynamic" else scale
        return self.players(loss_scale=loss_scale, replicas=replicas, summaries=summaries)

    @abstractmethod
    def players(self, **options: Any) -> dict[str, gs.Optimizer]: ...

    def batch(self, step: int, images: data.Images) -> tuple[Tensor, Tensor]:
        """This worker's bytes and labels. The workers take turns at one stream of batches."""
        number = step * self.team.size + self.team.rank
        indices = images.batch_indices(number, self.settings.batch_size, self.seed)
        return images.take(indices, self.device)

    def pictures(
        self, curves: Mapping[str, Sequence[float]], evaluations: Mapping[int, Figures]
    ) -> dict[str, bytes]:
        return {
            filenames.SAMPLES: pictures.grid(self.preview()),
            filenames.LOSSES: pictures.losses({n: curves[n] for n in self.shown if n in curves}),
        }

    def preview(self) -> list[Row]:
        return self.sample(self.model, self.layout, Request())

    def written(self) -> dict[str, Any]:
        return super().written() | {"fingerprint": data.fingerprint(*self.data_sets())}

    def describe(self) -> str:
        backend = next(iter(self.optimizers.values())).backend
        return (
            f"{self.title} in {self.settings.precision} on {self.images.describe()}, "
            f"{backend} back end"
        )

    def status(self, history: History) -> str:
        curves = history.curves
        return ", ".join(f"{name}={curves[name][-1]:.3f}" for name in self.shown if name in curves)

    def outcome(self, results: Figures) -> str:
        lines = [
            f"{name}: {self._counts(optimizer)}" for name, optimizer in self.optimizers.items()
        ]
        if results:
            figures = ", ".join(f"{name} {value:.4f}" for name, value in results.items())
            lines.append(f"Held out, with the averaged weights: {figures}")
        return "\n".join(lines)

    def _counts(self, optimizer: gs.Optimizer) -> str:
        report = optimizer.report
        counts = f"updates {report.updates}, skips {report.skips}, loss scale {report.loss_scale:g}"
        if report.skips <= report.updates:
            return counts
        advice = "a dynamic scale takes a few steps to find its level"
        if report.loss_scale <= 1:
            advice = "the training has diverged"
        elif isinstance(self.settings.loss_scale, float):
            advice = "try a lower --loss-scale"
        return f"{counts} (most steps overflowed: {advice})"


def class_rows(
    model: nn.Module, draw: Callable[[Tensor], Tensor], names: Sequence[str], request: Request
) -> list[Row]:
    """A row for each class that is asked for. `draw` makes an image for each label."""
    if request.images:
        raise ValueError("only a joint-glow run takes images, which it translates")
    if unknown := [name for name in request.classes if name not in names]:
        raise ValueError(f"the run has no class {unknown[0]!r}, only {', '.join(names)}")
    device, rows = next(model.parameters()).device, []
    for name in request.classes or names[:_MOST_CLASSES]:
        labels = torch.full((request.count or pictures.COLUMNS,), names.index(name), device=device)
        rows.append((name, in_batches(draw, labels)))
    return rows


def in_batches(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return torch.cat([function(part).float().cpu() for part in inputs.split(_AT_ONCE)])
