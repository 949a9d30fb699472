"""Optimizers from recent papers that torch does not have."""

from typing import Any

from gradstep.aliases import Group, Rate
from gradstep.optim.optimizer import Optimizer
from gradstep.ranges import NOT_NEGATIVE, Range, check_count
from gradstep.rules import lamb, lion, schedule_free, soap


class Lion(Optimizer):
    """Moves every weight by the whole rate, so it wants a smaller one than AdamW does."""

    rule = lion.lion

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay), **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return lion.initial_state(group)


class LAMB(Optimizer):
    """Adam's update, scaled in each tensor to the norm of its weights, for very large batches.

    It matches `timm.optim.Lamb(max_grad_norm=None)`. To clip, pass `clip_norm`. A group without
    weight decay is not scaled.
    """

    rule = lamb.lamb

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)


class SOAP(Optimizer):
    """Adam in a basis that follows the covariance of each axis of the gradient.

    It needs fewer steps than AdamW, but each costs several matrix products, and it keeps two
    squares for every axis of up to 10,000 entries. The first step moves nothing. The bases are
    renewed after every `precondition_frequency` updates.
    """

    rule = soap.soap

    def __init__(
        self,
        params: Any,
        lr: Rate = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            precondition_frequency=precondition_frequency,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        check_count("precondition_frequency", group["precondition_frequency"])
        return {}


class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its iterates, and so needs no decay of the learning rate.

    The model holds the weights to train with. Evaluate and export inside `opt.averaged()`, or
    through `opt.averaged_model`, where the `schedulefree` package has `opt.eval()`.
    """

    rule = schedule_free.schedule_free_adamw
    evaluation_weights = staticmethod(schedule_free.evaluation_weights)
    ranges = {"beta1": Range(0, 1, "()"), "warmup_steps": NOT_NEGATIVE}

    def __init__(
        self,
        params: Any,
        lr: Rate = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, warmup_steps=warmup_steps
        )
        super().__init__(params, defaults, **options)
