"""The options that every optimizer takes, for type checkers and for `help`.

Their defaults and their descriptions are written once, in `gs.Optimizer`.
"""

import inspect
import re
import textwrap
from functools import cache
from typing import TypedDict, TypeVar

from gradstep.aliases import Schedule
from gradstep.distributed import AllReduce, ParameterServer, Towers
from gradstep.integrations.tensorboard import TensorBoard
from gradstep.optim.optimizer import Optimizer
from gradstep.privacy import Privacy
from gradstep.step.loss_scale import LossScale

Class = TypeVar("Class", bound=type[Optimizer])


# Some classes take `foreach` or `capturable` by position, and a name can stand only once.
class OptionsButForeachAndCapturable(TypedDict, total=False):
    clip_norm: float | None
    loss_scale: LossScale
    average: float | Schedule | None
    skip_spikes: float | None
    compact: bool
    summaries: TensorBoard | None
    privacy: Privacy | None
    replicas: AllReduce | Towers | ParameterServer | None
    backend: str
    max_skips: int
    fused: bool | None
    differentiable: bool


class OptionsButForeach(OptionsButForeachAndCapturable, total=False):
    capturable: bool


class Options(OptionsButForeach, total=False):
    """The keyword options of `gs.Optimizer`, for a subclass's `**options: Unpack[gs.Options]`."""

    foreach: bool | None


# What an argument means, unless a class's own docstring says otherwise.
_USUAL = {
    "lr": "The learning rate, or a function of the number of updates, as in `gs.schedules`.",
    "betas": "The decay rates of the running means of the gradient and of its square.",
    "eps": "Added to the denominator, to keep it away from zero.",
    "weight_decay": "Decoupled weight decay: each update shrinks a weight by `lr` times this.",
    "decoupled_weight_decay": "Whether `weight_decay` shrinks the weights directly, as in AdamW.",
    "maximize": "Whether to maximize the loss, and not to minimize it.",
}
_SHARED = [
    x.replace(annotation=Options.__annotations__[x.name])
    for x in inspect.signature(Optimizer).parameters.values()
    if x.kind is x.KEYWORD_ONLY
]
_ARGUMENTS = re.compile(r"^Args:\n((?: .*\n?)+)\n*", re.MULTILINE)


def shows_options(kind: Class) -> Class:
    """Spells out the `**options` in a class's signature, and every argument in its docstring."""
    signature = inspect.signature(kind.__init__)
    # An inherited constructor has been spelt out already.
    own = [x for x in signature.parameters.values() if x.name != "options" and x not in _SHARED]
    shared = [x for x in _SHARED if x.name not in {each.name for each in own}]
    vars(kind.__init__)["__signature__"] = signature.replace(parameters=[*own, *shared])
    if kind.__doc__:  # `python -OO` drops it
        text = inspect.cleandoc(kind.__doc__)
        meanings = _USUAL
        for base in reversed(kind.__mro__[: kind.__mro__.index(Optimizer) + 1]):
            meanings = meanings | _meanings(base.__doc__ or "")
        about, _, example = _ARGUMENTS.sub("", text).partition("Example:")
        arguments = _section("Args", own[1:], meanings), _section("Keyword Args", shared, meanings)
        kind.__doc__ = "\n\n".join([about.rstrip(), *arguments, f"Example:{example}"])
    return kind


@cache
def _meanings(docstring: str) -> dict[str, str]:
    section = textwrap.dedent("".join(_ARGUMENTS.findall(inspect.cleandoc(docstring))))
    entries = re.findall(r"^(\w+): (.*(?:\n .*)*)", section, re.MULTILINE)
    return {name: " ".join(meaning.split()) for name, meaning in entries}


def _section(title: str, parameters: list[inspect.Parameter], meanings: dict[str, str]) -> str:
    return "\n".join([f"{title}:", *(_entry(x.name, meanings[x.name]) for x in parameters)])


@cache
def _entry(name: str, meaning: str) -> str:
    return textwrap.fill(
        f"{name}: {meaning}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8
    )
