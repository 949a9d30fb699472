"""An optimizer's parameters in one flat order, with their names, groups and modules."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradstep.aliases import Group
from gradstep.compat import dtensor
from gradstep.kernels import backends
from gradstep.kernels.element import TRAINABLE
from gradstep.optim.selection import Selection, named_parameters
from gradstep.step.identity import IdentityGuard, same_objects


class Parameters:
    """Follows `param_groups`, which users may edit. `parameters` is a new list after any change."""

    def __init__(self) -> None:
        self.parameters: list[Tensor] = []
        self.names: list[str] = []  # a parameter without a name is called by its position
        self.groups: list[int] = []
        self.selections: list[Selection] = []
        self._sizes: list[int] = []
        self._given_names: dict[Tensor, str] = {}
        self._links: IdentityGuard | None = None

    @property
    def layers(self) -> list[nn.Module]:
        return list(dict.fromkeys(x for selection in self.selections for x in selection.layers))

    def admit(self, group: Group, groups: list[Group], backend: str) -> None:
        """Turns the unpacked `params` of a group that is about to join into a plain list."""
        items = group["params"]
        selections = [item for item in items if isinstance(item, Selection)]
        named: dict[Tensor, str | None] = {}
        for item in items:
            for name, parameter in item.named.items() if isinstance(item, Selection) else [item]:
                named.setdefault(parameter, name)
        if len(group.get("param_names", ())) == len(named):
            named = dict(zip(named, group.get("param_names", ()), strict=True))
        self.follow(groups)
        taken = set(map(id, self.parameters))
        for position, (parameter, name) in enumerate(named.items(), len(taken)):
            label = name or f"parameter {position}"
            if not parameter.is_leaf:
                raise ValueError(f"{label} is not a leaf tensor, so it cannot be trained")
            if parameter.requires_grad:  # frozen ones may be anything, such as quantised
                check_dtype(parameter, label)
            backends.resolve(backend, parameter.device)
            if id(parameter) in taken:
                raise ValueError(f"{label} is in more than one group: exclude it from all but one")

        used = set(self._given_names.values())
        for parameter, name in named.items():
            if name is not None:
                # Modules that are passed one by one each have a "weight".
                unique, copies = name, 1
                while unique in used:
                    unique = f"{name}#{(copies := copies + 1)}"
                self._given_names[parameter] = unique
                used.add(unique)
        group["params"] = list(named)
        if named and all(named.values()):
            group["param_names"] = [self._given_names[parameter] for parameter in named]
        self.selections += selections
        self._links = None

    def follow(self, groups: list[Group]) -> None:
        parameters, sizes = [], []
        for group in groups:
            parameters += group["params"]
            sizes.append(len(parameters))
        if sizes == self._sizes and same_objects(parameters, self.parameters):
            return
        if len(set(map(id, parameters))) < len(parameters):
            raise ValueError("a parameter stands twice in param_groups")
        self.parameters, self._sizes, self._links = parameters, sizes, None
        self.names = [self._given_names.get(p, str(i)) for i, p in enumerate(parameters)]
        self.groups = [i for i, group in enumerate(groups) for _ in group["params"]]

    def given_names(self, group: Group) -> list[str] | None:
        """The names of a group's parameters, if all are known."""
        known = self._given_names
        names = [known[parameter] for parameter in group["params"] if parameter in known]
        return names if names and len(names) == len(group["params"]) else None

    def check_still_in_model(self) -> None:
        """A parameter that its module has replaced would get no gradient, and stop in silence."""
        if self._links is not None and self._links.hold():
            return
        ours = set(map(id, self.parameters))
        roots = {
            selection.root: dict(named_parameters(selection.root)) for selection in self.selections
        }
        for selection in self.selections:
            now = roots[selection.root]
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
        self._links = IdentityGuard(place for root in roots for place in _paths(root, ours))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_links": None}


def check_dtype(parameter: Tensor, name: str) -> None:
    if parameter.dtype not in TRAINABLE:
        raise TypeError(
            f"{name} is {parameter.dtype}, and gradstep trains float16, bfloat16, float32 and "
            "float64. Store a complex parameter as torch.view_as_real does."
        )


def _paths(module: nn.Module, ours: set[int]) -> Iterator[tuple[dict[str, Any], str]]:
    """The dictionary entries that lead from `module` to the parameters whose ids are `ours`."""
    # A scripted module keeps its parts in objects of its own, and cannot replace them.
    if not isinstance(module._parameters, dict):
        return
    for name, parameter in module._parameters.items():
        if id(parameter) in ours:
            yield module._parameters, name
    for name, child in module._modules.items():
        if child is not None and (below := list(_paths(child, ours))):
            yield module._modules, name
            yield from below
