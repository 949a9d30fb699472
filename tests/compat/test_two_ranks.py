"""DDP, FSDP2 and their checkpoints. Processes are slow to start, so one pair runs every check."""

import copy
import os
import traceback
from contextlib import contextmanager, nullcontext
from functools import partial

import neighbour_dcp as dcp
import pytest
import ranks
import torch
import torch.distributed as dist
from neighbour_models import (
    assert_close,
    assert_equal,
    assert_same_run,
    batch,
    by_minimize,
    loss_of,
    make_model,
    snapshot,
    train,
    weights,
    whole,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradstep as gs

CHECKS = {}


def check(**cases):
    """Registers a function of a folder, once for each named tuple of further arguments."""

    def register(function):
        for case, args in (cases or {"": ()}).items():
            CHECKS[f"{function.__name__} {case}".strip()] = function, args
        return function

    return register


def run_checks(folder):
    failures = {}
    for name, (function, args) in CHECKS.items():
        try:
            function(folder / name, *args)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


def mine():
    return slice(dist.get_rank(), None, 2)


def fsdp(model, mesh=None, **options):
    """The last layer belongs to the root, which stays gathered after a forward pass."""
    mesh = mesh or init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def hybrid(model, shape):
    return fsdp(model, init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")))


WRAPPERS = dict(ddp=(DDP,), fsdp=(fsdp,))


@check(
    **WRAPPERS,
    bucket_views=(partial(DDP, gradient_as_bucket_view=True),),
    replicated_mesh=(partial(hybrid, shape=(2, 1)),),
    sharded_mesh=(partial(hybrid, shape=(1, 2)),),
)
def clips_and_averages_as_torch_does_on_the_whole_batch(_, wrap):
    model, plain = wrap(make_model()), make_model()
    optimizer = gs.AdamW(model, lr=0.05, clip_norm=0.1, average=0.5)
    theirs, average = torch.optim.AdamW(plain.parameters(), lr=0.05), weights(plain)
    for step in range(5):
        train(model, optimizer, [step], rows=mine())
        loss_of(plain, step).backward()
        sizes = [p.grad.abs() for p in plain.parameters()]
        assert_close(
            [[t.norm, t.mean_abs, t.max_abs] for t in optimizer.report.tensors.values()],
            [[g.norm().item(), g.mean().item(), g.max().item()] for g in sizes],
        )
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item()
        assert norm > 0.1
        assert_close(optimizer.report.grad_norm, norm)
        theirs.step()
        theirs.zero_grad()
        average = [(a + w) / 2 for a, w in zip(average, weights(plain), strict=True)]
    live = weights(model)
    assert_close(live, weights(plain))
    with optimizer.averaged():
        assert_close(weights(model), average)
    assert_equal(weights(model), live)


@check(**WRAPPERS)
def forward_passes_see_the_average_inside_its_block_only(_, wrap):
    def outputs(model, rows):
        optimizer, x = gs.AdamW(model, lr=0.05, average=0.9), batch(9)[0]
        train(model, optimizer, range(3), rows=rows)
        with torch.no_grad():
            before = model(x)
            with optimizer.averaged():
                inside = model(x)
            return before, inside, model(x)

    assert_close(outputs(wrap(make_model()), mine()), outputs(make_model(), slice(None)))


@check()
def an_evaluation_before_the_step_is_no_replacement(_):
    model = fsdp(make_model())
    optimizer = gs.AdamW(model)
    loss_of(model, 0, mine()).backward()
    with torch.no_grad():
        model(batch(0)[0])
    optimizer.step()
    assert optimizer.report.applied


@check(nan=(torch.nan,), inf=(torch.inf,))
def a_bad_number_in_one_shard_skips_on_both_ranks(_, bad):
    model = fsdp(make_model())
    optimizer = dcp.full_optimizer(model)
    train(model, optimizer, range(2), rows=mine())
    before = snapshot(model, optimizer)[0]
    loss_of(model, 2, mine()).backward()
    shard = model[2].weight.grad.to_local()
    assert len(shard) == (dist.get_rank() == 0)
    shard.fill_(bad)
    optimizer.step()
    assert_equal(snapshot(model, optimizer)[0], before)
    assert (optimizer.report.applied, optimizer.report.skips, optimizer.updates) == (False, 1, 2)


@check(**WRAPPERS)
def bf16_weights_follow_torch_on_fp32_masters(_, wrap):
    model = wrap(make_model(torch.bfloat16))
    masters = [w.float() for w in weights(model)]
    optimizer, theirs = gs.AdamW(model, lr=1e-4), torch.optim.AdamW(masters, lr=1e-4)
    for step in range(5):
        loss_of(model, step, mine()).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = whole(parameter.grad).float()
        theirs.step()
        optimizer.step()
        optimizer.zero_grad()
    ours = [whole(optimizer.state[parameter]["master"]) for parameter in model.parameters()]
    assert_close(ours, masters)
    assert_equal(weights(model), [master.bfloat16() for master in ours])


@check()
def a_mixed_precision_policy_trains_as_with_torch(_):
    def run(package):
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        model = fsdp(make_model(), mp_policy=policy)
        train(model, package.AdamW(model.parameters(), lr=0.05), range(4), rows=mine())
        return weights(model)

    assert_close(run(gs), run(torch.optim))


@check()
def gradients_can_be_edited_and_applied_under_fsdp(_):
    model, plain = fsdp(make_model()), make_model()
    optimizer = gs.SGD(model, lr=0.1)
    for step in range(3):
        loss_of(model, step, mine()).backward()
        optimizer.apply({name: 2 * g for name, g in optimizer.gradients().items()})
        optimizer.zero_grad()
    train(plain, torch.optim.SGD(plain.parameters(), lr=0.2), range(3))
    assert_close(weights(model), weights(plain))


@check()
def ddp_accumulates_under_no_sync(_):
    model, plain = DDP(make_model()), make_model()
    optimizer, first = gs.AdamW(model, lr=0.05), 4 * dist.get_rank()
    for step in range(3):
        with model.no_sync():
            (loss_of(model, step, slice(first, first + 2)) / 2).backward()
        (loss_of(model, step, slice(first + 2, first + 4)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    train(plain, torch.optim.AdamW(plain.parameters(), lr=0.05), range(3))
    assert_close(weights(model), weights(plain))


GIVEN = dict(module=lambda m: m, parameters=lambda m: list(m.parameters()))
WRAPPED = dict(
    ddp=DDP,
    bucket_views=partial(DDP, gradient_as_bucket_view=True),
    a_copy=lambda model: copy.deepcopy(DDP(model)),
    fsdp=fsdp,
    hybrid=partial(hybrid, shape=(2, 1)),
)


@check(**{f"{a} {b}": (WRAPPED[a], GIVEN[b]) for a in WRAPPED for b in GIVEN})
def minimize_equals_torch(_, wrap, given):
    """Case 60."""
    model, plain = wrap(make_model()), make_model()
    train(model, gs.AdamW(given(model), lr=0.05, loss_scale=8), range(3), by_minimize, mine())
    train(plain, torch.optim.AdamW(plain.parameters(), lr=0.05), range(3))
    assert_close(weights(model), weights(plain))


@contextmanager
def no_sync(model):
    with getattr(model, "no_sync", nullcontext)():
        getattr(model, "set_requires_gradient_sync", bool)(False)
        yield
        getattr(model, "set_requires_gradient_sync", bool)(True)


@check(
    **{
        f"{name} {scale} {syncs}": (WRAPPED[name], scale, syncs)
        for name in ("ddp", "bucket_views", "fsdp")
        for scale in (None, 8)
        for syncs in (False, True)
    }
)
def uneven_micro_batches_and_torchs_clip_give_the_whole_batchs_step(_, wrap, scale, syncs):
    model, plain = wrap(make_model()), make_model()
    ours, theirs = gs.SGD(model, 0.5, loss_scale=scale), torch.optim.SGD(plain.parameters(), 0.5)
    start, middle, stop = (0, 1, 3) if dist.get_rank() else (3, 7, 8)
    for step in range(3):
        with nullcontext() if syncs else no_sync(model):
            ours.backward(loss_of(model, step, slice(start, middle)), middle - start)
        ours.backward(loss_of(model, step, slice(middle, stop)), stop - middle)
        loss_of(plain, step).backward()
        for each, optimizer in (model, ours), (plain, theirs):
            if step:
                torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            optimizer.step()
        theirs.zero_grad()
    assert_close(weights(model), weights(plain))


@check(**WRAPPERS)
def players_in_one_wrapper_keep_their_own_gradients(_, wrap):
    def run(model, rows):
        players = [gs.SGD(gs.select(model, name), lr=0.1) for name in "02"]
        for step in range(3):
            for offset, player in enumerate(players):
                player.backward(loss_of(model, step + offset, rows))
            for player in players:
                player.step()
        return weights(model)

    assert_close(run(wrap(make_model()), mine()), run(make_model(), slice(None)))


@check()
def ddp_may_wrap_a_model_in_training_and_a_weight_may_be_swapped(_):
    """Case 67."""
    model, plain = make_model(), make_model()
    optimizer = gs.AdamW(model, lr=0.05)
    train(model, optimizer, [0], by_minimize)
    torch.utils.swap_tensors(model[0].bias, torch.nn.Parameter(model[0].bias.detach().clone()))
    train(DDP(model), optimizer, [1, 2], by_minimize, mine())
    train(plain, torch.optim.AdamW(plain.parameters(), lr=0.05), range(3))
    assert_close(weights(model), weights(plain))


@check(**WRAPPERS)
def a_gradient_that_stayed_unreduced_is_refused(_, wrap):
    optimizer = gs.AdamW(model := wrap(make_model()))
    with no_sync(model), pytest.raises(RuntimeError, match="not reduced"):
        optimizer.minimize(loss_of(model, 0, mine()))
    if wrap is DDP:
        optimizer.backward(loss := loss_of(model, 0, mine()), retain_graph=True)
        with pytest.raises(RuntimeError, match="unreduced"):
            optimizer.backward(loss, count=False)


@check(**{name: (given,) for name, given in GIVEN.items()})
def an_optimizer_older_than_fsdp_is_refused(_, given):
    optimizer = gs.AdamW(given(model := make_model()))
    with pytest.raises(RuntimeError, match="replaced"):
        optimizer.minimize(loss_of(fsdp(model), 0, mine()))


@check()
def the_weights_that_fsdp_gathered_are_refused(_):
    model = fsdp(make_model())
    model(batch(0)[0])
    with pytest.raises(RuntimeError, match="FSDP"):
        gs.AdamW(model[2].parameters()).minimize(loss_of(model, 0, mine()))


@check()
def an_unwrapped_model_minimizes_beside_wrapped_ones(_):
    wrapped = DDP(make_model()), fsdp(make_model())
    model, plain = DDP(make_model()).module, make_model()  # its wrapper is gone
    train(model, gs.AdamW(model, lr=0.05), range(3), by_minimize)
    train(plain, torch.optim.AdamW(plain.parameters(), lr=0.05), range(3))
    assert_close(weights(model), weights(plain))
    del wrapped


def started(wrap, steps, dtype=torch.bfloat16, seed=0):
    model = wrap(make_model(dtype, seed))
    optimizer = dcp.full_optimizer(model)
    train(model, optimizer, range(steps), rows=mine())
    return model, optimizer


def assert_goes_on_unbroken(wrap, model, optimizer, stop):
    train(model, optimizer, range(stop, 6), rows=mine())
    assert_same_run(snapshot(model, optimizer), snapshot(*started(wrap, 6)))


@check(ddp=(DDP, 3, False), fsdp=(fsdp, 3, False), flat=(fsdp, 3, True), fresh=(fsdp, 0, False))
def a_resumed_run_equals_an_unbroken_one(folder, wrap, stop, flatten):
    dcp.save(*started(wrap, stop), folder, flatten_optimizer_state_dict=flatten)
    resumed = started(wrap, 0, seed=1)
    dcp.load(*resumed, folder, flatten_optimizer_state_dict=flatten)
    assert_goes_on_unbroken(wrap, *resumed, stop)


@check(everywhere=(False,), from_rank_0=(True,))
def a_full_state_resumes(_, broadcast):
    options = StateDictOptions(full_state_dict=True, cpu_offload=broadcast)
    saved = get_state_dict(*started(fsdp, 3), options=options)
    model, optimizer = started(fsdp, 0, seed=1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    # Not `set_state_dict`, which leaves the broadcast early on a rank whose dicts are empty.
    set_model_state_dict(model, saved[0], options=options)
    set_optimizer_state_dict(model, optimizer, saved[1], options=options)
    assert_goes_on_unbroken(fsdp, model, optimizer, 3)


MESHES = dict(fsdp=fsdp, replicated=partial(hybrid, shape=(2, 1)))
MODERN = gs.Muon, gs.Adafactor, gs.LAMB, gs.SOAP, gs.NAdam, gs.ScheduleFreeAdamW


@check(**{f"{kind.__name__} {x}": (kind, MESHES[x]) for kind in MODERN for x in MESHES})
def tensor_rules_and_scalar_state_equal_one_process_and_resume(folder, kind, wrap):
    def build(wrap, seed=0):
        model = wrap(make_model(torch.float64, seed))
        trained = [p for p in model.parameters() if p.ndim > 1 or kind is not gs.Muon]
        average = None if kind is gs.ScheduleFreeAdamW else 0.5
        return model, kind(trained, lr=0.02, weight_decay=0.1, average=average, skip_spikes=6)

    def averages(model, optimizer):
        with optimizer.averaged():
            return weights(model)

    unbroken, resumed, alone = build(wrap), build(wrap, seed=1), build(lambda model: model)
    train(*unbroken, range(2), by_minimize)
    dcp.save(*unbroken, folder)
    dcp.load(*resumed, folder)
    for pair in unbroken, resumed:
        train(*pair, range(2, 4), by_minimize)
    train(*alone, range(4), by_minimize)
    assert_same_run(snapshot(*resumed), snapshot(*unbroken))
    assert_close(snapshot(*resumed)[0], snapshot(*alone)[0])
    assert_close(averages(*resumed), averages(*alone))


@check(SOAP=(gs.SOAP,), NAdam=(gs.NAdam,))
def function_and_scalar_state_load_at_another_number_of_ranks(folder, kind):
    def build(wrap, seed):
        model = wrap(make_model(seed=seed))
        return model, kind(model)

    sharded, alone, again = build(fsdp, 0), build(lambda model: model, 1), build(fsdp, 2)
    train(*sharded, range(2), rows=mine())
    dcp.save(*sharded, folder)
    dcp.load(*alone, folder)
    assert_same_run(snapshot(*alone), snapshot(*sharded))
    options = StateDictOptions(full_state_dict=True)
    saved = get_state_dict(*alone, options=options)
    set_model_state_dict(again[0], saved[0], options=options)
    set_optimizer_state_dict(*again, saved[1], options=options)
    assert_same_run(snapshot(*again), snapshot(*sharded))


@check(ddp=(DDP, None), fsdp=(fsdp, None), full=(fsdp, False), from_rank_0=(fsdp, True))
def a_spike_is_skipped_and_buffers_are_averaged_across_a_resume(folder, wrap, broadcast):
    def build(wrap):
        model = wrap(make_model().insert(0, torch.nn.BatchNorm1d(4)))
        return model, gs.SGD(model, lr=1e-3, average=0.9, skip_spikes=6)

    first, resumed, x = build(wrap), build(wrap), batch(0)[0]
    train(*first, range(64))
    if broadcast is None:
        dcp.save(*first, folder)
        dcp.load(*resumed, folder)
    else:
        options = StateDictOptions(full_state_dict=True, cpu_offload=broadcast)
        saved = get_state_dict(*first, options=options)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        set_model_state_dict(resumed[0], saved[0], options=options)
        set_optimizer_state_dict(*resumed, saved[1], options=options)
    assert resumed[1].minimize(loss_of(resumed[0], 0) * (1 + 999 * dist.get_rank())).spike
    outputs = []
    for model, optimizer in first, resumed:
        with optimizer.averaged(), torch.no_grad():
            outputs.append(model.eval()(x))
    assert_equal(*outputs)


@check()
def stateless_sgd_resumes_its_schedule(folder):
    def build(seed):
        model = fsdp(make_model(seed=seed))
        return model, gs.SGD(model, lambda n: 0.1 / (1 + n))

    first, second = build(0), build(1)
    train(*first, range(3), rows=mine())
    dcp.save(*first, folder)
    dcp.load(*second, folder)
    for pair in first, second:
        train(*pair, range(3, 6), rows=mine())
    assert_same_run(snapshot(*second), snapshot(*first))


@check()
def two_ranks_load_what_one_saved_and_save_it_again(folder):
    pair = started(fsdp, 0, seed=1)
    dcp.load(*pair, folder.parent / "from one")
    dcp.save(*pair, folder.parent / "from two")
    assert_same_run(snapshot(*pair), snapshot(*one_rank_run()))


def one_rank_run(steps=3, seed=0):
    model = make_model(torch.bfloat16, seed)
    optimizer = dcp.full_optimizer(model)
    train(model, optimizer, range(steps))
    return model, optimizer


@check()
def accelerate_reduces(_):
    from accelerate import Accelerator

    rank = str(dist.get_rank())
    # Accelerate learns of the ranks from these, and joins the group that is already there.
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    model, plain = make_model(), make_model()
    model, optimizer = Accelerator(cpu=True).prepare(model, gs.AdamW(model, lr=0.05))
    train(model, optimizer, range(3), rows=mine())
    train(plain, torch.optim.AdamW(plain.parameters(), lr=0.05), range(3))
    assert_close(weights(model), weights(plain))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two_ranks")


@pytest.fixture(scope="module")
def failures(folder):
    dcp.save(*one_rank_run(), folder / "from one")
    return ranks.run(run_checks, folder, limit=180)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(name, failures):
    if name.startswith("accelerate"):
        pytest.importorskip("accelerate")
    for rank, found in enumerate(failures):
        if name in found:
            pytest.fail(f"rank {rank}: {found[name]}", pytrace=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.usefixtures("failures")
def test_one_rank_loads_what_two_saved(folder):
    model, optimizer = one_rank_run(0, seed=1)
    dcp.load(model, optimizer, folder / "from two")
    train(model, optimizer, range(3, 6))
    assert_same_run(snapshot(model, optimizer), snapshot(*one_rank_run(6)))
