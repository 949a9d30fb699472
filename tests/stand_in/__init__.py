"""Two accelerators in host memory, "standin:0" and "standin:1", which complain as a GPU would.

They run every branch that is not for CPUs, with real values and autograd threads of their own.
An operation that mixes devices raises, `waits` lists where the host would have to wait, and
`without_float64` refuses what MPS lacks. Installing them changes torch's default accelerator for
good, so tests that need them run under `pytest --stand-in`, in a process of their own.
"""

from stand_in.checks import history, waits, without_float64
from stand_in.device import NAME
from stand_in.operators import install

__all__ = ["NAME", "history", "install", "waits", "without_float64"]
