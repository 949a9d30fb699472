"""Private training under the Trainer's loop.

The Trainer reads ahead in its loader, and skips batches when it resumes. So its loader gives only
empty batches, which count the steps, and each step draws its own lot.
"""

import math
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from gradstep.integrations.metrics import must_stop
from gradstep.optim.optimizer import Optimizer


class PrivateRun:
    """One call of `train`. `data` is the loader that the Trainer would have used."""

    def __init__(self, trainer: Any, optimizer: Optimizer, data: Any) -> None:
        _check_arguments(trainer.args)
        self._trainer, self._optimizer = trainer, optimizer
        batch_size = trainer.args.train_batch_size
        loader = optimizer.privacy.loader(
            data.dataset, batch_size, data.collate_fn, trainer.args.dataloader_num_workers
        )
        self._lots = chain.from_iterable(repeat(loader))
        self.steps = DataLoader[Any](
            range(optimizer.privacy.examples),  # type: ignore[arg-type]
            batch_sampler=[[]] * len(loader),
            collate_fn=dict,
            generator=torch.Generator(),  # or each epoch would draw from the global one
        )

    def step(self, model: nn.Module) -> Tensor:
        """Returns no loss, because that has had no noise."""
        trainer = self._trainer
        model.train()
        self._optimizer.minimize(partial(self._losses, model), lot=next(self._lots))
        trainer.accelerator.sync_gradients = False  # so that the Trainer does not step again
        state, control = trainer.state, trainer.control
        if must_stop(self._optimizer.privacy, state.global_step + 1, state.max_steps):
            control.should_training_stop = True
            control.should_evaluate = trainer.args.eval_strategy == "steps"
            control.should_save = trainer.args.save_strategy == "steps"
        return torch.full((), math.nan, device=trainer.args.device)

    def _losses(self, model: nn.Module, batch: Any) -> Any:
        inputs = self._trainer._prepare_inputs(batch)  # noqa: SLF001
        with self._trainer.compute_loss_context_manager():
            return self._trainer.compute_loss(model, inputs)


def check_resumable(checkpoint: str) -> None:
    """The Trainer passes over a missing optimizer in silence."""
    for name in OPTIMIZER_NAME, SCHEDULER_NAME:
        if not Path(checkpoint, name).is_file():
            raise ValueError(
                f"{checkpoint} has no {name}, so a private run would forget what it has spent. "
                "Resume from a whole checkpoint, which was saved without save_only_model."
            )


def _check_arguments(args: Any) -> None:
    refusals = {
        "Set max_grad_norm=0. Each example is clipped by gs.Privacy(clip=...), and the "
        "optimizer's clip_norm bounds the gradient after the noise.": args.max_grad_norm,
        "Set gradient_accumulation_steps=1. A step takes one lot of gs.Privacy(lot_size=...), in "
        "batches of per_device_train_batch_size.": args.gradient_accumulation_steps != 1,
        "Leave out train_sampling_strategy, since epsilon holds only for Poisson sampling.": (
            args.train_sampling_strategy != "random"
        ),
        "Use bf16 in the place of fp16, whose loss scale depends on the data.": args.fp16,
        "Leave out include_num_input_tokens_seen, since that count has had no noise.": (
            args.include_num_input_tokens_seen != "no"
        ),
        "Leave out auto_find_batch_size, since the size that fits depends on the data.": (
            args.auto_find_batch_size
        ),
        "Set save_total_limit to 2 or more. With 1 the best checkpoint outlives the last, which "
        "alone knows what the run has spent.": (
            args.save_total_limit == 1 and args.metric_for_best_model is not None
        ),
        "Run one process on one device (see CUDA_VISIBLE_DEVICES), since the Trainer's replicas "
        "would not share private gradients. For several, use gs.AllReduce in a loop of your own.": (
            args.world_size > 1 or args.n_gpu > 1
        ),
    }
    if found := [text for text, applies in refusals.items() if applies]:
        raise ValueError(f"these TrainingArguments do not fit private training. {' '.join(found)}")
