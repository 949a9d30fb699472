"""A run from start to finish, the same for every recipe.

A step's own figures are shown at once. Evaluations and pictures wait until a checkpoint holds the
weights that they came from. A private run has only these, so its saved ledger covers all it tells.
"""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from gradstep.recipes import filenames, tasks
from gradstep.recipes.run import atomic, folder, interrupts
from gradstep.recipes.run.checkpoint import Checkpoint, Figures, History
from gradstep.recipes.run.summaries import Summaries
from gradstep.recipes.run.team import Team, join
from gradstep.recipes.settings import Settings


def train(settings: Settings, out: Path | None = None, team: Team | None = None) -> Path:
    """Starts the run in `out` or resumes it, and returns its folder.

    After Ctrl-C it finishes the iteration, saves, and raises `KeyboardInterrupt`.
    """
    team = team or join()
    with team.one_voice(), ExitStack() as resources:
        # Before the folder is touched, so that bad input leaves nothing behind.
        task = team.each(lambda: tasks.for_recipe(settings.recipe)(settings, team))
        interrupted = resources.enter_context(interrupts.deferred())
        run = Run(task, team, out, resources)
        if run.is_complete:
            print(f"The run in {run.folder} is complete, at step {task.steps}")
            return run.folder

        run.start()
        with run.progress:
            while not team.is_done(run.history.step, task.steps, interrupted()):
                run.iterate()
        team.dismiss()
        team.lead(run.finish)
        if run.history.step < task.steps:
            team.leave(KeyboardInterrupt("the same command resumes the run"))
    return run.folder


class Run:
    """Every worker builds one, and calls `start` and `iterate`. Only the leader touches files."""

    def __init__(
        self, task: tasks.Task[Any, Any], team: Team, out: Path | None, resources: ExitStack
    ) -> None:
        self.task, self.team, self._resources = task, team, resources
        self._settings = task.written() | {"processes": team.size}
        self.folder, self._saved, self.is_complete = team.lead(lambda: self._claim(out))
        self.history = self._saved.history if self._saved else History()
        self._summaries: Summaries | None = None
        self._saved_step = self.history.step if self._saved else None
        self._saved_at = time.monotonic()

    def start(self) -> None:
        task, team, saved = self.task, self.team, self._saved
        self._saved = None  # it is as large as the model and its optimizers
        if saved is None:
            task.reseed(0)
            task.initialise()
        else:
            team.each(lambda: task.model.load_state_dict(saved.model))
        team.lead(self._open_summaries)
        summaries = self._summaries.for_optimizers if self._summaries else None
        task.optimizers = task.make_optimizers(team.replicas, summaries)
        if saved is not None:
            team.each(lambda: task.load_optimizers(saved.optimizers))
        team.lead(self._announce)
        team.summon(task, self.history.step)
        self.progress = tqdm(
            initial=self.history.step,
            total=task.steps,
            unit="step",
            mininterval=0.5,
            postfix=task.status(self.history),
        )

    def iterate(self) -> None:
        task, team, history = self.task, self.team, self.history
        before, figures = history.step, task.take_turn(history.step)
        figures = team.mean(figures) if figures else {}
        for _ in range(before, team.steps_taken(task, before)):
            history.add(figures)
            if self._summaries and self._summaries.for_optimizers.is_due(history.step):
                self._summaries.write("train", figures, history.step)

        is_stop = history.step in task.stops
        if team.anyone(time.monotonic() - self._saved_at >= task.settings.save_every):
            team.lead(self._save_and_draw)
            self._saved_at = time.monotonic()
        elif is_stop:
            team.lead(self._save)
        self.progress.update(history.step - before)
        self.progress.set_postfix_str(task.status(history), refresh=is_stop)

    def finish(self) -> None:
        task, step = self.task, self.history.step
        self._save()
        # Kept out of the history, which must not depend on where a run was cut.
        results = self.history.evaluations.get(step) or self._evaluate()
        names = self._draw(self.history.evaluations | {step: results})
        self._summarise(results)
        folder.write_json(self.folder / filenames.RESULTS, {"step": step, **results})
        print(task.outcome(results))
        print(f"Wrote {', '.join([filenames.CHECKPOINT, *names])} to {self.folder} at step {step}")

    def _claim(self, out: Path | None) -> tuple[Path, Checkpoint | None, bool]:
        out, steps = out or folder.default(self._settings), self.task.steps
        free = self.task.settings.free | ({"processes"} if self.team.may_resize else set())
        saved = folder.claim(out, self._settings, free, self._resources)
        if saved and saved.history.step == steps and folder.is_finished(out, steps):
            return out, None, True
        return out, saved, False

    def _open_summaries(self) -> None:
        if every := self.task.settings.summaries:
            self._summaries = Summaries(self.folder / filenames.SUMMARIES, every, self.history.step)
            self._resources.callback(self._summaries.close)

    def _announce(self) -> None:
        self._save()  # which also finds an unwritable folder before the training, and not after
        folder.write_json(self.folder / filenames.SETTINGS, self._settings)
        verb = f"Resuming from step {self.history.step}" if self.history.step else "Training"
        workers = f", on {self.team.size} processes" if self.team.size > 1 else ""
        print(f"{self.task.describe()}\n{verb} in {self.folder}{workers}", flush=True)

    def _save(self) -> None:
        task, history = self.task, self.history
        if history.step == self._saved_step:
            return
        if history.step in task.stops:
            history.evaluations[history.step] = self._evaluate()
        Checkpoint(
            self._settings,
            list(task.layout.shape),
            task.layout.names,
            task.model.state_dict(),
            task.average(),
            {name: optimizer.state_dict() for name, optimizer in task.optimizers.items()},
            history,
        ).save(self.folder / filenames.CHECKPOINT)
        self._saved_step = history.step
        self._summarise(history.evaluations.get(history.step, {}))

    def _save_and_draw(self) -> None:
        self._save()
        self._draw(self.history.evaluations)

    def _evaluate(self) -> Figures:
        torch.manual_seed(self.task.seed)
        with self.task.evaluating():
            return self.task.evaluate()

    def _draw(self, evaluations: dict[int, Figures]) -> list[str]:
        torch.manual_seed(self.task.seed)  # the same noise each time, so that progress shows
        with self.task.evaluating():
            pictures = self.task.pictures(self.history.curves, evaluations)
        for name, png in pictures.items():
            atomic.write(self.folder / name, png)
        return list(pictures)

    def _summarise(self, results: Figures) -> None:
        if self._summaries:
            self._summaries.write("held_out", results, self.history.step)
