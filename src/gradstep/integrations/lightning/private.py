"""Private training under Lightning's automatic optimization.

Lightning takes a lot for one batch. Its training step becomes `opt.minimize` on that lot, which
calls the module's `training_step` on each of the lot's batches.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradstep.integrations.lightning.wrapping import wrapped
from gradstep.optim.optimizer import Optimizer
from gradstep.privacy.loader import Loader
from gradstep.privacy.lots import Lot

_NO_GRADIENT = "there is no .grad to show it. Read opt.report in on_train_batch_end"
_UNUSABLE_HOOKS = {
    "backward": "gradstep runs the backward pass itself",
    "on_after_backward": _NO_GRADIENT,
    "on_before_optimizer_step": _NO_GRADIENT,
    "configure_gradient_clipping": "each example is clipped by gs.Privacy(clip=...)",
    "on_before_batch_transfer": "it would get a whole lot. Move its work into collate_fn",
}


@dataclass(frozen=True)
class HiddenLot:
    """What hooks get as the batch, so that they do not read the lot."""

    open: Callable[[], Lot]


@contextmanager
def private_steps(trainer: Any, optimizer: Optimizer) -> Iterator[None]:
    _check_settings(trainer)
    strategy = trainer.strategy
    with (
        wrapped(strategy, "batch_to_device", _move_or_hide),
        wrapped(strategy, "training_step", partial(_step_on_lot, trainer, optimizer)),
        wrapped(strategy, "optimizer_step", _run_closure),
    ):
        yield


def check_loader(loader: Any) -> None:
    """Lightning reads ahead in a loader that has no length, which would close the open lot."""
    if not isinstance(loader, Loader):
        raise TypeError(
            "epsilon holds only for Poisson-sampled lots, so the training data must be one "
            f"privacy.loader(dataset, batch_size=...), and not a {type(loader).__name__}"
        )


def _move_or_hide(move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    return HiddenLot(lambda: batch) if isinstance(batch, Lot) else move(batch, *args, **kwargs)


def _step_on_lot(
    trainer: Any, optimizer: Optimizer, training_step: Callable[..., Any], lot: Any, *args: Any
) -> Tensor:
    if not isinstance(lot, HiddenLot):
        raise TypeError("a private training_step takes a batch, and not dataloader_iter")

    def losses(batch: Any) -> Any:
        batch = trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(batch))
        output = training_step(batch, *args)
        return output["loss"] if isinstance(output, Mapping) else output

    with wrapped(trainer.lightning_module, "log", _refuse_to_log):
        optimizer.minimize(losses, lot=lot.open())
    # Lightning differentiates this, and shows it to callbacks. The true loss has had no noise.
    return torch.full((), math.nan, requires_grad=True)


def _run_closure(step: Any, optimizer: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
    """The closure's `minimize` has the step in it."""
    return closure()


def _refuse_to_log(log: Any, name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"training_step logs {name!r}, which has had no noise, so epsilon would not cover it. "
        "Remove that call. Log from validation_step, or from on_train_batch_end."
    )


def _check_settings(trainer: Any) -> None:
    if trainer.accumulate_grad_batches != 1:
        raise ValueError(
            "private training takes no accumulate_grad_batches. A step takes one lot of "
            "gs.Privacy(lot_size=...), in batches of privacy.loader(batch_size=...)."
        )
    if trainer.gradient_clip_val:
        raise ValueError(
            "private training takes no gradient_clip_val. Each example is clipped by "
            "gs.Privacy(clip=...), and the optimizer's clip_norm bounds the noised gradient."
        )
    if trainer.world_size > 1:
        raise ValueError(
            "Lightning's replicas would not share private gradients, so pass devices=1. For "
            "several, use gs.AllReduce in a loop of your own."
        )
    savers = trainer.checkpoint_callbacks
    if savers and all(_keeps_only_the_best(saver) for saver in savers):
        raise ValueError(
            "pass save_last=True to ModelCheckpoint. Only the last checkpoint knows what a private "
            "run has spent, so resuming from the best one would report too low an epsilon."
        )
    for owner in trainer.lightning_module, trainer.datamodule, *trainer.callbacks:
        for name, cause in _UNUSABLE_HOOKS.items():
            if _overrides(owner, name):
                raise ValueError(
                    f"private training cannot call {type(owner).__name__}.{name}, because {cause}."
                )


def _keeps_only_the_best(saver: Any) -> bool:
    return bool(getattr(saver, "monitor", None)) and saver.save_top_k > 0 and not saver.save_last


def _overrides(owner: Any, name: str) -> bool:
    package = getattr(getattr(owner, name, None), "__module__", "lightning").partition(".")[0]
    return package not in ("lightning", "pytorch_lightning")
