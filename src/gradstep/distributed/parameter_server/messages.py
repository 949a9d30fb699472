"""What workers and servers send each other. A `row` is a parameter's position in its optimizer."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.distributed.model_tensors import bits
from gradstep.kernels.sparse import from_parts, summed
from gradstep.step.hyperparameters import Hyperparameters
from gradstep.step.progress import Progress
from gradstep.step.report import Report
from gradstep.step.state import Entry

Ref = Any  # a ray.ObjectRef
NAMESPACE = "gradstep"  # so that workers find the servers from any Ray job


class Packed(NamedTuple):
    """A tensor as a NumPy array, which Ray's object store takes in one copy and serves in none."""

    bits: NDArray[Any]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Packed":
        return cls(bits(tensor.detach().to_dense().cpu().contiguous()).numpy(), tensor.dtype)

    def tensor(self) -> Tensor:
        """Only for reading: its memory may be the store's."""
        tensor = torch.from_dlpack(self.bits)  # type: ignore[attr-defined]
        if self.dtype.is_complex:
            return torch.view_as_complex(tensor.view(self.dtype.to_real()))
        return tensor.view(self.dtype)


class PackedSparse(NamedTuple):
    indices: Packed
    values: Packed
    shape: tuple[int, ...]

    def tensor(self) -> Tensor:
        return from_parts(self.indices.tensor(), self.values.tensor(), self.shape)


def pack_gradient(gradient: Tensor, name: str) -> Packed | PackedSparse:
    if not gradient.is_sparse:
        return Packed.of(gradient)
    rows = summed(gradient, name)
    return PackedSparse(Packed.of(rows.indices()), Packed.of(rows.values()), tuple(rows.shape))


def pack_entry(entry: Entry, keys: Collection[str] | None = None) -> Entry:
    return {
        key: Packed.of(value) if isinstance(value, Tensor) else value
        for key, value in entry.items()
        if keys is None or key in keys
    }


def unpack_entry(entry: Entry) -> Entry:
    return {k: v.tensor().clone() if isinstance(v, Packed) else v for k, v in entry.items()}


class Terms(NamedTuple):
    """What all workers of one set of servers must agree on."""

    workers: int
    aggregate: int
    servers: int
    asynchronous: bool


class Newcomer(NamedTuple):
    worker: str
    job: str  # Ray's
    join: bool  # whether it has asked to join whatever run there is


class Place(NamedTuple):
    """Where a parameter lives. Players that share it give the same place."""

    server: int
    slot: int


class Player(NamedTuple):
    """An optimizer, as its servers know it."""

    description: list[str]
    backend: str
    places: list[Place]
    names: list[str]
    groups: list[int]
    sizes: list[int]
    is_small: bool  # whether its tensors travel inside the calls, and not through the object store
    progress: Progress


# What a worker wrote to its weights, by row: where (None is everywhere), and the values there.
Writes = dict[int, tuple[Packed | None, Packed]]


class Parcel(NamedTuple):
    """The part of a gradient that goes to one server, by row."""

    gradients: dict[int, Packed | PackedSparse]
    trainable: set[int]
    writes: Writes


class Push(NamedTuple):
    """A gradient. As in `Gradients`, its weighted sum is `unit` times its tensors."""

    version: int | None  # of the weights that it came from; None if any will do
    unit: float
    examples: float
    loss_scale: float | None
    hyper: Hyperparameters  # with its schedules, if the worker cannot know the count that they need
    parcels: dict[int, Ref | Parcel]  # by server
    statistics: list[Packed]  # the worker's running statistics


class Reply(NamedTuple):
    """Where a player stands. Tensors in the store leave as references, and arrive as values."""

    version: int
    progress: Progress
    report: Report
    weights: list[Any]  # dicts by row. Empty if the worker's own are still current.
    rates: list[float]  # of the last update, if there was one
    asked_for: Sequence[Any] = ()  # the rest of the model, or the state
    statistics: Sequence[Packed] = ()  # the latest running statistics, for a worker that joins
