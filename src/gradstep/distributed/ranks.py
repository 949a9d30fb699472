"""The small collectives of a process group. Nothing that travels is a pickle."""

import os
import re
import threading
import time
import zlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from gradstep.compat.process_group import timeout_of
from gradstep.distributed.channel import LARGEST, Channel, connect
from gradstep.distributed.model_tensors import bits

_PATIENCE = 2.0  # seconds that a rank which has failed waits for the others to hear of it
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+")  # in the repr of a function, which a setting may be
# All calls on a group use its one channel, so that ranks in different calls still meet.
_channels = WeakKeyDictionary[dist.ProcessGroup, Channel]()


class SharedError(RuntimeError):
    """Every rank raises at this point, so none has to be told."""


def digest(value: object) -> int:
    """A number that stands for `value` in a message, the same in every process."""
    return zlib.crc32(_ADDRESS.sub("", repr(value)).encode())


def join_torchrun() -> None:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        raise RuntimeError(
            "gs.AllReduce needs a process group: start the program with torchrun, or call "
            "torch.distributed.init_process_group first"
        )
    # With Gloo beside NCCL, the hosts can talk without waiting for their GPUs.
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of the group that it was given")
        self.gpu = torch.device("cuda")  # where messages go if the group takes no CPU tensors
        self._kinds = {part.split(":")[0] for part in dist.get_backend_config(group).split(",")}

    @property
    def channel(self) -> Channel | None:
        """What carries small messages in the place of the group, once the ranks have connected."""
        group = self.group or dist.group.WORLD
        return None if group is None else _channels.get(group)

    def connect(self) -> None:
        """All ranks call this. It does nothing unless they are on one machine."""
        if self.channel is None and "cpu" in self._kinds:
            group: Any = self.group or dist.group.WORLD
            if channel := connect(self.rank, self.gather_numbers, timeout_of(group)):
                _channels[group] = channel

    def carrier(self, device: torch.device) -> torch.device:
        """Where a message from `device` goes. NCCL takes no CPU tensor, and Gloo none on MPS."""
        if device.type in self._kinds:
            return device
        return torch.device("cpu") if "cpu" in self._kinds else self.gpu

    def sendable(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.carrier(tensor.device))

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked."""
        if tensor.is_cpu and tensor.nbytes <= LARGEST and self.channel:
            return torch.from_numpy(self.gather_array(bits(tensor).numpy())).view(tensor.dtype)
        work, gathered = self._send_to_all(tensor)
        work.wait()
        return gathered.to(tensor.device)

    def gather_array(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.nbytes <= LARGEST and (channel := self.channel):
            gathered = np.frombuffer(channel.gather(array.tobytes()), array.dtype)
            return gathered.reshape(self.size, *array.shape)
        return self.gather(torch.from_numpy(array)).numpy()

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        return self.gather_array(np.array(numbers, np.float64)).tolist()  # type: ignore[no-any-return]

    def post(self, numbers: Sequence[float]) -> None:
        """Takes part in a gather that the others may come to late, or never."""
        if channel := self.channel:
            return channel.send(np.array(numbers, np.float64).tobytes())
        arguments = self._send_to_all(as_message(numbers))[0], self.group or dist.group.WORLD
        holder = threading.Thread(target=_hold, args=arguments, daemon=True)
        holder.start()
        holder.join(_PATIENCE)

    def meet(self) -> None:
        self.gather_numbers([0])

    def gather_text(self, text: str) -> list[str]:
        data = text.encode()
        lengths = [int(length) for (length,) in self.gather_numbers([len(data)])]
        padded = torch.frombuffer(bytearray(data.ljust(max(lengths) + 1)), dtype=torch.uint8)
        rows = zip(self.gather(padded), lengths, strict=True)
        return [row[:length].numpy().tobytes().decode() for row, length in rows]

    def from_first(self, tensor: Tensor) -> Tensor:
        """Rank 0's values of a flat tensor of any dtype, which may be overwritten."""
        data = self.sendable(tensor.view(torch.uint8))
        dist.broadcast(data, group=self.group, group_src=0)
        return data.to(tensor.device).view(tensor.dtype)

    def _send_to_all(self, tensor: Tensor) -> tuple[Any, Tensor]:
        # Unlike a reduction, this keeps a NaN. On Gloo it is twice as fast as `all_gather`.
        copies = self.sendable(tensor).expand(self.size, *tensor.shape).contiguous()
        gathered = torch.empty_like(copies)
        return dist.all_to_all_single(gathered, copies, group=self.group, async_op=True), gathered


def _hold(work: Any, group: dist.ProcessGroup) -> None:
    """Keeps `group` alive. Its destructor would wait for `work`, and so would the program's end."""
    while not work.is_completed():
        time.sleep(0.005)


def as_message(numbers: Sequence[float]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")
