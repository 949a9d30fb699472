"""What ranks pool beside their gradients: the model at the start, running statistics, state."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradstep.distributed import model_tensors
from gradstep.distributed.all_reduce.buckets import Bucket, runs
from gradstep.distributed.all_reduce.partition import ShardSpec
from gradstep.distributed.ranks import Ranks, digest
from gradstep.step.running_statistics import StatisticsGuard
from gradstep.step.specs import StateSpec
from gradstep.step.state import Entries


def check_same(ranks: Ranks, lines: list[str]) -> None:
    """Raises on every rank unless all have the same `lines`."""
    if len({number for (number,) in ranks.gather_numbers([digest(lines)])}) == 1:
        return
    first, *others = (text.split("\n") for text in ranks.gather_text("\n".join(lines)))
    for rank, theirs in enumerate(others, 1):
        if difference := model_tensors.first_difference(first, theirs):
            raise ValueError(
                f"the ranks' models differ: where rank 0 has {difference[0]}, rank {rank} has "
                f"{difference[1]}"
            )


@torch.no_grad()
def start_from_first(ranks: Ranks, tensors: list[Tensor]) -> None:
    for run in runs(((i, x) for i, x in enumerate(tensors) if x.numel()), sharded=False):
        members = [tensors[i] for i in run]
        flat = ranks.from_first(torch.cat([t.reshape(-1).to(members[0].device) for t in members]))
        model_tensors.overwrite(members, flat.split([tensor.numel() for tensor in members]))


@torch.no_grad()
def average_statistics(ranks: Ranks, guard: StatisticsGuard, weights: Sequence[float]) -> None:
    """Gives every rank the weighted mean of the selected layers' running statistics."""
    if not (buffers := guard.buffers()) or not (total := sum(weights)):
        return
    flat = torch.cat([b.reshape(-1).to(buffers[0].device) for b in buffers])
    everyone = ranks.gather(flat.to(model_tensors.float64_device(flat.device)))
    # As a sum of differences, the mean leaves what is already equal as it is, bit for bit.
    mean = (first := everyone[0].double()).clone()
    for row, weight in zip(everyone[1:], weights[1:], strict=True):
        mean.add_(row - first, alpha=weight / total)
    parts = mean.to(flat.dtype).to(flat.device).split([buffer.numel() for buffer in buffers])
    guard.overwrite([part.view_as(buffer) for part, buffer in zip(parts, buffers, strict=True)])


@torch.no_grad()
def gather_state(
    ranks: Ranks,
    specs: Mapping[Tensor, ShardSpec],
    entries: Entries,
    wanted: Sequence[tuple[Tensor, StateSpec]],
) -> Entries:
    """A copy of `entries` in which the `wanted` state of these parameters is whole."""
    result = {parameter: dict(entry) for parameter, entry in entries.items()}
    cuts = {}
    for parameter, state in wanted:
        whole = result[parameter][state.name] = state.empty(parameter)
        cuts[whole] = specs[parameter]
        specs[parameter].piece(whole, ranks.rank).copy_(entries[parameter][state.name])
    wholes = list(cuts)
    for run in runs(enumerate(wholes), sharded=True):
        bucket = Bucket({i: wholes[i] for i in run}, wholes[run[0]].dtype, ranks, cuts)
        bucket.start_gather(wholes)
        bucket.finish_gather(wholes)
    return result
