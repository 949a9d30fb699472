"""The optimizer classes. Each names a rule from `rules/`, and gives it its defaults."""

from typing import Any

from gradstep.aliases import Group, Rate
from gradstep.optim.optimizer import Optimizer, class_named
from gradstep.ranges import BELOW_ONE, FRACTION, NOT_NEGATIVE, Range
from gradstep.rules import adagrad, adam, lion, maxprop, rmsprop, sgd, tf_adam


def optimizer(name: str, params: Any, *args: Any, **kwargs: Any) -> Optimizer:
    """Builds the optimizer that is called `name`, in any letter case."""
    return class_named(name)(params, *args, **kwargs)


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


class TFRMSprop(Optimizer):
    """TensorFlow 1's RMSProp: the mean square starts at 1, so the first steps are small.

    `eps` stands under the root, and the rate inside the momentum.
    """

    rule = rmsprop.tf_rmsprop
    ranges = {"decay": FRACTION}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        decay: float = 0.9,
        momentum: float = 0,
        eps: float = 1e-10,
        centered: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, decay=decay, momentum=momentum, eps=eps, centered=centered)
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return rmsprop.initial_state(group, square_avg=1)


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


class MaxProp(Optimizer):
    """Divides by a decaying maximum of the gradient's size. It has no bias correction."""

    rule = maxprop.maxprop
    ranges = {"momentum": BELOW_ONE}

    def __init__(
        self, params: Any, lr: Rate = 1e-3, beta2: float = 0.99, momentum: float = 0, **options: Any
    ) -> None:
        super().__init__(params, dict(lr=lr, beta2=beta2, momentum=momentum), **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return maxprop.initial_state(group)


class TFAdam(Optimizer):
    """TensorFlow 1's Adam, and Glow's adam.

    Each update multiplies the weights by `weight_multiplier`. Glow calls that weight decay, but 1
    turns it off, and 0 would erase the model.
    """

    rule = tf_adam.tf_adam
    ranges = {"weight_multiplier": Range(0, 1, "(]")}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_multiplier: float = 1,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_multiplier=weight_multiplier)
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return tf_adam.initial_state(group, super().initial_state(group))


class GlowAdamax(TFAdam):
    """Glow's adamax."""

    rule = tf_adam.glow_adamax  # type: ignore[assignment]


class GlowAdam2(TFAdam):
    """Glow's adam2 and, with `scale_beta2`, its adam2_old.

    Its second moment averages the mean of each replica's own squared gradient, and `scale_beta2`
    puts max(0, 1 - replicas * (1 - beta2)) in the place of beta2. For a single replica both come
    to `TFAdam`.
    """

    rule = tf_adam.glow_adam2  # type: ignore[assignment]

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_multiplier: float = 1,
        scale_beta2: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_multiplier=weight_multiplier)
        Optimizer.__init__(self, params, defaults | {"scale_beta2": scale_beta2}, **options)
