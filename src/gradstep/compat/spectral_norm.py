"""torch's two kinds of spectral normalisation, which keep singular vectors in buffers."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from gradstep.compat import dtensor

_ITERATIONS = 25


def singular_vectors(
    layers: Iterable[nn.Module], values: Mapping[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """New values of those buffers, for the weights in `values`.

    The average of singular vectors is no singular vector of the average, but a good start.
    """
    found = {}
    for weight, u, v, dim in _places(layers):
        if weight in values and not dtensor.is_sharded(weight):
            matrix = values[weight].movedim(dim, 0).flatten(1)
            left = values.get(u, u).to(matrix)
            for _ in range(_ITERATIONS):
                right = normalize(torch.mv(matrix.T, left), dim=0)
                left = normalize(torch.mv(matrix, right), dim=0)
            found[u], found[v] = left, right
    return found


def _places(layers: Iterable[nn.Module]) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
    for layer in layers:
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(layer, f"{hook.name}_{x}") for x in ("orig", "u", "v"))
                if weight.ndim > 1:
                    yield weight, u, v, hook.dim
        if isinstance(layer, ParametrizationList) and layer.is_tensor:
            first = layer[0]
            if type(first).__name__ == "_SpectralNorm" and "_u" in first._buffers:
                yield layer.original, first._u, first._v, first.dim  # type: ignore[misc]
