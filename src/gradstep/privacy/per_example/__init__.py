"""Per-example gradients, read from the loss's autograd graph and clipped.

`graph` reads the graph, and `batch_layout` finds each example's rows in it. `layers` and `lookups`
turn those into per-example `gradients`, which `views` takes to their parameters, and `node_replay`
or `replay` covers every other operation. `plan` picks among them, and `clipping` does the work.
"""

from gradstep.privacy.per_example import layers, lookups  # noqa: F401, which register themselves
