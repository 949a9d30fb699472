"""Tells a model's hidden matrices, which Muon is for, from its other parameters."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.optim.owners import find_owners
from gradstep.optim.patterns import Pattern
from gradstep.optim.selection import Selection, select, unpack


class Role(Enum):
    MATRIX = "a hidden matrix or convolution"
    STACK = "several hidden matrices, such as experts"
    OTHER = "an embedding, the output layer, a gain or a bias"


# For a parameter that stands in no standard layer, its name is all that there is to go by.
_TABLE_OR_GAIN = re.compile(r"emb|(^|_)pos|token|table|codebook|bias|gain|gamma|scale|_log$", re.I)
_HEAD = re.compile(r"(^|_)(head|classifier|score|logits|outputs|unembed)(_|\d*$)")


def split_by_role(params: Any, muon: Pattern, adamw: Pattern) -> dict[Role, list[Any]]:
    """The `params` of one group, as those of a group for each role that occurs."""
    items = list(unpack(params))
    bare = [item[1] for item in items if not isinstance(item, Selection)]
    models = [item for item in items if isinstance(item, Selection)]
    models += find_owners(bare, set(map(id, bare)))
    roles = {p: role for model in models for p, role in _roles(model, muon, adamw).items()}
    parts: dict[Role, list[Any]] = defaultdict(list)
    for item in items:
        if isinstance(item, Selection):
            for role in Role:
                if named := {name: p for name, p in item.named.items() if roles[p] is role}:
                    parts[role].append(Selection(item.root, named, item.layers))
        else:
            name, parameter = item
            role = roles.get(parameter) or _role(parameter, (name or "").rpartition(".")[2], None)
            parts[role].append(parameter if name is None else item)
    return {role: parts[role] for role in Role if role in parts}


def _roles(model: Selection, muon: Pattern, adamw: Pattern) -> dict[Tensor, Role]:
    root, roles = model.root, dict[Tensor, Role]()
    if lazy := [name for name, parameter in model.named.items() if is_lazy(parameter)]:
        raise ValueError(f"{lazy[0]} has no shape yet: run the model once before gs.MuonAdamW")
    layers = {}
    for layer, name, parameter in _owned(root):
        layers[parameter] = layer
        # A tied output layer is an embedding, whichever of the two comes first.
        if roles.get(parameter) is not Role.OTHER:
            roles[parameter] = _role(parameter, name, layer)
    roles |= dict.fromkeys(_output_layers(model, roles), Role.OTHER)
    for parameter in select(root, muon) if muon else ():
        if parameter in roles and parameter.ndim > 1:
            roles[parameter] = _kind_of_matrix(parameter, layers[parameter])
    return roles | dict.fromkeys(select(root, adamw) if adamw else (), Role.OTHER)


def _owned(root: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each parameter with its layer. Parametrizations and PEFT keep some in containers below it."""
    for layer in root.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if not (is_lazy(parameter) or _is_container(layer)):
                yield layer, name, parameter
        for key, child in layer.named_children():
            if key == "parametrizations" or isinstance(child, nn.ParameterList | nn.ParameterDict):
                yield from ((layer, f"{key}_{name}", p) for name, p in child.named_parameters())


def _is_container(layer: nn.Module) -> bool:
    return isinstance(layer, nn.utils.parametrize.ParametrizationList)


def _role(parameter: Tensor, name: str, layer: nn.Module | None) -> Role:
    is_vector = sum(length > 1 for length in parameter.shape) < 2 or parameter.shape[0] == 1
    is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    is_table = is_table or (name == "weight" and "Embedding" in type(layer).__name__)
    is_gain = hasattr(layer, "normalized_shape") or type(layer).__name__.endswith("Norm")
    if is_vector or is_table or is_gain or _TABLE_OR_GAIN.search(name):
        return Role.OTHER
    return _kind_of_matrix(parameter, layer)


def _kind_of_matrix(parameter: Tensor, layer: nn.Module | None) -> Role:
    is_stack = parameter.ndim == 3 and layer is not None and not hasattr(layer, "kernel_size")
    return Role.STACK if is_stack else Role.MATRIX


def _output_layers(model: Selection, roles: dict[Tensor, Role]) -> list[Tensor]:
    """Those that the model names, or calls a head. Without any, the last outside its blocks."""
    root, found = model.root, list[Tensor]()
    for layer in root.modules():
        for getter in "get_output_embeddings", "get_classifier":  # Hugging Face's, and timm's
            with suppress(AttributeError, NotImplementedError):
                found += getattr(layer, getter)().parameters()
    in_blocks = {
        p for layer in root.modules() if _repeats_a_block(layer) for p in layer.parameters()
    }
    for name, layer in root.named_modules():
        if _HEAD.search(name.rpartition(".")[2]):
            found += set(_last_matrix(layer.parameters())) - in_blocks
    ours = set(model)
    vocabularies = {x.num_embeddings for x in root.modules() if isinstance(x, nn.Embedding)}
    linear = (x for x in root.modules() if isinstance(x, nn.Linear) and x.weight in roles)
    found += {x.weight for x in linear if x.out_features in vocabularies} - in_blocks
    last = [] if ours.intersection(found) else _last_matrix(model)
    return [*found, *set(last) - in_blocks]


def _last_matrix(parameters: Any) -> list[Tensor]:
    return [p for p in parameters if not is_lazy(p) and p.ndim > 1][-1:]


def _repeats_a_block(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.ModuleList | nn.Sequential) or not len(layer):
        return False
    kinds = set(map(type, layer))
    return len(kinds) == 1 and all(sum(p.ndim > 1 for p in x.parameters()) > 1 for x in layer)
