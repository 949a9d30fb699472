"""`gradstep sample`: images from a run, finished or not."""

import unicodedata
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from gradstep.cli import needs, values
from gradstep.recipes.settings import Request, Settings

HELP = "draw images from a run, or translate yours with a joint-glow run"
DESCRIPTION = "Draw a grid of images from a run's last checkpoint."


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=values.path, metavar="RUN", help="the --out of gradstep train")
    add(
        "images",
        type=values.path,
        nargs="*",
        default=[],
        metavar="IMAGE",
        help="for joint-glow, the files or folders to translate from A to B",
    )
    add(
        "--out",
        type=values.path,
        metavar="FILE",
        help="a new .png (default: the next of RUN/samples-1.png, RUN/samples-2.png, ...)",
    )
    add(
        "--count",
        type=values.between(1, 1024),
        metavar="N",
        help="images of each class (default: 16, or 96 from a run without classes)",
    )
    add("--classes", nargs="+", default=[], metavar="NAME", help="(default: the first 40)")
    add(
        "--temperature",
        type=values.not_negative,
        help="the deviation of a flow's latents (default: 0.7 for glow, 0 for joint-glow)",
    )
    add("--seed", type=values.seed, default=0, metavar="N", help="(default: %(default)s)")
    add("--device", default=Settings.device, help="(default: %(default)s)")


def run(options: Namespace) -> None:
    if options.seed >= values.TORCH_SEEDS:
        raise ArgumentTypeError("argument --seed: it must be from 0 to 2^32 - 1")
    needs.check()
    from gradstep.recipes.run.sampling import sample

    request = Request(
        images=tuple(options.images),
        classes=tuple(unicodedata.normalize("NFC", name) for name in options.classes),
        count=options.count,
        temperature=options.temperature,
    )
    sample(options.folder, request, options.out, options.seed, options.device)
