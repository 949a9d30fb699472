"""What pass 2 does to one element: unscale, clip, rule, master, cast, average."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradstep import ops
from gradstep.kernels.trace import Program, Value, apply, record

# The columns of a table. The rule's own state takes the columns from STATE on, and the spread
# of the replicas' gradients the one after, if the rule reads it. These are zero where absent.
GRADIENT, WEIGHT, MASTER, AVERAGE, STATE = range(5)
# The scalars of a group. The rule's other hyperparameters follow the rate.
CLIP_NORM, DECAY, RATE = range(3)

HALF = (torch.float16, torch.bfloat16)
TRAINABLE = (*HALF, torch.float32, torch.float64)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def upcast(x: torch.Tensor) -> torch.Tensor:
    return x.to(working_dtype(x.dtype))


def new_like(parameter: torch.Tensor) -> torch.Tensor:
    """Uninitialised state, laid out like its parameter."""
    return torch.empty_like(parameter, dtype=working_dtype(parameter.dtype))


class Rule(NamedTuple):
    """A function `(w, g, *state, **hyperparameters) -> (w, *state)`, and its signature's parts."""

    function: Callable[..., Any]
    states: tuple[str, ...]
    scalars: tuple[str, ...]  # "lr" comes first
    flags: tuple[str, ...]  # bool hyperparameters, fixed when the rule is traced
    keywords: tuple[str, ...]
    reads_spread: bool

    @classmethod
    def read(cls, function: Callable[..., Any], defaults: dict[str, Any]) -> "Rule":
        parameters = inspect.signature(function).parameters.values()
        positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        keywords = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
        if len(positional) < 2 or "lr" not in keywords:
            raise TypeError("a rule's signature is (w, g, *state, *, lr, **hyperparameters)")
        if taken := {"average", "gradient", "master", "step"}.intersection(positional[2:]):
            raise TypeError(f"gradstep stores {min(taken)!r} itself: rename that state of the rule")
        flags = [
            name
            for name, annotation in keywords.items()
            if annotation in (bool, "bool") or isinstance(defaults.get(name), bool)
        ]
        spread = {"spread"} & keywords.keys() - defaults.keys()
        scalars = ["lr"] + [x for x in keywords if x not in ("lr", "step", *flags, *spread)]
        return cls(function, (*positional[2:],), (*scalars,), (*flags,), (*keywords,), bool(spread))


class Variant(NamedTuple):
    """Everything that is fixed in a kernel. Values of hyperparameters are not."""

    rule: Rule
    flags: tuple[bool, ...]
    dtype: torch.dtype
    averaged: bool

    def program(self, gradient_dtype: torch.dtype | None) -> Program:
        """The update of a row, or, with no `gradient_dtype`, of its average alone."""
        work = working_dtype(self.dtype)
        wide_columns = 2 + len(self.rule.states) + self.rule.reads_spread
        dtypes = (gradient_dtype or work, self.dtype, *[work] * wide_columns)
        return record(self._advance(gradient_dtype is not None), dtypes, work)

    def _advance(self, has_gradient: bool) -> dict[int, Value]:
        stores: dict[int, Value] = {}
        w = _load(WEIGHT)
        if self.dtype in HALF:
            # A master that no longer rounds to its weight was overtaken by a write from outside.
            master = _load(MASTER)
            rounded = apply("round", self._saturate(master), literal=self.dtype)
            w = ops.where(rounded == w, master, w)
        if has_gradient:
            w, *state = self._call_rule(w, _final(GRADIENT))
            stores.update(enumerate(state, STATE))
            if self.dtype in HALF:
                stores[MASTER], stores[WEIGHT] = w, self._saturate(w)
            else:
                stores[WEIGHT] = w
        if self.averaged:
            average = _load(AVERAGE)
            stores[AVERAGE] = average + (1 - _scalar(DECAY)) * (w - average)
        return stores

    def _saturate(self, x: Value) -> Value:
        largest = torch.finfo(self.dtype).max
        return ops.minimum(ops.maximum(x, -largest), largest)

    def _call_rule(self, w: Value, g: Value) -> tuple[Value, ...]:
        rule = self.rule
        known: dict[str, Value | bool] = {"step": Value("step")}
        if rule.reads_spread:
            known["spread"] = _final(STATE + len(rule.states))
        known.update(zip(rule.flags, self.flags, strict=True))
        known.update((name, _scalar(i)) for i, name in enumerate(rule.scalars, RATE))
        state = [_load(STATE + i) for i in range(len(rule.states))]
        result = rule.function(w, g, *state, **{name: known[name] for name in rule.keywords})
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != 1 + len(state):
            raise TypeError(
                f"the rule must return {', '.join(('w', *rule.states))}, "
                f"but it returned {len(results)} values"
            )
        return results


def _final(column: int) -> Value:
    """A column that is in the gradient's unit, unscaled and clipped."""
    unscale, bound = Value("unscale"), _scalar(CLIP_NORM)
    factor = unscale * (bound / ops.maximum(Value("norm") * unscale, bound))
    # A factor that clips elements near float32's limit is itself too small for float32.
    lift = ops.where(factor < 2.0**-100, 2.0**64, 1)
    return _load(column) * (factor * lift) * (1 / lift)


def _load(column: int) -> Value:
    return Value("load", literal=column, column=True)


def _scalar(index: int) -> Value:
    return Value("scalar", literal=index)
