"""A process group on a parameter server. This process is worker 0, and the others are Ray tasks."""

import copy
import itertools
import math
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch

import gradstep as gs
from gradstep.recipes.trainer import interrupts
from gradstep.recipes.trainer.process_group import ProcessGroup
from gradstep.recipes.trainer.task import DTYPES, Task, open_device


@contextmanager
def launch(workers: int, address: str | None = None, **options: Any) -> Iterator[ProcessGroup]:
    """On the cluster at `address`, or else on a local Ray. `options` are the servers'."""
    servers = gs.ParameterServer(f"recipe-{secrets.token_hex(4)}", workers, **options)
    with ExitStack() as stack:
        threads = None
        if address is None:
            with interrupts.notices_ignored():
                resources = {"num_cpus": workers - 1, "num_gpus": torch.cuda.device_count()}
                ray = stack.enter_context(gs.local_ray(**resources, logging_level="error"))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads := max(1, torch.get_num_threads() // workers))
        else:
            ray = import_module("ray")
            stack.enter_context(ray.init(address=address, logging_level="error"))
        stack.callback(servers.shutdown)
        group = _Chief(servers, ray, threads, is_local=address is None)
        stack.callback(group.stop_workers)
        yield group


class _Worker(ProcessGroup):
    is_elastic = True

    def __init__(self, servers: gs.ParameterServer, rank: int) -> None:
        self.replicas, self.rank, self.size = servers, rank, servers.workers
        self._batches: Iterator[int] | None = None

    @property
    def batches_per_update(self) -> int:
        return int(self.replicas.aggregate)

    def next_batch(self, step: int) -> int:
        """A worker may send several batches in a step, or miss steps. None repeats a batch."""
        if self._batches is None:
            self._batches = itertools.count(step * math.ceil(self.batches_per_update / self.size))
        return next(self._batches)

    def steps_taken(self, task: Task, before: int) -> int:
        reports = [optimizer.report for optimizer in task.optimizers.values()]
        return min(task.steps, *(report.updates + report.skips for report in reports))


class _Chief(_Worker):
    def __init__(
        self, servers: gs.ParameterServer, ray: Any, threads: int | None, is_local: bool
    ) -> None:
        super().__init__(servers, 0)
        self._ray, self._threads, self._is_local = ray, threads, is_local
        self._own_gpu: Any = None
        self._others: list[Any] = []

    @property
    def first_batches(self) -> int:
        return self.size  # the others start only once the weights are set

    def launch_workers(self, task: Task, step: int) -> None:
        """The others get the data from here, and their weights from the servers."""
        bare = copy.copy(task)
        del bare.model, bare.optimizers, bare.group
        gpus = self._share_gpus() if task.device.type == "cuda" else 0
        # Ray starts a task that was killed again, and that is then a replacement.
        work = self._ray.remote(num_gpus=gpus, max_retries=-1)(_work)
        arguments = self._ray.put(bare), self.replicas, step, self._threads
        self._others = [work.remote(rank, *arguments) for rank in range(1, self.size)]

    def steps_taken(self, task: Task, before: int) -> int:
        self._ray.get(self._ray.wait(self._others, timeout=0)[0])  # one that has ended has failed
        return super().steps_taken(task, before)

    def stop_workers(self) -> None:
        while self._others:
            self._ray.cancel(self._others.pop(), force=True)
        if self._own_gpu is not None:
            self._ray.util.remove_placement_group(self._own_gpu)

    def _share_gpus(self) -> float:
        """The part of a GPU that each worker asks for, so that Ray finds room for them all."""
        gpus = self._ray.cluster_resources().get("GPU") or self.size  # a cluster may yet grow
        tenants = max(1, math.ceil((self.size - 1 + self._is_local) / gpus))
        share = (10_000 // tenants) / 10_000  # Ray counts in ten thousandths
        if self._is_local:  # Ray fills the first GPU first, and does not know that we are on it
            self._own_gpu = self._ray.util.placement_group([{"GPU": share}])
            self._own_gpu.wait()
        return share


def _work(
    rank: int, task: Task, servers: gs.ParameterServer, step: int, threads: int | None
) -> None:
    """It never stops by itself: rank zero may still need its gradients for the last step."""
    torch.set_num_threads(threads or torch.get_num_threads())
    task.group, task.device = _Worker(servers, rank), open_device(task.device.type)
    task.model = task.build(task.settings, task.layout)
    task.model.to(task.device, DTYPES[task.settings.precision])
    task.optimizers = task.make_optimizers(replicas=servers)
    step = task.group.steps_taken(task, step)
    while True:
        task.reseed(number := task.group.next_batch(step))
        task.step(number)
