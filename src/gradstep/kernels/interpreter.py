"""Runs a program on tensors of any device and layout: each instruction is one torch operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradstep.kernels import scalars
from gradstep.kernels.trace import BLOCK, Program

_BLOCKS_AT_ONCE = 2**12  # so that state in 8 bits is never wide as a whole
_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


def _bits(x: Tensor) -> Tensor:
    return x.view(_INTEGERS[x.dtype])


_ON_TENSORS: scalars.Operations = scalars.OPERATORS | {
    "sqrt": torch.sqrt,
    "floor": torch.floor,
    "where": torch.where,
    "block_max": lambda x: x.amax(1, keepdim=True),
    "ulps": lambda a, b: (_bits(a) - _bits(b)).to(a.dtype),
    "nudge": lambda a, n: (_bits(a) + n.to(_INTEGERS[a.dtype])).view(a.dtype),
}


def evaluate_scalars(program: Program, leaves: dict[str, Any]) -> dict[int, Any]:
    return {i: value.item() for i, value in scalars.evaluate(program, leaves).items()}


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions, from the outermost in memory to the innermost."""
    if tensor.is_contiguous():
        return tuple(range(tensor.ndim))
    strides = torch.empty_like(tensor, device="meta").stride()
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def run(
    program: Program, known: dict[int, Any], columns: Sequence[Any], order: Sequence[int] = ()
) -> None:
    """`known` has the scalars. Blocks follow this `order` of dimensions, or else the codes'."""
    if not program.scales:
        return _run(program, dict(known), columns)
    codes = next(x for x in columns if x is not None and not x.is_floating_point())
    order, size = order or memory_order(codes), codes.numel()
    wholes = {i: x for i, x in enumerate(columns) if x is not None}
    wholes = {i: x if i in program.scales else x.permute(*order) for i, x in wholes.items()}
    flat = {i: x.reshape(-1) for i, x in wholes.items()}
    blocks, rest = divmod(size, BLOCK)
    spans = [
        (at, min(_BLOCKS_AT_ONCE, blocks - at), BLOCK) for at in range(0, blocks, _BLOCKS_AT_ONCE)
    ]
    for first, count, width in spans + [(blocks, 1, rest)] * bool(rest):
        parts: list[Any] = [None] * len(columns)
        for i, x in flat.items():
            start, each = (first, 1) if i in program.scales else (first * BLOCK, width)
            parts[i] = x[start : start + count * each].view(count, each)
        _run(program, dict(known), parts)
    for i, _ in program.stores:
        if i in flat and flat[i].data_ptr() != wholes[i].data_ptr():  # `reshape` had to copy it
            wholes[i].copy_(flat[i].view(wholes[i].shape))


def _run(program: Program, values: dict[int, Any], columns: Sequence[Any]) -> None:
    device = next(column.device for column in columns if column is not None)

    def as_tensor(x: Any) -> Tensor:
        dtype = torch.bool if isinstance(x, bool) else program.work
        return x if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device)

    results = {result for _, result in program.stores}
    last_use = {j: i for i, step in enumerate(program.instructions) for j in step.operands}
    for i, (op, operands, literal, per_element, *_) in enumerate(program.instructions):
        if not per_element:
            continue
        arguments = [values[j] for j in operands]
        if op in ("load", "scale"):
            # A result is copied, since its column may be overwritten before it is stored.
            column = columns[literal]
            values[i] = as_tensor(0.0 if column is None else column).to(
                program.work, copy=i in results
            )
        elif op == "round":
            values[i] = arguments[0].to(literal).to(program.work)
        elif op in ("where", "div", "nudge"):  # torch would round a Python number otherwise
            values[i] = _ON_TENSORS[op](*map(as_tensor, arguments))
        else:
            values[i] = _ON_TENSORS[op](*arguments)
        for j in {j for j in operands if last_use[j] == i} - results:
            del values[j]
    for index, result in program.stores:
        if (column := columns[index]) is not None:
            column.copy_(as_tensor(values[result]))
