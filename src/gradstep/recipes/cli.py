"""The `gradstep` command. It imports a recipe only once the options are known to be good."""

import importlib.util
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from gradstep.privacy import epsilon_for_noise, noise_for_budget
from gradstep.recipes import terminal
from gradstep.recipes.options import add_options, flag, path
from gradstep.recipes.rounding import round_up
from gradstep.recipes.settings import RECIPES, EpsilonSettings, Request, ServerSettings

_EXTRAS = {
    "recipes": ["filelock", "matplotlib", "PIL", "sklearn", "tqdm"],
    "privacy": ["cryptography", "dp_accounting", "scipy"],
    "ray": ["ray"],
    "tensorboard": ["tensorboard"],
}
_PACKAGES = {"PIL": "pillow", "sklearn": "scikit-learn", "dp_accounting": "dp-accounting"}
# Options that mean nothing without another.
_NEEDS = {"data_b": "data", "weight_y": "conditional"} | {
    each.name: "workers" for each in fields(ServerSettings)
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and returns the exit status."""
    given = vars(_parser().parse_args(argv))
    run, parser = given.pop("chosen")
    del given["command"]
    with terminal.dispensable_output() if run is train else nullcontext():
        return _status(run, given, parser)


def _status(run: Callable[..., None], given: dict[str, Any], parser: ArgumentParser) -> int:
    try:
        run(**given)
    except ArgumentTypeError as error:
        parser.error(str(error))
    except KeyboardInterrupt as interrupt:
        print("gradstep: interrupted", *interrupt.args, sep=": ", file=sys.stderr)
        return 130
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"gradstep: error: {terminal.escaped(str(error))}", file=sys.stderr)
        return 1
    return 0


def train(recipe: str, out: Path | None, **given: Any) -> None:
    """Train a recipe, or resume a run of the same command that was cut short."""
    servers = [each.name for each in fields(ServerSettings) if each.name in given]
    known = [*servers, *(each.name for each in fields(RECIPES[recipe]))]
    if foreign := ", ".join(map(flag, sorted(given.keys() - known))):
        raise ArgumentTypeError(f"the {recipe} recipe does not take {foreign}")
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise ArgumentTypeError(f"{flag(name)} needs {flag(needed)}")
    if servers and recipe == "private":
        raise ArgumentTypeError("the private recipe cannot use --workers: run it under torchrun")
    if servers and "RANK" in os.environ:
        raise ArgumentTypeError("--workers starts its own processes, so run it without torchrun")
    cluster = {name: given.pop(name) for name in servers}
    settings = _checked(RECIPES[recipe], given)

    _require(privacy=recipe == "private", tensorboard=settings.summaries, ray=cluster)
    from gradstep.recipes.trainer import loop, parameter_server

    with parameter_server.launch(**cluster) if cluster else nullcontext() as group:
        loop.train(settings, out, group)


def sample(run: Path, out: Path | None, **given: Any) -> None:
    """Draw a grid of images from a run's last checkpoint, or translate yours with joint-glow."""
    request = _checked(Request, given)
    _require()
    from gradstep.recipes.trainer import sampling

    sampling.sample(run, request, out)


def epsilon(**given: Any) -> None:
    """Convert between the noise of DP-SGD and its epsilon."""
    asked = EpsilonSettings(**given)
    match asked.rate, asked.examples, asked.lot_size:
        case float(rate), None, None:
            pass
        case None, int(examples), float(lot_size):
            if (rate := lot_size / examples) > 1:
                raise ArgumentTypeError("--lot-size is more than --examples")
        case _:
            raise ArgumentTypeError("give either --examples and --lot-size, or --rate")
    if asked.noise is not None:
        spent = epsilon_for_noise(asked.noise, asked.delta, asked.steps, rate)
        print(f"epsilon {round_up(spent)} at delta {asked.delta}")
    elif asked.epsilon is not None:
        noise = noise_for_budget(asked.epsilon, asked.delta, asked.steps, rate)
        print(f"noise {round_up(noise)} for epsilon {asked.epsilon} at delta {asked.delta}")
    else:
        raise ArgumentTypeError("one of the arguments --noise --epsilon is required")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if re.search("unrecognized arguments|ambiguous option|invalid choice", message):
            # After a mistyped --seed, the stray number is a secret.
            message = re.sub(r"\b\d+\b", "N", message)
        self.exit(2, f"gradstep: error: {terminal.escaped(message)} (see {self.prog} --help)\n")


def _parser() -> ArgumentParser:
    top = _Parser(prog="gradstep", description="Train and sample recipes, or plan a private run.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(run: Any) -> ArgumentParser:
        parser = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        parser.set_defaults(chosen=(run, parser))
        return parser

    parser = command(train)
    parser.add_argument(
        "recipe",
        choices=RECIPES,
        help="acgan and sagan are conditional GANs, glow is a flow, joint-glow is two flows that "
        "translate images, and private is a classifier trained by DP-SGD",
    )
    parser.add_argument(
        "--out",
        type=path,
        help="the folder for the checkpoint, pictures and plots (default: an unfinished run of "
        "this command under runs/, or else the next of runs/RECIPE-1, runs/RECIPE-2, ...)",
    )
    add_options(parser, RECIPES)
    add_options(parser, {"parameter servers, for all but private": ServerSettings})

    parser = command(sample)
    add = parser.add_argument
    add("run", type=path, metavar="RUN", help="the --out of gradstep train")
    add("images", type=path, nargs="*", default=[], metavar="IMAGE", help="or folder, to translate")
    add("--out", type=path, help="a new .png (default: the next of RUN/samples-1.png, ...)")
    add_options(parser, {"": Request})

    parser = command(epsilon)
    parser.epilog = (
        "It counts one release from each Poisson lot, and neighbours that differ by adding or "
        "removing one example. The result is rounded up."
    )
    add_options(parser, {"": EpsilonSettings})
    return top


def _checked(kind: type, given: dict[str, Any]) -> Any:
    try:
        return kind(**given)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _require(**wanted: object) -> None:
    """Names all that is missing of the `recipes` extra and the wanted ones, and imports none."""
    missing = {
        _PACKAGES.get(module, module): extra
        for extra in ["recipes", *filter(wanted.get, wanted)]
        for module in _EXTRAS[extra]
        if not importlib.util.find_spec(module)
    }
    if missing:
        extras = ",".join(dict.fromkeys(missing.values()))
        raise ImportError(
            f'this needs {", ".join(missing)}: run pip install ".[{extras}]" in a clone of gradstep'
        )
