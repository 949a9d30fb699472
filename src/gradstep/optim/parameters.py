"""Keeps an optimizer's flat parameters in line with `param_groups`, which users may edit."""

import threading
from collections.abc import Iterable, Iterator
from operator import is_
from types import GeneratorType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.aliases import Group
from gradstep.compat import dtensor
from gradstep.compat.internals import children_of, parameters_of
from gradstep.kernels import backends
from gradstep.optim.owners import find_owners
from gradstep.optim.selection import Selection, module_behind, named_parameters, unpack
from gradstep.step.hyperparameters import GroupSpec
from gradstep.step.identity import IdentityGuard
from gradstep.step.parameters import Parameters, check_trainable
from gradstep.step.running_statistics import StatisticsGuard


class GroupedParameters(Parameters):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.has_inferred_names = False
        self._backend = backend
        self._selections: list[Selection] = []
        self._bare: list[Tensor] = []  # those whose modules have yet to be looked for
        self._sizes: list[int] = []
        self._given_names: dict[Tensor, str] = {}
        self._in_model: tuple[int, IdentityGuard] | None = None  # with the version that it is for

    def admit(self, group: Group, groups: list[Group]) -> None:
        """Turns the `params` of a group that is about to join into a plain list."""
        self.has_inferred_names |= isinstance(group["params"], GeneratorType) and bool(
            module_behind(group["params"])
        )
        items = list(unpack(group["params"]))
        named: dict[Tensor, str | None] = {}
        for item in items:
            for name, parameter in item.named.items() if isinstance(item, Selection) else [item]:
                named.setdefault(parameter, name)
        if len(group.get("param_names", ())) == len(named):
            named = dict(zip(named, group.get("param_names", ()), strict=True))
        self.follow(groups)
        for position, (parameter, name) in enumerate(named.items(), len(self.tensors)):
            label = name or f"parameter {position}"
            if not parameter.is_leaf:
                raise ValueError(f"{label} is not a leaf tensor, so it cannot be trained")
            if parameter.requires_grad:
                check_trainable(parameter, label)
            backends.resolve(self._backend, parameter.device)
            if id(parameter) in self.ids:
                raise ValueError(f"{label} is in more than one group: exclude it from all but one")
        self._name(named.items())
        group["params"] = list(named)
        self._selections += [item for item in items if isinstance(item, Selection)]
        self._bare += [item[1] for item in items if not isinstance(item, Selection)]

    def find_modules(self, groups: list[Group]) -> None:
        """Gives bare parameters the names and guards that they would have had in their model."""
        self.follow(groups)
        bare, self._bare = self._bare, []
        for selection in find_owners([p for p in bare if id(p) in self.ids], self.ids):
            unnamed = [(p, n) for n, p in selection.named.items() if p not in self._given_names]
            self._name(unnamed)
            self._selections.append(selection)
            self.has_inferred_names |= bool(unnamed)
        for group in groups:
            if names := self.given_names(group):
                group["param_names"] = names
        self.roots = list(dict.fromkeys(selection.root for selection in self._selections))
        self.layers = list(dict.fromkeys(x for each in self._selections for x in each.layers))
        self.statistics = StatisticsGuard(self.layers)
        self._assign(self.tensors, groups)

    def follow(self, groups: list[Group]) -> None:
        parameters, sizes, self.thread = [], [], threading.get_ident()
        for group in groups:
            parameters += group["params"]
            sizes.append(len(parameters))
        if sizes != self._sizes or not all(map(is_, parameters, self.tensors)):
            if len(set(map(id, parameters))) < len(parameters):
                raise ValueError("a parameter stands twice in param_groups")
            self._sizes = sizes
            self._assign(parameters, groups)

    def given_names(self, group: Group) -> list[str] | None:
        """The names of a group's parameters, if all are known."""
        known = self._given_names
        names = [known[parameter] for parameter in group["params"] if parameter in known]
        return names if names and len(names) == len(group["params"]) else None

    def current_names(self) -> dict[Tensor, str]:
        """What the model calls each parameter today, which is what a checkpoint calls it."""
        names = {p: name for p, name in self._given_names.items() if id(p) in self.ids}
        if any("#" in name for name in names.values()):
            # Modules that were passed one by one are told apart by the model that holds them.
            for owner in find_owners(list(names), self.ids):
                names.update((p, name) for name, p in owner.named.items())
            return names
        for selection in self._selections:
            now = dict(named_parameters(selection.root))
            first_names = {p: name for name, p in reversed(now.items())}
            for name, parameter in selection.named.items():
                if names.get(parameter) == name and now.get(name) is not parameter:
                    names[parameter] = first_names.get(parameter, name)
        return names

    def check_shapes(self, specs: list[GroupSpec]) -> None:
        """Whether each group's rule can take its trainable parameters."""
        for tensor, name, group in zip(self.tensors, self.names, self.groups, strict=True):
            if tensor.requires_grad and not is_lazy(tensor):
                specs[group].check_shape(tensor, name)

    def check_still_in_model(self) -> None:
        """A parameter that its module has replaced would get no gradient, and stop in silence."""
        if self._in_model and self._in_model[0] == self.version and self._in_model[1].hold():
            return
        ours, roots = self.ids, {root: dict(named_parameters(root)) for root in self.roots}
        for selection in self._selections:
            now = roots.get(selection.root, selection.named)
            in_model = set(map(id, now.values()))
            for name, parameter in selection.named.items():
                # Pruning and parametrizations keep the parameter under another name.
                stays = id(now[name]) in ours if name in now else id(parameter) in in_model
                # FSDP's modules hold stand-ins between the forward and the backward pass.
                if id(parameter) in ours and not stays and not dtensor.is_sharded(parameter):
                    raise RuntimeError(
                        f"{name} was replaced or removed after this optimizer was built, so the "
                        "model no longer uses the tensor that would be trained. Build the "
                        "optimizer afterwards, or write into the parameter with copy_."
                    )
        places = (place for root in roots for place in _paths(root, ours))
        self._in_model = self.version, IdentityGuard(places)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_model": None}

    def _assign(self, parameters: list[Tensor], groups: list[Group]) -> None:
        names = [self._given_names.get(p, str(i)) for i, p in enumerate(parameters)]
        self.assign(
            parameters, names, [i for i, group in enumerate(groups) for _ in group["params"]]
        )

    def _name(self, pairs: Iterable[tuple[Tensor, str | None]]) -> None:
        used = set(self._given_names.values())
        for parameter, name in pairs:
            if name is not None:
                # Modules that are passed one by one each have a "weight".
                unique, copies = name, 1
                while unique in used:
                    unique = f"{name}#{(copies := copies + 1)}"
                self._given_names[parameter] = unique
                used.add(unique)


def _paths(module: nn.Module, ours: frozenset[int]) -> Iterator[tuple[dict[str, Any], str]]:
    """The dictionary entries that lead from `module` to the parameters whose ids are `ours`."""
    # A scripted module keeps its parts in objects of its own, and cannot replace them.
    if not isinstance(parameters := parameters_of(module), dict):
        return
    yield from ((parameters, name) for name, p in parameters.items() if id(p) in ours)
    for name, child in children_of(module).items():
        if child is not None and (below := list(_paths(child, ours))):
            yield children_of(module), name
            yield from below
