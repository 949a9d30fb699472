"""Compiles the Triton kernels for an architecture, with no GPU, and prints what their PTX holds.

This is a program of its own because the other tests turn Triton's interpreter on.
"""

import json
import re
import sys

import torch
import triton
from rules.test_custom_rules import every_operation
from support import RULES
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import gradstep as gs
from gradstep.kernels.cuda import kernels
from gradstep.kernels.cuda.executor import OPTIONS
from gradstep.kernels.cuda.source import span_function, triton_dtype
from gradstep.kernels.element import HALF, TRAINABLE, Variant
from gradstep.kernels.rule import Rule

TYPES = dict.fromkeys(["layout", "owners", "inputs"], "*i64") | {"width": "i32", "first": "i32"}
TYPES |= dict.fromkeys(["partials", "statistics", "norm_at"], "*fp64")
WIDE = r"\.global[.\w]*\.(?:v4\.[bfu]32|v2\.[bfu]64)"


def describe(kernel, architecture, **constants):
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    target = GPUTarget("cuda", architecture, 32)
    ptx = triton.compile(ASTSource(kernel, signature, constants), target, OPTIONS).asm["ptx"]
    return {
        "wide loads": len(re.findall("ld" + WIDE, ptx)),
        "wide stores": len(re.findall("st" + WIDE, ptx)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
    }


def variant_of(name, dtype):
    opt = gs.optimizer(name, [torch.zeros(2, 2)], **RULES[name])
    (layout,) = opt._prepare().groups
    return Variant(layout.rule, layout.flags, dtype, True)


def programs():
    """Each rule takes two dtypes, by turns, since loads and stores are the same for all rules."""
    for i, name in enumerate(RULES):
        for dtype in TRAINABLE[i % 2 :: 2]:
            variant = variant_of(name, dtype)
            last = len(variant.trace().calls)
            for stage in range(last):
                before_call = variant._replace(stage=stage, averaged=False)
                yield f"{name} {dtype} stage {stage}", before_call.program(dtype)
            yield f"{name} {dtype}", variant._replace(stage=last).program(dtype)
    for dtype in HALF:
        variant = variant_of("GlowAdam2", dtype)
        yield f"accumulated {dtype}", variant.program(torch.float32)
        yield f"idle {dtype}", variant.program(None)
    custom = Variant(Rule.read(every_operation, {}), (), torch.float32, False)
    yield "a user's rule", custom.program(torch.float32)


def main(architecture):
    found = {"total": describe(kernels.total, architecture) | {"loads": 0, "stores": 0}}
    for dtype in TRAINABLE:
        # A thread holds 8 elements, so a column takes half as many wide accesses as it has bytes.
        expected = {"loads": dtype.itemsize // 2, "stores": 0}
        description = describe(kernels.measure, architecture, DTYPE=triton_dtype(dtype))
        found[f"measure {dtype}"] = description | expected
    for label, program in programs():
        loaded = [each.literal for each in program.instructions if each.op == "load"]
        found[label] = describe(
            kernels.update, architecture, SPAN=span_function(program), WANTS_GRADIENT=0 in loaded
        ) | {
            "loads": sum(program.dtypes[column].itemsize // 2 for column in loaded),
            "stores": sum(program.dtypes[column].itemsize // 2 for column, _ in program.stores),
        }
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]))
