"""Draws from a run's checkpoint. It needs no data, and the run may still be training."""

from pathlib import Path

import torch

from gradstep.recipes import filenames, terminal
from gradstep.recipes.data import Layout
from gradstep.recipes.settings import RECIPES, Request
from gradstep.recipes.trainer import atomic, pictures
from gradstep.recipes.trainer.checkpoint import Checkpoint
from gradstep.recipes.trainer.loop import TASKS
from gradstep.recipes.trainer.task import DTYPES, open_device


def sample(run: Path, request: Request, out: Path | None = None) -> Path:
    """Writes a grid to `out`, or else to the next of samples-1.png, ... in the run's folder."""
    if out and out.suffix.lower() != ".png":
        raise ValueError(f"{out} must end in .png")
    if out and out.exists():
        raise ValueError(f"{out} exists already: choose another --out")
    saved = read(run)
    rows = draw(saved, request)
    out = out or filenames.numbered(run, "samples", ".png")[1]
    out.parent.mkdir(parents=True, exist_ok=True)
    atomic.write(out, pictures.grid(rows))
    terminal.say(f"Wrote {out} from step {saved.history.step}")
    return out


def read(run: Path) -> Checkpoint:
    if not (run / filenames.CHECKPOINT).is_file():
        raise ValueError(f"{run} is not the folder of a run: it holds no {filenames.CHECKPOINT}")
    return Checkpoint.load(run / filenames.CHECKPOINT)


@torch.no_grad()
def draw(saved: Checkpoint, request: Request) -> list[pictures.Row]:
    """From the Polyak average, where the recipe keeps one."""
    recipe = saved.settings["recipe"]
    if recipe not in TASKS:
        raise ValueError(f"there is no recipe {recipe!r}, only {', '.join(TASKS)}")
    task, settings = TASKS[recipe], RECIPES[recipe].read(saved.settings)
    channels, height, width = saved.shape
    layout = Layout((channels, height, width), saved.classes)
    model = task.build(settings, layout).to(open_device(request.device), DTYPES[settings.precision])
    model.load_state_dict(saved.average or saved.model)
    torch.manual_seed(request.seed)
    return task.sample(model.eval(), layout, request)
