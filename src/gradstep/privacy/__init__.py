"""Differentially private SGD (Abadi et al. 2016), on models that are not wrapped or rewritten.

What is spent: `privacy` -> `lots`, `ledger`, `accounting`, `randomness`.
What a step takes: `source` -> `refusals`, `calls`, `clipping`.
How examples are clipped: `tape` reads the loss's graph, `ownership` finds each example's rows in
it, `layers` turns those into `terms`, and `node_replay` or `replay` covers the rest.
`ownership` leans on `probe`, `mixing`, `routing`, `layout` and `stand_ins`, and `terms` on
`convolution` and its kernel, `correlation`.
"""

from gradstep.privacy.accounting import epsilon_for_noise, noise_for_budget
from gradstep.privacy.layers import Site, layer_kind
from gradstep.privacy.privacy import Privacy

__all__ = ["Privacy", "Site", "epsilon_for_noise", "layer_kind", "noise_for_budget"]
