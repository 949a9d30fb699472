"""What a real accelerator would refuse, and where it would make the host wait."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

import gradstep as gs

_TORCH, _OWN, _LIBRARY = (
    os.path.dirname(file) + os.sep for file in (torch.__file__, __file__, gs.__file__)
)
# CUDA copies indices that are on the host, and waits for that.
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The size of the result depends on the values, or a solver's status is read.
_READING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_coalesce"}
_READING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh"}
_READING |= {"_linalg_svd", "_to_sparse"}

_histories = []
_may_use_float64 = [lambda: True]


class Call(NamedTuple):
    what: str  # "wait: ...", or "record", "block" or "record_stream"
    stream: int
    detail: int  # the event, or the tensor's address
    place: str  # the line that called torch


@contextmanager
def history():
    """A list that fills with the waits, and with what is done to order streams."""
    _histories.append(calls := [])
    try:
        yield calls
    finally:
        _histories.pop()


@contextmanager
def waits():
    """A list that has, after the block, a line for each time that the host waited for a device."""
    with history() as calls:
        yield (found := [])
    found += [f"{c.what[6:]} at {c.place}" for c in calls if c.what.startswith("wait: ")]


@contextmanager
def without_float64(unless=lambda: False):
    """As on MPS. `unless()` is asked about each float64 tensor."""
    _may_use_float64.append(unless)
    try:
        yield
    finally:
        _may_use_float64.pop()


def note(what, stream=0, detail=0):
    if what.endswith("synchronize"):
        what = f"wait: {what}"
    for calls in _histories:
        frame = caller()
        place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "autograd"
        calls.append(Call(what, stream, detail, place))


def caller():
    """The innermost frame that is neither torch's nor the stand-in's."""
    frame = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith((_TORCH, _OWN)):
        frame = frame.f_back
    return frame


def is_in_library():
    return (frame := caller()) is not None and frame.f_code.co_filename.startswith(_LIBRARY)


def check_dtype(dtype):
    if dtype is torch.float64 and not _may_use_float64[-1]():
        raise TypeError("this device does not support float64, as MPS does not")


def check_call(name, args, tensors, written):
    """Returns the one device of an operation's tensors."""
    if name in _INDEXING:
        indices = [x for x in args[1] if x is not None]
        if not args[0].is_cpu:
            tensors = [x for x in tensors if not (x.is_cpu and any(x is i for i in indices))]
        is_fill = len(args) > 2 and args[2].is_cpu and len(indices) == 1  # becomes masked_fill_
        if any(x.is_cpu or (x.dtype is torch.bool and not is_fill) for x in indices):
            note(f"wait: {name}")
    elif name in _READING or (name == "repeat_interleave" and len(args) == 1):
        note(f"wait: {name}")
    # A CPU tensor with no dimensions is passed as a number.
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu} | {x.device for x in written}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} has {found}")
    return next(iter(devices), None)
