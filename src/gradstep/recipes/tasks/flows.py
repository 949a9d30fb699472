"""Glow and joint Glow. Both are evaluated and sampled on their Polyak averages."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import gradstep as gs
from gradstep.recipes import data, glow, joint_glow, pictures
from gradstep.recipes.data import Layout, decoding, folders
from gradstep.recipes.pictures import Row
from gradstep.recipes.run.checkpoint import Figures
from gradstep.recipes.settings import GlowSettings, JointGlowSettings, Request
from gradstep.recipes.tasks.generative import GenerativeTask, class_rows, in_batches
from gradstep.recipes.tasks.task import M

S = TypeVar("S", bound=GlowSettings)

_TEMPERATURE = 0.7
_UNCONDITIONAL_SAMPLES = 96
_PREVIEWED_PAIRS = 32


class FlowTask(GenerativeTask[S, M]):
    held_out: data.Images

    @abstractmethod
    def measure(self, indices: Tensor) -> dict[str, Tensor]:
        """The means over these held-out images."""

    def evaluate(self) -> Figures:
        means: Figures = defaultdict(float)
        for indices in torch.arange(len(self.held_out)).split(self.settings.batch_size):
            for name, value in self.measure(indices).items():
                means[name] += value.item() * len(indices) / len(self.held_out)
        return dict(means)

    def outcome(self, results: Figures) -> str:
        """Without classes, the class's loss and error are zeros that say nothing."""
        hidden = () if self.settings.conditional else ("bits_y", "error")
        return super().outcome({k: v for k, v in results.items() if not k.startswith(hidden)})

    def rule(self) -> dict[str, Any]:
        """The arguments of `glow.make_optimizer`."""
        settings = self.settings
        return dict(
            updates_per_epoch=len(self.images)
            / (settings.batch_size * self.team.batches_per_update),
            rule=settings.optimizer,
            lr=settings.lr,
            polyak_epochs=settings.polyak_epochs,
        )

    def initialise_flow(self, flow: glow.Glow, images: data.Images) -> None:
        glow.initialise(flow, *self.batch(0, images), pool=self.team.mean)


class GlowTask(FlowTask[GlowSettings, glow.Glow]):
    title, shown = "Glow", ("bits_x",)

    def read_data(self) -> data.Images:
        settings = self.settings
        images, self.held_out = data.load_with_held_out(
            settings.data, settings.size, all_classes=True
        )
        if settings.conditional and not torch.isin(self.held_out.labels, images.labels).any():
            raise ValueError("--conditional needs a test set with the training set's classes")
        return images

    def data_sets(self) -> Sequence[data.Images]:
        return self.images, self.held_out

    @staticmethod
    def build(settings: GlowSettings, layout: Layout) -> glow.Glow:
        classes = len(layout.names) if settings.conditional else 0
        return glow.Glow(layout.shape, classes, settings.depth, settings.width, settings.bits)

    def initialise(self) -> None:
        self.initialise_flow(self.model, self.images)

    def players(self, **options: Any) -> dict[str, gs.Optimizer]:
        return {"flow": glow.make_optimizer(self.model, **self.rule(), **options)}

    def step(self, number: int) -> Figures:
        batch = self.batch(number, self.images)
        return glow.train_step(self.model, self.optimizers["flow"], *batch, self.settings.weight_y)

    def measure(self, indices: Tensor) -> dict[str, Tensor]:
        batch = self.held_out.take(indices, self.device)
        return glow.statistics(self.model, *batch, self.settings.weight_y)[0]

    @classmethod
    def sample(cls, model: glow.Glow, layout: Layout, request: Request) -> list[Row]:
        temperature = _TEMPERATURE if request.temperature is None else request.temperature
        draw = partial(glow.sample, model, temperature=temperature)
        if model.classes:
            return class_rows(model, draw, layout.names, request)
        if request.classes:
            raise ValueError("--classes needs a run that was trained with --conditional")
        many = replace(request, count=request.count or _UNCONDITIONAL_SAMPLES)
        return class_rows(model, draw, [""], many)


class JointGlowTask(FlowTask[JointGlowSettings, joint_glow.JointGlow]):
    title, shown = "Joint Glow", ("bits_x_A", "bits_x_B", "code_loss")

    def read_data(self) -> data.Images:
        settings = self.settings
        pairs, held_out = data.load_pairs(settings.data, settings.data_b, settings.size)
        _, self.partners, self._origin_of_b = pairs
        self.held_out, self.held_out_partners, _ = held_out
        return pairs.a

    def describe(self) -> str:
        return f"{super().describe()}\nTheir partners are {self._origin_of_b}"

    def data_sets(self) -> Sequence[data.Images]:
        return self.images, self.partners, self.held_out, self.held_out_partners

    @staticmethod
    def build(settings: JointGlowSettings, layout: Layout) -> joint_glow.JointGlow:
        a, b = (GlowTask.build(settings, layout) for _ in "AB")
        return joint_glow.JointGlow(a, b)

    def initialise(self) -> None:
        self.initialise_flow(self.model.a, self.images)
        self.initialise_flow(self.model.b, self.partners)

    def players(self, **options: Any) -> dict[str, gs.Optimizer]:
        return joint_glow.make_optimizers(self.model, **self.rule(), **options)

    def step(self, number: int) -> Figures:
        (a, labels), (b, _) = self.batch(number, self.images), self.batch(number, self.partners)
        return joint_glow.train_step(self.model, self.optimizers, a, b, labels, **self._scales())

    def measure(self, indices: Tensor) -> dict[str, Tensor]:
        a, b, labels = self._held_out_pairs(indices)
        found = joint_glow.statistics(self.model, a, b, labels, **self._scales())
        error = F.mse_loss(joint_glow.translate(self.model, a), b / 255)
        return {"translation_error": error} | found

    def preview(self) -> list[Row]:
        count = len(self.held_out)
        evenly = torch.linspace(0, count - 1, min(count, _PREVIEWED_PAIRS)).round().long()
        a, b, _ = self._held_out_pairs(evenly)
        return _interleaved(
            {"A": a / 255, "A to B": joint_glow.translate(self.model, a), "B": b / 255}
        )

    @classmethod
    def sample(cls, model: joint_glow.JointGlow, layout: Layout, request: Request) -> list[Row]:
        if not request.images:
            raise ValueError("a joint-glow run translates images: gradstep sample RUN IMAGE...")
        if request.classes or request.count:
            raise ValueError(
                "a joint-glow run translates images, and takes no --classes or --count"
            )
        paths = [
            path
            for named in request.images
            for path in (folders.list_images(named) if named.is_dir() else [named])
        ]
        a = torch.from_numpy(np.stack([decoding.read(path, layout.shape) for path in paths]))
        translate = partial(joint_glow.translate, model, temperature=request.temperature or 0)
        b = in_batches(translate, a.to(model.a.top_prior.device))
        return _interleaved({"A": a / 255, "A to B": b})

    def _held_out_pairs(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, labels = self.held_out.take(indices, self.device)
        return a, self.held_out_partners.take(indices, self.device)[0], labels

    def _scales(self) -> dict[str, float]:
        settings = self.settings
        return dict(
            code_loss_scale=0 if settings.separate else settings.code_loss_scale,
            mle_loss_scale=settings.mle_loss_scale,
            weight_y=settings.weight_y,
        )


def _interleaved(sides: dict[str, Tensor]) -> list[Row]:
    """Rows in which each image stands above its partners."""
    blocks = zip(*(images.split(pictures.COLUMNS) for images in sides.values()), strict=True)
    return [row for block in blocks for row in zip(sides, block, strict=True)]
