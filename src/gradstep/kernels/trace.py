"""Records plain arithmetic as a list of instructions that every executor can run.

Numbers follow torch's promotion: arithmetic among scalars is done in float64, and a scalar is
rounded to the working dtype only where it meets an element. So `1 - beta2**step` keeps its digits
and the loop over elements stays in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Annotated, Any, NamedTuple, NoReturn

import torch

COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
BLOCK = 256  # elements in a row of memory that share their scales


def _operator(op: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Value:
    """A number that a rule computes with: an element of a tensor, or a scalar."""

    def __init__(
        self, op: str, operands: tuple[Value, ...] = (), literal: Any = None, column: bool = False
    ) -> None:
        self.op, self.operands, self.literal = op, operands, literal
        self.per_element: bool = column or any(operand.per_element for operand in operands)
        self.is_condition = op in COMPARISONS
        # Of those that are no scalars, some are still the same throughout each block.
        varying = [operand.per_block for operand in operands if operand.per_element]
        self.per_block: bool = op in ("scale", "block_max") or (not column and all(varying or [0]))

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __rpow__ = _operator("pow", swapped=True)

    def __and__(self, other: Value | bool) -> Value:
        return apply("where", self, other, 0) != 0

    def __or__(self, other: Value | bool) -> Value:
        return apply("where", self, 1, other) != 0

    __rand__, __ror__ = __and__, __or__

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __pow__(self, exponent: Value | float) -> Value:
        if isinstance(exponent, Value):
            return apply("pow", self, exponent)
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0.5:
            return apply("sqrt", self)
        if exponent in range(1, 9):
            return self if exponent == 1 else self * self ** (exponent - 1)
        return apply("pow", self, exponent)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a rule cannot branch on a number, because one kernel serves all of its values. "
            "Use gs.ops.where(condition, a, b). A plain `if` works on bool hyperparameters."
        )

    def __float__(self) -> NoReturn:
        raise TypeError("a rule cannot call math or NumPy functions. Use those in gs.ops.")


# Annotates a state that is one number for the whole parameter, such as a running product.
Scalar = Annotated[Value, "Scalar"]
# These annotate the states that `compact=True` may keep in 8 bits.
Square = Annotated[Value, "Square"]  # not negative, and in the unit of the gradient's square
Magnitude = Annotated[Value, "Magnitude"]  # not negative, and in the gradient's unit
Signed = Annotated[Value, "Signed"]  # in the gradient's unit
Normalized = Annotated[Value, "Normalized"]  # signed, and already divided by the gradient's size
# Annotates a hyperparameter that a rule gets as it is, such as a name, a tuple or None.
Setting = Annotated[Any, "Setting"]


def lift(x: Value | float) -> Value:
    if isinstance(x, Value):
        return x
    if not isinstance(x, Real):
        raise TypeError(f"a rule computes with numbers, but it used a {type(x).__name__}")
    return Value("constant", literal=float(x))


def as_number(x: Value | float) -> Value:
    value = lift(x)
    return apply("where", value, 1, 0) if value.is_condition else value


def apply(op: str, *operands: Value | float, literal: Any = None) -> Value:
    """Records `op`, turning numbers into conditions and back as Python would."""
    conditions = 1 if op == "where" else 0
    tests = [x if x.is_condition else x != 0 for x in map(lift, operands[:conditions])]
    return Value(op, (*tests, *map(as_number, operands[conditions:])), literal)


def ancestors(results: Iterable[Value]) -> list[Value]:
    """All that `results` are computed from and themselves, each once and after its operands."""
    found: dict[int, Value] = {}

    def visit(value: Value) -> None:
        if id(value) not in found:
            for operand in value.operands:
                visit(operand)
            found[id(value)] = value

    for result in results:
        visit(result)
    return list(found.values())


class Instruction(NamedTuple):
    op: str
    operands: tuple[int, ...]  # positions of earlier instructions
    literal: Any
    per_element: bool
    is_condition: bool
    per_block: bool


class Program(NamedTuple):
    """What to do with one element of each column of a table's row.

    Besides arithmetic there are the leaves `constant`, `scalar` (of the row's group), `counter`
    (of the row), `norm`, `unscale` and `load` (a column, widened to `work`). `round` goes through
    a half type.

    Codecs have more: the leaf `scale` reads a column that has one number for each block,
    `block_max` gives the largest value in the block, `ulps(a, b)` counts the floating-point numbers
    from b up to a, and `nudge(a, n)` is the one n places further from zero than a.
    """

    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]  # column, instruction
    dtypes: tuple[torch.dtype, ...]  # of each column
    work: torch.dtype
    scales: range  # the columns that have one number for each block

    def is_optional(self, column: int, first: int) -> bool:
        """Whether a column may be absent, and then reads as zero. None before `first` is."""
        is_wide = self.dtypes[column].is_floating_point and column not in self.scales
        return column >= first and is_wide


def record(
    stores: Mapping[int, Value | float],
    dtypes: tuple[torch.dtype, ...],
    work: torch.dtype,
    scales: range = range(0),
) -> Program:
    """Lists what `stores` depends on, each instruction once and after its operands."""
    results = {column: as_number(value) for column, value in stores.items()}
    results = {column: x for column, x in results.items() if (x.op, x.literal) != ("load", column)}
    positions: dict[Instruction, int] = {}
    at: dict[int, int] = {}  # by the id of a value
    for x in ancestors(results.values()):
        operands = tuple(at[id(operand)] for operand in x.operands)
        instruction = Instruction(
            x.op, operands, x.literal, x.per_element, x.is_condition, x.per_block
        )
        at[id(x)] = positions.setdefault(instruction, len(positions))
    changed = tuple((column, at[id(value)]) for column, value in results.items())
    return Program(tuple(positions), changed, dtypes, work, scales)
