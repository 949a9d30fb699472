"""Saving and resuming through `torch.distributed.checkpoint`, as its own recipe does it."""

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import gradstep as gs


def full_optimizer(model, **options):
    """With everything that a resumed run could get wrong."""
    rate = gs.schedules.warmup(gs.schedules.cosine(0.05, 10), 2)
    average = gs.schedules.average_warmup(0.9)
    return gs.AdamW(model, lr=rate, clip_norm=0.5, average=average, **options)


def save(model, optimizer, folder, **options):
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(model, optimizer, folder, **options):
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    loaded = {"model": weights, "optimizer": state}
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
        options=StateDictOptions(**options),
    )
