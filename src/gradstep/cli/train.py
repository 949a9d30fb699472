"""`gradstep train`. It loads a recipe only once the options are known to be good."""

import os
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from contextlib import nullcontext
from dataclasses import fields

from gradstep.cli import needs, values
from gradstep.recipes.settings import (
    DEFAULT_EPSILON,
    RECIPES,
    GenerativeSettings,
    PrivateSettings,
)

HELP = f"train a recipe: {', '.join(RECIPES)}"
DESCRIPTION = (
    "Train a recipe, and write its checkpoint, pictures and plots. "
    "The same command resumes a run that was cut short."
)
_OF_SERVERS = "workers", "aggregate", "asynchronous", "servers", "address"


def add_options(parser: ArgumentParser) -> None:
    parser.argument_default = SUPPRESS  # each recipe's settings hold its own defaults
    parser.add_argument(
        "recipe",
        choices=RECIPES,
        help="acgan and sagan are conditional GANs, glow is a flow, joint-glow is two flows that "
        "translate images, and private is a classifier trained by DP-SGD",
    )
    _add_shared(parser)
    _add_generative(parser)
    _add_glow(parser)
    _add_joint_glow(parser)
    _add_private(parser)
    _add_servers(parser)


def run(options: Namespace) -> None:
    given = {k: v for k, v in vars(options).items() if k not in ("command", "run", "recipe", "out")}
    kind = RECIPES[options.recipe]
    servers = {name: given.pop(name) for name in _OF_SERVERS if name in given}
    _check_servers(servers, kind)
    if foreign := sorted(given.keys() - {field.name for field in fields(kind)}):
        names = ", ".join(f"--{name.replace('_', '-')}" for name in foreign)
        raise ArgumentTypeError(f"the {kind.recipe} recipe does not take {names}")
    if "data_b" in given and "data" not in given:
        raise ArgumentTypeError("--data-b needs --data, the folder of its partners")
    if "weight_y" in given and "conditional" not in given:
        raise ArgumentTypeError("--weight-y needs --conditional")
    try:
        settings = kind(**given)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    if isinstance(settings, GenerativeSettings) and settings.seed >= values.TORCH_SEEDS:
        raise ArgumentTypeError(f"argument --seed: {kind.recipe} takes one from 0 to 2^32 - 1")

    wanted = {"privacy": kind is PrivateSettings, "tensorboard": settings.summaries, "ray": servers}
    needs.check(*(extra for extra, needed in wanted.items() if needed))
    from gradstep.recipes.run.loop import train
    from gradstep.recipes.run.workers import hire

    with hire(**servers) if servers else nullcontext() as team:
        train(settings, getattr(options, "out", None), team)


def _check_servers(servers: dict[str, object], kind: type) -> None:
    if servers and "workers" not in servers:
        raise ArgumentTypeError(f"--{next(iter(servers))} needs --workers")
    if servers and kind is PrivateSettings:
        raise ArgumentTypeError("the private recipe cannot use --workers: run it under torchrun")
    if servers and "RANK" in os.environ:
        raise ArgumentTypeError("--workers starts its own processes, so run it without torchrun")


def _default(name: str, otherwise: str = "") -> str:
    """Says what the settings hold, for each recipe where they differ. `otherwise` explains None."""
    users: dict[object, list[str]] = {}
    for recipe, kind in RECIPES.items():
        if hasattr(kind, name):
            value = getattr(kind, name)
            users.setdefault(otherwise if value is None else value, []).append(recipe)
    if len(users) == 1:
        return f"(default: {next(iter(users))})"
    cases = (f"{value} for {', '.join(recipes)}" for value, recipes in users.items())
    return f"(default: {'; '.join(cases)})"


def _add_shared(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        type=values.path,
        metavar="PATH",
        help="a folder of images or of IDX files, an IDX images file, or an .npz "
        "(default: scikit-learn's 8x8 digits)",
    )
    add(
        "--size",
        type=values.between(1, 256),
        metavar="N",
        help="scale and crop the images to NxN (default: files up to 32, arrays as stored)",
    )
    add(
        "--out",
        type=values.path,
        metavar="FOLDER",
        help="the run's folder (default: an unfinished run of this command under runs/, "
        "or else the next of runs/RECIPE-1, runs/RECIPE-2, ...)",
    )
    add("--steps", type=values.count, metavar="N", help=f"in all {_default('steps', '40 epochs')}")
    add(
        "--precision",
        choices=["fp16", "bf16", "fp32"],
        help=f"type of the weights, activations and gradients {_default('precision')}",
    )
    add("--device", help=f"such as cuda {_default('device')}")
    add(
        "--seed",
        type=values.seed,
        metavar="N",
        help=f"of the weights, batches and noise {_default('seed', 'none')}. A private run's "
        "makes its lots and noise repeat, is never saved, and must be a random number from 2^64 up",
    )
    add(
        "--summaries",
        type=values.count,
        nargs="?",
        const=100,
        metavar="N",
        help="write TensorBoard summaries, every N steps or every %(const)s",
    )
    add(
        "--save-every",
        type=values.not_negative,
        metavar="SECONDS",
        help=f"between checkpoints {_default('save_every')}",
    )


def _add_generative(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("all but private").add_argument
    add(
        "--batch-size",
        type=values.between(2, 65_536),
        metavar="N",
        help=f"images a step, for each process {_default('batch_size')}",
    )
    add(
        "--loss-scale",
        type=values.loss_scale,
        metavar="{auto,dynamic,none,NUMBER}",
        help=f"auto is dynamic in fp16 and none otherwise {_default('loss_scale')}",
    )
    parser.add_argument_group("sagan").add_argument(
        "--updates",
        choices=["alternating", "simultaneous"],
        help=f"step the players in turn, or from one forward pass {_default('updates')}",
    )
    parser.add_argument_group("glow, joint-glow and private").add_argument(
        "--lr",
        type=values.positive,
        help=f"learning rate {_default('lr', 'as high as the noise allows')}",
    )


def _add_glow(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("glow and joint-glow").add_argument
    add(
        "--optimizer",
        choices=["adamax", "adam", "adam2", "adam2_old"],
        help=f"Glow's rule of that name {_default('optimizer')}",
    )
    add(
        "--polyak-epochs",
        type=values.positive,
        metavar="N",
        help=f"that the average and the second moment remember {_default('polyak_epochs')}",
    )
    for name, most, meaning in (
        ("depth", 256, "steps of flow in each level"),
        ("width", 4096, "channels of the coupling networks"),
        ("bits", 8, "of each pixel that are modelled"),
    ):
        add(
            f"--{name}",
            type=values.between(1, most),
            metavar="N",
            help=f"{meaning} {_default(name)}",
        )
    add("--conditional", action="store_true", help="condition on the class, and learn to name it")
    add("--weight-y", type=values.not_negative, help=f"of the class's loss {_default('weight_y')}")


def _add_joint_glow(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("joint-glow")
    group.add_argument(
        "--data-b",
        type=values.path,
        metavar="FOLDER",
        help="the partners of the images in --data, under the same names "
        "(default: the folders A and B in --data, or else each image's edge map)",
    )
    either = group.add_mutually_exclusive_group()
    either.add_argument("--separate", action="store_true", help="train without the code loss")
    either.add_argument("--code-loss-scale", type=values.positive, help=_default("code_loss_scale"))
    group.add_argument("--mle-loss-scale", type=values.positive, help=_default("mle_loss_scale"))


def _add_private(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("private")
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
        help=f"bound on the norm of one image's gradient {_default('clip')}",
    )


def _add_servers(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("parameter servers, for all but private")
    count = values.between(1, 4096)
    group.add_argument("--workers", type=count, metavar="M", help="train on M workers, through Ray")
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--aggregate", type=count, metavar="R", help="gradients in an update (default: M)"
    )
    either.add_argument("--asynchronous", action="store_true", help="apply each gradient at once")
    group.add_argument("--servers", type=count, metavar="N", help="(default: 1)")
    group.add_argument(
        "--address",
        metavar="HOST:PORT",
        help="the Ray cluster to join (default: start one on this machine, and stop it again)",
    )
