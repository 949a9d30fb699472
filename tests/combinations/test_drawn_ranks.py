"""Drawn combinations on several ranks equal one process that has all of the batches."""

from functools import partial

import pytest
import ranks
import torch.distributed as dist
from library_run import Run
from scenario import draw
from table import check_column
from verdict import check_with_resume

import gradstep as gs

pytestmark = pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])


class RankRun(Run):
    def __init__(self, scenario, backend, shard):
        self.rank, self.shard = dist.get_rank(), shard
        super().__init__(scenario, backend)

    def new_replicas(self):
        return gs.AllReduce(shard=self.shard)


def train_on_rank(scenario, backend, shard, resume):
    return RankRun(scenario, backend, shard).train(resume)


def check_column_on_rank(shard):
    check_column("AllReduce" + ", sharded" * shard, lambda model: gs.AllReduce(shard=shard))


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def group(request):
    with ranks.Group(request.param) as group:
        yield group


@pytest.mark.parametrize("draw_number", range(8))
def test_a_drawn_run(draw_number, shard, group):
    size, private = len(group.processes), draw_number >= 6
    seed = 2 * (draw_number % 6) + (size + shard) % 2  # so that each kind meets the first 12 rules
    scenario = draw(seed, f"{size} {shard}", replicas=size, private=private, overlap=not shard)
    backend = "numba" if (draw_number, size) == (0, 2) else "eager"
    check_with_resume(scenario, partial(group.run, train_on_rank, scenario, backend, shard))


def test_the_manuals_table(shard, group):
    group.run(check_column_on_rank, shard)
