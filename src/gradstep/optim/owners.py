"""The models that bare parameters belong to. A tensor does not know its module, so we search."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from torch import Tensor, nn

from gradstep.compat.heap import live_objects
from gradstep.compat.internals import children_of, is_initialised, parameters_of
from gradstep.optim.selection import Selection, layers_of, select


def find_owners(parameters: list[Tensor], trained: Collection[int]) -> Iterator[Selection]:
    """Selections of the outermost modules that hold `parameters`, and of as few as will do.

    `trained` has the ids of all the optimizer's parameters.
    """
    wanted = {id(parameter) for parameter in parameters if isinstance(parameter, nn.Parameter)}
    candidates = list(map(select, _outermost(wanted))) if wanted else []
    while candidates:
        # Of models that share the layers, the smallest. Names break a tie alike in every process.
        best = min(candidates, key=lambda c: (-len(wanted & _ids(c)), len(c), list(c.named)))
        if not (named := {name: p for name, p in best.named.items() if id(p) in wanted}):
            return
        wanted -= _ids(best)
        is_whole = all(id(p) in trained for p in best if p.requires_grad)
        layers = best.layers if is_whole else layers_of(best.root, set(map(id, named.values())))
        yield Selection(best.root, named, layers)


def _ids(selection: Selection) -> set[int]:
    return set(map(id, selection))


def _outermost(wanted: set[int]) -> list[nn.Module]:
    parents, reached = defaultdict(list), []
    for module in filter(is_initialised, live_objects(nn.Module)):
        for child in children_of(module).values():
            parents[id(child)].append(module)
        if not wanted.isdisjoint(map(id, parameters_of(module).values())):
            reached.append(module)
    seen = set(map(id, reached))
    for module in reached:
        reached += [parent for parent in parents[id(module)] if id(parent) not in seen]
        seen.update(map(id, parents[id(module)]))
    return [module for module in reached if not parents[id(module)]]
