"""Workers and servers that are late, leave or die. All of them are Ray processes."""

import os
import signal
from functools import partial

import psutil
import pytest
import torch
from support import loss_of, mlp
from torch import nn

import gradstep as gs
from gradstep.distributed.parameter_server import hotline

OPTIONS = dict(lr=0.05, clip_norm=0.5, average=0.9)


class Worker:
    def join(self, server, weights=None, state=None):
        hotline.LARGEST = 0 if server.name == "deaths" else 2**22  # through the store, or not
        self.model = mlp()
        if weights:
            self.model.load_state_dict(weights)
        self.opt = gs.AdamW(self.model, replicas=server, **OPTIONS)
        if state:
            self.opt.load_state_dict(state)

    def step(self, x):
        report = self.opt.minimize(loss_of(self.model, x), weight=len(x))
        return report.applied, report.stale, report.updates

    def die_in_mid_push(self, x, after_the_call):
        import ray

        put, parcels = ray.put, []

        def put_and_die(value):
            if parcels:
                os.kill(os.getpid(), signal.SIGKILL)
            parcels.append(put(value))
            return parcels[0]

        if after_the_call:
            ray.get = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
        else:
            ray.put = put_and_die
        self.step(x)

    def save(self):
        state = self.opt.state_dict()
        return self.model.state_dict(), state

    def leave(self):
        del self.opt


@pytest.fixture(scope="module")
def idle_actors():
    """They have imported torch already, which takes seconds. They end with Ray."""
    return []


@pytest.fixture
def hire(ray, idle_actors):
    """Has workers join. The servers go when the test ends."""
    servers = []

    def start(server, count, *checkpoint):
        start_one = ray.remote(num_cpus=0)(Worker).remote
        new = [idle_actors.pop() if idle_actors else start_one() for _ in range(count)]
        servers.append(server)
        ray.get([actor.join.remote(server, *checkpoint) for actor in new])
        return new

    yield start
    servers[-1].shutdown()


def test_a_late_worker_is_told_and_then_finds_the_quorum_lost(ray, hire, idle_actors):
    model, x = mlp(), torch.randn(3, 8, 4)
    alone = gs.AdamW(model, **OPTIONS)
    a, b, late = hire(gs.ParameterServer("late", 3, 2, timeout=12), 3, model.state_dict())
    for update, batch in enumerate(x, 1):
        outcomes = ray.get([a.step.remote(batch[:1]), b.step.remote(batch[1:])])
        assert outcomes == [(True, False, update)] * 2
        alone.minimize(loss_of(model, batch))
    ray.get([a.leave.remote(), b.leave.remote()])
    assert ray.get(late.step.remote(x[0])) == (False, True, 3)
    with pytest.raises(RuntimeError, match=r"quorum is lost.*1 of 3 workers"):
        ray.get(late.step.remote(x[0]))
    torch.testing.assert_close(ray.get(late.save.remote())[0], model.state_dict())
    ray.get(late.leave.remote())
    idle_actors.extend([a, b, late])


def test_workers_die_in_mid_push_then_a_server_dies_and_training_resumes(ray, hire):
    model, x = mlp(), torch.randn(6, 4, 4)
    alone, server = gs.AdamW(model, **OPTIONS), gs.ParameterServer("deaths", 3, 2, 2, timeout=24)
    a, b, doomed = hire(server, 3, model.state_dict())

    def update(first, second, batch):
        outcomes = ray.get([first.step.remote(batch[:2]), second.step.remote(batch[2:])])
        assert outcomes == [(True, False, alone.minimize(loss_of(model, batch)).updates)] * 2

    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(doomed.die_in_mid_push.remote(x[0], after_the_call=False))
    update(a, b, x[1])
    (replacement,) = hire(server, 1)
    update(a, replacement, x[2])

    # This one's gradient may have arrived or not, but on both servers alike. Each has the same.
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(replacement.die_in_mid_push.remote(x[3], after_the_call=True))
    assert ray.get(b.step.remote(x[3])) == (False, True, 2)
    outcomes = ray.get([a.step.remote(x[3]), b.step.remote(x[3])])
    assert {updates for _, _, updates in outcomes} == {3}
    alone.minimize(loss_of(model, x[3]))
    checkpoint = ray.get(a.save.remote())
    torch.testing.assert_close(checkpoint[0], model.state_dict())

    (name,) = (
        n["name"] for n in ray.util.list_named_actors(True) if n["name"].startswith("deaths/")
    )
    ray.kill(ray.get_actor(name, "gradstep"))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="servers have stopped"):
            ray.get(a.step.remote(x[4]))
    server.shutdown()
    ray.get(a.join.remote(gs.ParameterServer("deaths", 1), *checkpoint))
    assert ray.get(a.step.remote(x[5])) == (True, False, 4)
    alone.minimize(loss_of(model, x[5]))
    torch.testing.assert_close(ray.get(a.save.remote())[0], model.state_dict())


def test_memory_stays_flat_and_shutdown_leaves_no_server(ray, request, monkeypatch):
    def servers():
        children = psutil.Process().children(recursive=True)
        alive = [p for p in children if p.status() != psutil.STATUS_ZOMBIE]
        return [p for p in alive if p.name().startswith(("ray::Chief", "ray::Shard"))]

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # idle threads spin, and would take the servers' cores
    # Each update stores 2 MB, so a leak would soon fill the store of 256 MB, too.
    models, x = [nn.Linear(256, 1024) for _ in range(2)], torch.ones(256)
    copies = [gs.ParameterServer("memory", 2, 1, servers=2) for _ in models]
    others = [
        nn.Linear(256, 64) for _ in models
    ]  # a second player, whose tensors travel in the calls
    monkeypatch.setattr(hotline, "LARGEST", 2**17)
    fast, slow = (
        {model: gs.Adam(model, replicas=server) for model in pair}
        for *pair, server in zip(models, others, copies, strict=True)
    )
    processes, used = [*servers(), psutil.Process()], []
    for updates in 60, 150:
        for update in range(updates):
            for model, opt in fast.items():
                opt.minimize(loss_of(model, x))
            if update % 10 == 9:
                assert all(opt.minimize(loss_of(model, x)).stale for model, opt in slow.items())
        used.append([p.memory_info().rss - p.memory_info().shared for p in processes])
    assert len(processes) == 3
    assert max(after - before for before, after in zip(*used, strict=True)) < 150 * 30_000  # bytes
    copies[0].shutdown()
    assert not psutil.wait_procs(processes[:-1], timeout=60)[1]
