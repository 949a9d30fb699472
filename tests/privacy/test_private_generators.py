"""The global random generators, whose states many checkpoints hold."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import gradstep as gs


def train(examples, in_a_loop, seed=None):
    """Returns what the later lots drew first, and what the generators give afterwards."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model, draws = nn.Linear(2, 1), []
    privacy = gs.Privacy(examples=examples, lot_size=examples, clip=1, noise=1, seed=seed)
    opt = gs.SGD(model, privacy=privacy)

    def losses(x):
        draws[-1].append(torch.rand(()).item())
        for _ in x:
            random.random(), np.random.rand()
        return model(nn.functional.dropout(x))[:, 0]

    for lot in privacy.lots(torch.ones(examples, 2), steps=3):
        draws.append([])
        if in_a_loop:
            for x in lot:
                opt.backward(losses(x))
            opt.step()
        else:
            opt.minimize(losses, lot=lot)
    return [each[0] for each in draws[1:]], (
        torch.rand(()).item(),
        random.random(),
        np.random.rand(),
    )


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_they_do_not_show_how_much_a_lot_held(in_a_loop):
    (first, after_first), (second, after_second) = train(4, in_a_loop), train(5, in_a_loop)
    assert after_first == after_second
    assert len({*first, *second}) == 4  # torch's seed does not tell the masks
    assert train(4, in_a_loop, seed=1) == train(4, in_a_loop, seed=1)


def test_a_loaders_workers_do_not_follow_torchs_seed():
    def first_draw():
        torch.manual_seed(0)
        privacy = gs.Privacy(examples=2, lot_size=2, clip=1, noise=1)
        loader = privacy.loader([0, 1], collate_fn=lambda _: torch.rand(()).item(), num_workers=1)
        return next(iter(next(iter(loader))))

    assert first_draw() != first_draw()
