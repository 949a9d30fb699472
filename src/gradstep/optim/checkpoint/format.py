"""The names in a `state_dict`.

Its shape is torch's, `{"state", "param_groups"}`. What is ours stands inside each group, under
`KEY`, because `torch.distributed.checkpoint` drops other keys at the top.
"""

import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from gradstep.kernels.rule import Rule
from gradstep.optim.average import Average
from gradstep.optim.hyperparameters import HyperparameterReader, InitialState
from gradstep.optim.parameters import GroupedParameters
from gradstep.step.engine import Engine
from gradstep.step.progress import COUNTS
from gradstep.step.source import GradientSource
from gradstep.step.strategy import Strategy

KEY = "gradstep"
FORMAT, COMPACT_FORMAT = 1, 2  # the second is the first, with state in 8 bits

FIELDS = {"format_version", "rule", "entries", "clip_norm", "average", "loss_scale", "kept"}
FIELDS |= {"functions", "privacy", *COUNTS}
NOT_SETTINGS = {"params", "param_names", KEY, "foreach", "fused", "capturable", "differentiable"}
NOT_SETTINGS |= {"rule"}


class Parts(NamedTuple):
    """What a checkpoint is saved from, and loaded into."""

    parameters: GroupedParameters
    hyper: HyperparameterReader
    engine: Engine
    source: GradientSource
    strategy: Strategy
    initial_state: InitialState
    average: Average
    is_idle: bool  # whether no gradient waits for a step


def mark_codes(entry: dict[str, Any], coded: Collection[str]) -> dict[str, Any]:
    """Under their own names, torch's optimizers would take 8-bit codes for moments."""
    return {f"{key}_codes" if key in coded else key: value for key, value in entry.items()}


def unmark_codes(entry: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    names = {f"{name}_codes": name for name, _ in rule.kinds}
    return {names.get(key, key): value for key, value in entry.items()}


def list_keys(entry: Mapping[str, Any]) -> str:
    """Interned, so that a file holds each listing once."""
    return sys.intern(" ".join(sorted(map(str, entry))))


def split_average(saved: Any) -> tuple[Any, Mapping[str, Tensor]]:
    """The decay, and the averages of buffers by name.

    These share a key, in a tuple, since `torch.distributed.checkpoint` would load a key of their
    own only if both sides had it.
    """
    return (
        (saved[0], saved[1]) if isinstance(saved, tuple | list) and len(saved) == 2 else (saved, {})
    )
