"""Runs functions on several Gloo ranks, on loopback and under a time limit."""

import gc
import io
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# Each rank is forked from one process that has imported these, which takes most of a start.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["dp_accounting", "gradstep", "numba", "pytest", "torch._dynamo"])


def run(function, *args, ranks=2, limit=300):
    """Each rank's `function(*args)`, called in a fresh process that has joined the group."""
    with Group(ranks, limit) as group:
        return group.run(function, *args)


class Group:
    """Ranks that stay for one function after another, so that what one has compiled serves all."""

    def __init__(self, size, limit=300):
        self._folder, self._limit = tempfile.TemporaryDirectory(), limit
        self.processes, self._pipes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = theirs, rank, size, Path(self._folder.name), limit, dict(os.environ)
            self.processes.append(_context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, function, *args, may_die=()):
        """`function` stands at the top of a module, and returns tensors and plain values.

        If a rank fails or the limit passes, all are ended and this raises.
        """
        deadline, results = time.monotonic() + self._limit, {}
        try:
            for pipe in self._pipes:
                pipe.send((function, args))
            while waiting := [p for rank, p in enumerate(self._pipes) if rank not in results]:
                if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
                    raise TimeoutError(f"the ranks did not finish in {self._limit} s")
                for rank in map(self._pipes.index, ready):
                    results[rank] = self._receive(rank, rank in may_die)
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in sorted(results)]

    def close(self):
        # Tearing down a group that wrappers still hold can hang or abort.
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _receive(self, rank, may_die):
        try:
            error, result = self._pipes[rank].recv()
        except (EOFError, ConnectionError):
            if may_die:
                return None
            error = "its process ended"
        if error:
            raise RuntimeError(f"rank {rank}: {error}")
        return torch.load(io.BytesIO(result), weights_only=True)


def _serve(pipe, rank, size, folder, limit, environment):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=limit),
    )
    while True:
        try:
            function, args = pipe.recv()
            if not gc.get_freeze_count():
                gc.freeze()  # a search of the heap for DDP need not visit torch's own objects
            torch.save(function(*args), result := io.BytesIO())
        except EOFError:
            os._exit(0)
        except BaseException:
            pipe.send((traceback.format_exc(), None))
        else:
            pipe.send((None, result.getvalue()))
