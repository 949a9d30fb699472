"""Ranks share memory where all of them can, and else all use Gloo. Each test runs on every rank."""

import gc
import os
import resource
import signal
import socket
import stat
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from replica_support import with_twin
from support import assert_same_weights, loss_of, mlp
from torch import nn

import gradstep as gs
from gradstep.compat.process_group import timeout_of
from gradstep.distributed import channel, ranks

X = torch.ones(3, 4)


@contextmanager
def limited(kind, limit):
    usual = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, usual)


OBSTACLES = {
    # There is room for the first bucket, and not for the second.
    "too little memory": lambda: limited(resource.RLIMIT_FSIZE, 100),
    "another machine": lambda: mock.patch.object(
        socket.socket, "connect", side_effect=ConnectionRefusedError
    ),
    "another user": lambda: mock.patch.object(os, "geteuid", return_value=os.geteuid() + 1),
    "another system": lambda: mock.patch.object(channel, "sys", platform="darwin"),
    "no /proc": lambda: mock.patch.object(torch, "from_file", side_effect=RuntimeError),
}


def uses_gloo(model, opt):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        opt.minimize(loss_of(model, X))
    return all_reduce.called


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_one_rank_cannot_have_none_uses(size, obstacle):
    model, other = mlp(), mlp()
    gs.SGD(other).minimize(loss_of(other, X))  # the compiler writes files, so it comes first
    with OBSTACLES[obstacle]() if dist.get_rank() == 1 else nullcontext():
        opt, twin, alone = with_twin(model, gs.SGD, replicas=gs.AllReduce())
        assert uses_gloo(model, opt)
        with pytest.raises(RuntimeError, match="all ranks on one Linux machine"):
            gs.SGD(other, replicas=gs.AllReduce(shared_memory=True)).minimize(loss_of(other, X))
    alone.minimize(loss_of(twin, X))
    assert_same_weights(model, twin)


def test_the_memory_has_no_name_is_private_and_goes_with_its_optimizer(size):
    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:gradstep")

    def from_file(path, *args, original=torch.from_file, **kwargs):
        files.append(os.stat(path))
        return original(path, *args, **kwargs)

    model, files = mlp(), []
    opt = gs.SGD(model, replicas=gs.AllReduce())
    gc.collect()
    before, descriptors = mapped(), len(os.listdir("/proc/self/fd"))
    with mock.patch.object(torch, "from_file", from_file):
        assert not uses_gloo(model, opt)
    assert {(file.st_nlink, stat.S_IMODE(file.st_mode)) for file in files} == {(0, 0o600)}
    assert all(file.st_blocks * 512 >= file.st_size for file in files)  # so no write can fail
    assert (mapped(), len(os.listdir("/proc/self/fd"))) == (before + len(files), descriptors)
    del opt
    gc.collect()
    assert mapped() == before


@pytest.mark.parametrize("size", [2])
def test_a_rank_sleeps_while_it_waits_and_gives_up_at_the_groups_timeout(size):
    with mock.patch.object(ranks, "timeout_of", return_value=0.3):
        assert timeout_of(dist.group.WORLD) == 120
        dist.barrier()
        opt = gs.SGD(model := mlp(), replicas=gs.AllReduce())
    if dist.get_rank() == 0:
        with (
            mock.patch.object(channel, "_sleep_on", wraps=channel._sleep_on) as sleep,
            pytest.raises(RuntimeError, match=r"rank 1 has not come.*0\.3 s"),
        ):
            gs.all_sum(1)
        assert 1 <= sleep.call_count <= 2
    dist.barrier()
    with pytest.raises(RuntimeError, match=r"Start the job again|another collective"):
        opt.minimize(loss_of(model, X))


@pytest.mark.parametrize("size", [2])
def test_a_forked_worker_does_not_hide_its_ranks_end(size):
    gs.SGD(mlp(), replicas=gs.AllReduce())
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="rank 1 has ended"):
            gs.all_sum(1)
        return dist.barrier()
    if not (worker := os.fork()):
        time.sleep(300)
        os._exit(0)
    try:
        ranks._channels.clear()  # which closes the sockets, as its death would
        dist.barrier()
    finally:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)


@pytest.mark.parametrize("size", [2])
def test_ctrl_c_while_a_rank_waits_for_the_others_buckets_leaves_them_in_step(size):
    def interrupt(*_):
        patch.stop()
        interrupt_together()

    def interrupt_together(*_):
        dist.barrier()
        raise KeyboardInterrupt

    opt = gs.SGD(model := mlp(), replicas=gs.AllReduce())
    opt.minimize(loss_of(model, X))
    loss, patch = loss_of(model, X), mock.patch.object(channel, "_sleep_on", interrupt)
    loss.register_hook(interrupt_together if dist.get_rank() else lambda _: patch.start() and None)
    with pytest.raises(KeyboardInterrupt):
        opt.minimize(loss)
    assert opt.minimize(loss_of(model, X)).updates == 2


@pytest.mark.parametrize("size", [2])
def test_messages_too_large_for_the_sockets_go_through_the_group(size):
    model = nn.BatchNorm1d(channel.LARGEST, momentum=1)
    opt = gs.SGD(model, replicas=gs.AllReduce())
    opt.minimize(model(torch.full((2, channel.LARGEST), 2.0 * dist.get_rank())).sum())
    assert (model.running_mean == 1).all()
