"""The folder of a run: which one it is, and whether this command may write to it."""

import json
import math
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import filelock

from gradstep.recipes import filenames
from gradstep.recipes.options import flag
from gradstep.recipes.trainer import atomic
from gradstep.recipes.trainer.checkpoint import Checkpoint

RUNS = Path("runs")
OTHER_IMAGES = "was trained on other images"

# What a run records beside its options, and how an error speaks of it.
_FACTS = {
    "recipe": "the recipe {}",
    "processes": "{} as its number of processes (torchrun's, or --workers)",
    "examples": "{} training images",
}


def default(settings: Mapping[str, Any]) -> Path:
    """The newest unfinished run under runs/ that has these settings, or else a new one."""
    earlier, new = filenames.numbered(RUNS, settings["recipe"])
    for folder in earlier:
        same = _read_json(folder / filenames.SETTINGS) == settings
        if same and not is_finished(folder, settings["steps"]):
            return folder
    return new


def claim(
    folder: Path, settings: Mapping[str, Any], free: Collection[str], until: ExitStack
) -> Checkpoint | None:
    """Locks the folder, and returns the run to resume if it holds one. Conflicts raise."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    checkpoint = folder / filenames.CHECKPOINT
    # A run's first file is its checkpoint, so without one these are someone else's.
    if not checkpoint.exists() and (
        found := [n for n in filenames.OUTPUTS if (folder / n).exists()]
    ):
        raise ValueError(
            f"{folder} already holds {', '.join(found)}, but no {checkpoint.name} to resume from: "
            "choose another --out, or move them away"
        )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        until.enter_context(filelock.FileLock(folder / filenames.LOCK, blocking=False))
    except filelock.Timeout:
        raise RuntimeError(f"another process is training in {folder}") from None
    if not checkpoint.exists():
        return None
    saved = Checkpoint.load(checkpoint)
    if conflict := _conflict(saved, settings, free):
        refuse(folder, conflict)
    return saved


def refuse(folder: Path, conflict: str) -> NoReturn:
    raise ValueError(f"the run in {folder} {conflict}: repeat its command, or choose another --out")


def is_finished(folder: Path, steps: int) -> bool:
    """The results are a run's last file, so a run that has them has its pictures too."""
    results = _read_json(folder / filenames.RESULTS)
    return isinstance(results, dict) and results.get("step") == steps


def raise_if_failed(folder: Path) -> None:
    """For a finished run, so that the same command gives the same exit status again."""
    if failure := _read_json(folder / filenames.RESULTS).get("failure"):
        raise RuntimeError(f"the run in {folder} failed: {failure}")


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so those are written as null."""
    plain = {
        k: v if not isinstance(v, float) or math.isfinite(v) else None for k, v in values.items()
    }
    atomic.write(path, f"{json.dumps(plain, indent=2)}\n".encode())


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _conflict(saved: Checkpoint, settings: Mapping[str, Any], free: Collection[str]) -> str | None:
    """The first difference alone, since later ones often follow from it."""
    for name, ours in settings.items():
        theirs = saved.settings.get(name)
        if name in free or theirs == ours:
            continue
        if name == "fingerprint":
            return OTHER_IMAGES
        phrase = _FACTS.get(name, flag(name) + " {}")
        theirs, ours = ("unset" if value is None else value for value in (theirs, ours))
        return f"has {phrase.format(theirs)}, not {ours}"
    if saved.history.step > settings["steps"]:
        return f"is at step {saved.history.step}, past --steps {settings['steps']}"
    return None
