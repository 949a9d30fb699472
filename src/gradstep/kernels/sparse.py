"""Sparse gradients, in the COO layout. An index may be repeated, and a stored zero counts."""

import torch
from torch import Tensor

from gradstep.compat.internals import sparse_parts
from gradstep.kernels.element import upcast


def summed(gradient: Tensor, name: str) -> Tensor:
    """With each index once, and its repeats added in float32 or wider."""
    indices = sparse_parts(gradient := gradient.detach())[0]
    if indices.numel():
        least, most = torch.stack(indices.aminmax(dim=1)).tolist()
        if min(least) < 0 or any(map(int.__ge__, most, gradient.shape)):
            raise out_of_bounds(name)
    return upcast(gradient).coalesce()


def out_of_bounds(name: str) -> IndexError:
    return IndexError(f"the sparse gradient of {name} has an index that is out of bounds")


def from_parts(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Of parts that `summed` has checked."""
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=False
    )


def stored_values(gradient: Tensor) -> Tensor:
    """All of a dense one."""
    return sparse_parts(gradient)[1] if gradient.is_sparse else gradient
