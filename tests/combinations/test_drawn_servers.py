"""Drawn combinations on parameter servers equal one process that has all of the batches."""

from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from library_run import Run
from scenario import draw
from support import mlp
from table import check_column
from verdict import check

import gradstep as gs

WORKERS = 2


class WorkerRun(Run):
    """Servers take seconds to start, so each new model joins the same ones as further players."""

    def __init__(self, scenario, rank, server):
        self.rank, self.server = rank, server
        super().__init__(scenario, "eager")

    def new_replicas(self):
        return self.server


@pytest.fixture(scope="module")
def start(ray):
    """Starts servers, and returns each worker's `gs.ParameterServer`."""
    first_players = []  # a worker counts as gone once it has no optimizer

    def start(name, workers, **options):
        made = [gs.ParameterServer(name, workers, **options) for _ in range(workers)]
        first_players.extend(gs.SGD(mlp(), replicas=server) for server in made)
        return made

    return start


@pytest.fixture(scope="module")
def workers(start):
    return start("drawn", WORKERS, servers=2)


@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_run(seed, workers):
    """Servers add gradients as they arrive, so no two runs agree to the bit."""
    scenario = draw(seed, "servers", replicas=WORKERS)
    runs = [WorkerRun(scenario, rank, server) for rank, server in enumerate(workers)]
    with ThreadPoolExecutor(WORKERS) as pool:
        # The first to fail has the cause. The other only waits for it in vain.
        ends = as_completed([pool.submit(run.train, resume=True) for run in runs])
        check(scenario, [end.result() for end in ends])


def test_the_manuals_table(start):
    [server] = start("table", workers=1)
    check_column("ParameterServer", lambda model: server)


def test_glow_adam2_takes_towers_or_servers():
    towers = gs.Towers(model := mlp(), ["cpu", "cpu"])
    with pytest.raises(ValueError, match="cannot take both"):
        gs.GlowAdam2(model, replicas=gs.ParameterServer("both", workers=1, towers=towers))
