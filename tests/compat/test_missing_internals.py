"""A private name that a new torch has dropped."""

import subprocess
import sys

PROGRAM = """
import torch, torch._dynamo
from torch._C._dynamo import guards
del guards.TensorGuards, guards._torchinductor_pyobject_tensor_data_ptr
del torch._foreach_copy_, torch.autograd._profiler_enabled

import gradstep as gs

w = torch.nn.Parameter(torch.zeros(2))
opt = gs.SGD([w], lr=1)
for _ in range(2):
    opt.minimize(w.sum())
print(w.tolist())
opt.backward(w.sum())
opt.backward(w.sum(), weight=1)
"""


def test_it_gives_way_to_a_slower_equal_or_raises_when_it_is_used():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.stdout == "[-2.0, -2.0]\n", result.stderr
    assert "gradstep needs torch._foreach_copy_" in result.stderr
