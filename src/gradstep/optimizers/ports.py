"""The optimizers of TensorFlow 1, sugartensor and Glow."""

from typing import Any, Unpack

from gradstep.aliases import Group, Rate
from gradstep.optim.optimizer import Optimizer
from gradstep.optimizers.options import (
    Options,
    shows_options,
)
from gradstep.ranges import BELOW_ONE, FRACTION, Range
from gradstep.rules import maxprop, rmsprop, tf_adam


@shows_options
class TFRMSprop(Optimizer):
    """TensorFlow 1's RMSProp, whose mean square starts at 1, so the first steps are small.

    Args:
        decay: The decay rate of the running mean of the gradient's square.
        momentum: The momentum factor. Unlike in torch, the learning rate is inside the momentum.
        eps: Added under the root.
        centered: Whether to divide by the gradient's deviation, and not by its root mean square.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.TFRMSprop(model, lr=1e-3, decay=0.9)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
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
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, decay=decay, momentum=momentum, eps=eps, centered=centered)
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return rmsprop.initial_state(group, square_avg=1)

    wide_state = staticmethod(rmsprop.wide_state)


@shows_options
class MaxProp(Optimizer):
    """sugartensor's MaxProp, which divides by a decaying maximum of the gradient's size.

    It has no bias correction. With a momentum, it is sugartensor's AdaMax.

    Args:
        beta2: The decay rate of the maximum.
        momentum: The decay rate of the gradient's running mean.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.MaxProp(model, lr=1e-3, beta2=0.99)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

    rule = maxprop.maxprop
    ranges = {"momentum": BELOW_ONE}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        beta2: float = 0.99,
        momentum: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(lr=lr, beta2=beta2, momentum=momentum), **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return maxprop.initial_state(group)


@shows_options
class TFAdam(Optimizer):
    """TensorFlow 1's Adam, and Glow's adam.

    Args:
        eps: Added to the denominator before the bias correction, where torch adds it after.
        weight_multiplier: Each update multiplies the weights by this. Glow calls it weight decay,
            but 1 turns it off, and 0 would erase the model.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.TFAdam(model, lr=2e-4, betas=(0.5, 0.999))
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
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
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_multiplier=weight_multiplier)
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return tf_adam.initial_state(group, super().initial_state(group))


@shows_options
class GlowAdamax(TFAdam):
    """Glow's adamax: `gs.TFAdam`, dividing by a decaying maximum of the gradient's size.

    Args:
        betas: The decay rates of the gradient's running mean and of its running maximum.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.GlowAdamax(model, lr=1e-3, average=0.999)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

    rule = tf_adam.glow_adamax  # type: ignore[assignment]


@shows_options
class GlowAdam2(TFAdam):
    """Glow's adam2 and, with `scale_beta2`, its adam2_old.

    Its second moment averages the mean of each replica's own squared gradient. For a single replica
    it is `gs.TFAdam`.

    Args:
        scale_beta2: Whether to put max(0, 1 - replicas * (1 - beta2)) in the place of beta2.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.GlowAdam2(model, lr=1e-3, average=0.999)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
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
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_multiplier=weight_multiplier)
        Optimizer.__init__(self, params, defaults | {"scale_beta2": scale_beta2}, **options)
