"""`GradstepTrainer`."""

import copy
import math
from typing import Any

import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from gradstep.integrations import averaging
from gradstep.integrations.metrics import privacy_metrics, step_metrics
from gradstep.integrations.transformers.private import PrivateRun, check_resumable
from gradstep.optim.optimizer import Optimizer

# These have no public equal. Overriding one that is gone would do nothing, in silence.
for _name in "_finalize_training", "_load_optimizer_and_scheduler", "_save_optimizer_and_scheduler":
    if not hasattr(transformers.Trainer, _name):
        raise ImportError(
            f"GradstepTrainer needs Trainer.{_name}, which transformers "
            f"{transformers.__version__} does not have. It is tested with version 5.27."
        )


class GradstepTrainer(transformers.Trainer):  # type: ignore[misc]
    """A Hugging Face `Trainer` that uses what a gradstep optimizer has beyond `step`.

    With `average` (EMA) or a schedule-free rule, it evaluates, predicts and saves the average, and
    the model holds the average when `train` returns. A checkpoint keeps the live weights in its
    `optimizer.pt`, so `resume_from_checkpoint` goes on bit for bit.

    With `privacy`, each step takes one Poisson-sampled lot of `train_dataset`. The training loss
    is not logged, since it has had no noise, and a run that has spent its budget stops early.

    The optimizer's report is logged under `gradstep/`. To add all this to another subclass of
    `Trainer`, inherit from both: `class Mine(GradstepTrainer, Seq2SeqTrainer)`.

    Args:
        *args: As for `transformers.Trainer`.
        log_tensors: Also logs each tensor's gradient norm, to all loggers but the console.
        **kwargs: As for `transformers.Trainer`. Pass the gradstep optimizer in `optimizers` or in
            `optimizer_cls_and_kwargs`.

    Example:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
        >>> import gradstep as gs
        >>> from gradstep.integrations.transformers import GradstepTrainer
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> rows = [{"input_ids": row, "labels": row} for row in torch.randint(100, (16, 6))]
        >>> trainer = GradstepTrainer(
        ...     model,
        ...     TrainingArguments("run", max_steps=2, use_cpu=True),
        ...     train_dataset=rows,
        ...     optimizer_cls_and_kwargs=(gs.AdamW, {"lr": 3e-4, "average": 0.999}),
        ... )
        >>> result = trainer.train()  # doctest: +ELLIPSIS
        {'train_runtime': ...}
        >>> trainer.save_model("ema")
    """

    def __init__(self, *args: Any, log_tensors: bool = True, **kwargs: Any) -> None:
        self._log_tensors = log_tensors
        self._private_run: PrivateRun | None = None
        self._has_finished = False  # then the model holds the result, and is used as it is
        super().__init__(*args, **kwargs)

    @property
    def _ours(self) -> Optimizer | None:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer if isinstance(optimizer, Optimizer) else None

    @property
    def _averaging(self) -> list[Optimizer]:
        optimizer = self._ours
        return [optimizer] if optimizer and optimizer.has_average and not self._has_finished else []

    @property
    def _privacy(self) -> Any:
        return self._ours and self._ours.privacy

    # Training

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError(
                "FSDP and DeepSpeed save the weights in their own way, in which GradstepTrainer "
                "cannot keep both the average and the live ones. Use transformers.Trainer."
            )
        self._has_finished = False
        try:
            result = super().train(*args, **kwargs)
        finally:
            self._private_run = None  # and with it the loader's workers
        return result._replace(training_loss=math.nan) if self._privacy else result

    def get_train_dataloader(self) -> Any:
        self.create_optimizer()
        if (optimizer := self._ours) is None:
            raise TypeError(
                f"GradstepTrainer needs a gradstep optimizer, not {type(self.optimizer).__name__}. "
                'Pass optimizer_cls_and_kwargs=(gs.AdamW, {"lr": 3e-4}), for example.'
            )
        data = super().get_train_dataloader()
        if optimizer.privacy is None:
            return data
        self._private_run = PrivateRun(self, optimizer, data)
        return self._private_run.steps

    def get_total_train_batch_size(self, args: Any) -> Any:
        privacy = self._privacy
        return privacy.lot_size if privacy else super().get_total_train_batch_size(args)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._privacy:
            return super().training_step(model, inputs, *args, **kwargs)
        if self._private_run is None or inputs:
            raise RuntimeError(
                "a private step draws its own lot from train_dataset, and cannot take this batch. "
                "Do not override get_train_dataloader: pass train_dataset and data_collator."
            )
        return self._private_run.step(model)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """The Trainer goes on to load the best checkpoint, if it was asked to."""
        if self._averaging:
            averaging.keep_average(self.model, self._averaging)
        self._has_finished = True
        return super()._finalize_training(*args, **kwargs)

    # Evaluating and saving

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with averaging.averaged(self._averaging):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with averaging.averaged(self._averaging):
            super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        def add_live_weights(optimizer: Any, state: dict[str, Any]) -> None:
            if self._averaging:
                state[averaging.LIVE_WEIGHTS] = averaging.averaged_tensors(self.model, [optimizer])

        assert self._ours is not None
        with self._ours.register_state_dict_post_hook(add_live_weights):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        def take_live_weights(optimizer: Any, state: dict[str, Any]) -> None:
            averaging.restore_live_weights(self.model, state)

        if self._privacy and checkpoint is not None:
            check_resumable(checkpoint)
        assert self._ours is not None
        with self._ours.register_load_state_dict_pre_hook(take_live_weights):
            super()._load_optimizer_and_scheduler(checkpoint)

    # Logging

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        optimizer, is_of_a_step = self._ours, "learning_rate" in logs
        if optimizer is not None and is_of_a_step:
            logs |= step_metrics(optimizer, tensors=False)
        if optimizer is not None and optimizer.privacy is not None:
            # In place, because `train` returns the same dict.
            logs.pop("loss", None)
            logs.pop("train_loss", None)
            noised = {"grad_norm": optimizer.report.grad_norm}
            logs |= noised if is_of_a_step else privacy_metrics(optimizer.privacy)
        super().log(logs, *args, **kwargs)
        if optimizer is not None and is_of_a_step and self._log_tensors:
            metrics = step_metrics(optimizer, tensors=True)
            self._log_quietly({key: x for key, x in metrics.items() if key not in logs})

    def _log_quietly(self, logs: dict[str, float]) -> None:
        """Hundreds of numbers would flood the console, and the history in each checkpoint."""
        handler = copy.copy(self.callback_handler)
        console = transformers.PrinterCallback | transformers.ProgressCallback
        handler.callbacks = [each for each in handler.callbacks if not isinstance(each, console)]
        self.control: Any = handler.on_log(self.args, self.state, self.control, logs)
