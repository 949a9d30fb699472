"""Splits groups by the roles of their parameters, in whatever form those were given."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.aliases import Group
from gradstep.optim.owners import find_owners
from gradstep.optim.patterns import Pattern, matching
from gradstep.optim.selection import Selection, named_parameters, unpack
from gradstep.optimizers.roles import Role, matrix_role, owned, role_of, roles_in

Item = Selection | tuple[str | None, Tensor]


def split_by_role(
    groups: list[Group], earlier: list[Tensor], muon: Pattern, adamw: Pattern
) -> list[dict[Role, list[Any]]]:
    """For each group, the `params` of a group for each role that occurs in it.

    All are looked at together, and with the optimizer's `earlier` parameters, so that the way in
    which a model is cut into groups changes no role.
    """
    unpacked = list(map(_items, groups))
    items = [*((None, p) for p in earlier), *(item for each in unpacked for item in each)]
    names = {p: name for item in items for name, p in _named(item)}
    for parameter, name in names.items():
        if is_lazy(parameter):
            raise ValueError(
                f"{name or 'a parameter'} has no shape yet: run the model once before gs.MuonAdamW"
            )
    roots = {item.root if isinstance(item, Selection) else None for item in items}
    models = [root for root in roots if root is not None]
    if len(roots) > 1 or None in roots:
        models = [owner.root for owner in find_owners(list(names), set(map(id, names)))]

    roles = {p: role for model in models for p, role in roles_in(model, names).items()}
    loose = {p: name or str(i) for i, (p, name) in enumerate(names.items()) if p not in roles}
    roles |= {p: role_of(p, name) for p, name in loose.items()}
    scopes = [(model, dict(named_parameters(model))) for model in models]
    scopes += [(nn.Module(), {name: p for p, name in loose.items()})] if loose else []
    layers = {p: layer for model in models for layer, _, p in owned(model)}
    to_muon, to_adamw = (_matches(x, scopes, must_match=not earlier) for x in (muon, adamw))
    roles |= {p: matrix_role(p, layers.get(p)) for p in to_muon if p.ndim > 1}
    roles |= dict.fromkeys(to_adamw, Role.OTHER)
    return [_split(each, roles) for each in unpacked]


def as_list(params: Any) -> list[Any]:
    """The `params` of a group, in a form that can be read again."""
    return list(map(_as_given, unpack(params)))


def _as_given(item: Item) -> Any:
    return item if isinstance(item, Selection) or item[0] is not None else item[1]


def _items(group: Group) -> list[Item]:
    items = list(unpack(group["params"]))
    parameters = [p for item in items for _, p in _named(item)]
    if len(names := group.get("param_names", ())) == len(parameters):
        return list(zip(names, parameters, strict=True))
    return items


def _named(item: Item) -> Iterable[tuple[str | None, Tensor]]:
    return item.named.items() if isinstance(item, Selection) else [item]


def _matches(
    pattern: Pattern, scopes: list[tuple[nn.Module, dict[str, Tensor]]], must_match: bool
) -> Iterator[Tensor]:
    """Where a pattern must match, one of the models is enough."""
    for each in pattern if isinstance(pattern, list | tuple) else [pattern]:
        errors = []
        for model, tensors in scopes:
            try:
                yield from map(tensors.__getitem__, matching(each, model, tensors, must_match=True))
            except ValueError as error:
                errors.append(error)
        if must_match and errors and len(errors) == len(scopes):
            raise errors[0]


def _split(items: list[Item], roles: dict[Tensor, Role]) -> dict[Role, list[Any]]:
    parts: dict[Role, list[Any]] = defaultdict(list)
    for item in items:
        if isinstance(item, Selection):
            for role in Role:
                if named := {name: p for name, p in item.named.items() if roles[p] is role}:
                    parts[role].append(Selection(item.root, named, item.layers))
        else:
            parts[roles[item[1]]].append(_as_given(item))
    return {role: parts[role] for role in Role if role in parts}
