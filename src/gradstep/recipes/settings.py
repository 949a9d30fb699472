"""What a run is asked to do. Apart from the loop, so that `--help` need not load a recipe."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

LossScale = Literal["auto", "dynamic"] | float | None


@dataclass(frozen=True)
class Settings:
    precision: Literal["fp16", "bf16", "fp32"] = "fp16"
    loss_scale: LossScale = "auto"
    steps: int = 1500
    seed: int = 0
    data: Path | None = None
