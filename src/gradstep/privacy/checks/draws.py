"""Holds random numbers constant, so that an example meets the same ones in any batch.

Seeding would not do: the numbers that an example gets depend on its place in the batch. Constants
keep every unit under dropout. Permutations still move rows, so that mixup shows.
"""

import math
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import count
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradstep.compat.heap import live_objects
from gradstep.compat.internals import schema_arguments
from gradstep.privacy.shared_context import SharedContext

# Values of a uniform draw. The low and the high one open gates such as `if random() < 0.3`.
LEVELS = 0.5731, 0.0137, 0.9863
FINE_LEVELS = 0.1531, 0.2931, 0.4331, 0.7131, 0.8531  # for a choice among several branches

Arguments = dict[str, Any]


class Draws:
    """The random numbers of one dry run, at which every uniform draw gives `level`."""

    def __init__(self, level: float, examples: int, values: int) -> None:
        self._level, self._examples = level, examples
        self.level_matters = False
        self.has_gates = False  # whether single numbers were drawn, which may choose a branch
        # More draws than these mean a rejection loop that the constant can never end.
        self._patience = {"torch": 50 + 20 * examples, "other": 100 * examples + 2 * values}
        self._counts = Counter[str]()
        self._numbers: dict[Any, Any] = {}

    def hold(self, operation: Any, arguments: Arguments) -> Any:
        """Runs one of torch's operations for which `is_random` holds."""
        name = operation.overloadpacket.__name__.rstrip("_")
        if "generator" in arguments:
            arguments["generator"] = None  # the user's own must not advance
        arguments |= dict.fromkeys(_DROPOUT_RATES & arguments.keys(), 0.0)
        if name in _SETTINGS:
            arguments |= _SETTINGS[name](arguments)
        result = operation(**arguments)
        if name in _VALUES and result.numel():
            # Dropout draws in place, and keeps every unit at every level.
            is_dropout = operation.overloadpacket.__name__ == "bernoulli_"
            self.level_matters |= not is_dropout
            self.has_gates |= result.numel() == 1
            level = 0 if is_dropout else self._next_level("torch")
            value = _VALUES[name](_defaults(operation) | arguments, level)
            result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)
            if name in _UNIFORM and result.dim():
                # Sorting these is a common way to shuffle, and equal keys would stay in place.
                result[0] = result[0].nextafter(result[0] + 1)
        return result

    @contextmanager
    def holding_other_generators(self) -> Iterator[None]:
        """Covers the global generators of `random` and `numpy.random`, in this thread."""
        with _other_generators:
            _seed_others(self._level)  # for functions that were imported by name
            _by_thread[threading.get_ident()] = self
            try:
                yield
            finally:
                del _by_thread[threading.get_ident()]

    def hold_other(self, name: str, draw: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.level_matters, level = True, self._next_level("other")
        is_plain = not kwargs and all(type(x) in (int, float) for x in args)
        if is_plain and (draw, args, level) in self._numbers:  # seeding is slow
            return self._numbers[draw, args, level]
        _seed_others(level)
        if name in ("beta", "betavariate"):  # mixup's share, which is mostly too near 0 or 1
            result = draw(9, 9, *args[2:], **{k: v for k, v in kwargs.items() if k == "size"})
        else:
            result = draw(*args, **kwargs)
        if name == "choices":
            return result[:1] * len(result)
        if isinstance(result, np.ndarray) and _is_identically_distributed(name, args, kwargs):
            result[...] = result.flat[0] if result.size else 0
            if result.ndim and result.dtype.kind == "f":
                result[:1] = np.nextafter(result[:1], np.inf)
        elif is_plain and isinstance(result, int | float):
            self.has_gates, self._numbers[draw, args, level] = True, result
        return result

    def _next_level(self, kind: str) -> float:
        """A single draw at another level lets a rejection loop end, and leaves later ones alone."""
        self._counts[kind] += 1
        stalls, rest = divmod(self._counts[kind], self._patience[kind])
        if rest:
            return self._level
        # More stalls than examples mean that one rejects that level too. It alone gets a third, and
        # after many such rounds new ones, since a refusal is better than a loop with no end.
        rounds, rest = divmod(stalls, self._examples + 1)
        return (self._level + 0.618 * (1 if rest else max(2, rounds - 6))) % 1


def is_random(operation: Any) -> bool:
    name = operation.overloadpacket.__name__.rstrip("_")
    rates = _DROPOUT_RATES.intersection(each.name for each in schema_arguments(operation))
    return name in _VALUES or name in _SETTINGS or bool(rates)


@cache
def _defaults(operation: Any) -> Arguments:
    return {x.name: x.default_value for x in schema_arguments(operation) if x.has_default_value()}


def _uniform(a: Arguments, u: float) -> Any:
    return a.get("from", 0) + u * (a.get("to", 1) - a.get("from", 0))


def _normal(a: Arguments, u: float) -> Any:
    return a.get("mean", 0) + NormalDist().inv_cdf(u) * a.get("std", 1)


def _integer(a: Arguments, u: float) -> Any:
    low, high = a.get("low", a.get("from", 0)), a.get("high", a.get("to"))
    return (low or 0) + int(u * (2 if high is None else high - (low or 0)))


def _multinomial(a: Arguments, u: float) -> Tensor:
    likeliest: Tensor = a["self"].argsort(dim=-1, descending=True, stable=True)
    return likeliest[..., : 1 if a.get("replacement") else a["num_samples"]]


_UNIFORM = "rand", "rand_like", "uniform"
_VALUES: dict[str, Callable[[Arguments, float], Any]] = {
    **dict.fromkeys(_UNIFORM, _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_functional"), _normal),
    **dict.fromkeys(("randint", "randint_like", "random"), _integer),
    **dict.fromkeys(("cauchy", "geometric", "log_normal"), lambda a, u: 1),
    "bernoulli": lambda a, u: a["p" if "p" in a else "self"] > u,
    "binomial": lambda a, u: (a["count"] * a["prob"]).round(),
    "exponential": lambda a, u: -math.log(u) / a.get("lambd", 1),
    "multinomial": _multinomial,
    "poisson": lambda a, u: a["self"].round(),
    "randperm": lambda a, u: torch.arange(a["n"]).roll(a["n"] // 2),
    "_sample_dirichlet": lambda a, u: a["self"] / a["self"].sum(-1, keepdim=True),
    "_standard_gamma": lambda a, u: a["self"],
}
# Fused kernels draw inside, so their randomness is switched off.
_DROPOUT_RATES = {"dropout_p", "dropout"}
_SETTINGS: dict[str, Callable[[Arguments], Arguments]] = {
    "native_dropout": lambda a: {"train": False},
    "rrelu_with_noise": lambda a: {"upper": a.get("lower", 0.125)},
}

_OTHER_FUNCTIONS = [
    (module, name)
    for module in (random, np.random)
    for name in module.__all__
    if isinstance(
        getattr(getattr(module, name), "__self__", None), random.Random | np.random.RandomState
    )
    and name not in ("seed", "getstate", "setstate", "get_state", "set_state")
]


_by_thread: dict[int, Draws] = {}


def _draw(name: str, draw: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    draws = _by_thread.get(threading.get_ident())
    return draw(*args, **kwargs) if draws is None else draws.hold_other(name, draw, args, kwargs)


@SharedContext
@contextmanager
def _other_generators() -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(forked_other_generators())
        for module, name in _OTHER_FUNCTIONS:
            undo.callback(setattr, module, name, draw := getattr(module, name))
            setattr(module, name, partial(_draw, name, draw))
        yield


@contextmanager
def forked_other_generators() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        yield


@contextmanager
def rewinding_own_generators() -> Iterator[None]:
    """Puts back every generator object of `random` and NumPy."""
    with ExitStack() as undo:
        for each in live_objects(random.Random):
            if not isinstance(each, random.SystemRandom):
                undo.callback(each.setstate, each.getstate())
        for bits in live_objects(np.random.BitGenerator):
            undo.callback(setattr, bits, "state", bits.state)
        yield


def _is_identically_distributed(name: str, args: Any, kwargs: Arguments) -> bool:
    if name == "choice":
        return bool(args[2] if len(args) > 2 else kwargs.get("replace", True))
    has_arrays = any(isinstance(x, np.ndarray | Tensor) for x in (*args, *kwargs.values()))
    return not has_arrays and name not in ("permutation", "dirichlet", "multinomial")


def _seed_others(level: float) -> None:
    seed = _seed_for(level)
    random.seed(seed)
    np.random.seed([seed])  # in a list, it starts NumPy's generator as it does Python's


@cache
def _seed_for(level: float) -> int:
    """One from which the first uniform draw is near `level`."""
    return next(seed for seed in count() if abs(random.Random(seed).random() - level) < 0.01)
