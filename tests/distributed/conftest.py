"""A test that takes `size` runs on every rank of a process group of that size."""

from collections import defaultdict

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


def pytest_collection_modifyitems(items):
    """A test with further cases takes each in half of the pairs of a size and a mode.

    Each case still meets both sizes, both routes and both kinds of sharding, in any pair of them.
    """
    cases = defaultdict(list)
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if isinstance(mode := given.get("mode"), dict) and "size" in given:
            cases[item.function, given["size"] + len(mode), given["size"], str(mode)].append(item)
    left_out = {
        item for (_, odd, *_), each in cases.items() if each[1:] for item in each[odd % 2 :: 2]
    }
    items[:] = [item for item in items if item not in left_out]


def pytest_pyfunc_call(pyfuncitem):
    given = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if (size := given.get("size")) is None:
        return None
    if size not in _groups or not _groups[size].processes:
        _groups[size] = ranks.Group(size, limit=120)
    _groups[size].run(run_seeded, pyfuncitem.obj, given)
    return True
