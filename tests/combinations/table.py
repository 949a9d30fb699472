"""Runs the cells of the manual's table of combinations."""

from functools import partial
from pathlib import Path

import pytest
import torch
from support import mlp

import gradstep as gs

PAGE = Path(__file__).parents[2] / "docs" / "combinations.md"
# For each row, the words with which it is refused.
REASONS = {
    "fp16, clipping, the EMA": None,
    "a dynamic loss scale": "depends on the data",
    "GlowAdam2": "GlowAdam2",
    "optimizers that share parameters": "without shard=True",
    "privacy": "a private optimizer cannot use",
}


def check_column(title, replicas_for=lambda model: None):
    """A cell that says yes takes a step, and one that says no is refused at construction."""
    paragraphs = PAGE.read_text("utf-8").replace("`", "").split("\n\n")
    table = next(each for each in paragraphs if each.startswith("|")).splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    cells = {row[0]: row[header.index(title)] for row in rows}
    assert cells.keys() == REASONS.keys()
    for row, cell in cells.items():
        model = mlp(torch.float16 if "fp16" in row else torch.float32)
        replicas, private = replicas_for(model), "privacy" in (row, title)
        if cell == "yes":
            players = _players(row, model, replicas, private)
            lot = next(players[0].privacy.lots(torch.randn(4, 4), 1)) if private else None
            for opt in players:
                loss = partial(_loss, model, replicas, private)
                assert opt.minimize(loss, lot=lot).applied, row
        else:
            with pytest.raises((TypeError, ValueError), match=REASONS[row]):
                _players(row, model, replicas, private)


def _players(row, model, replicas, private):
    options = dict(clip_norm=1, average=0.9, loss_scale=8, replicas=replicas, backend="eager")
    if private:
        options["privacy"] = gs.Privacy(4, lot_size=4, clip=1, noise=1)
    if row == "a dynamic loss scale":
        options["loss_scale"] = gs.DynamicScale()
    kind = gs.GlowAdam2 if row == "GlowAdam2" else gs.Adam
    shares = {"optimizers that share parameters": [model, model[0]]}
    return [kind(share, **options) for share in shares.get(row, [model])]


def _loss(model, replicas, private, x=None):
    x = (torch.randn(4, 4) if x is None else x).to(model[0].weight.dtype)
    if isinstance(replicas, gs.Towers):
        return [tower(x).mean() for tower in replicas.models]
    return model(x).mean(1 if private else None)
