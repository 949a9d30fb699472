"""What torch does not tell of a process group."""

from typing import Any

import torch
import torch.distributed as dist


def timeout_of(group: Any) -> float:
    """The seconds that a collective on the CPU waits."""
    try:
        limit = group._get_backend(torch.device("cpu")).options._timeout
    except AttributeError:
        limit = dist.constants.default_pg_timeout
    return float(limit.total_seconds())
