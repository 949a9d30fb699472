"""What Numba can compile in this process, for this CPU or the one that NUMBA_CPU_NAME names."""

import re
from functools import cache

import torch
from llvmlite import binding
from numba import config
from numba.core.registry import cpu_target

_CONVERSIONS = """
define void @convert(half* %narrow, float* %wide) {
  %a = load half, half* %narrow
  %b = load float, float* %wide
  %widened = fpext half %a to float
  %narrowed = fptrunc float %b to half
  store half %narrowed, half* %narrow
  store float %widened, float* %wide
  ret void
}
"""


def compiles() -> bool:
    """Under NUMBA_DISABLE_JIT, Numba would run as Python what only its compiler can read."""
    return not config.DISABLE_JIT


def supports(dtype: torch.dtype) -> bool:
    return compiles() and (dtype is not torch.float16 or _converts_halves())


@cache
def _converts_halves() -> bool:
    """Where it has no instructions for fp16, LLVM calls routines whose lack aborts the process."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    machine = binding.Target.from_triple(triple).create_target_machine(name, features)
    assembly = machine.emit_assembly(binding.parse_assembly(_CONVERSIONS))
    return not re.search("__(extend|trunc|gnu_|aeabi_[hf]2)", assembly)
