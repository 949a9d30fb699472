"""A run from start to finish, the same for every recipe.

A step's own figures are shown at once. Evaluations and pictures wait until a checkpoint holds the
weights that they came from. A private run has only these, so its saved ledger covers all it tells.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import gradstep as gs
from gradstep.extras import require
from gradstep.recipes import filenames, terminal
from gradstep.recipes.settings import Settings
from gradstep.recipes.trainer import atomic, folder, interrupts, process_group
from gradstep.recipes.trainer.checkpoint import Checkpoint, Figures, History
from gradstep.recipes.trainer.generative_tasks import ACGANTask, GlowTask, JointGlowTask, SAGANTask
from gradstep.recipes.trainer.private_task import PrivateTask
from gradstep.recipes.trainer.process_group import ProcessGroup
from gradstep.recipes.trainer.task import Task

TASKS: dict[str, type[Task]] = {
    "acgan": ACGANTask,
    "sagan": SAGANTask,
    "glow": GlowTask,
    "joint-glow": JointGlowTask,
    "private": PrivateTask,
}


def train(settings: Settings, out: Path | None = None, group: ProcessGroup | None = None) -> Path:
    """Starts the run in `out` or resumes it, and returns its folder.

    After Ctrl-C it finishes the iteration, saves, and raises `KeyboardInterrupt`.
    """
    group = group or process_group.join()
    with group.rank_zero_output(), ExitStack() as resources:
        # Before the folder is touched, so that bad input leaves nothing behind.
        task = group.on_each_rank(lambda: TASKS[settings.recipe](settings, group))
        interrupted = resources.enter_context(interrupts.deferred())
        trainer = Trainer(task, out, resources)
        if trainer.is_complete:
            group.on_rank_zero(lambda: folder.raise_if_failed(trainer.folder))
            terminal.say(f"The run in {trainer.folder} is complete, at step {task.steps}")
            return trainer.folder

        trainer.start()
        with trainer.progress:
            while not group.on_any_rank(interrupted()) and trainer.history.step < task.steps:
                trainer.iterate()
        group.stop_workers()
        group.on_rank_zero(trainer.finish)
        if trainer.history.step < task.steps:
            group.abort(KeyboardInterrupt("the same command resumes the run"))
    return trainer.folder


class Trainer:
    """Every rank builds one, and calls `start` and `iterate`. Only rank zero touches files."""

    def __init__(self, task: Task, out: Path | None, resources: ExitStack) -> None:
        self.task, self.group, self._resources = task, task.group, resources
        self._settings = dict(task.record, fingerprint=task.fingerprint, processes=task.group.size)
        digest = self.group.on_rank_zero(lambda: task.digest)
        self.group.on_each_rank(lambda: self._compare_data(digest))
        claimed = self.group.on_rank_zero(lambda: self._claim(out))
        self.folder, self._saved, self.is_complete = claimed
        self.history = self._saved.history if self._saved else History()
        self._writer: Any = None  # TensorBoard's
        self._summaries: gs.TensorBoard | None = None
        self._saved_step = self.history.step if self._saved else None
        self._saved_at = time.monotonic()

    def start(self) -> None:
        task, group, saved = self.task, self.group, self._saved
        self._saved = None  # it is as large as the model and its optimizers
        if saved is None:
            task.reseed(0)
            task.initialise()
        else:
            group.on_each_rank(lambda: task.model.load_state_dict(saved.model))
        group.on_rank_zero(self._open_summaries)
        task.optimizers = task.make_optimizers(replicas=group.replicas, summaries=self._summaries)
        if saved is not None:
            group.on_each_rank(lambda: self._load_optimizers(saved))
        group.on_rank_zero(self._announce)
        group.launch_workers(task, self.history.step)
        self.progress = tqdm(
            initial=self.history.step,
            total=task.steps,
            unit="step",
            mininterval=0.5,
            postfix=task.status(self.history),
        )

    def iterate(self) -> None:
        task, group, history = self.task, self.group, self.history
        before = history.step
        task.reseed(number := group.next_batch(before))
        figures = task.step(number)
        figures = group.all_mean(figures) if figures else {}
        for _ in range(before, group.steps_taken(task, before)):
            history.add(figures)
            if self._summaries and self._summaries.is_due(history.step):
                self._summarise("train", figures)

        is_stop = history.step in task.stops
        if group.on_any_rank(time.monotonic() - self._saved_at >= task.settings.save_every):
            group.on_rank_zero(self._save_and_draw)
            self._saved_at = time.monotonic()
        elif is_stop:
            group.on_rank_zero(self._save)
        self.progress.update(history.step - before)
        self.progress.set_postfix_str(task.status(history), refresh=is_stop)

    def finish(self) -> None:
        task, step = self.task, self.history.step
        self._save()
        # Kept out of the history, which must not depend on where a run was cut.
        results = self.history.evaluations.get(step) or self._evaluate()
        names = self._draw(self.history.evaluations | {step: results})
        self._summarise("held_out", results)
        written: dict[str, Any] = {"step": step, **results}
        if step == task.steps and (failure := task.failure(self.history, results)):
            written["failure"] = failure
        folder.write_json(self.folder / filenames.RESULTS, written)
        terminal.say(
            *task.outcome(results),
            f"Wrote {', '.join([filenames.CHECKPOINT, *names])} to {self.folder} at step {step}",
        )
        folder.raise_if_failed(self.folder)

    def _compare_data(self, digest_of_rank_zero: str) -> None:
        if self.task.digest != digest_of_rank_zero:
            raise ValueError(
                "--data holds other images than on rank 0, and each rank needs them all"
            )

    def _claim(self, out: Path | None) -> tuple[Path, Checkpoint | None, bool]:
        out, steps = out or folder.default(self._settings), self.task.steps
        free = self.task.settings.free | ({"processes"} if self.group.is_elastic else set())
        saved = folder.claim(out, self._settings, free, self._resources)
        self.task.claim(
            out, {k: v for k, v in self._settings.items() if k not in free}, bool(saved)
        )
        if saved and saved.history.step == steps and folder.is_finished(out, steps):
            return out, None, True
        return out, saved, False

    def _open_summaries(self) -> None:
        if every := self.task.settings.summaries:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            # Purging hides what a killed run wrote after its last checkpoint.
            where, stale = str(self.folder / filenames.SUMMARIES), self.history.step + 1
            self._writer = self._resources.enter_context(writer(where, purge_step=stale))
            self._summaries = gs.TensorBoard(self._writer, every)

    def _load_optimizers(self, saved: Checkpoint) -> None:
        for name, optimizer in self.task.optimizers.items():
            optimizer.load_state_dict(saved.optimizers[name])

    def _announce(self) -> None:
        self._save()  # which also finds an unwritable folder before the training, and not after
        folder.write_json(self.folder / filenames.SETTINGS, self._settings)
        verb = f"Resuming from step {self.history.step}" if self.history.step else "Training"
        workers = f", on {self.group.size} processes" if self.group.size > 1 else ""
        terminal.say(*self.task.describe(), f"{verb} in {self.folder}{workers}")

    def _save(self) -> None:
        task, history, average = self.task, self.history, None
        if history.step == self._saved_step:
            return
        if history.step in task.stops:
            history.evaluations[history.step] = self._evaluate()
        if any(optimizer.average is not None for optimizer in task.optimizers.values()):
            with self._evaluating():
                average = {name: value.clone() for name, value in task.model.state_dict().items()}
        Checkpoint(
            self._settings,
            list(task.layout.shape),
            task.layout.names,
            task.model.state_dict(),
            average,
            {name: optimizer.state_dict() for name, optimizer in task.optimizers.items()},
            history,
        ).save(self.folder / filenames.CHECKPOINT)
        self._saved_step = history.step
        self._summarise("held_out", history.evaluations.get(history.step, {}))

    def _save_and_draw(self) -> None:
        self._save()
        self._draw(self.history.evaluations)

    def _evaluate(self) -> Figures:
        with self._evaluating():
            return self.task.evaluate()

    def _draw(self, evaluations: dict[int, Figures]) -> list[str]:
        with self._evaluating():
            pictures = self.task.draw(self.history.curves, evaluations)
        for name, png in pictures.items():
            atomic.write(self.folder / name, png)
        return list(pictures)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Inside, the model holds its average, and nothing that it does can change the run."""
        torch.manual_seed(self.task.seed)  # the same noise each time, so that progress shows
        with torch.no_grad(), ExitStack() as stack:
            for optimizer in self.task.optimizers.values():
                if optimizer.average is not None:
                    stack.enter_context(optimizer.averaged())
            stack.callback(self.task.model.train)
            self.task.model.eval()
            yield

    def _summarise(self, section: str, figures: Figures) -> None:
        if self._writer:
            for name, value in figures.items():
                self._writer.add_scalar(f"{section}/{name}", value, self.history.step)
