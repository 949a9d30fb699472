"""The message that opens each of our collective calls, so that ranks that are out of step say so.

It has one size in every call. Messages of different sizes would hang, or abort the process.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from gradstep.distributed.ranks import Ranks, SharedError

ROOM = 12  # for numbers that travel with a header, which spares a few statistics a message
TOLD = "The other ranks raise too, in this call or in their next one."


class Header(NamedTuple):
    call: float  # these five are digests
    progress: float = 0
    layout: float = 0
    privacy: float = 0
    travelling: float = 0
    failed: float = False
    has_gradients: float = False
    unit: float = 0
    examples: float = 0
    loss_scale: float = 0
    needs_buckets: float = False
    is_narrow: float = False  # whether half-precision weights have one gradient each, as narrow
    was_written: float = False  # whether the program has written to the weights
    values: Sequence[float] = ()

    def numbers(self) -> list[float]:
        return [*self[:-1], *self.values, *[0] * (ROOM - len(self.values))]


_IF_DIFFERENT = {
    "call": "is in another optimizer's step, or in another collective call. Every rank must make "
    "the same calls in the same order, with or without a loss: step, all_mean, all_sum and, under "
    "shard=True, state_dict and averaged.",
    "progress": "has another count of updates or another loss scale, or only one of them has "
    "loaded a state. Load a checkpoint on every rank.",
    "layout": "has parameters, state or running statistics of other shapes, dtypes or strides",
    "privacy": "differs in its gs.Privacy, its ledger, its open lot or its frozen parameters",
    "settings": "has other hyperparameters. A scheduler must be called on every rank, and one that "
    "follows a loss needs gs.all_mean of it.",
}


def agree(ranks: Ranks, header: Header) -> list[Header]:
    """Every rank's header. Raises on all of them if they do not fit together."""
    rows = ranks.gather_numbers(header.numbers())
    headers = [Header._make([*row[:-ROOM], row[-ROOM:]]) for row in rows]
    check_rows([each._asdict() for each in headers])
    return headers


def check_rows(rows: Sequence[Mapping[str, float]]) -> None:
    for rank, row in enumerate(rows):
        if row["failed"]:
            raise SharedError(f"no rank went on, because rank {rank} raised: see its error")
    for topic, meaning in _IF_DIFFERENT.items():
        for rank, row in enumerate(rows):
            if row.get(topic) != rows[0].get(topic):
                raise SharedError(f"compared with rank 0, rank {rank} {meaning}")


def tell(ranks: Ranks, error: BaseException) -> None:
    """Sends a failure in the place of the header that the others wait for, or will."""
    # An error may pass through several calls, as when a step is taken in another's closure.
    was_told = isinstance(error, SharedError) or TOLD in getattr(error, "__notes__", ())
    if isinstance(error, Exception) and not was_told:
        error.add_note(TOLD)
        with suppress(RuntimeError):  # a broken group must not hide the first error
            ranks.post(Header(0, failed=True).numbers())


@contextmanager
def telling(ranks: Ranks | None) -> Iterator[None]:
    """For what a call does before its header."""
    try:
        yield
    except Exception as error:
        if ranks is not None:
            tell(ranks, error)
        raise
