"""The Adam family of `torch.optim`, with torch's arguments, defaults and results."""

from typing import Any, Unpack

from gradstep.aliases import Group, Rate
from gradstep.optim.optimizer import Optimizer
from gradstep.optimizers.options import (
    Options,
    OptionsButForeach,
    shows_options,
)
from gradstep.ranges import NOT_NEGATIVE, POSITIVE
from gradstep.rules import adam, tf_adam


@shows_options
class Adam(Optimizer):
    """Adam (Kingma and Ba 2015), as `torch.optim.Adam`.

    Args:
        weight_decay: An L2 penalty: this times the weight is added to the gradient.
        amsgrad: Whether to divide by the largest second moment so far.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.Adam(model, lr=1e-3, clip_norm=1.0)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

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
        **options: Unpack[Options],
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


@shows_options
class AdamW(Adam):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

    It is the usual choice, also for fine-tuning.

    Args:
        weight_decay: Decoupled weight decay: each update shrinks a weight by `lr` times this.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.AdamW(model, lr=3e-4, clip_norm=1.0, average=0.999)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
        >>> ema_model = opt.averaged_model(model)
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        arguments = params, lr, betas, eps, weight_decay, amsgrad
        super().__init__(*arguments, maximize=maximize, decoupled_weight_decay=True, **options)


@shows_options
class Adamax(Optimizer):
    """Adam that divides by a decaying maximum of the gradient, as `torch.optim.Adamax`.

    Args:
        betas: The decay rates of the gradient's running mean and of its running maximum.
        weight_decay: An L2 penalty: this times the weight is added to the gradient.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.Adamax(model, lr=2e-3, average=0.999)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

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
        **options: Unpack[OptionsButForeach],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, defaults, **options)


@shows_options
class NAdam(Optimizer):
    """Adam with Nesterov's momentum, as `torch.optim.NAdam`.

    Args:
        weight_decay: An L2 penalty: this times the weight is added to the gradient.
        momentum_decay: How quickly the momentum rises from half of `betas[0]` to all of it.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.NAdam(model, lr=2e-3, clip_norm=1.0)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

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
        **options: Unpack[Options],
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


@shows_options
class RAdam(Optimizer):
    """Rectified Adam, which damps its first steps, as `torch.optim.RAdam`.

    Args:
        weight_decay: An L2 penalty: this times the weight is added to the gradient.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = gs.RAdam(model, weight_decay=0.01, decoupled_weight_decay=True)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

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
        **options: Unpack[Options],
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


@shows_options
class SparseAdam(Optimizer):
    """Adam for embedding tables with sparse gradients, as `torch.optim.SparseAdam`.

    A row that a sparse gradient does not store is left as it is. Unlike torch's, it also takes
    dense gradients, so it can train a whole model.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Embedding(1000, 8, sparse=True)
        >>> opt = gs.SparseAdam(model, lr=1e-3, clip_norm=1.0)
        >>> opt.minimize(model(torch.tensor([3, 7])).square().mean()).applied
        True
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
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, maximize=maximize), **options)

    @staticmethod
    def is_sparse(group: Group) -> bool:
        return True
