"""Per-example gradients, read from the loss's autograd graph and clipped.

`graph` reads the graph, `batch_layout` finds each example's rows in it, `layers` turns those into
per-example `gradients`, and `node_replay` or `replay` covers every other operation.
`clipping` puts them together.
"""
