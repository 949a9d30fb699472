"""Writes what steps did to TensorBoard."""

import copy
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gradstep.compat import dtensor
from gradstep.compat.internals import NormBase
from gradstep.extras import require
from gradstep.kernels.element import upcast
from gradstep.keywords import suggests_keywords
from gradstep.ranges import check_count
from gradstep.step.gradients import Gradients
from gradstep.step.parameters import Parameters
from gradstep.step.report import Report

_BINS = 64
_NORMALISATION = (
    NormBase,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
)


@suggests_keywords
class TensorBoard:
    """Summaries of every `every`-th applied update, in a folder or through a `SummaryWriter`.

    A summary holds the gradient's norm, the learning rate, the loss scale and the number of skips,
    and for each tensor the mean and a histogram of its gradient's magnitude.

    Args:
        folder_or_writer: A folder, which needs the `tensorboard` extra, or a `SummaryWriter`.
        every: The number of updates from one summary to the next.
        name: The start of each tag. Optimizers that share this object are numbered from the
            second on.
        normalisation: Also describes the parameters of normalisation layers.

    Example:
        >>> import torch
        >>> import gradstep as gs
        >>> model = torch.nn.Linear(4, 1)
        >>> opt = gs.AdamW(model, summaries=gs.TensorBoard("runs/example", every=100))
    """

    def __init__(
        self,
        folder_or_writer: Any,
        every: int = 100,
        *,
        name: str = "gradstep",
        normalisation: bool = False,
    ) -> None:
        self.every = check_count("every", every)
        self.name, self.normalisation = name, normalisation
        self._players = 0
        self._folder: str | None = None
        if isinstance(folder_or_writer, str | os.PathLike):
            self._folder = os.fspath(folder_or_writer)
            require("torch.utils.tensorboard", "tensorboard")
            os.makedirs(self._folder, exist_ok=True)
        elif hasattr(folder_or_writer, "add_scalar"):
            self.writer = folder_or_writer
        else:
            raise TypeError(f"TensorBoard takes a folder or a writer, not {folder_or_writer!r}")

    @cached_property
    def writer(self) -> Any:
        """Opened when it is first needed, so that a rank that never writes leaves no file."""
        return require("torch.utils.tensorboard", "tensorboard").SummaryWriter(self._folder)

    def close(self) -> None:
        """Closes a writer that this object opened. Each summary is flushed in any case."""
        if self._folder is not None and "writer" in vars(self):
            self.writer.close()

    def writer_for(self, parameters: Parameters) -> "StepWriter":
        """Called by an optimizer, for the observer of its steps."""
        self._players += 1
        prefix = self.name if self._players == 1 else f"{self.name}_{self._players}"
        return StepWriter(self, prefix, parameters)

    def is_due(self, updates: int) -> bool:
        return updates % self.every == 0

    def __repr__(self) -> str:
        target = self.writer if self._folder is None else self._folder
        return f"TensorBoard({target!r}, every={self.every})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorBoard":
        """An open file cannot be copied, so a copied optimizer writes here, under a new prefix."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Nor can it be pickled, so whoever unpickles opens a writer on the same folder."""
        folder = self._folder or getattr(self.writer, "log_dir", None)
        if not isinstance(folder, str | os.PathLike):
            return vars(self)
        return {k: v for k, v in vars(self).items() if k != "writer"} | {"_folder": folder}


class StepWriter:
    def __init__(self, board: TensorBoard, prefix: str, parameters: Parameters) -> None:
        self._board, self._prefix, self._parameters = board, prefix, parameters

    def __deepcopy__(self, memo: dict[int, Any]) -> "StepWriter":
        return self._board.writer_for(copy.deepcopy(self._parameters, memo))

    def __call__(self, report: Report, rates: Sequence[float], gradients: Gradients | None) -> None:
        if not (self._board.is_due(report.updates_if_applied) and report.applied):
            return
        prefix, parameters, writer = self._prefix, self._parameters, self._board.writer
        scalars = {"grad_norm": report.grad_norm, "loss_scale": report.loss_scale}
        scalars |= {"skips": report.skips, "lr": rates[0]}
        scalars |= {f"lr/group_{i}": rate for i, rate in enumerate(rates) if i > 0}
        for tag, value in scalars.items():
            writer.add_scalar(f"{prefix}/{tag}", value, report.updates)
        left_out = set() if self._board.normalisation else _normalising(parameters)
        for i, (name, parameter) in enumerate(
            zip(parameters.names, parameters.tensors, strict=True)
        ):
            if name not in report.tensors or parameter in left_out:
                continue
            mean = report.tensors[name].mean_abs
            writer.add_scalar(f"{prefix}/mean_abs/{name}", mean, report.updates)
            if gradients is not None and (local := dtensor.local(gradients.tensors[i])).numel():
                self._write_histogram(f"{prefix}/abs/{name}", local, gradients.unscale(), report)
        writer.flush()

    def _write_histogram(self, tag: str, gradient: Tensor, unscale: float, report: Report) -> None:
        """Counts on the gradient's device, so that only the bins cross to the host."""
        magnitudes = upcast(gradient.detach().to_dense()).abs()
        low, high = map(float, magnitudes.aminmax())
        relative = magnitudes.div_(high or 1).flatten()
        counts = torch.bincount((relative * _BINS).clamp_(max=_BINS - 1).byte(), minlength=_BINS)
        top = high * unscale
        self._board.writer.add_histogram_raw(
            tag,
            min=low * unscale,
            max=top,
            num=relative.numel(),
            sum=float(relative.sum()) * top,
            sum_squares=float(relative.square_().sum()) * top * top,
            bucket_limits=[top * (i + 1) / _BINS for i in range(_BINS)],
            bucket_counts=counts.tolist(),
            global_step=report.updates,
        )


def _normalising(parameters: Parameters) -> set[Tensor]:
    return {
        parameter
        for layer in parameters.layers
        # Model libraries define classes of their own, such as LlamaRMSNorm.
        if isinstance(layer, _NORMALISATION)
        or type(layer).__name__.endswith(("LayerNorm", "RMSNorm"))
        for parameter in layer.parameters(recurse=False)
    }
