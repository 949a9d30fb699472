"""What a run is asked to do. Apart from the loop, so that `--help` need not load a recipe."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

LossScale = Literal["auto", "dynamic"] | float | None
Precision = Literal["fp16", "bf16", "fp32"]

DEFAULT_EPSILON = 3.0


@dataclass(frozen=True)
class Settings:
    precision: Precision = "fp16"
    loss_scale: LossScale = "auto"
    steps: int = 1500
    seed: int = 0
    data: Path | None = None


@dataclass(frozen=True)
class PrivateSettings:
    """What is left as None is chosen to suit the size of the data set."""

    precision: Precision = "fp32"
    epsilon: float | None = None
    noise: float | None = None
    delta: float | None = None
    lot_size: int | None = None
    clip: float = 0.1
    lr: float | None = None
    steps: int | None = None
    data: Path | None = None
