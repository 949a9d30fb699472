"""Each way to use gradstep, against the same work in torch, on shapes that nothing was tuned on.

Every step is clip + AdamW + average in fp32. A stand-in writes the gradients, for both sides.
"""

import argparse
import io
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from models import OTHER_MODELS, Feed, parameters
from race import Contestant, duration, print_header, print_row, race
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import gradstep as gs

CLIP, DECAY = 1.0, 0.999
MICRO_BATCHES = 4
SHAPES = {name: OTHER_MODELS[name] for name in ("5k", "1500 tensors", "25M convnet")}

Pair = tuple[Contestant, Contestant]  # torch's and ours


class Glue:
    """torch's fastest parts, put together by hand."""

    def __init__(self, shapes: list) -> None:
        self.feed = Feed(parameters(shapes, torch.float32))
        self.weights = self.feed.weights
        self.averages = [weight.detach().clone() for weight in self.weights]
        self.optimizer = torch.optim.AdamW(self.weights, fused=True)
        self.minimize()

    @torch.no_grad()
    def step(self) -> None:
        nn.utils.clip_grad_norm_(self.weights, CLIP, foreach=True)
        self.optimizer.step()
        torch._foreach_lerp_(self.averages, self.weights, 1 - DECAY)
        self.optimizer.zero_grad()

    def minimize(self) -> None:
        self.feed.loss().backward()
        self.step()


def ours(shapes: list, **options: object) -> tuple[gs.Optimizer, Feed]:
    feed = Feed(parameters(shapes, torch.float32))
    return gs.AdamW(feed.weights, clip_norm=CLIP, average=DECAY, **options), feed


def minimize(shapes: list) -> Pair:
    opt, feed = ours(shapes)
    return Contestant(Glue(shapes).minimize), Contestant(lambda: opt.minimize(feed.loss()))


def step_from_grad(shapes: list) -> Pair:
    glue, (opt, feed) = Glue(shapes), ours(shapes)
    own = Contestant(lambda: (opt.step(), opt.zero_grad()), feed.fill_grad)
    return Contestant(glue.step, glue.feed.fill_grad), own


def accumulation(shapes: list) -> Pair:
    glue, (opt, feed) = Glue(shapes), ours(shapes)
    # torch adds into the first gradient, so that one must not be the memory of the later ones.
    first = Feed(glue.weights)

    def theirs() -> None:
        for each in first, *[glue.feed] * (MICRO_BATCHES - 1):
            (each.loss() / MICRO_BATCHES).backward()
        glue.step()

    def own() -> None:
        for _ in range(MICRO_BATCHES):
            opt.backward(feed.loss(), weight=1)
        opt.step()

    return Contestant(theirs), Contestant(own)


def two_players(shapes: list) -> Pair:
    halves = shapes[::2], shapes[1::2]
    glues, players = list(map(Glue, halves)), list(map(ours, halves))

    def theirs() -> None:
        for glue in glues:
            glue.feed.loss().backward(inputs=glue.weights)
        for glue in glues:
            glue.step()

    return Contestant(theirs), Contestant(lambda: gs.minimize({o: f.loss() for o, f in players}))


def averaged(shapes: list) -> Pair:
    glue, (opt, feed) = Glue(shapes), ours(shapes)
    opt.minimize(feed.loss())

    @torch.no_grad()
    def theirs() -> None:
        live = [weight.clone() for weight in glue.weights]
        torch._foreach_copy_(glue.weights, glue.averages)
        torch._foreach_copy_(glue.weights, live)

    def own() -> None:
        with opt.averaged():
            pass

    # A step comes first, since it leaves the average's last term for the next reader to add.
    return Contestant(theirs, glue.minimize), Contestant(own, lambda: opt.minimize(feed.loss()))


def step_and_report(shapes: list) -> Pair:
    glue, (opt, feed) = Glue(shapes), ours(shapes)

    def theirs() -> None:
        gradients = [weight.grad for weight in glue.weights]
        for order in 2, 1, torch.inf:
            torch.stack(torch._foreach_norm(gradients, order)).tolist()
        glue.step()

    own = Contestant(lambda: (opt.step(), opt.report.tensors), feed.fill_grad)
    return Contestant(theirs, glue.feed.fill_grad), own


def step_and_summaries(shapes: list) -> Pair:
    folder = tempfile.TemporaryDirectory()
    writer = SummaryWriter(folder.name)
    glue, (opt, feed) = Glue(shapes), ours(shapes, summaries=gs.TensorBoard(folder.name, every=1))

    def theirs(_kept: object = folder) -> None:
        for i, weight in enumerate(glue.weights):
            magnitudes = weight.grad.abs()
            writer.add_scalar(f"mean_abs/{i}", magnitudes.mean(), 1)
            writer.add_histogram(f"abs/{i}", magnitudes, 1, bins=64)
        writer.flush()
        glue.step()

    return Contestant(theirs, glue.feed.fill_grad), Contestant(opt.step, feed.fill_grad)


def _states(shapes: list) -> tuple[Glue, gs.Optimizer, list[Callable]]:
    glue, (opt, feed) = Glue(shapes), ours(shapes)
    opt.minimize(feed.loss())
    return glue, opt, [lambda: (glue.optimizer.state_dict(), glue.averages), opt.state_dict]


def save(shapes: list) -> Pair:
    file = io.BytesIO()
    theirs, own = (
        Contestant(lambda state=state: torch.save(state(), file), lambda: file.seek(0))
        for state in _states(shapes)[2]
    )
    return theirs, own


def load(shapes: list) -> Pair:
    glue, opt, states = _states(shapes)
    files = io.BytesIO(), io.BytesIO()
    for state, file in zip(states, files, strict=True):
        torch.save(state(), file)

    def read(file: io.BytesIO) -> object:
        file.seek(0)
        return torch.load(file, weights_only=True)

    def theirs() -> None:
        state, glue.averages = read(files[0])
        glue.optimizer.load_state_dict(state)

    return Contestant(theirs), Contestant(lambda: opt.load_state_dict(read(files[1])))


# Not attributes, which towers would compare as they do a model's own loose tensors.
_feeds = WeakKeyDictionary()


class FedModel(nn.Module):
    def __init__(self, shapes: list) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters(shapes, torch.float32))

    def forward(self) -> torch.Tensor:
        if self not in _feeds:
            _feeds[self] = Feed(list(self.weights))
        return _feeds[self].loss()


def two_towers(shapes: list) -> Pair:
    glue, second = Glue(shapes), Feed(parameters(shapes, torch.float32))
    towers = gs.Towers(model := FedModel(shapes), ["cpu"] * 2)
    opt = gs.AdamW(model, clip_norm=CLIP, average=DECAY, replicas=towers)

    def theirs() -> None:
        (glue.feed.loss() / 2).backward()
        others = torch.autograd.grad(second.loss() / 2, second.weights)
        with torch.no_grad():
            torch._foreach_add_([weight.grad for weight in glue.weights], others)
            glue.step()
            torch._foreach_copy_(second.weights, glue.weights)

    return Contestant(theirs), Contestant(lambda: opt.minimize([m() for m in towers.models]))


USES = (
    *(minimize, step_from_grad, accumulation, two_players, averaged),
    *(step_and_report, step_and_summaries, save, load, two_towers),
)


def import_time(repeats: int = 7) -> float:
    program = "import time, torch; t = time.time(); import gradstep; print(time.time() - t)"
    runs = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(repeats))
    return statistics.median(map(float, runs))


def main() -> None:
    names = {use.__name__: use for use in USES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names)
    parser.add_argument("--seconds", type=float, default=2, help="for each cell")
    arguments = parser.parse_args()
    print_header("use", *SHAPES)
    for name in arguments.only or names:
        cells = []
        for shapes in SHAPES.values():
            pair = dict(enumerate(names[name](shapes)))
            theirs, own = race(pair, arguments.seconds).values()
            cells.append(f"{duration(own)} ({theirs / own:.2f}x)")
        print_row(name.replace("_", " "), *cells)
    if not arguments.only:
        print(f"\nimport gradstep, after torch: {duration(import_time())}")


if __name__ == "__main__":
    main()
