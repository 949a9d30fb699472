"""SOAP (Vyas et al. 2024): Adam, in the eigenbasis of each axis's covariance of gradients."""

import torch
from torch import Tensor

from gradstep import ops
from gradstep.ops import Value
from gradstep.rules.symmetric import symmetric_product

LONGEST_AXIS = 10_000  # a longer one, such as a vocabulary, is not rotated

State = dict[str, Tensor]


def soap(
    w: Value, g: Value, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value,
    precondition_frequency: Value, step: Value,
) -> Value:  # fmt: skip
    """The first gradient only sets the bases."""
    u = rotated_adam(g, n=step - 1, beta1=beta1, beta2=beta2, eps=eps, every=precondition_frequency)
    rate = lr * ops.sqrt(1 - beta2 ** (step - 1)) / (1 - beta1 ** (step - 1))
    return ops.where(step > 1, (1 - lr * weight_decay) * (w - rate * u), w)


def _shapes(shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    squares = {i: (shape[i], shape[i]) for i in _axes(shape)}
    kept = {f"{kind}_{i}": x for i, x in squares.items() for kind in ("covariance", "basis")}
    return {"exp_avg": shape, "exp_avg_sq": shape} | kept


@ops.on_tensors(state=_shapes)
def rotated_adam(
    g: Tensor, *, state: State, n: float, beta1: float, beta2: float, eps: float, every: float
) -> Tensor:
    """The paper rotates the first moment at every step. To keep it rotated is cheaper."""
    axes, u = _axes(g.shape[1:]), g
    bases = {i: state[f"basis_{i}"] for i in axes}
    if n > 0:
        rotated = _rotate(g, bases)
        m = state["exp_avg"] = state["exp_avg"].lerp(rotated, 1 - beta1)
        v = state["exp_avg_sq"] = (beta2 * state["exp_avg_sq"]).addcmul_(
            rotated, rotated, value=1 - beta2
        )
        direction = torch.div(m, torch.sqrt(v, out=rotated).add_(eps), out=rotated)
        u = _rotate(direction, {i: basis.mT for i, basis in bases.items()})
    for i in axes:
        rows = g.movedim(i + 1, 1).flatten(2)
        outer = symmetric_product(rows, rows.mT)
        state[f"covariance_{i}"] = outer.lerp_(state[f"covariance_{i}"], beta2)
    if n == 0:
        for i in axes:
            state[f"basis_{i}"] = _eigenvectors(state[f"covariance_{i}"])
    elif n % every == 0:
        turns = {i: basis.mT @ _renew_basis(state, i) for i, basis in bases.items()}
        state["exp_avg"] = _rotate(state["exp_avg"], turns)
    return u


def _eigenvectors(x: Tensor) -> Tensor:
    """The strongest first. In float32, the solver may not converge on a singular matrix."""
    wide = (x if x.is_cuda else x.cpu()).double()  # not every device has float64
    return torch.linalg.eigh(wide).eigenvectors.flip(-1).to(x.dtype).to(x.device)  # type: ignore[no-any-return]


def _renew_basis(state: State, axis: int) -> Tensor:
    """One power iteration. The second moment follows its directions into their new order."""
    basis, v = state[f"basis_{axis}"], state["exp_avg_sq"].movedim(axis + 1, -1)
    stretched = state[f"covariance_{axis}"] @ basis
    order = (basis * stretched).sum(1, True).argsort(dim=-1, descending=True, stable=True)
    in_order = v.take_along_dim(order.view(len(v), *[1] * (v.ndim - 2), -1), -1)
    state["exp_avg_sq"] = in_order.movedim(-1, axis + 1)
    state[f"basis_{axis}"] = torch.linalg.qr(stretched.take_along_dim(order, -1)).Q
    return state[f"basis_{axis}"]


def _rotate(x: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """Multiplies each of these axes by the transpose of its basis."""
    for axis, basis in bases.items():
        if axis == 0:
            x = (basis.mT @ x.flatten(2)).view(x.shape)
        else:
            last = x.movedim(axis + 1, -1)
            x = (last.flatten(1, -2) @ basis).view(last.shape).movedim(-1, axis + 1)
    return x


def _axes(shape: tuple[int, ...]) -> list[int]:
    return [i for i, length in enumerate(shape) if len(shape) > 1 and 1 < length <= LONGEST_AXIS]
