from functools import cache

import pytest
from dp_accounting.pld import privacy_loss_distribution


@pytest.fixture(scope="module", autouse=True)
def _shared_distributions():
    """Building one release's distribution is most of the accounting, and many tests share one."""
    with pytest.MonkeyPatch.context() as patch:
        build = cache(privacy_loss_distribution.from_gaussian_mechanism)
        patch.setattr(privacy_loss_distribution, "from_gaussian_mechanism", build)
        yield
