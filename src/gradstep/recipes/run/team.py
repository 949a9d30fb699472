"""Which worker this is, of how many, and how they agree. The loop knows of no other process."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor

import gradstep as gs

T = TypeVar("T")
Statistics = TypeVar("Statistics", Tensor, dict[str, float])


class Team:
    """One process alone. Rank 0 leads: it alone reads and writes the run's folder, and prints."""

    rank = 0
    size = 1
    replicas: Any = None  # for every optimizer
    may_resize = False  # whether a run may resume with another number of workers

    @property
    def batches_per_update(self) -> int:
        return self.size

    def summon(self, task: Any, step: int) -> None:
        """Starts the workers that were not launched with this one."""

    def dismiss(self) -> None:
        """Ends those workers."""

    def turn(self, step: int) -> int:
        """The number that this worker's next batch and noise follow from."""
        return step

    def steps_taken(self, task: Any, before: int) -> int:
        """By the whole team, after this worker's turn."""
        return before + 1

    def is_done(self, step: int, steps: int, interrupted: bool) -> bool:
        """Ends the loop, at the same step for every worker."""
        return self.anyone(interrupted) or step >= steps

    def anyone(self, flag: bool) -> bool:
        """Whether any worker says so."""
        return flag

    def mean(self, statistics: Statistics) -> Statistics:
        """Of a tensor or a dict of numbers, over the workers."""
        return statistics

    def each(self, work: Callable[[], T]) -> T:
        """Every worker's own `work()`, which must not communicate. If one fails, all leave."""
        return work()

    def lead(self, work: Callable[[], T]) -> T:
        """The leader's `work()`, for every worker. If it fails, all leave."""
        return work()

    def leave(self, error: BaseException) -> NoReturn:
        """For a failure that all know of, and that the leader alone should report."""
        if self.rank == 0:
            raise error
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1)

    @contextlib.contextmanager
    def one_voice(self) -> Iterator[None]:
        """Inside, only what the leader prints is seen."""
        with contextlib.ExitStack() as stack:
            if self.rank:
                nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
                stack.enter_context(contextlib.redirect_stdout(nowhere))
                stack.enter_context(contextlib.redirect_stderr(nowhere))
            yield


class Ranks(Team):
    """The processes of a `torch.distributed` group, in lockstep."""

    def __init__(self) -> None:
        self.replicas = gs.AllReduce()
        self.rank, self.size = self.replicas.rank, self.replicas.size

    def anyone(self, flag: bool) -> bool:
        return bool(gs.all_sum(float(flag)))

    def mean(self, statistics: Statistics) -> Statistics:
        return gs.all_mean(statistics)

    def each(self, work: Callable[[], T]) -> T:
        reports: list[Any] = [None] * self.size
        try:
            result = work()
        except (Exception, KeyboardInterrupt) as error:
            dist.all_gather_object(reports, self._report(error))
            self.leave(error)
        dist.all_gather_object(reports, None)
        for failure in filter(None, reports):
            self.leave(failure)
        return result

    def lead(self, work: Callable[[], T]) -> T:
        results: list[Any] = [self.each(lambda: work() if self.rank == 0 else None)]
        dist.broadcast_object_list(results, src=0)
        shared: T = results[0]
        return shared

    def _report(self, error: BaseException) -> BaseException:
        """Not every exception can be sent as it is."""
        if isinstance(error, KeyboardInterrupt):
            return KeyboardInterrupt()
        return RuntimeError(f"on rank {self.rank}: {error}")


def join() -> Team:
    """The group that this process is in, or that torchrun started it for, or else none."""
    launched = {"RANK", "WORLD_SIZE"} <= os.environ.keys()
    return Ranks() if launched or (dist.is_available() and dist.is_initialized()) else Team()
