"""`gradstep train`. It loads a recipe only once the options are known to be good."""

import importlib.util
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from typing import Any

from gradstep.cli import values
from gradstep.recipes.settings import DEFAULT_EPSILON, PrivateSettings, Settings

HELP = "train a recipe: gradstep train acgan, or gradstep train private"
DESCRIPTION = "Train a recipe, then write its pictures and plots."

# The modules of the `recipes` extra, and the names under which they are installed.
_EXTRA = {"matplotlib": "matplotlib", "PIL": "pillow", "sklearn": "scikit-learn", "tqdm": "tqdm"}
_PRIVACY = {"cryptography": "cryptography", "dp_accounting": "dp-accounting", "scipy": "scipy"}


def add_options(parser: ArgumentParser) -> None:
    parser.argument_default = SUPPRESS  # each recipe's settings hold its own defaults
    parser.add_argument(
        "recipe",
        choices=["acgan", "private"],
        help="acgan: a three-player conditional GAN. private: a classifier trained by DP-SGD",
    )
    parser.add_argument(
        "--precision",
        choices=["fp16", "bf16", "fp32"],
        help="type of the weights, activations and gradients "
        f"(default: {Settings.precision} for acgan, {PrivateSettings.precision} for private)",
    )
    parser.add_argument(
        "--steps",
        type=values.count,
        metavar="N",
        help=f"steps to train for (default: {Settings.steps} for acgan, 40 epochs for private)",
    )
    parser.add_argument(
        "--data",
        type=values.path,
        metavar="PATH",
        help="a folder of MNIST-style IDX files, or one images file in it "
        "(default: scikit-learn's 8x8 digits)",
    )
    parser.add_argument(
        "--out",
        type=values.path,
        metavar="FOLDER",
        help="where the results go; earlier ones are never overwritten "
        "(default: the next of runs/RECIPE-1, runs/RECIPE-2, ...)",
    )
    parser.add_argument(
        "--seed",
        type=values.seed,
        metavar="N",
        help=f"acgan: seed of the weights, batches and noise (default: {Settings.seed}). "
        "private: makes the lots and noise repeat; it has no default, is never saved, and must be "
        "as secret and hard to guess as a key",
    )
    parser.add_argument_group("acgan only").add_argument(
        "--loss-scale",
        type=values.loss_scale,
        metavar="{auto,dynamic,none,NUMBER}",
        help=f"auto is dynamic in fp16 and none otherwise (default: {Settings.loss_scale})",
    )
    _add_private_options(parser)


def _add_private_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("private only")
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--epsilon",
        type=values.positive,
        help=f"the budget, from which the noise follows (default: {DEFAULT_EPSILON:g})",
    )
    either.add_argument(
        "--noise", type=values.positive, help="the noise's deviation, in units of the clip"
    )
    group.add_argument(
        "--delta", type=values.delta, help="(default: 1e-5, and less from 100,000 images on)"
    )
    group.add_argument(
        "--lot-size",
        type=values.count,
        metavar="N",
        help="images expected in a lot (default: a quarter of them, up to 2048)",
    )
    group.add_argument(
        "--clip",
        type=values.positive,
        help=f"bound on the norm of one image's gradient (default: {PrivateSettings.clip})",
    )
    group.add_argument(
        "--lr", type=values.positive, help="learning rate (default: as high as the noise allows)"
    )


def run(options: Namespace) -> None:
    given = {k: v for k, v in vars(options).items() if k not in ("command", "run", "recipe")}
    out = given.pop("out", None)
    if options.recipe == "private":
        seed = given.pop("seed", None)
        _check_options(given, PrivateSettings, "private")
        _check_installed(_EXTRA | _PRIVACY)
        from gradstep.recipes.private_loop import train_private

        train_private(PrivateSettings(**given), out, seed)
    else:
        _check_options(given, Settings, "acgan")
        # torch's CPU generator keeps 32 bits, so larger seeds would repeat smaller ones.
        if given.get("seed", 0) >= 2**32:
            raise ArgumentTypeError("argument --seed: acgan takes one from 0 to 2^32 - 1")
        _check_installed(_EXTRA)
        from gradstep.recipes.loop import train_acgan

        train_acgan(Settings(**given), out)


def _check_options(given: dict[str, Any], settings: type[Any], recipe: str) -> None:
    if foreign := sorted(given.keys() - {field.name for field in fields(settings)}):
        names = ", ".join(f"--{name.replace('_', '-')}" for name in foreign)
        raise ArgumentTypeError(f"the {recipe} recipe does not take {names}")


def _check_installed(packages: dict[str, str]) -> None:
    missing = [name for module, name in packages.items() if not importlib.util.find_spec(module)]
    if missing:
        raise ImportError(
            f"the recipes need {', '.join(missing)}: "
            'run pip install ".[recipes]" in a clone of gradstep'
        )
