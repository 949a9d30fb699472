"""Turns one parameter's state into 8 bits, and back, by the same codecs as the kernels."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradstep.kernels import codecs
from gradstep.kernels.element import extra_bits, load_coded
from gradstep.kernels.interpreter import evaluate_scalars, run
from gradstep.kernels.trace import Value, record


def recode(
    kinds: Mapping[str, str],
    wide: Mapping[str, Tensor],
    coded: Mapping[str, Sequence[Tensor]],
    order: Sequence[int],
    encodes: bool,
) -> None:
    """Writes `coded` from `wide`, or the reverse. It has each state's codes, then its scales."""
    tensors = [*(wide[name] for name in kinds), *(coded[name][0] for name in kinds)]
    first, work, columns = len(tensors), tensors[0].dtype, {}
    for i, name in enumerate(kinds, len(kinds)):
        columns[name] = [i, *range(len(tensors), len(tensors) + len(coded[name]) - 1)]
        tensors += coded[name][1:]
    stores: dict[int, Value] = {}
    if encodes:
        values = {name: load_coded([i])[0] for i, name in enumerate(kinds)}
        for name, parts in codecs.encode(kinds, values, work, None).items():
            stores.update(zip(columns[name], parts, strict=True))
    else:
        loaded = {name: load_coded(own) for name, own in columns.items()}
        stores.update(enumerate(codecs.decode(kinds, loaded, work).values()))
    _run(stores, tensors, work, range(first, len(tensors)), order)


def extend(weight: Tensor, extra: Tensor, master: Tensor) -> None:
    """Writes the `master` that a half-precision weight and its 8 more bits stand for."""
    value = codecs.extended(load_coded([0])[0], load_coded([1])[0], weight.dtype)
    _run({2: value}, [weight, extra, master], master.dtype)


def shorten(master: Tensor, extra: Tensor, dtype: torch.dtype) -> None:
    """Writes the 8 bits by which `master` exceeds a weight of `dtype`."""
    _run({1: extra_bits(load_coded([0])[0], dtype)}, [master, extra], master.dtype)


def _run(
    stores: dict[int, Value],
    tensors: list[Tensor],
    work: torch.dtype,
    scales: range = range(0),
    order: Sequence[int] = (),
) -> None:
    program = record(stores, tuple(tensor.dtype for tensor in tensors), work, scales)
    if tensors[0].numel():
        run(program, evaluate_scalars(program, {}), [x.detach() for x in tensors], order)
