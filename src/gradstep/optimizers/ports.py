"""The optimizers of TensorFlow 1, sugartensor and Glow."""

from typing import Any

from gradstep.aliases import Group, Rate
from gradstep.optim.optimizer import Optimizer
from gradstep.ranges import BELOW_ONE, FRACTION, Range
from gradstep.rules import maxprop, rmsprop, tf_adam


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

    wide_state = staticmethod(rmsprop.wide_state)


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
