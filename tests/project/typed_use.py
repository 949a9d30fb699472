"""A user's program, which `make lint` gives to mypy. It is not run.

mypy reports a `type: ignore` that is not needed, so each marked line must have just that error.
"""

from typing import Unpack

import torch

import gradstep as gs

model = torch.nn.Linear(4, 2)
privacy = gs.Privacy(examples=100, lot_size=10, clip=1, noise=1)

gs.AdamW(model, lr=gs.schedules.cosine(3e-4, 100), clip_norm=1, average=0.999, maximize=True)
gs.MuonAdamW(model, compact=True, replicas=gs.AllReduce(), loss_scale=gs.DynamicScale())
gs.RMSprop(model.parameters(), foreach=True, privacy=privacy, summaries=gs.TensorBoard("runs"))
gs.Adamax(model, foreach=False, capturable=False, skip_spikes=6, loss_scale=None)
version: str = gs.__version__

gs.AdamW(model, max_grad_norm=1)  # type: ignore[call-arg]
gs.GlowAdamax(model, ema=0.999)  # type: ignore[call-arg]
gs.RMSprop(model, clip_nrom=1)  # type: ignore[call-arg]
gs.Adagrad(model, compact="yes")  # type: ignore[arg-type]
gs.SGD(model, replicas=privacy)  # type: ignore[arg-type]
gs.schedules.cosine(3e-4, 100, eta_min=0)  # type: ignore[call-arg]


class Mine(gs.AdamW):
    def __init__(self, model: torch.nn.Module, **options: Unpack[gs.Options]) -> None:
        super().__init__(model, lr=1e-4, **options)


Mine(model, clip_norm=1)
Mine(model, clip=1)  # type: ignore[call-arg]
