"""What pass 2 does to one element: average, unscale, clip, rule, master, cast."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from gradstep import ops
from gradstep.kernels import codecs
from gradstep.kernels.rule import Rule
from gradstep.kernels.stages import Trace, cut
from gradstep.kernels.trace import Program, Value, ancestors, apply, as_number, record

# The columns of a table. The rule's own state takes the columns from STATE on, and the spread
# of the replicas' gradients the one after, if the rule reads it. These are zero where absent.
# Then come the scales of state in 8 bits, and last the arguments of tensor functions.
GRADIENT, WEIGHT, MASTER, AVERAGE, STATE = range(5)
# The scalars of a group. The rule's other hyperparameters follow the rate.
CLIP_NORM, DECAY, RATE = range(3)

HALF = (torch.float16, torch.bfloat16)
TRAINABLE = (*HALF, torch.float32, torch.float64)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def upcast(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in HALF else x


def new_like(parameter: torch.Tensor) -> torch.Tensor:
    """Uninitialised state, laid out like its parameter."""
    return torch.empty_like(parameter, dtype=working_dtype(parameter.dtype))


class Variant(NamedTuple):
    """Everything that is fixed in a kernel. Values of hyperparameters are not."""

    rule: Rule
    flags: tuple[Any, ...]
    dtype: torch.dtype
    averaged: bool
    stage: int = 0
    packed: tuple[str, ...] = ()  # the states that are in 8 bits, which "master" may be one of

    def program(self, gradient_dtype: torch.dtype | None) -> Program:
        """The update of a row, or, with no `gradient_dtype`, of its average alone."""
        work, trace = working_dtype(self.dtype), self.trace()
        stores = dict(trace.stages[self.stage]) if gradient_dtype else {}
        # The average takes in the weight that it finds, and so also what the user has done to it.
        if self.averaged:
            average = _load(AVERAGE)
            moved = average + (1 - _scalar(DECAY)) * (self._weight() - average)
            stores[AVERAGE] = self._finite(moved, average)
        calls = trace.calls if gradient_dtype else []
        (_, *own), scales = self.storage()
        dtypes = gradient_dtype or work, *own, *(work for call in calls for _ in call.columns)
        return record(stores, dtypes, work, scales if gradient_dtype else range(0))

    @lru_cache(1024)  # noqa: B019 (a variant holds no tensor)
    def storage(self) -> tuple[tuple[torch.dtype, ...], range]:
        """The dtype of each of a row's own columns, and which of them are scales."""
        work, scales = working_dtype(self.dtype), self._scale_columns()
        dtypes = [work] * scales.stop
        dtypes[WEIGHT], dtypes[MASTER] = self.dtype, torch.int8 if "master" in self.packed else work
        for name, kind in self._kinds().items():
            dtypes[self._columns()[name][0]] = codecs.KINDS[kind].dtype
        return tuple(dtypes), scales

    def trace(self) -> Trace:
        return trace_of(self._replace(averaged=False, stage=0))

    def _kinds(self) -> dict[str, str]:
        return {name: kind for name, kind in self.rule.kinds if name in self.packed}

    def _scale_columns(self) -> range:
        first = STATE + len(self.rule.states) + self.rule.reads_spread
        count = sum(len(codecs.KINDS[kind].scales) for kind in self._kinds().values())
        return range(first, first + count)

    def _columns(self) -> dict[str, list[int]]:
        """Of each state, followed by those of its scales."""
        columns = {name: [i] for i, name in enumerate(self.rule.states, STATE)}
        free = iter(self._scale_columns())
        for name, kind in self._kinds().items():
            columns[name] += [next(free) for _ in codecs.KINDS[kind].scales]
        return columns

    def _weight(self) -> Value:
        w = _load(WEIGHT)
        if self.dtype not in HALF:
            return w
        if "master" in self.packed:
            return codecs.extended(w, _load(MASTER), self.dtype)
        # A master that no longer rounds to its weight was overtaken by a write from outside.
        master = _load(MASTER)
        rounded = apply("round", saturate(master, self.dtype), literal=self.dtype)
        return ops.where(rounded == w, master, w)

    def _finite(self, new: Value, old: Value) -> Value:
        """An element that would overflow, or become 0 / 0, stays as it is."""
        largest = torch.finfo(working_dtype(self.dtype)).max
        return old if new is old else ops.where(abs(new) <= largest, new, old)

    def run(self) -> Trace:
        rule, w, work = self.rule, self._weight(), working_dtype(self.dtype)
        columns, kinds = self._columns(), self._kinds()
        loaded = {name: load_coded(own) for name, own in columns.items()}
        old = {name: value for name, (value, *_) in loaded.items()}
        old |= codecs.decode(kinds, loaded, work)
        old |= {name: Value("counter", literal=i) for i, name in enumerate(rule.counters)}
        new_w, new = self._call_rule(w, _final(GRADIENT), old)
        state = {name: self._finite(new[name], old[name]) for name in columns}
        stores = {columns[name][0]: value for name, value in state.items()}
        for name, coded in codecs.encode(kinds, state, work, old["step"]).items():
            stores.update(zip(columns[name], coded, strict=True))
        stores[WEIGHT] = w = self._finite(new_w, w)
        if self.dtype in HALF:
            stores[WEIGHT] = saturate(w, self.dtype)
            stores[MASTER] = extra_bits(w, self.dtype) if "master" in self.packed else w
        counters = {i: new[name] for i, name in enumerate(rule.counters) if i}
        for i, value in counters.items():
            if any(x.per_element or x.op == "norm" for x in ancestors([value])):
                raise TypeError(f"{rule.counters[i]} is a Scalar, so it cannot depend on a tensor")
        return cut(stores, counters, GRADIENT, self._scale_columns().stop)

    def _call_rule(
        self, w: Value, g: Value, state: dict[str, Value]
    ) -> tuple[Value, dict[str, Value]]:
        rule = self.rule
        known: dict[str, Any] = {"step": state["step"]}
        if rule.reads_spread:
            known["spread"] = _final(STATE + len(rule.states))
        known.update(zip(rule.flags, self.flags, strict=True))
        known.update((name, _scalar(i)) for i, name in enumerate(rule.scalars, RATE))
        arguments = w, g, *map(state.get, rule.arguments)
        result = rule.function(*arguments, **{name: known[name] for name in rule.keywords})
        w, *results = map(as_number, result if isinstance(result, tuple) else (result,))
        if len(results) != len(rule.arguments):
            raise TypeError(
                f"the rule must return {', '.join(('w', *rule.arguments))}, "
                f"but it returned {1 + len(results)} values"
            )
        return w, dict(zip(rule.arguments, results, strict=True))


trace_of = lru_cache(1024)(Variant.run)


def _final(column: int) -> Value:
    """A column that is in the gradient's unit, unscaled and clipped."""
    unscale, bound = Value("unscale"), _scalar(CLIP_NORM)
    factor = unscale * (bound / ops.maximum(Value("norm") * unscale, bound))
    # A factor that clips elements near float32's limit is itself too small for float32.
    lift = ops.where(factor < 2.0**-100, 2.0**64, 1)
    return _load(column) * (factor * lift) * (1 / lift)


def saturate(x: Value, dtype: torch.dtype) -> Value:
    largest = torch.finfo(dtype).max
    return ops.minimum(ops.maximum(x, -largest), largest)


def extra_bits(master: Value, dtype: torch.dtype) -> Value:
    weight = apply("round", saturate(master, dtype), literal=dtype)
    return codecs.extra_bits(master, weight, dtype)


def load_coded(columns: Sequence[int]) -> codecs.Coded:
    code, *scales = columns
    return _load(code), *(Value("scale", literal=column, column=True) for column in scales)


def _load(column: int) -> Value:
    return Value("load", literal=column, column=True)


def _scalar(index: int) -> Value:
    return Value("scalar", literal=index)
