"""SGD and the other classics of `torch.optim`, with torch's arguments, defaults and results."""

import math
from typing import Any, Unpack

from gradstep.aliases import Group, Rate
from gradstep.optim.optimizer import Optimizer
from gradstep.optimizers.options import (
    Options,
    OptionsButForeach,
    OptionsButForeachAndCapturable,
    shows_options,
)
from gradstep.ranges import FRACTION, NOT_NEGATIVE, Range
from gradstep.rules import adadelta, adafactor, adagrad, rmsprop, sgd


@shows_options
class SGD(Optimizer):
    """Stochastic gradient descent with momentum, as `torch.optim.SGD`.

    Args:
        momentum: The momentum factor. 0 turns momentum off.
        dampening: The share of each gradient that is left out of the momentum.
        weight_decay: An L2 penalty: this times the weight is added to the gradient.
        nesterov: Whether to use Nesterov's momentum.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.SGD(model, lr=0.1, momentum=0.9, clip_norm=1.0)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

    rule = sgd.sgd

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return sgd.initial_state(group)

    @staticmethod
    def is_sparse(group: Group) -> bool:
        return not (group["momentum"] or group["weight_decay"])


@shows_options
class RMSprop(Optimizer):
    """Divides by the gradient's running root mean square, as `torch.optim.RMSprop`.

    Args:
        alpha: The decay rate of the running mean of the gradient's square.
        weight_decay: An L2 penalty: this times the weight is added to the gradient.
        momentum: The momentum factor. 0 turns momentum off.
        centered: Whether to divide by the gradient's deviation, and not by its root mean square.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.RMSprop(model, lr=1e-3, momentum=0.9, clip_norm=1.0)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

    rule = rmsprop.rmsprop
    ranges = {"alpha": FRACTION}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[OptionsButForeachAndCapturable],
    ) -> None:
        defaults = dict(
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return rmsprop.initial_state(group, square_avg=0)

    wide_state = staticmethod(rmsprop.wide_state)


@shows_options
class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients, as `torch.optim.Adagrad`.

    Without weight decay, a sparse gradient costs only the rows that it stores.

    Args:
        lr_decay: The learning rate is divided by 1 plus this times the number of updates.
        weight_decay: An L2 penalty: this times the weight is added to the gradient.
        initial_accumulator_value: The value at which the sum of squares starts.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Embedding(1000, 8, sparse=True)
        >>> opt = gs.Adagrad(model, lr=0.1)
        >>> opt.minimize(model(torch.tensor([3, 7])).square().mean()).applied
        True
    """

    rule = adagrad.adagrad
    ranges = {"lr_decay": NOT_NEGATIVE}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Unpack[OptionsButForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return adagrad.initial_state(group)

    @staticmethod
    def is_sparse(group: Group) -> bool:
        return not group["weight_decay"]


@shows_options
class Adadelta(Optimizer):
    """Adadelta (Zeiler 2012), as `torch.optim.Adadelta`.

    Args:
        rho: The decay rate of the running means of the squared gradient and the squared update.
        weight_decay: An L2 penalty: this times the weight is added to the gradient.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.Adadelta(model, rho=0.95, clip_norm=1.0)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

    rule = adadelta.adadelta
    ranges = {"rho": FRACTION}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Unpack[OptionsButForeach],
    ) -> None:
        defaults = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, defaults, **options)


@shows_options
class Adafactor(Optimizer):
    """Keeps a row and a column in the place of each second moment, as `torch.optim.Adafactor`.

    It has almost no state, but usually trains more slowly than AdamW.

    Args:
        lr: The learning rate, relative to the size of each tensor's weights. It may be a function
            of the number of updates.
        beta2_decay: At update t, the second moment's decay rate is 1 minus t to this power.
        eps: The least denominator, and the least size of weights that `lr` is relative to. The
            first defaults to float32's epsilon for half-precision weights too, where torch takes
            their own.
        d: The bound on the root mean square of an update.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.Adafactor(model, lr=1e-2, clip_norm=1.0)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

    rule = adafactor.adafactor
    ranges = {"beta2_decay": Range(-math.inf, 0, "(]"), "d": Range(1, math.inf)}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            weight_decay=weight_decay,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        adafactor.check(group)
        return {}
