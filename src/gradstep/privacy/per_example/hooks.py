"""Finds gradient hooks between a parameter and the examples, which the fast paths would skip."""

from typing import Any

import torch

from gradstep.compat.internals import outputs_of, version_of
from gradstep.privacy.per_example.batch_layout import BatchLayout
from gradstep.privacy.per_example.graph import Edge, Graph


def hooked_parameters(graph: Graph, batch_layout: BatchLayout) -> tuple[set[int], set[int]]:
    """The parameters whose gradient a hook may change: on its way from a layer, and in a layer."""
    views = graph.weights | batch_layout.shared
    on_the_way, in_a_layer = {x for x in views if _has_tensor_hook(graph, x)}, set[int]()
    for position in views | batch_layout.layouts.keys() | batch_layout.ragged.keys():
        node, is_view = graph.nodes[position], position in views
        # The fast paths do see what a pre-hook makes of the gradient of a layer's output.
        if _has_hooks(node.register_hook) or (is_view and _has_hooks(node.register_prehook)):
            inputs = (edge.position for edge in graph.inputs[position] if edge)
            (on_the_way if is_view else in_a_layer).update(views.intersection(inputs))
    return _behind(graph, on_the_way), _behind(graph, in_a_layer)


def _behind(graph: Graph, positions: set[int]) -> set[int]:
    return set().union(*map(graph.parameters_behind, positions))


def _has_tensor_hook(graph: Graph, position: int) -> bool:
    """torch does not list these, so we send a gradient through and see if it comes back as is."""
    if position in graph.leaves:
        return False  # `clipping` reads a parameter's own hooks at every batch
    for output, metadata in enumerate(outputs_of(graph.nodes[position])):
        edge: Any = graph.gradient_edge(Edge(position, output))
        sent = torch.zeros(metadata.shape, dtype=metadata.dtype, device=metadata.device)
        (received,) = torch.autograd.grad([edge], [edge], [sent], retain_graph=True)
        if received.data_ptr() != sent.data_ptr() or version_of(sent):
            return True
    return False


def _has_hooks(register: Any) -> bool:
    """A node keeps all hooks of one kind in the dictionary that a new hook's handle points to."""
    with register(lambda *gradients: None) as handle:
        return len(handle.hooks_dict_ref()) > 1
