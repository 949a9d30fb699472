"""Every command's options, apart from the recipes so that `--help` need not import one.

The order of a recipe's fields is that of its settings.json.
"""

# `option` returns a `dataclasses.field`.
# ruff: noqa: RUF009

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from gradstep.recipes import options
from gradstep.recipes.options import LossScale, between, not_negative, option, path, positive

Precision = Literal["fp16", "bf16", "fp32"]

DEFAULT_EPSILON = 3.0
_NOISE = "the noise's deviation, in units of the clip"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every recipe takes."""

    recipe: ClassVar[str]
    # What a resumed run may change. The images themselves are compared, and not their paths.
    free: ClassVar[frozenset[str]] = frozenset(
        {"data", "data_b", "device", "save_every", "steps", "summaries"}
    )

    data: Path | None = option(
        None,
        path,
        "a folder of images or of IDX files, an IDX images file, or an .npz",
        unset="scikit-learn's 8x8 digits",
    )
    size: int | None = option(
        None,
        between(1, 256),
        "scale and crop the images to this side",
        unset="files up to 32, arrays as stored",
    )
    precision: Precision = option("fp32", None, "type of the weights, activations and gradients")
    device: str = option("cpu", str, "such as cuda")
    summaries: int | None = option(
        None,
        options.count,
        "write TensorBoard summaries, every N steps or every %(const)s",
        nargs="?",
        const=100,
        metavar="N",
    )
    save_every: float = option(60, not_negative, "between checkpoints", metavar="SECONDS")

    def written(self) -> dict[str, Any]:
        """As plain values, and without the secret ones, which `repr` hides too."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        return {k: str(v.resolve()) if isinstance(v, Path) else v for k, v in values.items()}

    @classmethod
    def read(cls, written: Mapping[str, Any]) -> Self:
        """Enough of them to build the model again, which takes no data."""
        names = {f.name for f in fields(cls) if f.repr} - cls.free
        return cls(**{name: written[name] for name in names})


@dataclass(frozen=True, kw_only=True)
class GenerativeSettings(Settings):
    steps: int = option(1500, options.count, "in all", unset="40 epochs")
    seed: int = option(
        0,
        options.unquoted_number,
        "of the weights, batches and noise. A private run's makes its lots and noise repeat, is "
        "never saved, and must be a random number from 2^64 up",
        unset="none",
    )
    batch_size: int = option(64, between(2, 65_536), "images a step, for each process")
    loss_scale: LossScale = option(
        "auto",
        options.scale,
        "auto is dynamic in fp16 and none otherwise",
        metavar="{auto,dynamic,none,NUMBER}",
    )

    def __post_init__(self) -> None:
        if self.seed >= 2**32:  # torch's CPU generator keeps 32 bits, so it would repeat another
            raise ValueError(f"argument --seed: {self.recipe} takes one from 0 to 2^32 - 1")


@dataclass(frozen=True, kw_only=True)
class ACGANSettings(GenerativeSettings):
    recipe = "acgan"

    precision: Precision = "fp16"


@dataclass(frozen=True, kw_only=True)
class SAGANSettings(GenerativeSettings):
    recipe = "sagan"

    steps: int = 3000
    updates: Literal["alternating", "simultaneous"] = option(
        "alternating", None, "step the players in turn, or from one forward pass"
    )

    @property
    def simultaneous(self) -> bool:
        return self.updates == "simultaneous"


@dataclass(frozen=True, kw_only=True)
class GlowSettings(GenerativeSettings):
    recipe = "glow"

    optimizer: Literal["adamax", "adam", "adam2", "adam2_old"] = option(
        "adamax", None, "Glow's rule of that name"
    )
    lr: float = option(1e-3, positive, "learning rate", unset="as high as the noise allows")
    polyak_epochs: float = option(1, positive, "that the average and the second moment remember")
    depth: int = option(8, between(1, 256), "steps of flow in each level")
    width: int = option(64, between(1, 4096), "channels of the coupling networks")
    bits: int = option(8, between(1, 8), "of each pixel that are modelled")
    conditional: bool = option(False, None, "condition on the class, and learn to name it")
    weight_y: float = option(0.01, not_negative, "of the class's loss")


@dataclass(frozen=True, kw_only=True)
class JointGlowSettings(GlowSettings):
    recipe = "joint-glow"

    depth: int = 4
    data_b: Path | None = option(
        None,
        path,
        "the folder of the partners of the images in --data, under the same names",
        unset="the folders A and B in --data, or else each image's edge map",
    )
    separate: bool = option(False, None, "train without the code loss", one_of="code")
    code_loss_scale: float = option(1, positive, "weight of the code loss", one_of="code")
    mle_loss_scale: float = option(1, positive, "weight of each flow's likelihood")


@dataclass(frozen=True, kw_only=True)
class PrivateSettings(Settings):
    """What is left as None is chosen to suit the size of the data set."""

    recipe = "private"
    # The noise was chosen for the steps, and a run that was moved knows its images by their path.
    free = Settings.free - {"steps", "data"}

    steps: int | None = None
    seed: int | None = field(default=None, repr=False)  # so it is never written
    epsilon: float | None = option(
        None,
        positive,
        "the privacy budget",
        unset=f"{DEFAULT_EPSILON:g}",
        one_of="dp",
    )
    noise: float | None = option(None, positive, _NOISE, one_of="dp")
    delta: float | None = option(
        None, options.below_one, "of the guarantee", unset="1e-5, and less from 100,000 images on"
    )
    lot_size: int | None = option(
        None, options.count, "images expected in a lot", unset="a quarter of them, up to 2048"
    )
    clip: float = option(0.1, positive, "bound on the norm of one image's gradient")
    lr: float | None = None

    def __post_init__(self) -> None:
        if self.seed is not None and self.seed < 2**64:
            raise ValueError(
                "a private run's --seed must be at least 2^64, because whoever guesses it can "
                "subtract the noise. Leave it out, or make one with: "
                'python -c "import secrets; print(secrets.randbits(128))"'
            )


RECIPES: dict[str, type[Settings]] = {
    kind.recipe: kind
    for kind in (ACGANSettings, SAGANSettings, GlowSettings, JointGlowSettings, PrivateSettings)
}


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Training on a parameter server. A run does not record these."""

    workers: int | None = option(None, between(1, 4096), "train on so many workers, through Ray")
    aggregate: int | None = option(
        None, between(1, 4096), "gradients in an update", unset="--workers", one_of="mode"
    )
    asynchronous: bool = option(False, None, "apply each gradient at once", one_of="mode")
    servers: int = option(1, between(1, 4096), "that share the weights")
    address: str | None = option(
        None,
        str,
        "the Ray cluster to join",
        unset="start one on this machine, and stop it again",
        metavar="HOST:PORT",
    )


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `gradstep sample` is asked to draw. What is left empty is the recipe's own choice."""

    images: Sequence[Path] = ()
    classes: Sequence[str] = option(
        (), options.name, "to draw", unset="the first 40", nargs="+", metavar="NAME"
    )
    count: int | None = option(
        None, between(1, 1024), "images of each class", unset="16, or 96 from a run without classes"
    )
    temperature: float | None = option(
        None, not_negative, "deviation of a flow's latents", unset="0.7 for glow, 0 for joint-glow"
    )
    seed: int = option(0, options.unquoted_number, "of the noise")
    device: str = option("cpu", str, "such as cuda")

    def __post_init__(self) -> None:
        if self.seed >= 2**32:
            raise ValueError("argument --seed: it must be from 0 to 2^32 - 1")


@dataclass(frozen=True, kw_only=True)
class EpsilonSettings:
    """What `gradstep epsilon` converts."""

    steps: int = option(MISSING, options.count, "lots drawn")
    noise: float | None = option(None, positive, _NOISE, one_of="dp")
    epsilon: float | None = option(None, positive, "the budget to find the noise for", one_of="dp")
    examples: int | None = option(None, between(1, 10**15), "in the data set")
    lot_size: float | None = option(None, options.expected_count, "examples expected in a lot")
    rate: float | None = option(
        None, options.up_to_one, "an example's chance to be in a lot, in place of those two"
    )
    delta: float = option(1e-5, options.below_one, "keep it below 1 / examples")
