"""The optimizers that take the arguments of their namesakes in `torch.optim`, and match them."""

import math
from typing import Any

from gradstep.aliases import Group, Rate
from gradstep.optim.optimizer import Optimizer
from gradstep.ranges import FRACTION, NOT_NEGATIVE, POSITIVE, Range
from gradstep.rules import adadelta, adafactor, adagrad, adam, rmsprop, sgd, tf_adam


class SGD(Optimizer):
    """`torch.optim.SGD`."""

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
        **options: Any,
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


class Adam(Optimizer):
    """`torch.optim.Adam`."""

    rule = adam.adam

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return adam.initial_state(group)


class AdamW(Adam):
    """`torch.optim.AdamW`."""

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )


class Adamax(Optimizer):
    """`torch.optim.Adamax`."""

    rule = adam.adamax

    def __init__(
        self,
        params: Any,
        lr: Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, defaults, **options)


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`."""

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
        **options: Any,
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


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`."""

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
        **options: Any,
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


class Adadelta(Optimizer):
    """`torch.optim.Adadelta`."""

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
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, defaults, **options)


class NAdam(Optimizer):
    """`torch.optim.NAdam`."""

    rule = adam.nadam
    ranges = {"momentum_decay": NOT_NEGATIVE}

    def __init__(
        self,
        params: Any,
        lr: Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0, "mu_product": 1}


class RAdam(Optimizer):
    """`torch.optim.RAdam`."""

    rule = adam.radam

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)


class SparseAdam(Optimizer):
    """`torch.optim.SparseAdam`: a row that a sparse gradient does not store is left as it is.

    It also takes dense gradients, which store every row.
    """

    rule = tf_adam.sparse_adam
    ranges = {"eps": POSITIVE}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, maximize=maximize), **options)

    @staticmethod
    def is_sparse(group: Group) -> bool:
        return True


class Adafactor(Optimizer):
    """`torch.optim.Adafactor`, which keeps a row and a column in the place of each second moment.

    `lr` is relative to the size of each tensor's weights. For half-precision weights the default
    of `eps[0]` is float32's, and not their own as in torch.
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
        **options: Any,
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
