"""Optimizers from recent papers that torch does not have."""

from typing import Any, Unpack

from gradstep.aliases import Group, Rate
from gradstep.optim.optimizer import Optimizer
from gradstep.optimizers.options import (
    Options,
    shows_options,
)
from gradstep.ranges import NOT_NEGATIVE, Range, check_count
from gradstep.rules import lamb, lion, schedule_free, soap


@shows_options
class Lion(Optimizer):
    """Lion (Chen et al. 2023), which steps by the sign of the momentum.

    It keeps half of AdamW's state. Every weight moves by the whole learning rate, so take a third
    to a tenth of AdamW's.

    Args:
        betas: The momentum's share in the direction of a step, and the momentum's decay rate.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.Lion(model, lr=1e-4, weight_decay=0.1)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

    rule = lion.lion

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay), **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return lion.initial_state(group)


@shows_options
class LAMB(Optimizer):
    """Adam's update, scaled in each tensor to the norm of its weights, for very large batches.

    It matches `timm.optim.Lamb(max_grad_norm=None)`. To clip, pass `clip_norm`.

    Args:
        weight_decay: This times the weight is added to Adam's update, before that is scaled. A
            group without weight decay is not scaled.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.LAMB(model, lr=1e-3, clip_norm=1.0)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

    rule = lamb.lamb

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)


@shows_options
class SOAP(Optimizer):
    """Adam in a basis that follows the covariance of each axis of the gradient.

    It needs fewer steps than AdamW, but each costs several matrix products, and it keeps two square
    matrices for every axis of up to 10,000 entries. The first step moves nothing.

    Args:
        precondition_frequency: The number of updates after which the bases are renewed.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.SOAP(model, lr=3e-3, clip_norm=1.0)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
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
        **options: Unpack[Options],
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


@shows_options
class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its iterates, and so needs no decay of the learning rate.

    The model holds the weights to train with. Evaluate and export inside `opt.averaged()`, or
    through `opt.averaged_model`, where the `schedulefree` package has `opt.eval()`.

    Args:
        betas: The average's share in the weights that are trained, and the decay rate of the
            running mean of the gradient's square.
        warmup_steps: The number of updates over which the learning rate rises from 0.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.ScheduleFreeAdamW(model, lr=2.5e-3, warmup_steps=100)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
        >>> with opt.averaged():
        ...     predictions = model(torch.randn(8, 4))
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
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, warmup_steps=warmup_steps
        )
        super().__init__(params, defaults, **options)
