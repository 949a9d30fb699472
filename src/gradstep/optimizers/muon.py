"""Muon, alone and with AdamW for the parameters that it does not suit."""

from typing import Any, Unpack

from torch import Tensor

from gradstep.aliases import Group, Rate
from gradstep.optim.optimizer import Optimizer
from gradstep.optim.patterns import Pattern
from gradstep.optim.selection import as_groups
from gradstep.optimizers.adam import AdamW
from gradstep.optimizers.options import (
    Options,
    shows_options,
)
from gradstep.optimizers.roles import Role
from gradstep.optimizers.routing import as_list, split_by_role
from gradstep.ranges import BELOW_ONE
from gradstep.rules import muon


@shows_options
class Muon(Optimizer):
    """Momentum that is orthogonalized in each matrix, as `torch.optim.Muon`.

    It is for hidden layers only, and refuses vectors. For a whole model, use `gs.MuonAdamW`. Unlike
    torch's, it also takes convolutions, with a row for each output channel.

    Args:
        momentum: The decay rate of the gradient's running mean.
        nesterov: Whether to use Nesterov's momentum.
        ns_coefficients: The three coefficients of the Newton-Schulz polynomial.
        eps: The least norm that a matrix is divided by before the iteration.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: "match_rms_adamw" scales each update to the size of AdamW's, and
            "spectral_unclamped" by sqrt(rows / columns). None or
            "original" scales it by the root of max(1, rows / columns).
        stacked: Whether the last two dimensions are the matrix, as in a stack of experts.
        cautious: Whether to decay a weight only where the update shrinks it too.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Linear(4, 4, bias=False)
        >>> opt = gs.Muon(model, lr=0.02)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
    """

    rule = muon.muon
    ranges = {"momentum": BELOW_ONE}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool = False,
        cautious: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            stacked=stacked,
            cautious=cautious,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        muon.check(group)
        return {"momentum_buffer": 0}


@shows_options
class MuonAdamW(Optimizer):
    """Muon for the hidden matrices and convolutions, and AdamW for the rest, in one step.

    The rest are embeddings, the output layer, gains and biases. Muon's update is scaled to AdamW's
    size, so one learning rate and one weight decay serve both. Each group is split in two or three,
    which `print(opt)` shows. A group that names its "rule" is left whole, and takes that rule's
    defaults, its learning rate included. Do not expect a gain in fine-tuning a model that AdamW
    trained.

    Args:
        momentum: Muon's decay rate of the gradient's running mean.
        betas: AdamW's decay rates of the running means of the gradient and of its square.
        eps: Added to AdamW's denominator.
        cautious: Whether Muon decays a weight only where the update shrinks it too.
        muon: Patterns, as `gs.select` takes them, for matrices that must get Muon.
        adamw: Patterns for parameters that must get AdamW. Where both match, this one holds.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> opt = gs.MuonAdamW(model, lr=3e-3, clip_norm=1.0, compact=True)
        >>> opt.minimize(model(torch.randn(8, 4)).square().mean()).applied
        True
        >>> [(group["rule"], group["param_names"]) for group in opt.param_groups]
        [('Muon', ['0.weight']), ('AdamW', ['0.bias', '1.weight', '1.bias'])]
    """

    rule = muon.muon

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        weight_decay: float = 0.01,
        *,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        cautious: bool = False,
        muon: Pattern = (),
        adamw: Pattern = (),
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            betas=betas,
            eps=eps,
            cautious=cautious,
        )
        self._overruled = muon, adamw
        super().__init__(self._route(as_groups(params), defaults, []), defaults, **options)

    def parts_of(self, group: Group) -> list[Group]:
        if self._has_other_rule(group):
            return [group]
        earlier = [parameter for each in self.param_groups for parameter in each["params"]]
        return self._route([group], self.defaults, earlier)

    def _route(self, groups: list[Group], defaults: Group, earlier: list[Tensor]) -> list[Group]:
        if not all(isinstance(group, dict) and "params" in group for group in groups):
            raise TypeError("a group is a dict with the key 'params'")
        # A generator can be read only once.
        groups = [group | {"params": as_list(group["params"])} for group in groups]
        left_out = "param_names", "rule"
        routed, splits = [], split_by_role(groups, earlier, *self._overruled)
        for group, parts in zip(groups, splits, strict=True):
            if self._has_other_rule(group):
                routed.append(group)
            else:
                settings = {k: v for k, v in (defaults | group).items() if k not in left_out}
                routed += [_settings(role, settings) | {"params": x} for role, x in parts.items()]
        return routed

    def _has_other_rule(self, group: Group) -> bool:
        rule = group.get("rule", MuonAdamW)
        return rule not in (MuonAdamW, type(self)) and str(rule).lower() != "muonadamw"


def _settings(role: Role, given: Group) -> Group:
    if role is Role.OTHER:
        return given | {"rule": AdamW}
    usual = {"rule": Muon, "adjust_lr_fn": "match_rms_adamw", "stacked": role is Role.STACK}
    # This floor is far lower than torch's, so that a strong clip cannot shrink the update.
    return usual | given | {"eps": 1e-30}
