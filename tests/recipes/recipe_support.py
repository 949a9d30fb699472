"""Small data sets, quick commands, and comparisons of what runs leave behind."""

import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from gradstep.recipes import acgan
from gradstep.recipes.cli import main
from gradstep.recipes.trainer import pictures
from gradstep.recipes.trainer.loop import TASKS

_SMALL_FLOW = ["--batch-size=8", "--depth=1", "--width=4"]
QUICK = {
    "acgan": ["--batch-size=8"],
    "sagan": ["--batch-size=8"],
    "glow": [*_SMALL_FLOW, "--conditional"],
    "joint-glow": _SMALL_FLOW,
    # Much noise is quick to account for.
    "private": ["--noise=20", "--lot-size=8", f"--seed={2**64 + 7}"],
}
DATA = "tiny.npz"
PIXELS = np.random.RandomState(0).randint(0, 256, (30, 4, 4), np.uint8)
LABELS = np.arange(30) % 3


def _narrow_pyramid(shape, pyramid=acgan.pyramid):
    channels, (top, *grid) = pyramid(shape)
    return [count // 2 for count in channels], (top // 2, *grid)


# A plot takes longer than a tiny run, so its file holds the numbers that would be drawn.
_SHRUNK = {
    (acgan, "FEATURES"): 256,
    (acgan, "pyramid"): _narrow_pyramid,
    (pictures, "losses"): lambda *numbers: repr(numbers).encode(),
    (pictures, "accuracy"): lambda *numbers: repr(numbers).encode(),
}
SHIPPED = {place: getattr(*place) for place in _SHRUNK}


def shrink(patch):
    for (module, name), value in _SHRUNK.items():
        patch.setattr(module, name, value)


def write_data(path=DATA):
    np.savez(path, images=PIXELS, labels=LABELS)


def command(recipe, *options):
    """Later options win."""
    return ["train", recipe, f"--data={DATA}", "--out=run", "--steps=4", *QUICK[recipe], *options]


def train(recipe, *options):
    return main(command(recipe, *options))


@contextmanager
def before_step(recipe, number, action):
    kind = TASKS[recipe]
    real_step = kind.step

    def step(task, taken):
        if taken == number:
            action()
        return real_step(task, taken)

    with mock.patch.object(kind, "step", step):
        yield


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def saved(folder="run"):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.name != ".lock")


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in listing(folder)}


def pixels(file):
    with Image.open(file) as image:
        return np.array(image.convert("RGB"))


def exactly(value):
    """Nested values in a form that `==` compares bit for bit."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    return [exactly(item) for item in value] if isinstance(value, list | tuple) else value


def assert_same_run(first, second):
    ours, theirs = (exactly(saved(folder)) for folder in (first, second))
    assert [part for part in ours if ours[part] != theirs[part]] in ([], ["settings"])
    assert listing(first) == listing(second)
    for name in set(listing(first)) - {"checkpoint.pt", "settings.json"}:
        assert Path(first, name).read_bytes() == Path(second, name).read_bytes(), name


def scalars(folder):
    """A run's summaries, by tag and step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(Path(folder, "summaries"))).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
