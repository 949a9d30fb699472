"""A test that takes `size` runs on every rank of a process group of that size."""

import pytest
import ranks
from replica_support import run_seeded

_groups = {}


@pytest.fixture(scope="package", autouse=True)
def _close_groups():
    yield
    while _groups:
        _groups.popitem()[1].close()


@pytest.fixture(params=[2, 3], ids="{} ranks".format)
def size(request):
    return request.param


def pytest_pyfunc_call(pyfuncitem):
    given = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if (size := given.get("size")) is None:
        return None
    if size not in _groups or not _groups[size].processes:
        _groups[size] = ranks.Group(size, limit=120)
    _groups[size].run(run_seeded, pyfuncitem.obj, given)
    return True
