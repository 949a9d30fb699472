"""What servers compute. They are Ray actors; these workers are threads, which start sooner."""

import copy
import math
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from replica_support import TWO_REPLICA_RUNS, Recorded, gan
from sparse_support import TOKENS, by_torch, table
from sparse_support import loss_of as sparse_loss
from support import assert_identical, assert_same_weights, loss_of, mlp, snapshot, through_disk

import gradstep as gs
from gradstep.distributed.parameter_server import hotline

OPTIONS = dict(lr=gs.schedules.inverse_time(0.05, k=0.5), clip_norm=0.5, average=0.9)


@pytest.fixture
def servers(ray):
    """Makes one `gs.ParameterServer` for each worker, all of one name.

    A new chief takes seconds to import torch, so each test starts the same actor afresh.
    """
    made = []

    def make(workers, *args, **kwargs):
        new = [gs.ParameterServer("shared", workers, *args, **kwargs) for _ in range(workers)]
        if not made and any(x["name"] == "shared" for x in ray.util.list_named_actors(True)):
            arguments = "shared", new[0]._terms(), new[0].timeout, min(10, new[0].timeout / 4)
            chief = ray.get_actor("shared", "gradstep")
            ray.get(chief.__ray_call__.remote(lambda self: self.__init__(*arguments)))
        made.extend(new)
        return new

    return make


def at_once(function, *columns):
    with ThreadPoolExecutor(len(columns[0])) as pool:
        return list(pool.map(function, *columns))


def test_overlapping_players_on_two_servers_equal_one_process(ray, servers, monkeypatch):
    monkeypatch.setattr(hotline, "LARGEST", 100)  # one player goes through the store, and one not

    def players(model, **options):
        options |= OPTIONS | {"loss_scale": gs.DynamicScale(4, growth_interval=2)}
        return gs.TFAdam(gs.select(model, "gen"), **options), gs.AdamW(model, **options)

    def train(model, optimizers, batches):
        (g, q), reports = optimizers, []
        for z in batches:
            fake = model.disc(model.gen(z))
            reports += gs.minimize(
                {g: F.softplus(fake).mean(), q: fake.tanh().mean()}, len(z)
            ).values()
            model.disc[0].weight.data.clamp_(-0.3, 0.3)
        return [(r.applied, r.updates, r.skips, r.loss_scale) for r in reports], reports[-1]

    models, batches = [gan(), gan()], torch.randn(5, 8, 3)
    batches[2, 0, 0] = math.nan
    twin = copy.deepcopy(models[0])
    workers = [players(m, replicas=s) for m, s in zip(models, servers(2, servers=2), strict=True)]
    expected, last = train(twin, alone := players(twin), batches)
    for found, report in at_once(train, models, workers, batches.split([1, 7], 1)):
        assert found == expected
        torch.testing.assert_close(report.tensors, last.tensors, rtol=1e-4, atol=1e-7)
    assert_same_weights(models[0], twin)
    assert_identical(models[0].state_dict(), models[1].state_dict())
    for opt, reference in zip(workers[1], alone, strict=True):
        ours, theirs = opt.state_dict(), reference.state_dict()
        assert ours["param_groups"] == theirs["param_groups"]
        torch.testing.assert_close(ours["state"], theirs["state"])
        with opt.averaged(), reference.averaged():
            assert_same_weights(models[1], twin)
    chief = ray.get_actor("shared", "gradstep")
    second = ray.get(chief.__ray_call__.remote(lambda self: self._others[1]))
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(second.__ray_call__.remote(lambda _: os._exit(0)))

    def step_of_the_small_player(model, players):
        with pytest.raises(RuntimeError, match="servers have stopped"):
            players[0].minimize(model.gen.weight.sum())

    at_once(step_of_the_small_player, models, workers)


def test_a_lone_worker_with_shared_masters_equals_one_process_bit_for_bit(servers):
    model, x = mlp(torch.float16, norm=True), torch.randn(4, 6, 4)
    twin, (server,) = copy.deepcopy(model), servers(1)
    states = []
    for m, replicas in (model, pickle.loads(pickle.dumps(server))), (twin, None):
        m[0].bias.requires_grad_(False)
        a, b = gs.Adam(m, average=0.5, replicas=replicas), gs.SGD(m[3], replicas=replicas)
        for step, batch in enumerate(x):
            m[0].bias.requires_grad_(step > 1)
            a.minimize(loss_of(m, batch) / 100)
            b.minimize(loss_of(m, batch) / 100)
        a.step()
        states.append([m.state_dict(), a.state_dict(), b.state_dict(), a.report.applied])
    assert_identical(*states)


def test_a_server_of_a_large_model_uses_the_machines_cores(ray, servers):
    model = torch.nn.Linear(1024, 1025, bias=False)
    before = model.weight.detach().clone()
    gs.SGD(model, 1, replicas=servers(1)[0]).minimize(model.weight.sum())
    assert torch.equal(model.weight, before - 1)
    chief = ray.get_actor("shared", "gradstep")
    threads = ray.get(chief.__ray_call__.remote(lambda self: self._own._threads))
    assert threads == min(4, len(os.sched_getaffinity(0)))


@pytest.mark.parametrize("obstacle", ["another machine", "a wrong secret"])
def test_a_worker_that_cannot_use_the_servers_socket_goes_through_ray(servers, obstacle):
    def dial(address, secret, timeout, original=hotline._dial):
        wrong = (address + "x", secret) if obstacle == "another machine" else (address, b"guess")
        with pytest.raises((ConnectionRefusedError, AuthenticationError)) as refusal:
            original(*wrong, timeout)
        raise refusal.value

    opt = gs.SGD(model := Recorded(), 1, replicas=servers(1)[0])
    start = model.w.detach().clone()
    with mock.patch.object(hotline, "_dial", side_effect=dial) as attempts:
        for _ in range(2):
            opt.minimize(model([1.0] * 7))
    assert attempts.call_count == 1
    torch.testing.assert_close(model.w.detach(), start - 2)


def test_workers_give_several_gradients_if_an_update_needs_more(servers):
    models, x = [mlp(), mlp()], torch.randn(4, 5, 4)
    twin = copy.deepcopy(models[0])
    a, b = (gs.SGD(m, 1, replicas=s) for m, s in zip(models, servers(2, 3), strict=True))
    first = a.minimize(loss_of(models[0], x[0]))
    assert (first.applied, first.stale, first.updates) == (False, False, 0)
    b.minimize(loss_of(models[1], x[1]))
    assert b.minimize(loss_of(models[1], x[2])).applied
    late = a.minimize(loss_of(models[0], x[3]))
    assert (late.applied, late.stale, late.updates) == (False, True, 1)
    gs.SGD(twin, 1).minimize(loss_of(twin, x[:3]))
    for model in models:
        assert_same_weights(model, twin)


def test_asynchronous_gradients_are_applied_as_they_come_at_the_servers_rate(servers):
    models, rates = [Recorded(), Recorded()], [1.0, 0.1, 0.01, 0.001]
    start, summaries = models[0].w.detach().clone(), gs.TensorBoard(mock.Mock(), every=3)
    a, b = (
        gs.SGD(model, rates.__getitem__, replicas=server, summaries=summaries)
        for model, server in zip(models, servers(2, asynchronous=True), strict=True)
    )
    reports = [opt.minimize(models[opt is b]([1.0] * 7)) for opt in (a, a, b)]
    assert [(r.applied, r.stale, r.updates) for r in reports] == [
        (True, False, n) for n in (1, 2, 3)
    ]
    torch.testing.assert_close(models[1].w.detach(), start - 1.11)
    summaries.writer.add_scalar.assert_any_call("gradstep_2/lr", 0.01, 3)
    # A save brings the model up to date, so that the two belong together.
    assert a.state_dict()["param_groups"][0]["gradstep"]["updates"] == 3
    assert torch.equal(models[0].w, models[1].w)


def test_recorded_runs_of_glow(servers):
    def follow(worker, server):
        kept = []
        for run in TWO_REPLICA_RUNS:
            model = Recorded()
            kept.append(gs.optimizer(run["class"], model, **run["arguments"], replicas=server))
            model.assert_follows(run, kept[-1], lambda g, model=model: model(g[worker]))
        return [opt.updates for opt in kept]

    assert at_once(follow, [0, 1], servers(2))[0] == [len(r["weights"]) for r in TWO_REPLICA_RUNS]


def test_a_worker_spreads_its_batch_over_towers(servers):
    model, x = mlp(), torch.randn(3, 8, 4)
    twin, towers = copy.deepcopy(model), gs.Towers(model, ["cpu"] * 2)
    (server,) = servers(1, towers=towers)
    with pytest.raises(ValueError, match="towers or a parameter server"):
        gs.GlowAdam2(model, replicas=server)
    opt, alone = gs.AdamW(model, replicas=server, **OPTIONS), gs.AdamW(twin, **OPTIONS)
    for batch in x:
        opt.minimize(list(map(loss_of, towers.models, batch.split([1, 7]))), [1, 7])
        alone.minimize(loss_of(twin, batch))
    assert_same_weights(towers.models[1], twin)


@pytest.mark.parametrize("model_first", [True, False])
def test_a_late_worker_that_loads_the_same_checkpoint_undoes_nothing(servers, model_first):
    source, x = mlp(torch.bfloat16), torch.randn(5, 3, 4)
    alone = gs.Adam(source, **OPTIONS)
    alone.minimize(loss_of(source, x[0]))
    weights, state = through_disk(snapshot(source, alone))

    def resume(server):
        model = mlp(torch.bfloat16)
        opt = gs.Adam(model, replicas=server, **OPTIONS)
        loads = [(model, weights), (opt, state)]
        for target, saved in loads if model_first else reversed(loads):
            target.load_state_dict(saved)
        return model, opt

    early, late = servers(2, asynchronous=True)
    model, opt = resume(early)
    for batch in x[1:4]:
        opt.minimize(loss_of(model, batch))
        alone.minimize(loss_of(source, batch))
    model, opt = resume(late)
    assert opt.minimize(loss_of(model, x[4])).stale
    assert_identical(snapshot(model, opt), snapshot(source, alone))


def test_weights_that_are_loaded_last_count_even_if_another_worker_went_ahead(servers):
    source, x = mlp(), torch.randn(3, 4)
    alone = gs.Adam(source)
    alone.minimize(loss_of(source, x))
    weights, state = through_disk(snapshot(source, alone))
    models, (first, second) = [mlp(), mlp()], servers(2, 1)
    loader = gs.Adam(models[0], replicas=first)
    loader.load_state_dict(state)
    gs.Adam(models[1], replicas=second).minimize(loss_of(models[1], x))
    models[0].load_state_dict(weights)
    loader.minimize(loss_of(models[0], x))
    alone.minimize(loss_of(source, x))
    assert_identical(snapshot(models[0], loader), snapshot(source, alone))


def test_a_slow_worker_cannot_take_the_run_back(servers):
    def join(server):
        model = Recorded()
        return model, [gs.SGD(model, 1, average=0.5, replicas=server) for _ in range(2)]

    first, second = servers(2, asynchronous=True)
    (ahead, (fast, _)), ones = join(first), [1.0] * 7
    start = ahead.w.detach().clone()
    fast.minimize(ahead(ones))
    behind, (slow, other) = join(second)
    behind.load_state_dict({"w": start})
    with pytest.warns(UserWarning, match="under way"):
        assert slow.minimize(behind(ones)).stale
    with slow.averaged():
        fast.minimize(ahead(ones))
        with other.averaged(), slow.averaged():
            pass
    slow.minimize(behind(ones))
    torch.testing.assert_close(behind.w.detach(), start - 3)


def test_a_replacement_that_loads_an_older_checkpoint_undoes_nothing(servers):
    def join(server):
        return (model := Recorded()), gs.SGD(model, 1, replicas=server)

    (first, second), ones = servers(2, asynchronous=True), [1.0] * 7
    model, opt = join(first)
    start = model.w.detach().clone()
    opt.minimize(model(ones))
    weights, state = snapshot(model, opt)
    opt.minimize(model(ones))
    late, again = join(second)
    late.load_state_dict(weights)
    with pytest.warns(UserWarning, match="under way"):
        again.load_state_dict(state)
    assert again.minimize(late(ones)).stale and again.updates == 2
    torch.testing.assert_close(late.w.detach(), start - 2)
    late.load_state_dict(weights)  # after a step, it is meant
    again.load_state_dict(state)
    assert again.minimize(late(ones)).updates == 2


@pytest.mark.parametrize("first_trial", ["dropped", "still held"])
def test_a_second_trial_under_one_name_is_refused_unless_it_asks_to_join(servers, first_trial):
    model, (server,) = mlp(norm=True), servers(1, timeout=8)
    opts = [gs.SGD(model, replicas=server)]
    opts[0].minimize(loss_of(model, torch.randn(5, 4)))
    if first_trial == "dropped":
        opts.clear()
    else:
        (server,) = servers(1)
    with pytest.raises(RuntimeError, match=r"hold an earlier run.*join=True"):
        gs.SGD(mlp(norm=True), replicas=server)
    joined = mlp(norm=True)
    assert gs.SGD(joined, replicas=servers(1, join=True)[0]).updates == 1
    joined[1].num_batches_tracked += 1
    assert_identical(joined.state_dict(), model.state_dict())


@pytest.mark.parametrize("way", ["opt.backward", "loss.backward"])
def test_a_frozen_weight_takes_no_step_but_takes_a_write_through_data(servers, way):
    models, x = [mlp(), mlp()], torch.randn(3, 4)
    pairs = zip(models, servers(2, asynchronous=True), strict=True)
    opt, other = (gs.AdamW(model, replicas=server) for model, server in pairs)
    before, loss = copy.deepcopy(models[0][0]), loss_of(models[0], x)
    opt.backward(loss) if way == "opt.backward" else loss.backward()
    models[0][0].requires_grad_(False)
    opt.step()
    assert_identical(models[0][0].state_dict(), before.state_dict())
    models[0].zero_grad()
    for layer in models[0][0], before:
        layer.weight.data[3, 1] = 7
    opt.minimize(loss_of(models[0], x))
    other.state_dict()
    assert_identical(models[1][0].state_dict(), before.state_dict())


def test_refusals(servers):
    model, (first, second) = mlp(), servers(2, 1)
    opt = gs.SGD(model, replicas=first, max_skips=2)
    with pytest.raises(ValueError, match=r"'0.weight' of torch.float32.*it has .*float16"):
        gs.SGD(mlp(torch.float16), replicas=second)
    with pytest.raises(ValueError, match=r"they have SGD.*it has Adam"):
        gs.Adam(mlp(), replicas=second)
    with pytest.raises(ValueError, match="this worker asks for"):
        gs.SGD(mlp(), replicas=servers(3)[0])
    with pytest.raises(ValueError, match="one and the same replicas object"):
        gs.SGD(model[0], replicas=second)
    with pytest.raises(ValueError, match="cannot use a parameter server"):
        gs.SGD(mlp(), replicas=second, privacy=gs.Privacy(10, 1, 1, 1))
    with pytest.raises(ValueError, match="all groups to the constructor"):
        opt.add_param_group({"params": mlp()})
    opt.backward(loss_of(model, torch.ones(4)) * math.nan)
    with pytest.raises(RuntimeError, match="between backward and step"):
        opt.state_dict()
    opt.step()
    with pytest.raises(RuntimeError, match=r"2 steps in a row.*0.weight"):
        opt.minimize(loss_of(model, torch.ones(4)) * math.nan)
    first.shutdown()
    with pytest.raises(RuntimeError, match="was shut down"):
        opt.minimize(loss_of(model, torch.ones(4)))


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_stay_sparse(servers):
    def work(model, replicas, part):
        opt = gs.SparseAdam(model, lr=0.1, clip_norm=1.0, replicas=replicas)
        for tokens in TOKENS:
            opt.minimize(sparse_loss(model, tokens[part]), weight=len(tokens[part]))
        assert opt.minimize(model(torch.zeros(0, dtype=torch.int64)).sum()).grad_norm == 0

    at_once(work, models := [table(), table()], servers(2), [slice(1), slice(1, None)])
    expected = by_torch("SparseAdam", table(), clip_norm=1.0)
    torch.testing.assert_close(models[1].weight.detach(), expected)


@pytest.mark.parametrize("kind", [gs.MuonAdamW, gs.SOAP, gs.ScheduleFreeAdamW])
def test_modern_rules_equal_one_process_through_a_resume(servers, kind):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), mlp(norm=True))
    models, average = [model, copy.deepcopy(model)], None if kind is gs.ScheduleFreeAdamW else 0.5
    optimizers = [
        kind(model, lr=0.02, average=average, replicas=replicas)
        for model, replicas in zip(models, [*servers(1), None], strict=True)
    ]
    twins = [opt.averaged_model(model) for opt, model in zip(optimizers, models, strict=True)]
    for step, x in enumerate(torch.randn(4, 8, 4)):
        for model, opt in zip(models, optimizers, strict=True):
            opt.minimize(loss_of(model, x))
            model[0].weight.data[0] = 0  # a mask
            if step == 1:
                opt.load_state_dict(through_disk(opt.state_dict()))
        assert_same_weights(*twins)
    assert_same_weights(*models)
    torch.testing.assert_close(*(opt.state_dict()["state"] for opt in optimizers))


def test_a_spike_is_skipped_after_a_resume(servers):
    opt = gs.SGD(model := mlp(), skip_spikes=6, replicas=servers(1)[0])
    for step in range(64):
        opt.minimize(model[0].bias.sum() * (1 + step % 2))
    opt.load_state_dict(through_disk(opt.state_dict()))
    before = copy.deepcopy(model)
    assert opt.minimize(model[0].bias.sum() * 10).spike
    assert_same_weights(model, before, rtol=0, atol=0)
    assert opt.minimize(model[0].bias.sum()).applied
