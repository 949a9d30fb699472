"""Takes the average out of a checkpoint, with no optimizer."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradstep.compat.spectral_norm import singular_vectors
from gradstep.optim.checkpoint.format import KEY
from gradstep.optim.checkpoint.reading import check_outline, read_run
from gradstep.optim.registry import evaluation_weights_of
from gradstep.optim.selection import select
from gradstep.step.averaging import as_dtype_of
from gradstep.step.parameters import plain_name
from gradstep.step.specs import precise_copy


@torch.no_grad()
def load_average(module: nn.Module, optimizer_state: Mapping[str, Any]) -> nn.Module:
    """Writes the average from an optimizer's `state_dict` into `module`, which it returns.

    Load the model's own `state_dict` first: frozen parameters and integer buffers have no average,
    and schedule-free's evaluation weights are computed from the trained ones.
    """
    root = select(module).root
    named = (
        *root.named_parameters(remove_duplicate=False),
        *root.named_buffers(remove_duplicate=False),
    )
    tensors = {plain_name(name): tensor for name, tensor in named}
    if not (averages := dict(_averages(tensors, optimizer_state))):
        raise ValueError(
            "the state holds no average: its optimizer had no average=, or had made no update"
        )
    for tensor, average in (averages | singular_vectors(root.modules(), averages)).items():
        tensor.copy_(as_dtype_of(tensor, average))
    return module


def _averages(tensors: dict[str, Tensor], saved: Any) -> Iterator[tuple[Tensor, Tensor]]:
    entries, groups = check_outline(saved)
    run = read_run(groups)
    is_polyak = run["average"] is not None or "average" in run["functions"]
    for group in groups:
        evaluate = None if is_polyak else evaluation_weights_of(group[KEY]["rule"])
        names = group.get("param_names") or group["params"]
        for position, key in enumerate(group["params"]):
            entry = entries.get(key, {})
            name = key if isinstance(key, str) else names[position]
            if is_polyak and "average" in entry:
                yield _find(tensors, name, entry["average"]), entry["average"]
            elif evaluate and entry:
                tensor = _find(
                    tensors, name, max(filter(torch.is_tensor, entry.values()), key=Tensor.numel)
                )
                yield tensor, evaluate(precise_copy(tensor, entry.get("master")), entry, group)
    for name, average in run["buffers"].items():
        if average.numel():
            yield _find(tensors, name, average), average


def _find(tensors: dict[str, Tensor], name: Any, like: Tensor) -> Tensor:
    if (tensor := tensors.get(plain_name(str(name)))) is None or tensor.shape != like.shape:
        raise ValueError(
            f"the state has an average for {name!r} with shape {tuple(like.shape)}, and the module "
            "has no such tensor. Pass the module that the optimizer was built on."
        )
    return tensor
