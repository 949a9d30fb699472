"""`gradstep epsilon`: from noise to epsilon and back."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from gradstep.cli import values
from gradstep.privacy import epsilon_for_noise, noise_for_budget
from gradstep.recipes.rounding import round_up

HELP = "the epsilon that a noise gives, or the noise that an epsilon needs"
DESCRIPTION = (
    "Convert between the noise of DP-SGD and its epsilon, for one release from each Poisson lot, "
    "and neighbours that differ by adding or removing one example. The result is rounded up."
)


def add_options(parser: ArgumentParser) -> None:
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument(
        "--noise", type=values.positive, help="the noise's deviation, in units of the clip"
    )
    given.add_argument("--epsilon", type=values.positive, help="the budget to find the noise for")
    parser.add_argument("--examples", type=values.examples, metavar="N", help="in the data set")
    parser.add_argument(
        "--lot-size", type=values.positive, metavar="N", help="examples expected in a lot"
    )
    parser.add_argument(
        "--rate",
        type=values.rate,
        help="an example's chance to be in a lot, in place of --examples and --lot-size",
    )
    parser.add_argument("--steps", type=values.count, required=True, metavar="N", help="lots drawn")
    parser.add_argument(
        "--delta",
        type=values.delta,
        default=1e-5,
        help="keep it below 1 / examples (default: %(default)s)",
    )


def run(options: Namespace) -> None:
    delta, steps, rate = options.delta, options.steps, _rate(options)
    if options.noise is not None:
        epsilon = epsilon_for_noise(options.noise, delta, steps, rate)
        print(f"epsilon {round_up(epsilon)} at delta {delta}")
    else:
        noise = noise_for_budget(options.epsilon, delta, steps, rate)
        print(f"noise {round_up(noise)} for epsilon {options.epsilon} at delta {delta}")


def _rate(options: Namespace) -> float:
    match options.rate, options.examples, options.lot_size:
        case float(rate), None, None:
            return rate
        case None, int(examples), float(lot_size):
            if lot_size > examples:
                raise ArgumentTypeError("--lot-size is more than --examples")
            return lot_size / examples
    raise ArgumentTypeError("give either --examples and --lot-size, or --rate")
