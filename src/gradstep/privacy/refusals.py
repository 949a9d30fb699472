"""Models and neighbours under which the guarantee would not hold."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import register_optimizer_step_pre_hook


def check_model(root: nn.Module) -> None:
    for name, layer in root.named_modules():
        if problem := _problem(layer):
            raise ValueError(
                f"{name or 'the model'} ({type(layer).__name__}) cannot be part of a private "
                f"model, even frozen, because it {problem}"
            )


def _problem(layer: nn.Module) -> str | None:
    if "FrozenBatchNorm" in type(layer).__name__ and not isinstance(layer, _BatchNorm):
        return None  # the detection libraries' layer of constants
    if isinstance(layer, _BatchNorm):
        return "uses batch statistics, which mix the examples. Use GroupNorm or LayerNorm."
    keeps = any(name.startswith("running_") and x is not None for name, x in layer._buffers.items())
    if keeps or isinstance(layer, torch.ao.quantization.ObserverBase):
        return "keeps running statistics of the batches, which get no noise"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        if layer.scale_grad_by_freq:
            return "counts tokens over the whole batch (scale_grad_by_freq)"
        if layer.max_norm is not None:
            return "rewrites the rows that a batch touches, with no noise (max_norm)"
    return None


def keep_others_off(source: Any) -> None:
    """While `source` lives, no optimizer steps its parameters without the same `Privacy`."""
    reference = weakref.ref(source)

    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        source = reference()
        if source is None or getattr(optimizer, "privacy", None) is source.privacy:
            return
        theirs = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for name, parameter in zip(source.roster.names, source.roster.parameters, strict=True):
            if parameter.requires_grad and id(parameter) in theirs:
                raise RuntimeError(
                    f"{name} is trained privately, and this {type(optimizer).__name__} would step "
                    "it without the same gs.Privacy. Give it that object, leave the parameter "
                    "out, or delete the private optimizer."
                )

    weakref.finalize(source, register_optimizer_step_pre_hook(before_step).remove)
