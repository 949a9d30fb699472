"""Writes a program out as a Triton function, one line for each instruction."""

import hashlib
import linecache
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from gradstep.kernels.cuda import kernels
from gradstep.kernels.element import GRADIENT, STATE
from gradstep.kernels.trace import COMPARISONS, Instruction, Program

_INFIX = COMPARISONS | {"add": "+", "sub": "-", "mul": "*"}
_TEMPLATES = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()} | {
    "div": "divide({0}, {1})",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "sqrt": "root({0})",
    "floor": "tl.floor({0})",
    "ulps": "ulps({0}, {1})",
    "nudge": "nudge({0}, {1})",
    "block_max": "block_max({0}, first, stop, COUNT)",
    "pow": "power({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
    "round": "round_to({0}, {literal})",
    "constant": "tl.full((), float('{literal}'), tl.float64)",
    "scalar": "read_double(scalars + {literal})",
    "counter": "read_double(counters + {literal})",
    **{leaf: leaf for leaf in ("norm", "unscale")},
}
_PARAMETERS = (
    "gradient, addresses, scalars, norm, unscale, counters, first, stop, WIDE: tl.constexpr"
)


def triton_dtype(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def tile(program: Program) -> int:
    """The elements that pass 2 handles at once, where they are aligned: 16 bytes for each thread.

    More would take registers from other threads. Elsewhere each element has an address and a mask
    of its own, so a tile is only one block.
    """
    return 32 * kernels.WARPS * 16 // program.work.itemsize


@cache
def span_function(program: Program) -> Any:
    """What `kernels.update` takes as `SPAN`."""
    body = _body(program)
    name = f"span_{hashlib.sha256(body.encode()).hexdigest()[:24]}"
    source, file = f"def {name}({_PARAMETERS}):\n{body}", f"<gradstep {name}>"
    linecache.cache[file] = (
        len(source),
        None,
        source.splitlines(keepends=True),
        file,
    )  # Triton reads it
    namespace = dict(vars(kernels))
    exec(compile(source, file, "exec"), namespace)
    return triton.jit(namespace[name])


def _body(program: Program) -> str:
    instructions = program.instructions

    def meeting_elements(i: int) -> str:
        is_rounded = instructions[i].per_element or instructions[i].is_condition
        return f"v{i}" if is_rounded else f"v{i}.to({_spell(program.work)})"

    def place(column: int) -> str:
        where = f"a{column}, first, stop, {_spell(program.dtypes[column])}, COUNT"
        if column in program.scales:
            return where
        return f"{where}, WIDE, {program.is_optional(column, STATE)}"

    def store(column: int, i: int) -> str:
        function = "store_scale" if column in program.scales else "store"
        return f"{function}({meeting_elements(i)}, {place(column)})"

    def expression(instruction: Instruction) -> str:
        op, operands, literal, per_element, *_ = instruction
        if op == "load":
            return f"load({place(literal)}).to({_spell(program.work)})"
        if op == "scale":
            return f"load_scale({place(literal)})"
        names = map(meeting_elements if per_element else "v{}".format, operands)
        return _TEMPLATES[op].format(*names, literal=_spell(literal))

    before = [f"COUNT: tl.constexpr = {tile(program)} if WIDE else BLOCK"]
    before += [
        f"a{column} = " + ("gradient" if column == GRADIENT else f"tl.load(addresses + {column})")
        for column in range(len(program.dtypes))
    ]
    # Loads come first, so that they are all in flight together.
    loads: list[str] = []
    arithmetic: list[str] = []
    for i, instruction in enumerate(instructions):
        part = loads if instruction.op in ("load", "scale") else arithmetic
        (part if instruction.per_element else before).append(f"v{i} = {expression(instruction)}")
    stores = [store(column, i) for column, i in program.stores]
    loop = [f"    {line}" for line in (*loads, *arithmetic, *stores, "first += COUNT")]
    return "".join(f"    {line}\n" for line in (*before, "while first < stop:", *loop))


def _spell(literal: Any) -> str:
    return str(literal).replace("torch.", "tl.")
