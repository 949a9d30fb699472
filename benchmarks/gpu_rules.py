"""Compact AdamW and Muon against torch's optimizers, with no peer from another package."""

import argparse
from functools import partial

import torch
from models import MODELS, parameters
from race import duration, print_header, print_row, race
from rules import stepping

import gradstep as gs

RACES = {
    "AdamW": (partial(torch.optim.AdamW, fused=True), gs.AdamW),
    "AdamW, compact": (partial(torch.optim.AdamW, fused=True), partial(gs.AdamW, compact=True)),
    "Muon": (torch.optim.Muon, gs.Muon),
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--model", default="40M", choices=MODELS)
    parser.add_argument("--seconds", type=float, default=2, help="for each rule")
    arguments = parser.parse_args()
    print_header("rule", "torch", "gradstep", "ratio")
    for name, classes in RACES.items():
        shapes = MODELS[arguments.model]
        if name == "Muon":  # which is for the hidden matrices
            shapes = [shape for shape in shapes[1:] if len(shape) == 2]
        weights = partial(parameters, shapes, torch.float32, arguments.device)
        sides = {i: stepping(kind(weights())) for i, kind in enumerate(classes)}
        theirs, ours = race(sides, arguments.seconds, arguments.device).values()
        print_row(name, duration(theirs), duration(ours), f"{theirs / ours:.2f}x")
