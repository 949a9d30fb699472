"""torch's private names, which have no public equal. No other folder spells one out.

Each is looked up once. One that a new torch has dropped does not break the import: it gives way to
a slower equal, or raises when it is used.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn


def find(path: str, otherwise: Any = None) -> Any:
    try:
        return resolve_name(f"torch{path}")
    except (AttributeError, ImportError):
        return _missing(f"torch{path.replace(':', '.')}") if otherwise is None else otherwise


def _missing(name: str) -> type:
    """A class, so that it can also stand in for a base class."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"gradstep needs {name}, which torch {torch.__version__} does not have")

    return type("Missing", (), {"__new__": refuse})


# Tensors

foreach_add_, foreach_copy_ = find(":_foreach_add_"), find(":_foreach_copy_")
foreach_mul_, foreach_zero_ = find(":_foreach_mul_"), find(":_foreach_zero_")
flatten_tensors = find("._utils:_flatten_dense_tensors")
make_subclass = find(":Tensor._make_subclass")  # `as_subclass` takes no sparse tensor
tree_map_only = find(".utils._pytree:tree_map_only")
# The address of a C function that takes a tensor's PyObject to its `data_ptr`, or 0.
DATA_PTR = find("._C._dynamo.guards:_torchinductor_pyobject_tensor_data_ptr", 0)

increment_versions = find("._C:_increment_version", torch.autograd.graph.increment_version)
_storage_use_count = find("._C:_storage_Use_Count", lambda storage: 0)
version_of = attrgetter("_version")
gradient_hooks_of = attrgetter("_backward_hooks")
accumulate_hooks_of = attrgetter("_post_accumulate_grad_hooks")


class _SlowTensorGuards:
    def __init__(self, *tensors: Tensor, **sizes_and_strides: Any) -> None:
        self._expected = list(map(self._describe, tensors))

    def check(self, *tensors: Tensor) -> bool:
        return list(map(self._describe, tensors)) == self._expected

    @staticmethod
    def _describe(x: Tensor) -> object:
        strides = x.stride() if x.layout is torch.strided else None
        return type(x), x.dtype, x.device, x.shape, strides, x.is_neg(), is_zero_tensor(x)


TensorGuards = find("._C._dynamo.guards:TensorGuards", _SlowTensorGuards)


def is_zero_tensor(tensor: Any) -> bool:
    """Autograd's zeros that have no memory."""
    return bool(tensor._is_zerotensor())


def is_wrapper_subclass(tensor: Any) -> bool:
    """Whether its class handles torch's operations itself, and may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor, in which an index may be repeated."""
    return tensor._indices(), tensor._values()


storage_id = find("._C:_storage_address", lambda tensor: tensor.untyped_storage()._cdata)


def storage_holders(tensors: Iterable[Tensor]) -> list[int]:
    """For each, a number that grows by one with every tensor that shares its memory."""
    return list(map(_storage_use_count, map(storage_id, tensors)))


def share_hooks(original: Tensor, copy: Tensor) -> None:
    """The copy runs the original's gradient hooks, those that are added later too."""
    for name in "_backward_hooks", "_post_accumulate_grad_hooks":
        if (hooks := getattr(original, name)) is not None and getattr(copy, name) is not hooks:
            setattr(copy, name, hooks)


# Modules

parameters_of: Callable[[nn.Module], Any] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], Any] = attrgetter("_buffers")
children_of: Callable[[nn.Module], Any] = attrgetter("_modules")
unsaved_buffers_of = attrgetter("_non_persistent_buffers_set")
NormBase = find(".nn.modules.batchnorm:_NormBase")


def replace_tensors(module: nn.Module, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
    vars(module).update(_parameters=parameters, _buffers=buffers)


def is_initialised(module: nn.Module) -> bool:
    """The heap also holds modules whose constructor raised, or has yet to run."""
    return vars(module).keys() >= {"_parameters", "_modules", "_buffers"}


# Autograd's graph

outputs_of: Callable[[Any], Sequence[Any]] = attrgetter("_input_metadata")  # shapes and dtypes
function_of = attrgetter("_forward_cls")  # of a custom function's node


_engine_run_backward = find(".autograd.graph:_engine_run_backward", False)


def run_backward(loss: Tensor, retain_graph: bool, inputs: tuple[Tensor, ...]) -> None:
    """`loss.backward`, whose checks of its arguments cost as much as a small pass."""
    if (
        not _engine_run_backward
        or torch.overrides.has_torch_function_unary(loss)
        or loss.is_complex()
    ):
        return torch.autograd.backward(loss, None, retain_graph, inputs=inputs or None)
    seeds = (torch.ones_like(loss),)
    _engine_run_backward((loss,), seeds, retain_graph, False, inputs, True, True)


def node_class(name: str) -> Any:
    return find(f":_C._functions.{name}")


def saved(node: Any, name: str) -> Any:
    """What a node has kept for its backward pass."""
    return getattr(node, f"_saved_{name}")


def has_saved(node: Any, name: str) -> bool:
    return hasattr(type(node), f"_saved_{name}")


def saves_tensor(node: Any, name: str) -> bool:
    return hasattr(node, f"_raw_saved_{name}")


def saved_records(node: Any) -> list[tuple[str, Any]]:
    """As they are stored, so that no hook of checkpointing or offloading runs."""
    found = []
    for name in _saved_names(node.__class__):
        raw = getattr(node, f"_raw_saved_{name}")
        found += [(name, x) for x in filter(None, raw if isinstance(raw, tuple) else [raw])]
    return found


@lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [x.removeprefix("_raw_saved_") for x in dir(kind) if x.startswith("_raw_saved_")]


# Dispatch

TorchDispatchMode = find(".utils._python_dispatch:TorchDispatchMode")


def schema_arguments(operation: Any) -> Sequence[Any]:
    """An operator of higher order has none."""
    return operation._schema.arguments if hasattr(operation, "_schema") else ()


class DispatchMode(TorchDispatchMode):  # type: ignore[misc,valid-type]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds
