"""Asks a model where its own `load_state_dict` would put a key, which its hooks may rename."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn


def destinations(roots: Sequence[nn.Module], keys: Sequence[str]) -> dict[str, Tensor]:
    """Loads each key's number into a copy of the model whose tensors are single numbers."""
    found: dict[str, Tensor] = {}
    for root in roots:
        with suppress(Exception):  # a hook that needs real tensors has no answer for us
            copies = _stand_ins(root)
            numbers = {key: torch.tensor(float(i)) for i, key in enumerate(keys)}
            copy.deepcopy(root, copies).load_state_dict(numbers, strict=False)
            for parameter in root.parameters():
                if (number := copies[id(parameter)].item()) >= 0:
                    found[keys[int(number)]] = parameter
    return found


def _stand_ins(root: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which then copies only the modules and their dictionaries."""
    attributes = (value for module in root.modules() for value in vars(module).values())
    memo = {id(value): value for value in attributes if not isinstance(value, dict | nn.Module)}
    memo |= {id(buffer): torch.tensor(-1.0) for buffer in root.buffers()}
    return memo | {id(p): nn.Parameter(torch.tensor(-1.0)) for p in root.parameters()}
