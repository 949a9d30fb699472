"""Names for the types that the public interface takes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Group = dict[str, Any]  # one of `param_groups`
Schedule = Callable[[int], float]  # of the number of updates applied so far
Rate = float | Tensor | Schedule
Losses = Tensor | Sequence[Tensor | None]  # a list has one for each tower
Loss = Losses | Callable[..., Losses]
Weight = float | Sequence[float]
