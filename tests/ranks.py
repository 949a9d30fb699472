"""Runs a function on several Gloo ranks, on loopback and under a time limit."""

import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def run(function: Callable[..., Any], *args: Any, ranks: int = 2, limit: float = 300) -> list[Any]:
    """Each rank's `function(*args)`, called in a fresh process that has joined the group.

    `function` stands at the top of a module, and returns tensors and plain values. If a rank
    fails or `limit` seconds pass, all are ended and this raises.
    """
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            context.Process(target=_main, args=(function, args, rank, ranks, folder, limit))
            for rank in range(ranks)
        ]
        deadline, running = time.monotonic() + limit, {}
        try:
            for process in processes:
                process.start()
                running[process.sentinel] = process
            while running:
                ended = wait(list(running), max(0, deadline - time.monotonic()))
                if not ended:
                    raise TimeoutError(f"the ranks did not finish in {limit} s")
                for process in map(running.pop, ended):
                    process.join()
                    if process.exitcode:
                        errors = (path.read_text() for path in sorted(folder.glob("*.error")))
                        raise RuntimeError(f"exit code {process.exitcode}\n{''.join(errors)}")
        finally:
            for process in running.values():
                process.kill()
                process.join()
        return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(ranks)]


def _main(
    function: Callable[..., Any], args: Any, rank: int, ranks: int, folder: Path, limit: float
) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo",
            init_method=(folder / "rendezvous").as_uri(),
            rank=rank,
            world_size=ranks,
            timeout=timedelta(seconds=limit),
        )
        torch.save(function(*args), folder / f"{rank}.pt")
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    # Tearing down a group that wrappers still hold can hang or abort.
    os._exit(0)
