"""Tells a model's hidden matrices, which Muon is for, from its other parameters.

Where in doubt it says OTHER, since AdamW suits any parameter and Muon does not.
"""

import re
from collections.abc import Collection, Iterator
from enum import Enum

from torch import Tensor, nn
from torch.nn.parameter import is_lazy


class Role(Enum):
    MATRIX = "a hidden matrix or convolution"
    STACK = "several hidden matrices, such as experts"
    OTHER = "an embedding, the output layer, a gain or a bias"


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[_.])({words})s?\d*($|[_.])", re.IGNORECASE)


# For a parameter that stands in no standard layer, names are all that there is to go by.
_TABLE_OR_GAIN = _any_word(
    "[a-z]*emb(ed[a-z]*)?|pos|position(al)?|w?pe|wte|token|table|codebook|latent|queries|prompt"
    "|bias(es)?|gain|gamma|scale|log"
)
_TABLE_OR_GAIN_CLASS = re.compile(r"Embed|Norm(\dd)?$")
_PATCHES = _any_word("patch_?emb[a-z]*")
_HEAD = _any_word("head|classifier|score|logit|outputs|unembed|actor|critic")


def role_of(parameter: Tensor, name: str, layer: nn.Module | None = None) -> Role:
    """As far as the parameter, its name in its layer, and that layer show."""
    is_vector = sum(length > 1 for length in parameter.shape) < 2 or len(parameter) == 1
    if is_vector or _is_table_or_gain(name, layer):
        return Role.OTHER
    return matrix_role(parameter, layer)


def matrix_role(parameter: Tensor, layer: nn.Module | None) -> Role:
    is_stack = parameter.ndim == 3 and layer is not None and not hasattr(layer, "kernel_size")
    return Role.STACK if is_stack else Role.MATRIX


def roles_in(model: nn.Module, trained: Collection[Tensor]) -> dict[Tensor, Role]:
    """Those of all the model's parameters. `trained` are the optimizer's, in all its groups."""
    entries = list(owned(model))
    roles = {p: role_of(p, name, layer) for layer, name, p in entries}
    # An output layer that is tied to an embedding is one, whichever of the two comes first.
    others = [p for layer, name, p in entries if _is_table_or_gain(name, layer)]
    others += [p for name, p in model.named_parameters() if _PATCHES.search(name)]
    return roles | dict.fromkeys([*others, *_output_layers(model, trained)], Role.OTHER)


def owned(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each parameter, with its layer and its name there. A tied one comes more than once."""
    own = dict(model.named_parameters(recurse=False))
    yield from ((model, name, p) for name, p in own.items() if not is_lazy(p))
    for key, child in model.named_children():
        if key == "parametrizations" or isinstance(child, nn.ParameterList | nn.ParameterDict):
            yield from ((model, name, p) for name, p in child.named_parameters(key))
        else:
            yield from owned(child)


def _is_table_or_gain(name: str, layer: nn.Module | None) -> bool:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
        return True
    kind = getattr(layer, "original_name", type(layer).__name__)  # a scripted layer's own
    return bool(_TABLE_OR_GAIN_CLASS.search(kind) or _TABLE_OR_GAIN.search(name))


def _output_layers(model: nn.Module, trained: Collection[Tensor]) -> list[Tensor]:
    """The last matrix of each head, and of the network that is trained, such as a GAN's half."""
    ours = {p for p in model.parameters() if p in trained}
    network, heads = model, list[nn.Module]()
    for name, layer in _outside_blocks(model):
        if ours <= set(layer.parameters()) and len(_matrices(layer)) > 1:
            network = layer
        if _HEAD.search(name):
            is_several = isinstance(layer, nn.ModuleList | nn.ModuleDict)
            heads += layer.children() if is_several else [layer]
    return [p for layer in (network, *heads) for p in _matrices(layer)[-1:]]


def _matrices(network: nn.Module) -> list[Tensor]:
    """Those that could give its output."""
    layers = {layer for _, layer in _outside_blocks(network) if not _is_hidden(layer)}
    entries = (entry for entry in owned(network) if entry[0] in layers)
    return [p for layer, name, p in entries if p.ndim > 1 and not _is_table_or_gain(name, layer)]


def _outside_blocks(layer: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield name, layer
    for key, child in () if _is_hidden(layer) else layer.named_children():
        yield from _outside_blocks(child, key)


def _is_hidden(layer: nn.Module) -> bool:
    """Whether it is recurrent or attention, or repeats a block as a transformer or ResNet does."""
    if not isinstance(layer, nn.ModuleList | nn.Sequential):
        return isinstance(layer, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)
    if isinstance(layer, nn.Sequential) and len(layer) == 1:  # a mere wrapper
        return False
    kinds = set(map(type, layer))
    are_blocks = all(sum(p.ndim > 1 for p in block.parameters()) > 1 for block in layer)
    return are_blocks and len(kinds) == 1 and nn.Sequential not in kinds
