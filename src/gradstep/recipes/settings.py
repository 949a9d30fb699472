"""What a run is asked to do. Apart from the recipes, so that `--help` need not load one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

LossScale = Literal["auto", "dynamic"] | float | None
Precision = Literal["fp16", "bf16", "fp32"]

DEFAULT_EPSILON = 3.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every recipe takes."""

    recipe: ClassVar[str]
    # What a resumed run may change. The images themselves are compared, and not their paths.
    free: ClassVar[frozenset[str]] = frozenset(
        {"data", "data_b", "device", "save_every", "steps", "summaries"}
    )
    secret: ClassVar[frozenset[str]] = frozenset()

    data: Path | None = None
    size: int | None = None
    precision: Precision = "fp32"
    device: str = "cpu"
    summaries: int | None = None  # steps between them
    save_every: float = 60  # seconds

    def written(self) -> dict[str, Any]:
        """As plain values, and without what is secret."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in self.secret}
        return {k: str(v.resolve()) if isinstance(v, Path) else v for k, v in values.items()}

    @classmethod
    def read(cls, written: Mapping[str, Any]) -> Self:
        """Enough of them to build the model again, which takes no data."""
        names = {f.name for f in fields(cls)} - cls.secret - cls.free
        return cls(**{name: written[name] for name in names})


@dataclass(frozen=True, kw_only=True)
class GenerativeSettings(Settings):
    steps: int = 1500
    seed: int = 0
    batch_size: int = 64  # for each process
    loss_scale: LossScale = "auto"


@dataclass(frozen=True, kw_only=True)
class ACGANSettings(GenerativeSettings):
    recipe = "acgan"

    precision: Precision = "fp16"


@dataclass(frozen=True, kw_only=True)
class SAGANSettings(GenerativeSettings):
    recipe = "sagan"

    steps: int = 3000
    updates: Literal["alternating", "simultaneous"] = "alternating"

    @property
    def simultaneous(self) -> bool:
        return self.updates == "simultaneous"


@dataclass(frozen=True, kw_only=True)
class GlowSettings(GenerativeSettings):
    recipe = "glow"

    optimizer: str = "adamax"
    lr: float = 1e-3
    polyak_epochs: float = 1
    depth: int = 8
    width: int = 64
    bits: int = 8
    conditional: bool = False
    weight_y: float = 0.01


@dataclass(frozen=True, kw_only=True)
class JointGlowSettings(GlowSettings):
    recipe = "joint-glow"

    depth: int = 4
    data_b: Path | None = None
    separate: bool = False
    code_loss_scale: float = 1
    mle_loss_scale: float = 1


@dataclass(frozen=True, kw_only=True)
class PrivateSettings(Settings):
    """What is left as None is chosen to suit the size of the data set."""

    recipe = "private"
    # The noise was chosen for the steps, and only its path tells which training set this is.
    free = Settings.free - {"steps", "data"}
    secret = frozenset({"seed"})

    steps: int | None = None
    seed: int | None = field(default=None, repr=False)
    epsilon: float | None = None
    noise: float | None = None
    delta: float | None = None
    lot_size: int | None = None
    clip: float = 0.1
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
class Request:
    """What `gradstep sample` is asked to draw. What is left empty is the recipe's own choice."""

    images: tuple[Path, ...] = ()
    classes: tuple[str, ...] = ()
    count: int | None = None
    temperature: float | None = None
