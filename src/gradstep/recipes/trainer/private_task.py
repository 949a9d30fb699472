"""The private classifier. All that it shows or saves comes from noised weights and public facts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import TensorDataset

import gradstep as gs
from gradstep.recipes import data, filenames, private, terminal
from gradstep.recipes.data.classes import listed
from gradstep.recipes.rounding import round_up
from gradstep.recipes.settings import PrivateSettings, Request
from gradstep.recipes.trainer import folder, pictures, private_digest
from gradstep.recipes.trainer.checkpoint import Figures, History
from gradstep.recipes.trainer.private_plan import Plan, make_plan
from gradstep.recipes.trainer.process_group import ProcessGroup
from gradstep.recipes.trainer.task import Task

_epsilon_after = cache(Plan.epsilon_after)
_DIVERGED = 20  # times the loss of a blind guess


class PrivateTask(Task):
    settings: PrivateSettings
    seed = 0  # not the secret one: the first weights would give away its 32 bits to a search

    def __init__(self, settings: PrivateSettings, group: ProcessGroup) -> None:
        super().__init__(settings, group)
        plan = self.plan = make_plan(settings, len(self.images))
        self.steps, self.stops = plan.steps, plan.stops()
        budget = None if plan.epsilon is None else (plan.epsilon, plan.delta)
        self.privacy = gs.Privacy(
            plan.examples, plan.lot_size, plan.clip, plan.noise, seed=settings.seed, budget=budget
        )
        self.record |= asdict(plan)
        self._total = _epsilon_after(plan, plan.steps)

    def read_data(self) -> list[data.Images]:
        images, self.held_out = data.load_with_held_out(self.settings.data, self.settings.size)
        if len(self.held_out.names) < 2:
            raise ValueError(
                "the held-out images decide the classes, and they are all of one. Give the test "
                "set labels, as a subfolder for each class."
            )
        return [images, self.held_out]

    @property
    def fingerprint(self) -> str:
        """A digest of the training images would confirm a guess at one of them."""
        return data.fingerprint(self.held_out)

    def claim(self, run: Path, settings: Mapping[str, Any], resumes: bool) -> None:
        kept = private_digest.kept(run, settings) if resumes else None
        if kept is not None:
            if kept != self.digest:
                folder.refuse(run, folder.OTHER_IMAGES)
            return
        if resumes:
            terminal.say(
                "The run began elsewhere, so its training images are known by path and count"
            )
        try:
            private_digest.keep(run, settings, self.digest)
        except OSError as error:  # a job on a cluster often has no home to write to
            terminal.say(f"A resume will know the training images by path and count: {error}")

    @staticmethod
    def build(settings: PrivateSettings, layout: data.Layout) -> nn.Module:
        return private.make_model(layout.shape, len(layout.names))

    def make_optimizers(self, **options: Any) -> dict[str, gs.Optimizer]:
        """Without summaries, which would describe steps that no saved ledger holds yet."""
        lr, options = self.plan.lr, options | {"summaries": None}
        return {"classifier": private.make_optimizer(self.model, self.privacy, lr, **options)}

    def step(self, number: int) -> Figures:
        private.train_step(self.model, self.optimizers["classifier"], next(self._lots))
        return {}

    @cached_property
    def _lots(self) -> Any:
        """They go on from the ledger. Each rank gets its own part of each."""
        dataset = TensorDataset(self.images.pixels, self.images.labels)
        return self.privacy.lots(dataset, self.steps, private.BATCH_SIZE)

    def evaluate(self) -> Figures:
        return {
            "accuracy": private.accuracy(self.model, self.held_out.pixels, self.held_out.labels),
            "epsilon": self.privacy.epsilon(self.plan.delta),
        }

    def failure(self, history: History, results: Figures) -> str | None:
        """From the held-out loss, since neither the training loss nor a skip is private."""
        loss = private.mean_loss(self.model, self.held_out.pixels, self.held_out.labels)
        if loss < _DIVERGED * math.log(len(self.layout.names)):
            return None
        return f"it diverged, and the held-out loss is {loss:.4g}: try a lower --lr"

    def draw(
        self, curves: Mapping[str, Sequence[float]], evaluations: Mapping[int, Figures]
    ) -> dict[str, bytes]:
        curve = {found["epsilon"]: found["accuracy"] for found in evaluations.values()}
        return {filenames.ACCURACY: pictures.accuracy(curve, self.plan.delta)}

    @staticmethod
    def sample(model: nn.Module, layout: data.Layout, request: Request) -> list[pictures.Row]:
        raise ValueError("a private run is a classifier, so it has no images to draw")

    def describe(self) -> list[str]:
        plan = self.plan
        return [
            f"Private classifier in {self.settings.precision} on {self.images.describe()}",
            *self.describe_data(private=True),
            f"{plan.steps} steps, lot size {plan.lot_size}, clip {plan.clip}, lr {plan.lr}, noise "
            f"{round_up(plan.noise)}: epsilon {round_up(self._total)} at delta {plan.delta}",
            f"Accuracy is measured on {len(self.held_out):,} held-out images, "
            "which are not protected, and alone decide the classes",
            f"Classes: {listed(self.layout.names)}. A training image of any other is left out",
        ]

    def status(self, history: History) -> str:
        # Accounting is slower than a step, so the bar shows the next stop's epsilon.
        stop = min((stop for stop in self.stops if stop > history.step), default=self.steps)
        bound = f"epsilon<={round_up(_epsilon_after(self.plan, stop))}"
        latest = next(reversed(history.evaluations.values()), None)
        return f"{bound}, accuracy={latest['accuracy']:.1%}" if latest else bound

    def outcome(self, results: Figures) -> list[str]:
        return [
            f"Held-out accuracy {results['accuracy']:.2%}, "
            f"epsilon {round_up(results['epsilon'])}, delta {self.plan.delta}"
        ]
