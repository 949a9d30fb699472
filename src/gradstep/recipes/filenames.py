"""What the files in a run's folder are called."""

import re
from pathlib import Path

CHECKPOINT, SETTINGS, RESULTS = "checkpoint.pt", "settings.json", "results.json"
SAMPLES, LOSSES, ACCURACY = "samples.png", "losses.png", "accuracy.png"
SUMMARIES, LOCK = "summaries", ".lock"
OUTPUTS = SETTINGS, RESULTS, SAMPLES, LOSSES, ACCURACY


def is_output(name: str) -> bool:
    """One that `gradstep train` or `gradstep sample` wrote."""
    return name in (CHECKPOINT, SUMMARIES, *OUTPUTS) or bool(
        re.fullmatch(r"samples-\d+\.png", name)
    )


def numbered(folder: Path, stem: str, suffix: str = "") -> tuple[list[Path], Path]:
    """Those of stem-1, stem-2, ... that exist, the newest first, and the next one."""
    tails = (p.name[len(stem) + 1 :].removesuffix(suffix) for p in folder.glob(f"{stem}-*{suffix}"))
    numbers = sorted((int(tail) for tail in tails if tail.isdecimal()), reverse=True)
    following = max(numbers, default=0) + 1
    return [folder / f"{stem}-{n}{suffix}" for n in numbers], folder / f"{stem}-{following}{suffix}"
