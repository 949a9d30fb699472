"""A run in one file, so that its weights, figures and privacy ledger are always of one step."""

import pickle
import zipfile
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradstep.recipes.trainer import atomic

FORMAT = 1

Figures = dict[str, float]


@dataclass
class History:
    step: int = 0
    curves: dict[str, list[float]] = field(default_factory=dict)  # a value for each step
    evaluations: dict[int, Figures] = field(default_factory=dict)  # by step

    def add(self, figures: Figures) -> None:
        self.step += 1
        for name, value in figures.items():
            self.curves.setdefault(name, []).append(value)


@dataclass(frozen=True)
class Checkpoint:
    """It holds no generator's state, since all randomness follows from the seed and the step."""

    settings: dict[str, Any]
    shape: list[int]
    classes: list[str]
    model: dict[str, Tensor]
    average: dict[str, Tensor] | None  # the model with its Polyak average swapped in
    optimizers: dict[str, dict[str, Any]]
    history: History

    def save(self, path: Path) -> None:
        # The safe loader takes far longer over a list of numbers than over a tensor.
        curves = {k: torch.tensor(v, dtype=torch.float64) for k, v in self.history.curves.items()}
        history = vars(self.history) | {"curves": curves}
        with atomic.replacing(path) as file:
            torch.save({"format_version": FORMAT, **vars(self), "history": history}, file)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        unusable = f"{path} is damaged, or is not the checkpoint of a gradstep run"
        with path.open("rb") as file:
            try:
                if member := zipfile.ZipFile(file).testzip():  # torch.load reads no checksum
                    raise zipfile.BadZipFile(f"{member} fails its checksum")
                file.seek(0)
                saved = torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                raise ValueError(f"{unusable}: it holds more than tensors and numbers") from error
            except zipfile.BadZipFile as error:
                raise ValueError(f"{unusable}: {error}") from error
            except Exception as error:  # damage to the zip's directory raises many kinds
                raise ValueError(unusable) from error
        if not isinstance(saved, dict) or "format_version" not in saved:
            raise ValueError(unusable)
        if saved["format_version"] != FORMAT:
            raise ValueError(
                f"{path} has format {saved['format_version']}, and this gradstep reads {FORMAT}"
            )
        try:
            curves = {name: values.tolist() for name, values in saved["history"]["curves"].items()}
            saved["history"] = History(**saved["history"] | {"curves": curves})
            return cls(**{part.name: saved[part.name] for part in fields(cls)})
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(unusable) from error
