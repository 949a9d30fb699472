import secrets
from functools import cache, partial

import pytest
from dp_accounting.pld import privacy_loss_distribution

import gradstep as gs

_build_distribution = cache(privacy_loss_distribution.from_gaussian_mechanism)


@pytest.fixture
def new_privacy(monkeypatch):
    """Each call gives the same lots and noise. Four lots make an epoch, and 1 in 20 is empty."""
    # Building one release's distribution is most of the accounting, and these tests share it.
    monkeypatch.setattr(privacy_loss_distribution, "from_gaussian_mechanism", _build_distribution)
    return partial(gs.Privacy, 12, 3, clip=0.1, noise=8, seed=secrets.randbits(64) + 2**64)
