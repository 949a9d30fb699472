"""Lets the Triton back end serve the stand-in, whose addresses the interpreter can follow."""

import torch
from triton.runtime.interpreter import InterpretedFunction

from gradstep.kernels import backends
from stand_in.device import HOST, NAME, alias, current_device


def allow():
    obstacle, run = backends._triton_obstacle, InterpretedFunction.run

    def obstacle_as_on_host(device):
        return obstacle(torch.device("cpu") if device.type == NAME else device)

    def launch(kernel, *args, **kwargs):
        devices = {x.device for x in args if isinstance(x, torch.Tensor)}
        if devices not in ({torch.device("cpu")}, {torch.device(NAME, current_device())}):
            raise RuntimeError(f"a launch on device {current_device()} has tensors on {devices}")
        # The interpreter would copy them there and back, and that would count as waiting.
        args = [alias(x, HOST) if isinstance(x, torch.Tensor) else x for x in args]
        return run(kernel, *args, **kwargs)

    backends._triton_obstacle, InterpretedFunction.run = obstacle_as_on_host, launch
