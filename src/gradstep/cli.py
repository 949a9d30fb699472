"""The `gradstep` command. It loads a recipe only once the options are known to be good."""

import argparse
import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from gradstep.recipes.settings import LossScale, Settings

# The modules of the `recipes` extra, and the names under which they are installed.
_EXTRA = {"matplotlib": "matplotlib", "PIL": "pillow", "sklearn": "scikit-learn", "tqdm": "tqdm"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and returns the exit status."""
    options = _parser().parse_args(argv)
    missing = [name for module, name in _EXTRA.items() if not importlib.util.find_spec(module)]
    if missing:
        return _fail(
            f"the recipes need {', '.join(missing)}: "
            'run pip install ".[recipes]" in a clone of gradstep'
        )
    settings = Settings(
        precision=options.precision,
        loss_scale=options.loss_scale,
        steps=options.steps,
        seed=options.seed,
        data=options.data,
    )
    try:
        from gradstep.recipes.loop import train_acgan

        train_acgan(settings, options.out)
    except KeyboardInterrupt:
        print("gradstep: interrupted", file=sys.stderr)
        return 130
    except (OSError, RuntimeError, ValueError) as error:
        return _fail(str(error))
    return 0


def _fail(message: str) -> int:
    print(f"gradstep: error: {message}", file=sys.stderr)
    return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gradstep: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gradstep", description="Train an example model with gradstep.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train a recipe: gradstep train acgan",
        description="Train a recipe, then write a grid of samples and a plot of the losses.",
    )
    train.add_argument("recipe", choices=["acgan"], help="acgan: a three-player conditional GAN")
    train.add_argument(
        "--precision",
        choices=["fp16", "bf16", "fp32"],
        default=Settings.precision,
        help="type of the weights, activations and gradients (default: %(default)s)",
    )
    train.add_argument(
        "--loss-scale",
        type=_loss_scale,
        default=Settings.loss_scale,
        metavar="{auto,dynamic,none,NUMBER}",
        help="auto is dynamic in fp16 and none otherwise (default: %(default)s)",
    )
    train.add_argument(
        "--steps",
        type=_steps,
        default=Settings.steps,
        metavar="N",
        help="batches to train on (default: %(default)s)",
    )
    train.add_argument(
        "--data",
        type=_path,
        metavar="PATH",
        help="a folder of MNIST-style IDX files, or one images file in it "
        "(default: scikit-learn's 8x8 digits)",
    )
    train.add_argument(
        "--out",
        type=_path,
        metavar="FOLDER",
        help="where the results go; earlier ones are never overwritten "
        "(default: the next of runs/acgan-1, runs/acgan-2, ...)",
    )
    train.add_argument(
        "--seed",
        type=_seed,
        default=Settings.seed,
        metavar="N",
        help="seed of the weights, batches and noise (default: %(default)s)",
    )
    return parser


def _loss_scale(text: str) -> LossScale:
    match text.lower():
        case "auto":
            return "auto"
        case "dynamic":
            return "dynamic"
        case "none":
            return None
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not auto, dynamic, none or a positive number"
        )
    return scale


def _steps(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 10**9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 10^9")
    return int(text)


def _seed(text: str) -> int:
    # torch's CPU generator keeps 32 bits, so larger seeds would repeat smaller ones.
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^32 - 1")
    return int(text)


def _path(text: str) -> Path:
    if not text:  # usually an unset shell variable, which Path would read as "."
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))  # shells leave the ~ in --out=~/x alone
