"""Custom autograd functions that add a gradient of their own, which no loss scale multiplies.

Mixtures of experts attach an auxiliary loss in that way. Unscaling would make it far too small.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradstep.compat.internals import function_of

_adds_constant = WeakKeyDictionary[type, bool]()  # for each function that has been tried


@contextmanager
def scaling_constant_gradients(nodes: Sequence[Any], factor: float) -> Iterator[None]:
    """Inside, what a node returns for a gradient of zero is multiplied by `factor`."""
    with ExitStack() as hooks:
        for node in nodes:
            function = function_of(node)
            if _adds_constant.get(function, not function.__module__.startswith("torch.")):
                hooks.enter_context(node.register_hook(partial(_correct, node, factor)))
        yield


def _correct(node: Any, factor: float, results: Sequence[Any], given: Sequence[Any]) -> Any:
    function = function_of(node)
    _adds_constant.setdefault(function, False)
    # A function may compute in place, in the tensors that it has already returned.
    corrected: list[Any] = [None if result is None else result.clone() for result in results]
    try:
        with torch.random.fork_rng(devices=[]):
            found = node.apply(*(None if g is None else torch.zeros_like(g) for g in given))
    except Exception:  # it can run only once, so it recomputes or frees, and is linear
        return tuple(corrected)
    constants = compress(found if isinstance(found, tuple) else [found], node.needs_input_grad)
    places = (i for i, (child, _) in enumerate(node.next_functions) if child is not None)
    for i, constant in zip(places, constants, strict=False):
        if isinstance(constant, Tensor) and corrected[i] is not None:
            constant = constant.to_dense().nan_to_num(0, 0, 0).sum_to_size(corrected[i].shape)
            if _adds_constant[function] or constant.any():
                _adds_constant[function] = True
                corrected[i] = (corrected[i] + (factor - 1) * constant.float()).to(corrected[i])
    return tuple(corrected)
