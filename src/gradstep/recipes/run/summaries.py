"""A run's TensorBoard events."""

from pathlib import Path

import gradstep as gs
from gradstep.extras import require
from gradstep.recipes.run.checkpoint import Figures


class Summaries:
    def __init__(self, folder: Path, every: int, step: int) -> None:
        """`step` is where the run starts. What a killed run wrote past it is hidden."""
        tensorboard = require("torch.utils.tensorboard", "tensorboard")
        self._writer = tensorboard.SummaryWriter(str(folder), purge_step=step + 1)
        self.for_optimizers = gs.TensorBoard(self._writer, every)

    def write(self, group: str, figures: Figures, step: int) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        self._writer.close()
