"""What the loop asks of a recipe."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes.data import Images, Layout
from gradstep.recipes.pictures import Row
from gradstep.recipes.run.checkpoint import Figures, History
from gradstep.recipes.run.team import Team
from gradstep.recipes.settings import Request, Settings

S = TypeVar("S", bound=Settings)
M = TypeVar("M", bound=nn.Module)

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class Task(ABC, Generic[S, M]):
    """The constructor reads the data and builds the model. It writes and sends nothing."""

    steps: int
    seed: int  # of torch's generator. It is no secret, since the first weights give it away.
    stops: Collection[int] = ()  # the steps after which the run is evaluated and saved
    optimizers: dict[str, gs.Optimizer]  # the loop sets them, once the weights are final

    def __init__(self, settings: S, team: Team) -> None:
        self.settings, self.team = settings, team
        self.device = open_device(settings.device)
        self.images = self.read_data()
        self.layout = Layout(self.images.shape, self.images.names)
        torch.manual_seed(self.seed)
        self.model = self.make_model(settings, self.layout, self.device)

    # A recipe's own part

    @abstractmethod
    def read_data(self) -> Images:
        """The training set."""

    @staticmethod
    @abstractmethod
    def build(settings: S, layout: Layout) -> M: ...

    def initialise(self) -> None:
        """Sets weights from the data, before a new run's first step. All workers call it."""

    @abstractmethod
    def make_optimizers(
        self, replicas: Any, summaries: gs.TensorBoard | None
    ) -> dict[str, gs.Optimizer]: ...

    @abstractmethod
    def step(self, number: int) -> Figures:
        """One iteration on this worker's part of the data. Its figures are shown at once."""

    def evaluate(self) -> Figures:
        """On the held-out images."""
        return {}

    @abstractmethod
    def pictures(
        self, curves: Mapping[str, Sequence[float]], evaluations: Mapping[int, Figures]
    ) -> dict[str, bytes]:
        """By file name."""

    @classmethod
    @abstractmethod
    def sample(cls, model: M, layout: Layout, request: Request) -> list[Row]: ...

    @abstractmethod
    def describe(self) -> str:
        """What is printed before the training."""

    @abstractmethod
    def status(self, history: History) -> str:
        """What the progress bar says until the next step ends."""

    @abstractmethod
    def outcome(self, results: Figures) -> str:
        """What is printed after the training."""

    def written(self) -> dict[str, Any]:
        """The settings as the run's folder keeps them, and as a resumed run must repeat them."""
        return {"recipe": self.settings.recipe, **self.settings.written()}

    # The same for all

    @classmethod
    def make_model(cls, settings: S, layout: Layout, device: torch.device) -> M:
        return cls.build(settings, layout).to(device, DTYPES[settings.precision])

    def take_turn(self, step: int) -> Figures:
        self.reseed(turn := self.team.turn(step))
        return self.step(turn)

    def reseed(self, turn: int) -> None:
        """Each worker's noise at each turn follows from the seed, so none need be saved."""
        entropy = self.seed, turn, self.team.rank
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def load_optimizers(self, states: Mapping[str, dict[str, Any]]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(states[name])

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model holds its average, and nothing that it does can change the run."""
        with torch.no_grad(), ExitStack() as stack:
            for optimizer in self._averaging():
                stack.enter_context(optimizer.averaged())
            stack.callback(self.model.train)
            self.model.eval()
            yield

    def average(self) -> dict[str, Tensor] | None:
        if not self._averaging():
            return None
        with self.evaluating():
            return {name: value.clone() for name, value in self.model.state_dict().items()}

    def _averaging(self) -> list[gs.Optimizer]:
        return [
            optimizer for optimizer in self.optimizers.values() if optimizer.average is not None
        ]


def open_device(name: str) -> torch.device:
    """Under torchrun, plain "cuda" is the GPU of this process's local rank."""
    try:
        device = torch.device(name)
        if device.type == "cuda":
            if device.index is None:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.zeros((), device=device)
            torch.cuda.set_device(device)
        torch.zeros((), device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"--device {name} cannot be used: {reason}") from error
    return device
