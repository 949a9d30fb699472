"""Compiles the Triton kernels with no GPU, and checks what the compiler made of them.

    python tests/kernels/compile_for_gpus.py [--all]

It prints a line for each kernel, and fails if one has a fault. Without `--all`, the rules take
turns at the dtypes and the architectures, since their loads and stores are written only once.
This is a program of its own because the other tests turn Triton's interpreter on.
"""

import re
import subprocess
import sys
import tempfile
from itertools import cycle, product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import triton
from rules.test_custom_rules import every_operation
from support import RULES
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import gradstep as gs
from gradstep.kernels.cuda import kernels
from gradstep.kernels.cuda.executor import OPTIONS, update_options
from gradstep.kernels.cuda.source import span_function, tile, triton_dtype
from gradstep.kernels.element import HALF, TRAINABLE, Variant
from gradstep.kernels.rule import Rule

ARCHITECTURES = 80, 90
TYPES = dict.fromkeys(["layout", "owners", "inputs"], "*i64") | {"width": "i32", "first": "i32"}
TYPES |= dict.fromkeys(["partials", "statistics", "norm_at"], "*fp64")


def examine(kernel, architecture, options, constants, loads=(), stores=()):
    """Returns the registers and the faults. `loads` and `stores` are a thread's bytes by column."""
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    target = GPUTarget("cuda", architecture, 32)
    code = triton.compile(ASTSource(kernel, signature, constants), target, options).asm
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    faults = {
        "too many registers": registers > 128,
        "spills": stack > 0,
        "narrow loads": is_narrow(code["ptx"], "ld", loads),
        "narrow stores": is_narrow(code["ptx"], "st", stores),
        "atomics": re.search(r"\b(?:atom|red)\.", code["ptx"]),
    }
    return registers, [fault for fault, found in faults.items() if found]


def is_narrow(ptx, verb, sizes):
    """Whether a column lacks an access that takes a thread's bytes at once, or 16 of them."""
    found = re.findall(rf"\b{verb}\.global[.\w:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    widths = [int(count or 1) * int(bits) // 8 for count, bits in found]
    vectors = [width for width, (count, _) in zip(widths, found, strict=True) if count]
    needed = [min(size, 16) for size in sizes if size >= 8 for _ in range(-(-size // 16))]
    # Codes fit in a plain word. Only unaligned tiles move them singly, two for each column.
    has_single_bytes = bool(sizes) and widths.count(1) > 2 * sum(size < 8 for size in sizes)
    return has_single_bytes or any(vectors.count(width) < needed.count(width) for width in needed)


def stages(name, dtype, compact=False):
    opt = gs.optimizer(name, [torch.zeros(2, 2)], compact=compact, **RULES[name])
    (group,) = opt._prepare().groups
    packed = group.packed + ("master",) * (compact and dtype in HALF)
    variant = Variant(group.rule, group.flags, dtype, True, packed=packed)
    last = len(variant.trace().calls)
    return [variant._replace(stage=i, averaged=i == last) for i in range(last + 1)]


def programs(is_all):
    cases = product(RULES, TRAINABLE, (False, True))
    if not is_all:
        cases = [(name, dtype, False) for name, dtype in zip(RULES, cycle(TRAINABLE))]
        # Each codec, a tensor rule in 8 bits, and the rules that hold the most state.
        cases += zip(["Muon", "Adam", "RMSprop", "Adamax"], TRAINABLE, cycle([True]))
        cases.append(("Adam", torch.float64, True))
    for name, dtype, compact in cases:
        for variant in stages(name, dtype, compact):
            yield f"{name} {dtype} {compact=} stage {variant.stage}", variant.program(dtype)
    for dtype in HALF:
        (variant,) = stages("GlowAdam2", dtype)
        yield f"accumulated {dtype}", variant.program(torch.float32)
        yield f"idle {dtype}", variant.program(None)
    custom = Variant(Rule.read(every_operation, {}), (), torch.float32, False)
    yield "a user's rule", custom.program(torch.float32)


def jobs(is_all):
    yield "total", kernels.total, OPTIONS, {}
    for dtype in TRAINABLE:
        size = kernels.TILE.value // (32 * kernels.WARPS) * dtype.itemsize
        yield f"measure {dtype}", kernels.measure, OPTIONS, {"DTYPE": triton_dtype(dtype)}, [size]
    for label, program in programs(is_all):
        options = update_options(program)
        elements = tile(program) // (32 * options["num_warps"])  # of each thread
        loaded = [each.literal for each in program.instructions if each.op == "load"]
        stored = [column for column, _ in program.stores if column not in program.scales]
        constants = {"SPAN": span_function(program), "WANTS_GRADIENT": 0 in loaded}
        accesses = [[elements * program.dtypes[i].itemsize for i in c] for c in (loaded, stored)]
        yield label, kernels.update, options, constants, *(accesses if elements > 1 else ())


def main(is_all):
    failed = False
    for i, (label, kernel, *details) in enumerate(jobs(is_all)):
        for architecture in ARCHITECTURES if is_all else [ARCHITECTURES[i % 3 % 2]]:
            registers, faults = examine(kernel, architecture, *details)
            print(
                f"sm_{architecture} {label}: {registers} registers", *faults, sep=", ", flush=True
            )
            failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main("--all" in sys.argv))
