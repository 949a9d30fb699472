"""Keeps the global random generators out of a lot.

Dropout and augmentation draw so many numbers for each example or token. From a known seed, a
generator's state would give their exact count, and many checkpoints hold that state. With known
masks, one example would also move the sum by shifting the masks of all later ones.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from gradstep.privacy.checks.dry_run import forked_generators


@contextmanager
def drawing_apart(tensors: Iterable[Tensor], seed: int) -> Iterator[None]:
    """Inside, the generators run from `seed`. Afterwards they stand where they stood."""
    on_devices = [tensor for tensor in tensors if not tensor.is_cpu]
    with forked_generators(on_devices):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed >> 32)
        for device in {tensor.device for tensor in on_devices}:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed + (device.index or 0))
        yield
