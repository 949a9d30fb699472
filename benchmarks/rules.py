"""Each bare rule, with no clip and no average, against torch's fastest mode for it.

On a model that memory bounds, the step is also set against its limit: the time that the bytes
which it must move take at the bandwidth that torch's own in-place addition reaches.
"""

import argparse
from itertools import cycle

import torch
from models import DTYPES, MODELS, Feed, parameters
from race import Contestant, duration, print_header, print_row, race

import gradstep as gs

# A label, our class, its settings, and the torch class that does the same or the nearest work.
RULES = [
    ("SGD", "SGD", {}, "SGD"),
    ("SGD, momentum", "SGD", {"momentum": 0.9}, "SGD"),
    ("Adam", "Adam", {}, "Adam"),
    ("AdamW", "AdamW", {}, "AdamW"),
    ("Adagrad", "Adagrad", {}, "Adagrad"),
    ("Adamax", "Adamax", {}, "Adamax"),
    ("RMSprop", "RMSprop", {}, "RMSprop"),
    ("Lion", "Lion", {}, None),
    ("MaxProp", "MaxProp", {}, None),
    ("TFAdam", "TFAdam", {}, None),
    ("TFRMSprop", "TFRMSprop", {}, None),
    ("GlowAdamax", "GlowAdamax", {}, None),
]
FUSED = {"SGD", "Adam", "AdamW", "Adagrad"}


def stepping(optimizer: torch.optim.Optimizer) -> Contestant:
    """Gradients lie elsewhere at each step, as they do after `zero_grad`."""
    feeds = cycle([Feed(optimizer.param_groups[0]["params"]) for _ in range(2)])
    return Contestant(optimizer.step, lambda: next(feeds).fill_grad())


def bytes_moved(optimizer: gs.Optimizer) -> int:
    """The gradient is read in both passes. Everything else is read and written once."""
    weights = optimizer.param_groups[0]["params"]
    state = [x for entry in optimizer.state.values() for key, x in entry.items() if key != "step"]
    return 4 * sum(w.nbytes for w in weights) + 2 * sum(x.nbytes for x in state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--dtype", default="fp32", choices=DTYPES)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each cell")
    arguments = parser.parse_args()
    dtype = DTYPES[arguments.dtype]
    a, b = torch.ones(2, 80_000_000)

    print_header("model", "rule", "torch", "gradstep", "ratio", "share of the limit")
    for model in arguments.models:
        shapes = MODELS[model]
        for label, name, settings, peer in RULES:
            if peer is None and model != "40M":
                continue
            optimizer = gs.optimizer(name, parameters(shapes, dtype), **settings)
            contestants = {"gradstep": stepping(optimizer)}
            # In half precision torch keeps no masters, so it is no peer.
            modes = [{"fused": True}] if peer in FUSED else [{"foreach": True}, {"foreach": False}]
            for mode in modes if peer and dtype is torch.float32 else ():
                theirs = getattr(torch.optim, peer)(parameters(shapes, dtype), **settings, **mode)
                contestants[str(mode)] = stepping(theirs)
            if model == "40M":
                contestants["addition"] = Contestant(lambda: a.add_(b))
            times = race(contestants, arguments.seconds)
            ours, addition = times.pop("gradstep"), times.pop("addition", None)
            limit = addition and bytes_moved(optimizer) / (3 * a.nbytes / addition)
            best = min(times.values(), default=None)
            print_row(
                model,
                label,
                duration(best) if best else "",
                duration(ours),
                f"{best / ours:.2f}x" if best else "",
                f"{limit / ours:.0%}" if limit else "",
            )


if __name__ == "__main__":
    main()
