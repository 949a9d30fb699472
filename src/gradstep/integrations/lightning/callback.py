"""`GradstepCallback`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from gradstep.compat import dtensor
from gradstep.integrations import averaging
from gradstep.integrations.lightning.private import HiddenLot, check_loader, private_steps
from gradstep.integrations.lightning.wrapping import wrapped
from gradstep.integrations.metrics import must_stop, privacy_metrics, step_metrics
from gradstep.optim.optimizer import Optimizer
from gradstep.privacy.lots import Lot

# Lightning comes under two names, and the trainer of each takes only its own callbacks.
_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
_BASES = tuple(import_module(name).Callback for name in _PACKAGES or ["lightning.pytorch"])
Callback: Any = type("Callback", _BASES, {})


class GradstepCallback(Callback):  # type: ignore[misc]
    """Makes a Lightning `Trainer` use what a gradstep optimizer has beyond `step`.

    With `average` (EMA) or a schedule-free rule, validation runs on the average, the `state_dict`
    of every checkpoint is the average, and the module holds it when `fit` returns. A checkpoint
    keeps the live weights in its optimizer's state, so `fit(ckpt_path=...)` goes on bit for bit.

    With `privacy`, pass `privacy.loader(dataset)` as the training data. `training_step` is called
    on the batches of each lot, and returns a loss for each example. If it returns a scalar, it is
    called on each example alone. A run that has spent its budget stops early.

    The optimizer's report is logged under `gradstep/`, and a second one's under `gradstep_2/`.

    Args:
        log_tensors: Also logs each tensor's gradient norm.

    Example:
        >>> import lightning as L
        >>> import torch
        >>> import gradstep as gs
        >>> from gradstep.integrations.lightning import GradstepCallback
        >>> class Model(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = torch.nn.Linear(4, 1)
        ...     def training_step(self, batch):
        ...         return self.net(batch).square().mean()
        ...     def configure_optimizers(self):
        ...         return gs.AdamW(self, lr=3e-4, average=0.999)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> trainer = L.Trainer(max_epochs=1, callbacks=[GradstepCallback()], **quiet)
        >>> trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=8))
    """

    def __init__(self, log_tensors: bool = True) -> None:
        self._log_tensors = log_tensors
        self._fit = ExitStack()  # what we have wrapped for this fit
        self._validation: ExitStack | None = None  # while the module holds the average for it
        self._is_fitting = False  # also after an error, when the module holds the live weights
        self._last_live_weights: dict[str, Tensor] | None = None  # after the fit
        self._last_step = 0

    # The start and the end of a fit

    def setup(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        self._fit.close()
        self._is_fitting = False
        if stage == "fit":
            self._last_live_weights = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not (optimizers := _ours(trainer)):
            raise TypeError(
                "GradstepCallback needs a gradstep optimizer, and configure_optimizers gave none"
            )
        is_fsdp = getattr(trainer.strategy, "strategy_name", None) == "fsdp"
        is_sharded = is_fsdp or any(map(dtensor.is_sharded, pl_module.parameters()))
        if is_sharded and _averaging(trainer):
            raise ValueError(
                "a sharded strategy saves the weights in its own way, in which GradstepCallback "
                "cannot keep both the average and the live ones. Use DDP, or leave it out."
            )
        if _has_private_steps(trainer):
            self._fit.enter_context(private_steps(trainer, optimizers[0]))
        # Lightning calls no callback for a checkpoint with `save_weights_only`.
        average = partial(_averaged_state_dict, trainer)
        self._fit.enter_context(wrapped(trainer.strategy, "lightning_module_state_dict", average))
        self._fit.enter_context(wrapped(trainer, "save_checkpoint", partial(self._save, trainer)))
        self._is_fitting = True

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        if _has_private_steps(trainer):
            check_loader(trainer.train_dataloader)
        self._last_step = trainer.global_step

    def on_train_end(self, trainer: Any, pl_module: nn.Module) -> None:
        if self._is_fitting and (optimizers := _averaging(trainer)):
            live = averaging.averaged_tensors(pl_module, optimizers)
            self._last_live_weights = {name: x.to("cpu", copy=True) for name, x in live.items()}
            averaging.keep_average(pl_module, optimizers)
        self._fit.close()
        self._is_fitting = False

    def on_fit_end(self, trainer: Any, pl_module: nn.Module) -> None:
        """Lightning leaves out `on_train_end` if it resumes a run that is over."""
        self.on_train_end(trainer, pl_module)

    # Validation

    def on_validation_start(self, trainer: Any, pl_module: nn.Module) -> None:
        if self._is_fitting:
            self._validation = ExitStack()
            self._validation.enter_context(averaging.averaged(_averaging(trainer)))

    def on_validation_end(self, trainer: Any, pl_module: nn.Module) -> None:
        validation, self._validation = self._validation, None
        if validation is not None:
            validation.close()

    def on_exception(self, trainer: Any, pl_module: nn.Module, exception: BaseException) -> None:
        self.on_validation_end(trainer, pl_module)

    # Checkpoints

    def on_save_checkpoint(self, trainer: Any, pl_module: nn.Module, checkpoint: Any) -> None:
        live = self._last_live_weights
        if self._is_fitting and (optimizers := _averaging(trainer)):
            live = averaging.averaged_tensors(pl_module, optimizers)
        if live is not None and (optimizers := _ours(trainer)):
            state = checkpoint["optimizer_states"][trainer.optimizers.index(optimizers[0])]
            state[averaging.LIVE_WEIGHTS] = live

    def on_load_checkpoint(self, trainer: Any, pl_module: nn.Module, checkpoint: Any) -> None:
        if trainer.state.fn == "fit":
            for state in checkpoint.get("optimizer_states", ()):
                averaging.restore_live_weights(pl_module, state)

    def _save(self, trainer: Any, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A signal handler or another callback may save in the middle of a validation."""
        was_validating = self._validation is not None
        self.on_validation_end(trainer, trainer.lightning_module)
        try:
            save(*args, **kwargs)
        finally:
            if was_validating:
                self.on_validation_start(trainer, trainer.lightning_module)

    # Logging, and the budget

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        if isinstance(batch, Lot | HiddenLot):  # or `self.log` would weight a mean by its size
            trainer._results.batch_size = 1  # noqa: SLF001

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step == self._last_step:  # gradients are being accumulated
            return
        self._last_step = trainer.global_step
        for prefix, optimizer in _by_prefix(trainer).items():
            if trainer.loggers and trainer._logger_connector.should_update_logs:  # noqa: SLF001
                _log(trainer, step_metrics(optimizer, self._log_tensors, prefix))
            if optimizer.privacy is not None:
                planned = trainer.estimated_stepping_batches
                trainer.should_stop |= must_stop(optimizer.privacy, optimizer.updates, planned)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        for prefix, optimizer in _by_prefix(trainer).items():
            if trainer.loggers and (metrics := privacy_metrics(optimizer.privacy, prefix)):
                pl_module.log_dict(metrics)


def _ours(trainer: Any) -> list[Optimizer]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Optimizer)]


def _averaging(trainer: Any) -> list[Optimizer]:
    return [optimizer for optimizer in _ours(trainer) if optimizer.has_average]


def _by_prefix(trainer: Any) -> dict[str, Optimizer]:
    return {f"gradstep_{i}" if i > 1 else "gradstep": x for i, x in enumerate(_ours(trainer), 1)}


def _has_private_steps(trainer: Any) -> bool:
    """Under manual optimization, the module itself calls `minimize` on each lot."""
    return bool(trainer.lightning_module.automatic_optimization and _ours(trainer)[0].privacy)


def _averaged_state_dict(trainer: Any, state_dict: Callable[[], Any]) -> Any:
    with averaging.averaged(_averaging(trainer)):
        return state_dict()


def _log(trainer: Any, metrics: dict[str, float]) -> None:
    """At the step that Lightning gives to the module's own numbers, and not rounded to float32."""
    step = trainer.fit_loop.epoch_loop._batches_that_stepped  # noqa: SLF001
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=step)
