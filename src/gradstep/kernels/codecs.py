"""How `compact=True` keeps state in 8 bits. It is traced, as rules are, for every back end.

A second moment is coded by its logarithm, between the least and the largest in its block. A first
moment is coded relative to the root of that, so small elements are as exact as large ones beside
them. The bits of a float stand in for its logarithm, which then costs one subtraction.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from gradstep import ops
from gradstep.kernels.trace import Value, apply

_RANGE = 2.0**-30  # of a block's second moments. A smaller one is raised, which shortens its step.
_GOLDEN = (math.sqrt(5) - 1) / 2


class Kind(NamedTuple):
    dtype: torch.dtype
    scales: tuple[str, ...]  # what it keeps for each block
    root: float = 0  # the power that brings an unsigned one to the gradient's unit


_UNSIGNED = "floor", "octaves"
KINDS = {
    "Square": Kind(torch.uint8, _UNSIGNED, root=0.5),
    "Magnitude": Kind(torch.uint8, _UNSIGNED, root=1),
    "Signed": Kind(torch.int8, ("scale",)),
    "Normalized": Kind(torch.int8, ("scale",)),
}

Coded = tuple[Value, ...]  # an element's code, and then its block's scales


def decode(
    kinds: Mapping[str, str], coded: Mapping[str, Coded], work: torch.dtype
) -> dict[str, Value]:
    values, size = {}, _size(kinds, coded, work)
    for name, kind in kinds.items():
        code, *scales = coded[name]
        if KINDS[kind].root:
            values[name] = ops.where(
                code > 0, apply("nudge", scales[0], _ulps(coded[name], work)), 0
            )
        else:
            value = code * abs(code) * scales[0]
            values[name] = value if size is None or kind == "Normalized" else value * size
    return values


def encode(
    kinds: Mapping[str, str], values: Mapping[str, Value], work: torch.dtype, step: Value | None
) -> dict[str, Coded]:
    # A moment may move by less than one code in a step, so rounding to the nearest would hold it
    # still. A threshold that sweeps evenly over the steps lets it move at its true rate.
    threshold = 0.5 if step is None else step * _GOLDEN - apply("floor", step * _GOLDEN)
    unsigned = (name for name, kind in kinds.items() if KINDS[kind].root)
    coded = {name: _encode_unsigned(values[name], threshold, work) for name in unsigned}
    size = _size(kinds, coded, work)
    for name, kind in kinds.items():
        if name not in coded:
            is_relative = size is not None and kind == "Signed"
            coded[name] = _encode_signed(
                values[name] / size if is_relative else values[name], threshold, work
            )
    return coded


def _encode_unsigned(x: Value, threshold: Value | float, work: torch.dtype) -> Coded:
    """Code 0 is zero, and the others rise by equal factors."""
    largest = torch.finfo(work).max
    top = ops.minimum(ops.maximum(apply("block_max", x), 0), largest / 2)
    least = -apply("block_max", ops.where(x > 0, -x, -largest))
    floor = ops.minimum(ops.maximum(least, top * _RANGE), top)
    spacing = ops.maximum(apply("ulps", top, floor) * (1 / 254), 1)
    place = apply("ulps", ops.maximum(x, floor), floor) * (1 / spacing) + (1 + threshold)
    code = ops.where(x > 0, ops.minimum(apply("floor", place), 255), 0)
    return code, floor, spacing * torch.finfo(work).eps


def _encode_signed(x: Value, threshold: Value | float, work: torch.dtype) -> Coded:
    """By its square root, which gives the many small values finer steps than the few large."""
    top = ops.maximum(apply("block_max", abs(x)), torch.finfo(work).tiny * 127**2)
    code = ops.minimum(apply("floor", ops.sqrt(abs(x)) * (127 / ops.sqrt(top)) + threshold), 127)
    return ops.where(x < 0, -code, code), top * (1 / 127**2)


def _ulps(coded: Coded, work: torch.dtype) -> Value:
    """How far an unsigned code lies above its floor."""
    code, _, octaves = coded
    return (code - 1) * (octaves * (1 / torch.finfo(work).eps))


def _size(kinds: Mapping[str, str], coded: Mapping[str, Coded], work: torch.dtype) -> Value | None:
    """Roughly the size of an element's gradients, up to a factor for its block."""
    for name, kind in kinds.items():
        if root := KINDS[kind].root:
            return apply("nudge", 1, _ulps(coded[name], work) * root)
    return None


def extended(weight: Value, extra: Value, dtype: torch.dtype) -> Value:
    """A half-precision weight with 8 more bits. It rounds to that weight, whatever they are."""
    master = apply("nudge", weight, extra * _ulps_in_a_bit(dtype))
    return ops.where(abs(master - weight) < abs(weight), master, weight)  # not for 0 or infinity


def extra_bits(master: Value, weight: Value, dtype: torch.dtype) -> Value:
    """`weight` is the rounded `master`."""
    extra = apply("floor", apply("ulps", master, weight) * (1 / _ulps_in_a_bit(dtype)) + 0.5)
    return ops.minimum(ops.maximum(extra, -127), 127)


def _ulps_in_a_bit(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / torch.finfo(torch.float32).eps / 256
