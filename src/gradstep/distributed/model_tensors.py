"""The tensors that replicas must have in common before they train, and how they differ."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradstep.compat import dtensor
from gradstep.step.parameters import Parameters, plain_name


def model_tensors(parameters: Parameters) -> dict[Tensor, str]:
    """An optimizer's parameters, then the rest of their models: frozen parts and buffers."""
    names = dict(zip(parameters.tensors, parameters.names, strict=True))
    for root in parameters.roots:
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            names.setdefault(tensor, plain_name(name))
    for tensor, name in names.items():
        if is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"{name} has no values yet, so replicas cannot start from it: run the model once, "
                "or load its weights, before building the optimizer"
            )
        if dtensor.is_sharded(tensor):
            raise ValueError(f"{name} is a DTensor: use either FSDP or replicas=, not both")
    return {tensor: name for tensor, name in names.items() if tensor.layout is torch.strided}


def describe(tensor: Tensor, name: str, with_strides: bool = True) -> str:
    """In a bucket, a gradient has its weight's order of memory, so there the strides count."""
    is_odd = with_strides and not tensor.is_contiguous()
    layout = f" and strides {dense_strides(tensor)}" if is_odd else ""
    return f"{name!r} of {tensor.dtype} with shape {tuple(tensor.shape)}{layout}"


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta").stride()


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64, which some accelerators lack, such as MPS."""
    return device if device.type == "cuda" else torch.device("cpu")


def first_difference(ours: Sequence[str], theirs: Sequence[str]) -> tuple[str, str] | None:
    pairs = zip_longest(ours, theirs, fillvalue="nothing more")
    return next(((a, b) for a, b in pairs if a != b), None)


@torch.no_grad()
def overwrite(tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for tensor, new in zip(tensors, values, strict=True):
        # A needless write would break a live graph, or fail on an expanded buffer.
        if not torch.equal(bits(tensor), bits(new := new.view(tensor.shape).to(tensor.device))):
            tensor.copy_(new)


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, which NumPy has types for and in which a NaN equals itself."""
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return tensor.view(_INTEGERS[tensor.element_size()])


def bit_sum(tensor: Tensor) -> int:
    """A checksum that is as quick as a read, on any device. Any change of one element moves it."""
    view = bits(tensor)
    return int(view.sum(dtype=view.dtype))


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
