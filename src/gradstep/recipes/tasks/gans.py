"""The two conditional GANs."""

from typing import Any, TypeVar

from torch import Tensor

import gradstep as gs
from gradstep.recipes import acgan, sagan
from gradstep.recipes.data import Layout
from gradstep.recipes.pictures import Row
from gradstep.recipes.run.checkpoint import Figures
from gradstep.recipes.settings import ACGANSettings, Request, SAGANSettings
from gradstep.recipes.tasks.generative import GenerativeTask, S, class_rows
from gradstep.recipes.tasks.task import DTYPES

GAN = TypeVar("GAN", bound=acgan.ACGAN | sagan.SAGAN)


class GANTask(GenerativeTask[S, GAN]):
    def real(self, step: int) -> tuple[Tensor, Tensor]:
        """Images in [0, 1], and their labels."""
        pixels, labels = self.batch(step, self.images)
        return (pixels / 255).to(DTYPES[self.settings.precision]), labels

    @classmethod
    def sample(cls, model: GAN, layout: Layout, request: Request) -> list[Row]:
        if request.temperature is not None:
            raise ValueError("--temperature is for flows, and this run is a GAN")
        return class_rows(model, model.generator, layout.names, request)


class ACGANTask(GANTask[ACGANSettings, acgan.ACGAN]):
    title, shown = "ACGAN", ("D", "G", "Q")

    @staticmethod
    def build(settings: ACGANSettings, layout: Layout) -> acgan.ACGAN:
        return acgan.ACGAN(layout.shape, len(layout.names))

    def players(self, **options: Any) -> dict[str, gs.Optimizer]:
        return acgan.make_optimizers(self.model, **options)

    def step(self, number: int) -> Figures:
        return acgan.train_step(self.model, self.optimizers, *self.real(number))


class SAGANTask(GANTask[SAGANSettings, sagan.SAGAN]):
    title, shown = "SAGAN", ("D", "G")

    @staticmethod
    def build(settings: SAGANSettings, layout: Layout) -> sagan.SAGAN:
        return sagan.SAGAN(layout.shape, len(layout.names), settings.simultaneous)

    def players(self, **options: Any) -> dict[str, gs.Optimizer]:
        return sagan.make_optimizers(self.model, self.settings.simultaneous, **options)

    def step(self, number: int) -> Figures:
        at_once = self.settings.simultaneous
        train_step = sagan.simultaneous_step if at_once else sagan.alternating_step
        return train_step(self.model, self.optimizers, *self.real(number))
