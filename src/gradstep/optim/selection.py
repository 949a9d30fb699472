"""Which parameters an optimizer takes, and what they are called."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from inspect import GEN_CREATED, getgeneratorlocals, getgeneratorstate
from types import GeneratorType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gradstep.compat.internals import buffers_of, parameters_of
from gradstep.optim.patterns import Pattern, matching
from gradstep.step.identity import same_objects
from gradstep.step.parameters import plain_name


@dataclass(frozen=True, eq=False)
class Selection:
    """Part of a model. Iterating gives its parameters, so torch's optimizers take it too."""

    root: nn.Module
    named: dict[str, Tensor]
    layers: list[nn.Module]  # the modules that own a selected parameter or buffer

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.named.values())

    def __len__(self) -> int:
        return len(self.named)


def select(module: nn.Module, *patterns: Pattern, exclude: Pattern = ()) -> Selection:
    """The parameters of `module` that match a pattern (all, if none is given) and no exclusion.

    A pattern is a name, a class of modules, a module, a function of a parameter's name and tensor,
    or a list of these. A name matches whole components of a dotted name, and may hold globs: "gen"
    takes `gen.fc.weight` but not `generic.weight`. One that starts with a child of the model is
    read from the root. Any other is looked for at every depth, so "bias" finds `gen.fc.bias`. If
    that finds some at the root and more further in, write `^bias` for those or `**.bias` for all.

    Example:
        >>> import torch, gradstep as gs
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.LayerNorm(2))
        >>> list(gs.select(model, exclude=["bias", torch.nn.LayerNorm]).named)
        ['0.weight']
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"select takes a torch.nn.Module, not a {type(module).__name__}")
    root = _unwrap(module)
    parameters = dict(named_parameters(root))
    tensors = parameters | {
        plain_name(name): buffer for name, buffer in root.named_buffers(remove_duplicate=False)
    }
    wanted = matching(patterns, root, tensors, must_match=True) if patterns else set(tensors)
    unwanted = matching(exclude, root, tensors, must_match=False)
    # A tied parameter counts once, and an exclusion of any of its names holds.
    passed = {id(tensors[name]) for name in unwanted}
    chosen = {id(tensors[name]) for name in wanted} - passed
    named = {}
    for name, parameter in parameters.items():
        if name in wanted and id(parameter) not in passed:
            named[name] = parameter
            passed.add(id(parameter))
    if patterns and not named:
        raise ValueError(f"the selection {patterns} is empty: it leaves no parameter")
    return Selection(root, named, layers_of(root, chosen))


def layers_of(root: nn.Module, ids: set[int]) -> list[nn.Module]:
    """The modules that own a parameter or buffer with one of these ids."""
    return [
        layer
        for layer in root.modules()
        if not ids.isdisjoint(
            map(id, (*parameters_of(layer).values(), *buffers_of(layer).values()))
        )
    ]


def named_parameters(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Every name of every parameter."""
    for name, parameter in root.named_parameters(remove_duplicate=False):
        yield plain_name(name), parameter


def as_groups(params: Any) -> list[dict[str, Any]]:
    """An optimizer's first argument as torch's list of groups."""
    if isinstance(params, nn.Module | Selection | Tensor | set | str) or module_behind(params):
        return [{"params": params}]
    items = list(params)
    return items if items and isinstance(items[0], dict) else [{"params": items}]


def unpack(params: Any) -> Iterator[Selection | tuple[str | None, Tensor]]:
    """The `params` of one group, as selections and single parameters."""
    match params:
        case nn.Module():
            yield select(params)
        case GeneratorType() if module := module_behind(params):
            yield module
        case Selection():
            yield params
        case Tensor():
            yield None, params
        case (str() as name, Tensor() as parameter):
            yield plain_name(name), parameter
        case set() | frozenset():
            raise TypeError("params is a set, whose order changes from run to run: use a list")
        case Iterable() if not isinstance(params, str | dict):
            for item in params:
                yield from unpack(item)
        case _:
            raise TypeError(
                "params takes a module, gs.select(...), parameters, named parameters or a list "
                f"of groups, not a {type(params).__name__}"
            )


def module_behind(params: Any) -> Selection | None:
    """An unread `module.parameters()` still knows its module, which spares a search for it."""
    if getattr(params, "gi_code", None) is not nn.Module.parameters.__code__:
        return None
    if (
        getgeneratorstate(params) != GEN_CREATED
        or not (known := getgeneratorlocals(params))["recurse"]
    ):
        return None
    selection = select(known["self"])
    return selection if same_objects(list(selection), list(known["self"].parameters())) else None


def _unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, DistributedDataParallel | DataParallel):
        return _unwrap(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrap(compiled)
