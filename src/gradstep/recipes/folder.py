"""The folder that a run writes to. No run overwrites another's results."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

RUNS = Path("runs")
SETTINGS, SAMPLES, LOSSES, ACCURACY = "settings.json", "samples.png", "losses.png", "accuracy.png"


def claim(
    out: Path | None, recipe: str, settings: Mapping[str, object], results: Sequence[str]
) -> Path:
    """Takes `out`, or else the next numbered folder under runs/, for this run alone.

    Writing the settings now finds an unwritable folder before the training rather than after it.
    """
    folder = out or _next_folder(recipe)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    earlier = [name for name in (*results, SETTINGS) if (folder / name).exists()]
    if earlier:
        raise ValueError(
            f"{folder} already holds {', '.join(earlier)}: choose another --out, or move them away"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / SETTINGS).open("x") as file:
        print(json.dumps({"recipe": recipe, **settings}, indent=2, default=str), file=file)
    return folder


def _next_folder(recipe: str) -> Path:
    suffixes = (path.name.removeprefix(f"{recipe}-") for path in RUNS.glob(f"{recipe}-*"))
    last = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    return RUNS / f"{recipe}-{last + 1}"
