"""The processes of a run, and their collectives. The trainer communicates through nothing else."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor

import gradstep as gs

T = TypeVar("T")
Statistics = TypeVar("Statistics", Tensor, dict[str, float])


class ProcessGroup:
    """A single process, and the base of larger groups. Only rank zero prints and uses files."""

    rank = 0
    size = 1
    replicas: Any = None  # for every optimizer
    is_elastic = False  # whether a run may resume with another number of workers

    @property
    def batches_per_update(self) -> int:
        return self.size

    @property
    def first_batches(self) -> int:
        """How many processes' batches this one reads to set the first weights."""
        return 1

    def launch_workers(self, task: Any, step: int) -> None:
        """Starts the workers that were not launched with this one."""

    def stop_workers(self) -> None:
        """Ends those workers."""

    def next_batch(self, step: int) -> int:
        """The number from which this process's next batch and noise follow."""
        return step

    def steps_taken(self, task: Any, before: int) -> int:
        """By the whole group, after this process's iteration."""
        return before + 1

    def on_any_rank(self, flag: bool) -> bool:
        return flag

    def all_mean(self, statistics: Statistics) -> Statistics:
        """Of a tensor or a dict of numbers, over the ranks."""
        return statistics

    def on_each_rank(self, work: Callable[[], T]) -> T:
        """Runs `work`, which must not communicate. If it fails on one rank, all abort."""
        return work()

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank zero, and broadcasts its result. If it fails, all abort."""
        return work()

    def abort(self, error: BaseException) -> NoReturn:
        """Ends this process after a failure that all ranks know of. Only rank zero reports it."""
        if self.rank == 0:
            raise error
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1)

    @contextlib.contextmanager
    def rank_zero_output(self) -> Iterator[None]:
        """Inside, only what rank zero prints is seen."""
        with contextlib.ExitStack() as stack:
            if self.rank:
                nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
                stack.enter_context(contextlib.redirect_stdout(nowhere))
                stack.enter_context(contextlib.redirect_stderr(nowhere))
            yield


class DistributedGroup(ProcessGroup):
    """The processes of a `torch.distributed` group, in lockstep."""

    def __init__(self) -> None:
        self.replicas = gs.AllReduce()
        self.rank, self.size = self.replicas.rank, self.replicas.size

    def on_any_rank(self, flag: bool) -> bool:
        return bool(gs.all_sum(float(flag)))

    def all_mean(self, statistics: Statistics) -> Statistics:
        return gs.all_mean(statistics)

    def on_each_rank(self, work: Callable[[], T]) -> T:
        reports: list[Any] = [None] * self.size
        try:
            result = work()
        except (Exception, KeyboardInterrupt) as error:
            dist.all_gather_object(reports, self._report(error))
            self.abort(error)
        dist.all_gather_object(reports, None)
        for failure in filter(None, reports):
            self.abort(failure)
        return result

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        results: list[Any] = [self.on_each_rank(lambda: work() if self.rank == 0 else None)]
        dist.broadcast_object_list(results, src=0)
        shared: T = results[0]
        return shared

    def _report(self, error: BaseException) -> BaseException:
        """Not every exception can be sent as it is."""
        if isinstance(error, KeyboardInterrupt):
            return KeyboardInterrupt()
        return RuntimeError(f"on rank {self.rank}: {error}")


def join() -> ProcessGroup:
    """The group that this process is in, or that torchrun started it for, or else none."""
    launched = {"RANK", "WORLD_SIZE"} <= os.environ.keys()
    joined = dist.is_available() and dist.is_initialized()
    return DistributedGroup() if launched or joined else ProcessGroup()
