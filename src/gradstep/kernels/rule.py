"""A rule's function, and what its signature says."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from gradstep.kernels import codecs


class Rule(NamedTuple):
    """A function `(w, g, *state, **hyperparameters) -> (w, *state)`, and its signature's parts."""

    function: Callable[..., Any]
    arguments: tuple[str, ...]  # all of its state, in the order of the signature
    states: tuple[str, ...]  # those with a number for each element
    counters: tuple[str, ...]  # those with one number for each parameter; "step" comes first
    scalars: tuple[str, ...]  # "lr" comes first
    flags: tuple[str, ...]  # hyperparameters that are no numbers, fixed when the rule is traced
    settings: tuple[str, ...]  # those of the flags that are no bools either
    keywords: tuple[str, ...]
    reads_spread: bool
    kinds: tuple[tuple[str, str], ...]  # the states that have a codec, each with its annotation

    @classmethod
    def read(cls, function: Callable[..., Any], defaults: dict[str, Any]) -> "Rule":
        parameters = inspect.signature(function).parameters.values()
        positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        keywords = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
        if len(positional) < 2 or "lr" not in keywords:
            raise TypeError("a rule's signature is (w, g, *state, *, lr, **hyperparameters)")
        arguments = tuple(p.name for p in positional[2:])
        if taken := {"average", "gradient", "master", "step"}.intersection(arguments):
            raise TypeError(f"gradstep stores {min(taken)!r} itself: rename that state of the rule")
        counters = [p.name for p in positional[2:] if _name(p.annotation) == "Scalar"]
        flags = tuple(
            name
            for name, annotation in keywords.items()
            if _name(annotation) in ("bool", "Setting") or isinstance(defaults.get(name), bool)
        )
        spread = {"spread"} & keywords.keys() - defaults.keys()
        scalars = ["lr"] + [x for x in keywords if x not in ("lr", "step", *flags, *spread)]
        states = tuple(name for name in arguments if name not in counters)
        parts = arguments, states, ("step", *counters), (*scalars,), flags
        named = ((p.name, _name(p.annotation)) for p in positional[2:])
        kinds = tuple((name, kind) for name, kind in named if kind in codecs.KINDS)
        settings = tuple(name for name in flags if _name(keywords[name]) == "Setting")
        return cls(function, *parts, settings, (*keywords,), bool(spread), kinds)


def _name(annotation: Any) -> str:
    """Of an annotation, which under `from __future__ import annotations` is a string."""
    (label, *_) = getattr(annotation, "__metadata__", [annotation])
    return str(getattr(label, "__name__", label)).rpartition(".")[2]
