"""Users' values in the types that `torch.load(weights_only=True)` opens."""

import copy
import dataclasses
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}


def to_plain(value: Any) -> Any:
    """A snapshot. Raises a TypeError for what is no data, such as a function or a module."""
    match value:
        case _ if type(value) in _PLAIN:
            return value
        case Tensor():
            return value.detach().clone()
        case Enum():
            return to_plain(value.value)
        case Integral():
            return int(value)
        case Real() | Decimal():
            return float(value)
        case np.generic() | np.ndarray():
            return to_plain(value.tolist())
        case str():
            return "".join(value)  # `str` would keep a subclass
        case os.PathLike():
            return os.fspath(value)
        case Mapping():
            return {to_plain(key): to_plain(item) for key, item in value.items()}
        case tuple():
            return tuple(map(to_plain, value))
        case Set():
            return set(map(to_plain, value))
        case _ if isinstance(value, Sequence):
            return list(map(to_plain, value))
        case _ if type(value) in torch.serialization.get_safe_globals():
            return copy.deepcopy(value)
        case Namespace() | SimpleNamespace():
            return to_plain(vars(value))
        case _ if dataclasses.is_dataclass(value) and not callable(value):
            return {x.name: to_plain(getattr(value, x.name)) for x in dataclasses.fields(value)}
    raise TypeError(f"a {type(value).__name__} would not load under weights_only=True")


def is_data(value: Any) -> bool:
    try:
        to_plain(value)
    except Exception:  # a configuration library has errors of its own for a value that is unset
        return False
    return True


def restored(saved: Any, live: Any) -> Any:
    """A saved setting, in the type of the live one where `to_plain` took that type away."""
    with suppress(Exception):  # the live one is no data, or its type does not take the saved one
        if (to_plain(live) == saved) is True:
            return live
        if isinstance(live, Enum | os.PathLike):
            return type(live)(saved)  # type: ignore[call-arg]
    return copy.deepcopy(saved)
