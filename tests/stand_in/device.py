"""Builds `device.cpp`, and is the module that torch knows as `torch.standin`."""

import ctypes
import hashlib
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

NAME, COUNT, HOST = "standin", 2, -1
Stream, Event = torch.Stream, torch.Event
generators = [torch.Generator() for _ in range(COUNT)]
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def register(notify):
    """`notify(what, stream, event)` is told of all that is done with streams and events."""
    global _library, _callback
    _library = ctypes.PyDLL(str(_build()))
    _library.alias.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    _library.install(_callback := _CALLBACK(lambda what, *ids: notify(what.decode(), *ids)))
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, sys.modules[__name__])
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def alias(tensor, index, into=None):
    """A tensor with the same memory, on that device or on the `HOST`."""
    into = torch.empty(0, device="cpu") if into is None else into
    _library.alias(into._cdata, tensor._cdata, index)
    return into


def _build():
    source, root = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(f"{root}{torch.__version__}{source.read_text()}".encode()).hexdigest()
    library = source.parent / "__pycache__" / f"device-{key[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            command = ["c++", "-std=c++20", "-shared", "-fPIC", source, f"-I{root}/include"]
            command += [f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-o", built := Path(folder, "so")]
            subprocess.run(command, check=True)
            built.replace(library)
    return library


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without this, torch 2.11 takes the device for unused, and does not synchronize it."""


def _is_in_bad_fork():
    return False


def device_count():
    return COUNT


def current_device():
    return torch.accelerator.current_device_index()


def set_device(index):
    torch.accelerator.set_device_index(index)


def current_stream(index=None):
    return torch.accelerator.current_stream(index)


def synchronize(index=None):
    torch.accelerator.synchronize(index)


@contextmanager
def device(index):
    with torch.accelerator.device_index(_index(index)):
        yield


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed):
    for generator in generators:
        generator.manual_seed(seed)


manual_seed = manual_seed_all


def get_rng_state(device=NAME):
    return generators[_index(device)].get_state()


def set_rng_state(state, device=NAME):
    generators[_index(device)].set_state(state)


def _index(device):
    index = device if isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index
