"""The names in a `state_dict`.

Its shape is torch's, `{"state", "param_groups"}`. What is ours stands inside each group, under
`KEY`, because `torch.distributed.checkpoint` drops other keys at the top.
"""

import sys
from collections.abc import Mapping
from typing import Any

KEY = "gradstep"
FORMAT = 1

COUNTS = ("updates", "skips", "skips_in_a_row", "good_steps", "bad_steps")
FIELDS = {"format_version", "rule", "entries", "clip_norm", "average", "loss_scale", "kept"}
FIELDS |= {"functions", "privacy", *COUNTS}
NOT_SETTINGS = {"params", "param_names", KEY, "foreach", "fused", "capturable", "differentiable"}


def list_keys(entry: Mapping[str, Any]) -> str:
    """Interned, so that a file holds each listing once."""
    return sys.intern(" ".join(sorted(map(str, entry))))
