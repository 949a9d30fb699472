from functools import cache

import pytest
from dp_accounting.pld import privacy_loss_distribution

from gradstep.privacy.checks import checker
from gradstep.privacy.per_example import batch_layout


@pytest.fixture(scope="module", autouse=True)
def _shared_distributions():
    """Building one release's distribution is most of the accounting, and many tests share one."""
    with pytest.MonkeyPatch.context() as patch:
        build = cache(privacy_loss_distribution.from_gaussian_mechanism)
        patch.setattr(privacy_loss_distribution, "from_gaussian_mechanism", build)
        yield


@pytest.fixture
def no_random_trials(monkeypatch):
    monkeypatch.setattr(checker, "SHARE_OF_TIME", 1e-12)


@pytest.fixture
def probes(monkeypatch):
    """Gets an entry for each probe of a graph."""
    found, measure = [], batch_layout._measure
    monkeypatch.setattr(
        batch_layout, "_measure", lambda *a, **k: found.append(1) or measure(*a, **k)
    )
    return found
