"""Finds each live parameter in a saved state, though its order, wrappers or name have changed."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradstep.aliases import Group
from gradstep.compat.internals import is_wrapper_subclass
from gradstep.optim.checkpoint.format import KEY
from gradstep.optim.checkpoint.model_load import destinations
from gradstep.optim.parameters import GroupedParameters
from gradstep.step.parameters import plain_name

Names = list[list[str]]  # by group. A parameter that has no name has "".
Pair = tuple[int, Sequence[int]]  # a saved group, and where each live parameter stands in it

# Our number for a repeated name, and what pruning and parametrizations add to a name.
_DECORATIONS = re.compile(r"(_orig|\.original)?(#\d+)?$|\bparametrizations\.")
_SAMPLES = 4


def names_by_group(parameters: GroupedParameters, groups: Sequence[Group]) -> Names:
    known = parameters.current_names()
    names = [[known.get(parameter, "") for parameter in group["params"]] for group in groups]
    return [each if all(each) else [""] * len(each) for each in names]


def samples_by_group(groups: Sequence[Group], names: Names) -> list[list[str]] | None:
    """A few values of each weight, if there are two that neither name nor shape tells apart."""
    tensors = [parameter for group in groups for parameter in group["params"]]
    if not all(map(_is_readable, tensors)):
        return None
    looks = set(zip(chain(*_undecorated(names)), (x.shape for x in tensors), strict=True))
    return None if len(looks) == len(tensors) else [list(map(_sample, g["params"])) for g in groups]


def pair_groups(
    parameters: GroupedParameters, groups: Sequence[Group], saved: Sequence[Group], is_ours: bool
) -> list[Pair]:
    """One for each live group."""
    if len(groups) != len(saved):
        raise ValueError(
            f"the state has {len(saved)} parameter groups, and the optimizer {len(groups)}"
        )
    ours, theirs = names_by_group(parameters, groups), list(map(_saved_names, saved))
    samples = samples_by_group(groups, ours)
    saved_samples = [group[KEY].get("samples") if is_ours else None for group in saved]
    for live, known in _readings(parameters, groups, ours, theirs):
        # Among namesakes, a model that has loaded first shows which is which.
        if samples and all(isinstance(each, list) for each in saved_samples):
            marked = _marked(live, samples), _marked(known, saved_samples)  # type: ignore[arg-type]
            if pairs := _match(*marked):
                return pairs
        if pairs := _match(live, known):
            return pairs
    # torch goes by position, and so do we where the user has named nothing or torch has saved.
    by_position = parameters.has_inferred_names or not is_ours
    return _pair_leftovers(_undecorated(ours), _undecorated(theirs), by_position)


def _readings(
    parameters: GroupedParameters, groups: Sequence[Group], ours: Names, theirs: Names
) -> Iterator[tuple[Names, Names]]:
    """The names of both sides, from the strictest reading to the most lenient."""
    live, known = _undecorated(ours), _undecorated(theirs)
    yield live, known
    yield _without_prefix(live, known), _without_prefix(known, live)
    given = [parameters.given_names(group) or [""] * len(group["params"]) for group in groups]
    yield _undecorated(given), known
    if all(chain(*theirs)):
        found = destinations(parameters.roots, list(chain(*theirs)))
        ids = [[str(id(parameter)) for parameter in group["params"]] for group in groups]
        yield ids, [[str(id(found.get(name))) for name in each] for each in theirs]
    yield _without_wrappers(live, known), known
    yield live, _without_wrappers(known, live)


def _match(
    ours: Sequence[Sequence[Hashable]], theirs: Sequence[Sequence[Hashable]]
) -> list[Pair] | None:
    contents = ([frozenset(Counter(each).items()) for each in side] for side in (ours, theirs))
    if None in (groups := _positions(*contents)):
        return None
    return [(j, _positions(ours[i], theirs[j])) for i, j in enumerate(groups)]  # type: ignore[index,misc]


def _positions(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[int | None]:
    """Where each of `ours` stands in `theirs`. Equals keep their order."""
    places = defaultdict[Hashable, deque[int]](deque)
    for position, label in enumerate(theirs):
        places[label].append(position)
    return [places[label].popleft() if places[label] else None for label in ours]


def _pair_leftovers(ours: Names, theirs: Names, by_position: bool) -> list[Pair]:
    """Names count where they agree, and the rest keep their order."""
    homes = {name: j for j, each in enumerate(theirs) for name in each}
    repeats = Counter(chain(*theirs)) | Counter(chain(*ours))
    homes = {name: j for name, j in homes.items() if name and repeats[name] == 1}
    found = [next((homes[name] for name in each if name in homes), None) for each in ours]
    pairs: list[Pair] = []
    for i, (names, j) in enumerate(zip(ours, _filled(found), strict=True)):
        if not by_position and all(names + theirs[j]) and (odd := set(names) ^ set(theirs[j])):
            name = min(odd)
            side = "missing from the state" if name in names else "not in the optimizer"
            raise ValueError(f"the state is of other parameters: {name} is {side} (group {i})")
        if len(names) != len(theirs[j]):
            raise ValueError(
                f"group {i} has {len(theirs[j])} parameters in the state, and {len(names)} here"
            )
        if moved := [name for name in names if homes.get(name, j) != j]:
            raise ValueError(f"the state has {moved[0]} in another group than the optimizer has")
        pairs.append((j, _filled(_positions(names, theirs[j]))))
    return pairs


def _filled(positions: list[int | None]) -> list[int]:
    """A permutation, in which the gaps and repeats take the free places in order."""
    firsts = {position: i for i, position in reversed(list(enumerate(positions)))}
    free = (place for place in range(len(positions)) if place not in firsts)
    return [next(free) if x is None or firsts[x] != i else x for i, x in enumerate(positions)]


def _saved_names(group: Group) -> list[str]:
    # Keyed by name, the parameters come in the live order, which `param_names` may not have.
    names = group.get("param_names")
    if names is None or any(isinstance(key, str) for key in group["params"]):
        return [""] * len(group["params"])
    if not all(isinstance(name, str) for name in names) or len(names) != len(group["params"]):
        raise ValueError("the state is damaged: a group's 'params' and 'param_names' disagree")
    return list(map(plain_name, names))


def _undecorated(groups: Names) -> Names:
    return [[_DECORATIONS.sub("", name) for name in each] for each in groups]


def _without_prefix(groups: Names, others: Names) -> Names:
    """A wrapper around the model, such as DDP, puts its own name before all the others."""
    names, wanted = set(chain(*groups)), set(chain(*others))
    prefix = min(names, default="").removesuffix(min(wanted, default=""))
    if prefix.endswith(".") and names == {prefix + name for name in wanted}:
        return [[name.removeprefix(prefix) for name in each] for each in groups]
    return groups


def _without_wrappers(groups: Names, others: Names) -> Names:
    """A wrapper around a layer adds a word that the other side never uses."""
    if not all(chain(*others)):
        return groups
    words = {word for name in chain(*others) for word in name.split(".")}
    return [[".".join(w for w in name.split(".") if w in words) for name in x] for x in groups]


def _marked(groups: Names, samples: list[list[str]]) -> Names:
    return [list(map("{} {}".format, *pair)) for pair in zip(groups, samples, strict=True)]


def _is_readable(x: Tensor) -> bool:
    return not (is_lazy(x) or is_wrapper_subclass(x) or x.is_meta) and x.layout is torch.strided


def _sample(weight: Tensor) -> str:
    flat = weight.detach().flatten()
    stride = max(1, flat.numel() // _SAMPLES)
    return " ".join(map(repr, flat[: stride * _SAMPLES : stride].tolist()))
