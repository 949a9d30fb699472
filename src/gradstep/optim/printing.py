"""What `print(opt)` shows: torch's layout, with the options of the whole optimizer first."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradstep.optim import checkpoint
from gradstep.optim.hyperparameters import GroupReader


def describe(name: str, options: Mapping[str, Any], readers: Sequence[GroupReader]) -> str:
    lines = [f"{name} (", "Options", *(f"    {key}: {value}" for key, value in options.items())]
    for index, reader in enumerate(readers):
        shown = {k: v for k, v in reader.group.items() if k not in ("params", checkpoint.KEY)}
        if reader.schedule is not None:
            shown["lr"] = f"{shown['lr']}, from {reader.schedule}"
        lines += [f"Parameter Group {index}", *(f"    {k}: {shown[k]}" for k in sorted(shown))]
    return "\n".join([*lines, ")"])
