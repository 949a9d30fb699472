"""Draws a short training run from a seed: a model, its players, their options and their batches.

Each loss is linear in the weights, so a batch simply lists the gradients that it will give. That
keeps the rounding of a forward pass out of the comparison, which can then be tight.
"""

import math
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

import torch
from support import HALVES, RULES
from torch import Tensor, nn

STEPS, STEPS_WITH_SPIKES = 6, 84  # a spike is told only after 64 finite gradients
EXAMPLES, LOT_SIZE = 7, 3  # of a private run, which now and then draws an empty lot
OVERWRITTEN = 3.0  # far from where any weight starts, so that no master rounds to it

# The matrices are nearly square, since only then are SOAP's bases unique.
LAYOUTS = {
    "plain": lambda new: new(6, 7),
    "scalar": lambda new: new(()),
    "empty": lambda new: new(0, 3),
    "transposed": lambda new: new(4, 5).T,
    "channels_last": lambda new: new(2, 4, 2, 3).permute(0, 3, 1, 2),
    "unaligned": lambda new: new(40)[3:],
    "gaps": lambda new: new(3, 8)[:, ::2],
    "chunks": lambda new: new(16_421),
}
DTYPES = [torch.float32, *HALVES, torch.float64]
# The rules that differ most come first, since some tests draw only a few runs.
FIRST = ["MuonAdamW", "SOAP", "AdamW", "Adafactor", "GlowAdam2", "LAMB", "Muon"]
FIRST += ["ScheduleFreeAdamW", "SGD", "NAdam", "SparseAdam", "RMSprop"]
ORDER = FIRST + [rule for rule in RULES if rule not in FIRST]
# A dictionary stands for a `gs.DynamicScale`. These move, and meet their bounds, within STEPS.
DYNAMIC_SCALES = [
    dict(init_scale=2.0**15, growth_interval=2),
    dict(init_scale=8, growth_interval=1, growth_factor=3, ceiling=32, floor=6),
    dict(init_scale=64, growth_interval=3, backoff_factor=0.75, backoff_interval=2),
]


def falling_rate(updates):
    return 0.04 / (1 + updates)


def rising_decay(updates):
    return (1 + updates) / (3 + updates)


class Batch(NamedTuple):
    gradients: dict[str, Tensor]  # of the weights that the loss reaches, whoever owns them
    weight: float = 1
    count: bool = True


@dataclass
class Player:
    rule: str
    settings: dict[str, Any]
    groups: list[tuple[list[str], Any]]  # names, and their rate
    clip_norm: float | None
    average: Any
    loss_scale: Any
    skip_spikes: float | None = None

    @property
    def names(self):
        return [name for names, _ in self.groups for name in names]


@dataclass
class Scenario:
    seed: str
    replicas: int
    privacy: dict[str, Any] | None
    way: str  # to step: "step", "minimize", "apply" or "grad"
    dtypes: dict[str, torch.dtype]  # of each weight, whose name is its layout
    frozen: set[str]
    players: list[Player] = field(default_factory=list)
    steps: int = STEPS
    save_at: int = 0  # the step before which the run is saved, and loaded into new objects
    saves_in_window: bool = False  # whether that waits until some of the step's gradients are kept
    overwrite_at: int | None = None  # the step before which the first weight is set from outside

    def random(self, *purpose):
        """Each part has its own stream, so every process draws it alike, in any order."""
        return Random(repr((self.seed, *purpose)))

    def model(self):
        weights = {}
        for name, dtype in self.dtypes.items():
            weight = LAYOUTS[name](lambda *shape, dtype=dtype: torch.zeros(*shape, dtype=dtype))
            weight.copy_(_tiled(weight.shape, self.random("weight", name), -1, 1))
            weights[name] = nn.Parameter(weight, requires_grad=name not in self.frozen)
        return Model(weights)

    def batches(self, step, player, replica=0):
        """A player's micro-batches on one replica, the first of which counts its examples."""
        random = self.random("batches", step, player, replica)
        sizes = [1] if self.way == "grad" else [1, 1, 2, 3] + [0] * (replica > 0)
        # All players start with the same weight, so that `gs.minimize` can take them together.
        weight = 1 if self.way == "grad" else self.random("first", step, replica).randint(1, 7)
        batches, count = [], True
        for i in range(random.choice(sizes)):
            if i:
                weight, count = random.choice([0, 1, 2, 3, 7]), random.random() < 0.8
            own = random.choice([n for n in self.players[player].names if n not in self.frozen])
            names = [name for name in self.dtypes if name == own or random.random() < 0.7]
            spoilt = weight == 0 or random.random() < 0.1 / self.replicas
            gradients = self._gradients(names, random, (step, player), spoilt)
            batches.append(Batch(gradients, weight, count))
        return batches

    def example(self, step, player, index):
        """The gradients of one example of a private run, which their weights' dtypes can hold."""
        random = self.random("example", step, player, index)
        gradients = self._gradients(self.dtypes, random, (step, player), random.random() < 0.1)
        return {name: gradient.to(self.dtypes[name]) for name, gradient in gradients.items()}

    def _gradients(self, names, random, window, spoilt):
        size, gradients = random.choice([1, 1 / 32]), {}
        for name in names:
            shape = LAYOUTS[name](torch.empty).shape
            # Terms of one window agree in sign. Where they cancelled, Adam would magnify rounding.
            signs = _tiled(shape, self.random("signs", window, name), -1, 1).sign()
            gradient = size * signs * _tiled(shape, random, 0.25, 1.25)
            gradients[name] = gradient.to(torch.promote_types(self.dtypes[name], torch.float32))
        if spoilt and (victim := random.choice([*gradients.values()])).numel():
            fault = random.choice([math.inf, -math.inf, math.nan])
            victim.view(-1)[random.randrange(victim.numel())] = fault
        return gradients


class Model(nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name, weight in weights.items():
            self.register_parameter(name, weight)

    def forward(self, gradients):
        """One loss for each row of `gradients`, which has that row for its gradient."""
        terms = (getattr(self, name).to(rows.dtype) * rows for name, rows in gradients.items())
        return sum(term.unsqueeze(1).flatten(1).double().sum(1) for term in terms)

    def loss(self, gradients):
        return self({name: gradient.unsqueeze(0) for name, gradient in gradients.items()}).sum()


def draw(seed, label="", *, replicas=1, private=False, overlap=True, ways=None):
    """Consecutive seeds go through all rules. Each `label` gives other draws for the same seeds."""
    random = Random(f"{label} {seed}")
    names = ["plain", *random.sample([*LAYOUTS][1:], 4)]
    dtypes = random.sample(DTYPES, random.choice([1, 1, 2, 3]))
    privacy = dict(clip=random.choice([0.1, 2]), per_tensor=random.random() < 0.3, seed=seed)
    ways = ways or (["step"] if private else ["step", "step", "minimize", "apply", "grad"])
    scenario = Scenario(
        seed=f"{label} {seed}",
        replicas=replicas,
        privacy=privacy if private else None,
        way=random.choice(ways),
        dtypes={name: random.choice(dtypes) for name in names},
        frozen=set(names[4:] if random.random() < 0.3 else ()),
        save_at=random.randrange(STEPS),
        overwrite_at=random.choice([None, random.randrange(STEPS)]),
    )
    if replicas == 1 and not private and scenario.way != "grad":
        scenario.saves_in_window = random.random() < 0.4
    shares = [[names], [names[:2], names[2:]]]
    if overlap:
        shares += [[names[:4], names[2:] + names[:1]], [names[:2], names[2:], names]]
    rules = [rule for rule in ORDER if not (private and rule == "GlowAdam2")]
    for i, share in enumerate(random.choice([[names], *shares])):
        rule = random.choice(rules) if i else rules[seed % len(rules)]
        scenario.players.append(_draw_player(random, scenario, rule, share))
    return scenario


def with_spikes(scenario):
    """The same, long enough for the first player to skip its larger gradients after the resume."""
    scenario.steps, scenario.players = STEPS_WITH_SPIKES, scenario.players[:1]
    scenario.save_at += STEPS_WITH_SPIKES - 2 * STEPS
    scenario.players[0].skip_spikes = 0.5
    return scenario


def _draw_player(random, scenario, rule, names):
    if rule == "Muon":  # which takes only matrices
        matrices = [name for name in names if LAYOUTS[name](torch.empty).ndim > 1]
        rule, names = (rule, matrices) if {*matrices} - scenario.frozen else ("MuonAdamW", names)
    settings = random.choice([RULES[rule], RULES[rule], {}])
    if rule == "Adafactor":  # whose default depends on each weight's dtype
        settings = settings | {"eps": RULES[rule]["eps"]}
    if rule == "GlowAdam2":
        settings = settings | {"scale_beta2": random.random() < 0.5}
    parts = random.choice([[names], [names[:1], names[1:]]])
    scales = ["auto", None]
    if scenario.privacy:
        scales += [4, 1024]
    elif scenario.way != "grad":
        scales += [96, *DYNAMIC_SCALES]
    return Player(
        rule,
        settings,
        groups=[(part, random.choice([0.01, 0.03, falling_rate])) for part in parts if part],
        clip_norm=random.choice([None, 0.1, 2]),
        average=random.choice([None, 0.75, rising_decay]),
        loss_scale=random.choice(scales),
    )


def _tiled(shape, random, low, high):
    """Few distinct values, so that no element of a large tensor lands on a tie by chance."""
    tile = torch.tensor([random.uniform(low, high) for _ in range(37)], dtype=torch.float64)
    return tile[torch.arange(shape.numel()) % len(tile)].reshape(shape)
