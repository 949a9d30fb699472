from functools import cache, partial
from itertools import count

import pytest
from dp_accounting.pld import privacy_loss_distribution

import gradstep as gs

_build_distribution = cache(privacy_loss_distribution.from_gaussian_mechanism)
_seeded = partial(gs.Privacy, 12, 3, clip=0.1, noise=8)


def _has_an_empty_lot(seed):
    return [bool(list(lot)) for lot in _seeded(seed=seed).lots(range(12), 2)] == [True, False]


@pytest.fixture
def new_privacy(monkeypatch):
    """Each call gives the same lots and noise. Four lots make an epoch, and the second is empty."""
    # Building one release's distribution is most of the accounting, and these tests share it.
    monkeypatch.setattr(privacy_loss_distribution, "from_gaussian_mechanism", _build_distribution)
    return partial(_seeded, seed=next(filter(_has_an_empty_lot, count(2**64))))
