"""The tasks of the two GANs and the two flows. A flow is evaluated and sampled on its average."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes import acgan, data, glow, joint_glow, sagan, terminal
from gradstep.recipes.data import Images, Layout, classes, folders
from gradstep.recipes.data.sources import Files
from gradstep.recipes.layers import Shape
from gradstep.recipes.settings import GlowSettings, Request, SAGANSettings, Settings
from gradstep.recipes.trainer.checkpoint import Figures
from gradstep.recipes.trainer.pictures import COLUMNS, Row
from gradstep.recipes.trainer.task import DTYPES, Task

_MOST_CLASSES = 40  # in one picture, unless they are named
_SAMPLES_AT_ONCE = 64
_TEMPERATURE = 0.7
_UNCONDITIONAL_SAMPLES = 96
_PREVIEWED_PAIRS = 32


def _read_training_set(task: Task) -> list[Images]:
    return [data.load(task.settings.data, task.settings.size)]


def _highest_flow_loss(task: Task, name: str, first: float) -> float:
    """Ten times what the untrained flow needed, or what a pixel takes with no model at all."""
    return 10 * max(first, 8) if name.startswith("bits_x") else math.inf


def _sample_gan(model: acgan.ACGAN | sagan.SAGAN, layout: Layout, request: Request) -> list[Row]:
    if request.temperature is not None:
        raise ValueError("--temperature is for flows, and this run is a GAN")
    return _class_rows(model, model.generator, layout.names, request)


class ACGANTask(Task):
    title, shown = "ACGAN", ("D", "G", "Q")
    model: acgan.ACGAN
    read_data = _read_training_set
    sample = staticmethod(_sample_gan)

    @staticmethod
    def build(settings: Settings, layout: Layout) -> acgan.ACGAN:
        return acgan.ACGAN(layout.shape, len(layout.names))

    def make_optimizers(self, **options: Any) -> dict[str, gs.Optimizer]:
        return acgan.make_optimizers(self.model, loss_scale=_loss_scale(self), **options)

    def step(self, number: int) -> Figures:
        return acgan.train_step(self.model, self.optimizers, *_real_batch(self, number))


class SAGANTask(Task):
    title, shown = "SAGAN", ("D", "G")
    model: sagan.SAGAN
    read_data = _read_training_set
    sample = staticmethod(_sample_gan)

    @staticmethod
    def build(settings: SAGANSettings, layout: Layout) -> sagan.SAGAN:
        return sagan.SAGAN(layout.shape, len(layout.names), settings.simultaneous)

    def make_optimizers(self, **options: Any) -> dict[str, gs.Optimizer]:
        at_once = self.settings.simultaneous
        return sagan.make_optimizers(self.model, at_once, loss_scale=_loss_scale(self), **options)

    def step(self, number: int) -> Figures:
        at_once = self.settings.simultaneous
        train_step = sagan.simultaneous_step if at_once else sagan.alternating_step
        return train_step(self.model, self.optimizers, *_real_batch(self, number))


class GlowTask(Task):
    title, shown = "Glow", ("bits_x",)
    model: glow.Glow
    highest_loss = _highest_flow_loss

    def read_data(self) -> list[Images]:
        settings = self.settings
        images, self.held_out = data.load_with_held_out(
            settings.data, settings.size, all_classes=True, conditional=settings.conditional
        )
        return [images, self.held_out]

    @staticmethod
    def build(settings: GlowSettings, layout: Layout) -> glow.Glow:
        count = len(layout.names) if settings.conditional else 0
        return glow.Glow(layout.shape, count, settings.depth, settings.width, settings.bits)

    def initialise(self) -> None:
        glow.initialise(self.model, *self.first_batch(self.images), pool=self.group.all_mean)

    def make_optimizers(self, **options: Any) -> dict[str, gs.Optimizer]:
        return {"flow": glow.make_optimizer(self.model, **_flow_options(self), **options)}

    def step(self, number: int) -> Figures:
        batch = self.batch(number, self.images)
        return glow.train_step(self.model, self.optimizers["flow"], *batch, self.settings.weight_y)

    def evaluate(self) -> Figures:
        def measure(indices: Tensor) -> dict[str, Tensor]:
            batch = self.held_out.take(indices, self.device)
            return glow.statistics(self.model, *batch, self.settings.weight_y)[0]

        return _means(measure, len(self.held_out), self.settings.batch_size)

    @staticmethod
    def sample(model: glow.Glow, layout: Layout, request: Request) -> list[Row]:
        temperature = _TEMPERATURE if request.temperature is None else request.temperature
        draw = partial(glow.sample, model, temperature=temperature)
        if model.classes:
            return _class_rows(model, draw, layout.names, request)
        if request.classes:
            raise ValueError("--classes needs a run that was trained with --conditional")
        many = replace(request, count=request.count or _UNCONDITIONAL_SAMPLES)
        return _class_rows(model, draw, [""], many)


class JointGlowTask(Task):
    title, shown = "Joint Glow", ("bits_x_A", "bits_x_B", "code_loss")
    model: joint_glow.JointGlow
    highest_loss = _highest_flow_loss

    def read_data(self) -> list[Images]:
        settings = self.settings
        self.pairs, self.held_out = data.load_pairs(
            settings.data, settings.data_b, settings.size, settings.conditional
        )
        return [*self.pairs[:2], *self.held_out[:2]]

    @staticmethod
    def build(settings: GlowSettings, layout: Layout) -> joint_glow.JointGlow:
        return joint_glow.JointGlow(*(GlowTask.build(settings, layout) for _ in "AB"))

    def initialise(self) -> None:
        for flow, images in (self.model.a, self.pairs.a), (self.model.b, self.pairs.b):
            glow.initialise(flow, *self.first_batch(images), pool=self.group.all_mean)

    def make_optimizers(self, **options: Any) -> dict[str, gs.Optimizer]:
        return joint_glow.make_optimizers(self.model, **_flow_options(self), **options)

    def step(self, number: int) -> Figures:
        (a, labels), (b, _) = self.batch(number, self.pairs.a), self.batch(number, self.pairs.b)
        return joint_glow.train_step(self.model, self.optimizers, a, b, labels, **self._scales())

    def evaluate(self) -> Figures:
        def measure(indices: Tensor) -> dict[str, Tensor]:
            a, b, labels = self._held_out_pairs(indices)
            found = joint_glow.statistics(self.model, a, b, labels, **self._scales())
            error = F.mse_loss(joint_glow.translate(self.model, a), b / 255)
            return {"translation_error": error} | found

        return _means(measure, len(self.held_out.a), self.settings.batch_size)

    def describe(self) -> list[str]:
        return [*super().describe(), f"Their partners are {self.pairs.origin_of_b}"]

    def preview(self) -> list[Row]:
        count = len(self.held_out.a)
        evenly = torch.linspace(0, count - 1, min(count, _PREVIEWED_PAIRS)).round().long()
        a, b, _ = self._held_out_pairs(evenly)
        translated = joint_glow.translate(self.model, a)
        return _interleaved({"A": a / 255, "A to B": translated, "B": b / 255})

    @staticmethod
    def sample(model: joint_glow.JointGlow, layout: Layout, request: Request) -> list[Row]:
        if not request.images:
            raise ValueError("a joint-glow run translates images: gradstep sample RUN IMAGE...")
        if request.classes or request.count:
            raise ValueError(
                "a joint-glow run translates images, and takes no --classes or --count"
            )
        a = _read_named(request.images, layout.shape)
        translate = partial(joint_glow.translate, model, temperature=request.temperature or 0)
        b = _in_batches(translate, a.to(model.a.top_prior.device))
        return _interleaved({"A": a / 255, "A to B": b})

    def _held_out_pairs(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, labels = self.held_out.a.take(indices, self.device)
        return a, self.held_out.b.take(indices, self.device)[0], labels

    def _scales(self) -> dict[str, float]:
        settings = self.settings
        return dict(
            code_loss_scale=0 if settings.separate else settings.code_loss_scale,
            mle_loss_scale=settings.mle_loss_scale,
            weight_y=settings.weight_y,
        )


def _read_named(named: Sequence[Path], shape: Shape) -> Tensor:
    """The bytes of these image files, and of those in these folders."""
    paths: list[Path] = []
    for path in named:
        if not path.is_dir():
            paths.append(path)
            continue
        paths += (folder := folders.scan(path)).images()
        for omission in folders.unread(folder):
            terminal.say(omission.describe())
    return Files.of(named[0], paths, ["."] * len(paths)).read(shape, np.array(["."])).pixels


def _real_batch(task: Task, number: int) -> tuple[Tensor, Tensor]:
    """Images in [0, 1], and their labels."""
    pixels, labels = task.batch(number, task.images)
    return (pixels / 255).to(DTYPES[task.settings.precision]), labels


def _loss_scale(task: Task) -> Any:
    return gs.DynamicScale() if task.settings.loss_scale == "dynamic" else task.settings.loss_scale


def _flow_options(task: Task) -> dict[str, Any]:
    settings = task.settings
    return dict(
        updates_per_epoch=len(task.images) / (settings.batch_size * task.group.batches_per_update),
        rule=settings.optimizer,
        lr=settings.lr,
        polyak_epochs=settings.polyak_epochs,
        loss_scale=_loss_scale(task),
    )


def _means(measure: Callable[[Tensor], dict[str, Tensor]], count: int, batch_size: int) -> Figures:
    """Over `count` images. `measure` takes a batch's indices, and returns its means."""
    means: Figures = defaultdict(float)
    for indices in torch.arange(count).split(batch_size):
        for name, value in measure(indices).items():
            means[name] += value.item() * len(indices) / count
    return dict(means)


def _class_rows(
    model: nn.Module, draw: Callable[[Tensor], Tensor], names: Sequence[str], request: Request
) -> list[Row]:
    """A row for each class that is asked for. `draw` makes an image for each label."""
    if request.images:
        raise ValueError("only a joint-glow run takes images, which it translates")
    asked = classes.respell(request.classes, list(names))
    if unknown := [name for name in asked if name not in names]:
        raise ValueError(f"the run has no class {unknown[0]!r}, only {classes.listed(names)}")
    device, rows = next(model.parameters()).device, []
    for name in asked or names[:_MOST_CLASSES]:
        labels = torch.full((request.count or COLUMNS,), names.index(name), device=device)
        rows.append((name, _in_batches(draw, labels)))
    return rows


def _in_batches(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return torch.cat([function(part).float().cpu() for part in inputs.split(_SAMPLES_AT_ONCE)])


def _interleaved(sides: dict[str, Tensor]) -> list[Row]:
    """Rows in which each image stands above its partners."""
    blocks = zip(*(images.split(COLUMNS) for images in sides.values()), strict=True)
    return [row for block in blocks for row in zip(sides, block, strict=True)]
