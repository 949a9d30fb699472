"""Muon (Jordan et al. 2024): momentum whose singular values are all brought near 1."""

import math

import torch
from torch import Tensor

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Setting, Signed, Value
from gradstep.ranges import FINITE, Range, check_count
from gradstep.rules.common import norms
from gradstep.rules.symmetric import symmetric_product

Coefficients = tuple[float, float, float]

# What multiplies the update of a matrix with so many rows and columns, by `adjust_lr_fn`.
SCALES = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),  # Liu et al. 2025
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),  # Bernstein 2025
}
SCALES["original"] = SCALES[None]


def muon(
    w: Value, g: Value, momentum_buffer: Signed, *,
    lr: Value, weight_decay: Value, momentum: Value, nesterov: bool, eps: Value,
    ns_coefficients: Setting, ns_steps: Setting, adjust_lr_fn: Setting,
    stacked: bool, cautious: bool,
) -> tuple[Value, ...]:  # fmt: skip
    m = momentum * momentum_buffer + (1 - momentum) * g
    u = orthogonalize(
        momentum * m + (1 - momentum) * g if nesterov else m,
        eps=eps, coefficients=ns_coefficients, steps=int(ns_steps),
        scale=adjust_lr_fn, stacked=stacked,
    )  # fmt: skip
    # Cautious decay (Chen et al. 2025) acts only where the update shrinks the weight too.
    decay = ops.where(u * w >= 0, weight_decay, 0) if cautious else weight_decay
    return (1 - lr * decay) * w - lr * u, m


@ops.on_tensors(costly=True, ndim=2)
def orthogonalize(
    m: Tensor,
    *,
    eps: float,
    coefficients: Coefficients,
    steps: int,
    scale: str | None,
    stacked: bool,
) -> Tensor:
    """A convolution has a row for each output. A `stacked` weight holds several matrices."""
    x = m.flatten(0, -3) if stacked else m.flatten(2)
    rows, columns = x.shape[1:]
    # Squares of a tiny gradient would underflow.
    largest = torch.maximum(x.amax((1, 2), True), -x.amin((1, 2), True)).clamp(min=1e-30)
    x /= largest
    x /= torch.maximum(norms(x), eps / largest).clamp(min=1e-30)
    if x.is_cuda and x.dtype is torch.float32 and torch.cuda.is_bf16_supported(False):
        x = x.bfloat16()  # as torch does everywhere; a CPU is far slower in it
    is_cheaper = max(rows, columns) >= 1.5 * min(rows, columns) and x.dtype is not torch.bfloat16
    iterate = newton_schulz_on_gram if is_cheaper and steps <= 5 else newton_schulz
    x = iterate(x.mT, coefficients, steps).mT if rows > columns else iterate(x, coefficients, steps)
    return torch.mul(x.reshape(m.shape), SCALES[scale](rows, columns), out=m)


def newton_schulz(x: Tensor, coefficients: Coefficients, steps: int) -> Tensor:
    for _ in range(steps):
        x = _times(_polynomial(symmetric_product(x, x.mT), coefficients), x)
    return x


def newton_schulz_on_gram(x: Tensor, coefficients: Coefficients, steps: int) -> Tensor:
    """The same, on the small side of a wide matrix. Rounding grows tenfold with each step."""
    gram = symmetric_product(x, x.mT)
    p = product = _polynomial(gram, coefficients)
    for _ in range(steps - 1):  # all these are polynomials in one matrix, and so commute
        gram = symmetric_product(symmetric_product(p, gram), p)
        p = _polynomial(gram, coefficients)
        product = symmetric_product(p, product)
    return _times(product, x)


def _polynomial(gram: Tensor, coefficients: Coefficients) -> Tensor:
    a, b, c = coefficients
    p = symmetric_product(gram, gram).mul_(c).add_(gram, alpha=b)
    p.diagonal(0, 1, 2).add_(a)
    return p


def _times(symmetric: Tensor, x: Tensor) -> Tensor:
    """The product, lying in memory as `x` does."""
    return symmetric @ x if x.is_contiguous() else (x.mT @ symmetric).mT


def check(group: Group) -> None:
    Range(1, 100).check("ns_steps", check_count("ns_steps", group["ns_steps"]))
    if not hasattr(given := group["ns_coefficients"], "__len__") or len(given) != 3:
        raise ValueError(f"ns_coefficients must be three numbers, not {given!r}")
    for coefficient in given:
        FINITE.check("each of ns_coefficients", coefficient)
    if group["adjust_lr_fn"] not in SCALES:
        raise ValueError(f"adjust_lr_fn is one of {[*SCALES]}, not {group['adjust_lr_fn']!r}")
