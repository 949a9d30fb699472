"""The stand-in's kernels: each checks its arguments, and runs the CPU's on the same memory."""

from functools import cache, partial
from unittest import SkipTest

import torch
from torch import Tensor

from stand_in import checks, device, fused
from stand_in.device import HOST, alias

aten = torch.ops.aten
_KEYS = {"PrivateUse1": "CPU", "SparsePrivateUse1": "SparseCPU"}
# These only arrange sizes and strides, or a sparse tensor's parts, on whatever device.
_ARRANGING = {"set_", "is_set_to", "_sparse_coo_tensor_with_dims", "_coalesced_", "is_coalesced"}
_ARRANGING |= {"_sparse_coo_tensor_with_dims_and_tensors", "sparse_dim", "dense_dim", "_dimI"}
_ARRANGING |= {"_dimV", "_nnz", "sparse_resize_", "sparse_resize_and_clear_", "resize_as_sparse_"}
_SPARSE_ARRANGING = {"empty", "empty_like", "clone", "copy_", "copy_sparse_to_sparse_", "zero_"}
_CAST_DOWN = "linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d"
_CAST_UP = "layer_norm", "group_norm", "mse_loss", "nll_loss"


@cache
def install():
    """Returns the libraries, since registrations last only as long as these do."""
    from stand_in import launches  # imports Triton, once its interpreter is switched on

    device.register(checks.note)
    launches.allow()
    library, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    own = {"_copy_from": _copy_from, "record_stream": _record_stream} | fused.KERNELS
    own |= {name: partial(_run, name) for name in ("convolution", "convolution_backward")}
    for name, kernel in own.items():
        library.impl(name, kernel, "PrivateUse1")
    for key, host_key in _KEYS.items():
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(host_key):
            space, _, name = name.partition("::")
            if space == "aten" and name not in own and not _is_registered(name, key):
                library.impl(name, partial(_run, name, host_key=host_key), key)
    for key in "Negative", "Conjugate":  # whose fallbacks would copy, and so call this again
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in *_CAST_DOWN, *_CAST_UP:
        library.impl(name, partial(_autocast, name), "AutocastPrivateUse1")
    return library, everything


def _is_registered(name, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


@cache
def _look_up(name):
    base, _, overload = name.partition(".")
    op = getattr(getattr(aten, base), overload or "default")
    arguments = op._schema.arguments
    written = [(i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.is_write]
    operands = [i for i, a in enumerate(arguments) if str(a.type) == "Tensor" and not a.kwarg_only]
    return base, op, operands, written, torch.Tag.nondeterministic_seeded in op.tags


def _run(name, /, *args, host_key="CPU", **kwargs):
    base, op, operands, places, is_random = _look_up(name)
    if op.is_view or base in _ARRANGING or (host_key != "CPU" and base in _SPARSE_ARRANGING):
        return op.redispatch(
            torch.DispatchKeySet(getattr(torch.DispatchKey, host_key)), *args, **kwargs
        )
    tensors, hosted = [], {}

    def to_host(x):
        if not isinstance(x, Tensor):
            return torch.device("cpu") if isinstance(x, torch.device) else x
        tensors.append(x)
        if id(x) not in hosted:
            hosted[id(x)] = x if x.is_cpu else _move(x, HOST)
        return hosted[id(x)]

    def to_device(x):
        if not isinstance(x, Tensor):
            return x
        checks.check_dtype(x.dtype)
        return originals[id(x)] if id(x) in originals else _move(x, index)

    host_args, host_kwargs = _map(to_host, args), {k: _map(to_host, x) for k, x in kwargs.items()}
    if any(isinstance(args[i], int | float) for i in operands):
        op = op.overloadpacket  # Python is handed a number where torch had wrapped it in a tensor
    written = [args[i] if i < len(args) else kwargs.get(key) for i, key in places]
    written = [x for each in written for x in (each if isinstance(each, list) else [each])]
    written = [x for x in written if x is not None]
    target = checks.check_call(base, args, tensors, written)
    index = device._index(kwargs.get("device") or target)
    before = [_geometry(x) for x in written]
    if is_random:
        result = _with_generator(op, index, host_args, host_kwargs)
    else:
        result = op(*host_args, **host_kwargs)
    for x, geometry in zip(written, before, strict=True):
        if x.is_sparse:
            x.copy_(_move(hosted[id(x)], index))
        elif _geometry(hosted[id(x)]) != geometry:
            _resize(x, hosted[id(x)])
    originals = {id(hosted[id(x)]): x for x in written}
    return _map(to_device, result)


def _map(function, x):
    return type(x)(_map(function, y) for y in x) if isinstance(x, list | tuple) else function(x)


def _move(x, index):
    if x.layout is torch.strided:
        return alias(x, index)
    if not x.is_sparse:
        raise SkipTest(f"the stand-in has no {x.layout}")
    indices, values = alias(x._indices(), index), alias(x._values(), index)
    options = {"device": values.device, "is_coalesced": x.is_coalesced(), "check_invariants": False}
    return torch.sparse_coo_tensor(indices, values, x.shape, **options)


def _geometry(x):
    return None if x.is_sparse else (x.data_ptr(), x.shape, x.stride())


def _resize(x, like):
    """Its views must follow, so it keeps its storage."""
    storage, size = x.untyped_storage(), like.untyped_storage().nbytes()
    if like.untyped_storage().data_ptr() != storage.data_ptr():
        storage.resize_(size)
        ours, theirs = (torch.empty(0, dtype=torch.uint8, device=t.device) for t in (x, like))
        alias(ours.set_(storage), HOST).copy_(theirs.set_(like.untyped_storage()))
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        x.as_strided_(like.shape, like.stride(), like.storage_offset())


def _with_generator(op, index, args, kwargs):
    """CPU kernels draw from the CPU's generator, so it is lent the device's state."""
    source = kwargs.pop("generator", None) or device.generators[index]
    if source.device.type == "cpu" and source not in device.generators:
        raise RuntimeError(f"Expected a '{device.NAME}' device type for generator but found 'cpu'")
    host = torch.default_generator
    own = host.get_state()
    host.set_state(source.get_state())
    try:
        takes_one = op._schema.overload_name.startswith("generator")
        return op(*args, **kwargs, **({"generator": None} if takes_one else {}))
    finally:
        source.set_state(host.get_state())
        host.set_state(own)


def _copy_from(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and not non_blocking and target.numel():
        checks.note("wait: upload" if source.is_cpu else "wait: download")
    alias(target, HOST).copy_(alias(source, HOST))
    return target


def _record_stream(tensor, stream):
    checks.note("record_stream", stream.stream_id, tensor.data_ptr())


def _autocast(name, /, *args, **kwargs):
    dtype = torch.get_autocast_dtype(device.NAME) if name in _CAST_DOWN else torch.float32

    def cast(x):
        is_eligible = isinstance(x, Tensor) and x.is_floating_point() and not x.is_cpu
        return x.to(dtype) if is_eligible and x.dtype is not torch.float64 else x

    with torch._C._ExcludeDispatchKeyGuard(
        torch.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)
    ):
        return getattr(aten, name).default(*map(cast, args), **kwargs)
